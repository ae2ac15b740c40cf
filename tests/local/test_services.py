import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import redis

from stream_app.config.settings import Settings
from stream_app.kafka import admin, clients
from stream_app.local import programs
from stream_app.local.programs import ServiceError
from stream_app.local.services import Redis
from tests.support.http_servers import JsonServer
from tests.support.services import is_alive, wait_until


def test_services_listen_on_loopback_only_and_leave_nothing_after_sigkill():
    command = [sys.executable, "-m", "stream_app", "services"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            settings = Settings.load(dict(process.stdout.readline().split("=") for _ in range(2)))
            clients.run_coroutine(admin.ensure_topics(settings))
            with redis.Redis.from_url(settings.redis) as client:
                directory = Path(client.config_get("dir")["dir"]).parent
            children = psutil.Process(process.pid).children(recursive=True)
            hosts = {connection.laddr.ip for child in children for connection in child.net_connections()}
            assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}
        finally:
            process.send_signal(signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, children)) and not directory.exists())


def test_start_error_includes_server_log(group):
    with pytest.raises(ServiceError, match=r"(?s)Redis did not start.*no-such-option"):
        Redis(group, "--no-such-option", "1").start()


def test_jar_with_wrong_checksum_is_not_cached(tmp_path, monkeypatch):
    mirror = JsonServer()
    mirror.respond = lambda *_: (200, "not a jar")
    monkeypatch.setenv("JUGGLER_MAVEN", mirror.url)
    monkeypatch.setattr(programs.platformdirs, "user_cache_path", lambda _: tmp_path / "cache")
    with mirror, pytest.raises(ServiceError, match="wrong checksum"):
        programs.get_kafka_classpath()
    assert not list((tmp_path / "cache").rglob("*.jar"))
