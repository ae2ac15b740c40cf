"""The Helm chart, as far as it can be checked without a Kubernetes cluster."""

import dataclasses
import json
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from stream_app.config.settings import Settings
from tests.support.plain_searches import DEFINITION, make_search
from tests.support.services import Worker, produce_messages, read_topic

DEPLOY_DIRECTORY = Path(__file__).parents[2] / "deploy"
CHART = DEPLOY_DIRECTORY / "helm"
MONITORING = ("--set", "podMonitor.enabled=true,prometheusRule.enabled=true,secrets.token=sesame")

pytestmark = pytest.mark.skipif(not shutil.which("helm"), reason="needs helm")


def render_chart(*arguments):
    """Return the rendered objects by kind and name."""
    output = subprocess.check_output(["helm", "template", "juggler", CHART, *arguments], text=True)
    return {(item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(output) if item}


@pytest.mark.parametrize("arguments", [(), (*MONITORING, "--set-file", f"definitionText={DEFINITION}")])
def test_chart_passes_strict_lint(arguments):
    subprocess.run(["helm", "lint", "--strict", CHART, *arguments], check=True)


def test_pods_are_restricted_and_selectors_match_them():
    objects = render_chart(*MONITORING)
    selected_roles = {}
    for role in ("rank", "learn"):
        template = objects["Deployment", f"juggler-{role}"]["spec"]["template"]
        pod = template["spec"]
        assert pod["securityContext"]["runAsNonRoot"]
        for container in pod["initContainers"] + pod["containers"]:
            assert container["securityContext"]["readOnlyRootFilesystem"]
            assert {mount["name"] for mount in container["volumeMounts"]} <= {item["name"] for item in pod["volumes"]}
        for (kind, name), item in objects.items():
            selector = item.get("spec", {}).get("selector")
            if selector and selector.get("matchLabels", selector).items() <= template["metadata"]["labels"].items():
                selected_roles.setdefault(name if kind == "Deployment" else kind, []).append(role)
    assert selected_roles == {
        "juggler-rank": ["rank"],
        "juggler-learn": ["learn"],
        "Service": ["rank"],
        "PodDisruptionBudget": ["rank"],
        "PodMonitor": ["rank", "learn"],
    }
    assert objects["PrometheusRule", "juggler"]["spec"] == yaml.safe_load((DEPLOY_DIRECTORY / "alerts.yml").read_text())
    assert [kind for (kind, _), item in objects.items() if "sesame" in json.dumps(item)] == ["Secret"]


def test_values_schema_accepts_each_setting_and_keeps_secrets_out_of_config_map():
    schema = json.loads((CHART / "values.schema.json").read_text())
    plain_names = set(schema["definitions"]["plainSetting"]["enum"])
    secret_names = set(schema["properties"]["secrets"]["propertyNames"]["anyOf"][1]["enum"])
    specs = dataclasses.fields(Settings)
    assert plain_names | secret_names == {spec.name for spec in specs} - {"http", "state_dir", "kafka_instance_id"}
    assert secret_names == {spec.name for spec in specs if spec.metadata["secret"]} - {"redis"}
    for assignment in ("settings.token=sesame", "settings.kafak=a:1"):
        with pytest.raises(subprocess.CalledProcessError):
            render_chart("--set", assignment)


def test_workers_with_rendered_arguments_and_variables_rank_searches(settings, group, tmp_path):
    values = {
        "settings": {
            "kafka": settings.kafka,
            "prefix": settings.prefix,
            "journal_bytes": 50_000_000,
            "kafka_tls": False,
        },
        "secrets": {"redis": settings.redis, "token": "sesame"},
        "definitionText": Path(DEFINITION).read_text(),
    }
    (tmp_path / "values.yaml").write_text(yaml.safe_dump(values))
    objects, workers = render_chart("--values", tmp_path / "values.yaml"), []
    for role in ("rank", "learn"):
        pod = objects["Deployment", f"juggler-{role}"]["spec"]["template"]["spec"]
        [container], variables = pod["containers"], {}
        for source in container["envFrom"]:
            [(reference_type, reference)] = source.items()
            kind, key = ("Secret", "stringData") if reference_type == "secretRef" else ("ConfigMap", "data")
            variables |= objects[kind, reference["name"]][key]
        [volume] = [volume for volume in pod["volumes"] if "configMap" in volume]
        [mount_path] = [mount["mountPath"] for mount in container["volumeMounts"] if mount["name"] == volume["name"]]
        for name, text in objects["ConfigMap", volume["configMap"]["name"]]["data"].items():
            (tmp_path / name).write_text(text)
        subcommand, *arguments = (argument.replace(mount_path, str(tmp_path)) for argument in container["args"])
        assert subcommand == "worker"
        assert container["env"] == [
            {"name": "JUGGLER_HTTP", "value": f"0.0.0.0:{container['ports'][0]['containerPort']}"}
        ]
        options = {name.removeprefix("JUGGLER_").lower(): text for name, text in variables.items()}
        workers.append(Worker(group, *arguments, **options, state_dir=tmp_path / role).wait_ready())
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            assert workers[-1].request(container[probe]["httpGet"]["path"])[0] == 200
        status = json.loads(workers[-1].request("/status", headers={"Authorization": "Bearer sesame"})[1])
        assert status["worker"]["role"] == role
    produce_messages(settings, settings.topics.searches, [make_search()])
    assert json.loads(read_topic(settings, settings.topics.ranked, 1)[0].value())["items"] == ["high", "low"]
