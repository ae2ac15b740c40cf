"""What can be checked of the image and the compose file without a Docker engine."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from stream_app.config.settings import Settings
from stream_app.local.processes import find_free_port
from stream_app.local.services import Kafka, Redis
from stream_app.storage.model_registry import ModelRegistry
from stream_app.storage.redis_store import RedisStore
from tests.support.services import Worker, build_environment, produce_messages, read_topic, wait_until

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")


def get_instruction(name):
    return re.findall(rf"^{name} (.*)", DOCKERFILE, re.MULTILINE)[-1]


@pytest.fixture(scope="module")
def compose():
    if not shutil.which("docker-compose"):
        pytest.skip("needs docker-compose")
    command = ["docker-compose", "config", "--format", "json"]
    env = build_environment(token="sesame") | {"DEFINITION": ""}
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=env))["services"]


def test_ports_are_published_on_loopback_and_image_user_is_not_root(compose):
    assert {port["host_ip"] for service in compose.values() for port in service["ports"]} == {"127.0.0.1"}
    assert int(get_instruction("USER")) > 0
    kafka_version = compose["kafka"]["image"].partition(":")[2]
    assert f"kafka_2.13-{kafka_version}.jar" in (ROOT / "stream_app" / "local" / "kafka.sha256").read_text()


def test_image_is_pinned_and_needs_no_particular_user_id():
    assert "--constraint /source/constraints.txt" in DOCKERFILE
    assert "!constraints.txt" in (ROOT / ".dockerignore").read_text()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(get_instruction("ARG").removeprefix("EXTRAS=").split(",")) <= extras.keys()
    variables = dict(pair.split("=") for pair in shlex.split(get_instruction("ENV")))
    used_directories = {
        get_instruction("WORKDIR"),
        *map(variables.get, ("HOME", "NUMBA_CACHE_DIR", "JUGGLER_STATE_DIR")),
    }
    assert used_directories <= {"/tmp", *re.search(r"chmod -R a\+rwX ([^&]*)", DOCKERFILE)[1].split()}


def test_build_context_has_its_files_and_compile_step_runs():
    allowed = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert [name for name in allowed if not (ROOT / name).exists()] == []
    subprocess.run([sys.executable, ROOT / "deploy" / "compile.py"], check=True)


def test_workers_run_with_compose_and_image_configuration(compose, group, tmp_path):
    kafka = Kafka(group)
    program, *options = compose["redis"]["command"]
    redis = Redis(group, *options)
    assert program == "redis-server"
    addresses = {"19092": kafka.address, "9092": f"127.0.0.1:{find_free_port()}", "9093": kafka.controller}
    addresses["6379"] = f"127.0.0.1:{redis.port}"

    def localize_variables(variables):
        """With each container's addresses and directories on this machine."""
        address = re.compile(r"(?:kafka|redis|127\.0\.0\.1)?:(\d+)")
        return {
            name: address.sub(lambda match: addresses[match[1]], text).replace("/var/lib", str(tmp_path))
            for name, text in variables.items()
        }

    properties = localize_variables(compose["kafka"]["environment"])
    kafka.configure({name.removeprefix("KAFKA_").lower().replace("_", "."): text for name, text in properties.items()})
    redis.start()
    kafka.start()

    image = dict(pair.split("=") for pair in shlex.split(get_instruction("ENV")) if pair.startswith("JUGGLER_"))
    assert image.pop("JUGGLER_HTTP") == f"0.0.0.0:{compose['worker']['ports'][0]['target']}"
    variables = localize_variables(image | compose["worker"]["environment"])
    entry_point, subcommand, *arguments = json.loads(get_instruction("ENTRYPOINT")) + compose["worker"]["command"]
    assert (entry_point, subcommand) == ("juggler", "worker")
    worker_settings = {name.removeprefix("JUGGLER_").lower(): text for name, text in variables.items()}
    workers = [Worker(group, *arguments, **worker_settings).wait_ready() for _ in range(2)]
    assert workers[0].request("/status")[0] == 401

    def count_ranked_searches(worker):
        status = json.loads(worker.request("/status", headers={"Authorization": "Bearer sesame"})[1])
        return sum(status["worker"]["searches"].values())

    host_settings = Settings(kafka=addresses["9092"])
    for partition in range(4):
        produce_messages(host_settings, "juggler.searches", [{"search_id": partition}], partition=partition)
    assert len(read_topic(host_settings, "juggler.ranked", 4)) == 4
    wait_until(lambda: all(map(count_ranked_searches, workers)))

    _, *health_check = json.loads(get_instruction("HEALTHCHECK").partition("CMD")[2])
    health_check = [
        sys.executable,
        *(argument.replace("6066", workers[0].url.rpartition(":")[2]) for argument in health_check),
    ]
    assert subprocess.run(health_check).returncode == 0
    assert [worker.stop() for worker in workers] == [0, 0]
    assert subprocess.run(health_check, capture_output=True).returncode == 1

    redis.kill()
    redis.start()
    (history,) = ModelRegistry(RedisStore(Settings.load(variables))).read_index().deployments.values()
    assert history.definition.name == "hotels"
