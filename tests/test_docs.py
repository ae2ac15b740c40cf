"""Runs the examples of the manual. Each page is one bash script, in a fresh directory, on real Kafka and Redis.

The directory has `searches.csv`, a log of the `hotels` preset. By a fence's language:

- `sh` and `python` must exit 0. After `juggler worker … &` the script waits until that worker is ready.
  `PRELUDE` has the commands that are only checked, or skipped.
- `toml` that starts with `# NAME.toml` is saved under that name, and must be a whole definition.
- Other `toml`, and `json`, must parse.
- In `console`, the `juggler` commands and their flags must exist. `text` is left alone.
"""

import dataclasses
import json
import os
import re
import shlex
import sysconfig
import tomllib

import click
import pytest

from stream_app.cli import main
from stream_app.config.definition_loader import parse_definition
from stream_app.config.settings import Settings, get_variable_name
from stream_app.datasets.log_writer import write_log
from stream_app.local.marketplace_simulator import Marketplace
from stream_app.local.processes import find_free_port
from tests.support.manual import FENCE, PAGES, ROOT, extract_examples
from tests.support.services import build_environment

PRELUDE = """
set -eo pipefail
trap 'echo "FAILED: $BASH_COMMAND"' ERR
cd "$WORKING_DIRECTORY"
for name in cd git pip docker source .; do eval "$name() { :; }"; done
make() { command make --dry-run --directory "$ROOT" "$@" >/dev/null; }
juggler() { case $1 in demo | services) ;; *) command juggler "$@" ;; esac; }
await_worker() { until curl --silent --fail "http://$1/ready"; do kill -0 $!; sleep 0.1; done; }
"""
for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def build_script(page, directory):
    """Return the examples of `page` as a bash script, and write the files that it needs to `directory`."""
    steps = []
    for number, (language, text) in enumerate(extract_examples(page)):
        if language == "sh":
            for line in text.replace("\\\n", " ").splitlines():
                steps.append(line)
                if re.search(r"juggler worker .*&\s*(#.*)?$", line):
                    address = re.search(r"--http (\S+)", line)
                    steps.append(f"await_worker {address[1] if address else '$JUGGLER_HTTP'}")
        elif language == "python":
            (directory / f"example_{number}.py").write_text(text)
            steps.append(f"python example_{number}.py")
        elif language == "toml" and (name := re.match(r"# ([\w-]+\.toml)\b", text)):
            parse_definition(text)
            steps.append(f"printf %s {shlex.quote(text)} > {name[1]}")
    return "\n".join(steps)


@pytest.fixture(scope="module")
def log_path(tmp_path_factory):
    path, marketplace = tmp_path_factory.mktemp("manual") / "searches.csv", Marketplace()
    write_log(marketplace.definition, marketplace.generate_log(400), path)
    return path


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if {"sh", "python", "toml"} & dict(extract_examples(page)).keys()],
    ids=lambda page: page.name,
)
def test_examples_run(page, log_path, variables, group, tmp_path):
    (tmp_path / log_path.name).hardlink_to(log_path)
    addresses = {port: f"127.0.0.1:{find_free_port()}" for port in "6789"}
    script = re.sub(
        r"(?:127\.0\.0\.1|localhost):606([6-9])", lambda match: addresses[match[1]], build_script(page, tmp_path)
    )
    env = build_environment(**variables, http=addresses["6"]) | {"ROOT": str(ROOT), "WORKING_DIRECTORY": str(tmp_path)}
    env["PATH"] = sysconfig.get_path("scripts") + os.pathsep + env["PATH"]
    output = group.directory / "output"
    try:
        assert group.spawn(["bash", "-c", PRELUDE + script], output, env).wait(400) == 0
    finally:
        print(output.read_text())
    assert "Traceback" not in output.read_text()


@for_each_page
def test_data_examples_parse(page):
    for language, text in extract_examples(page):
        assert language in ("sh", "python", "toml", "json", "console", "text"), text
        if language == "toml":
            tomllib.loads(text)
        while language == "json" and (text := text.lstrip()):
            text = text[json.JSONDecoder().raw_decode(text)[1] :]


@for_each_page
def test_commands_and_settings_exist(page):
    text = page.read_text().replace("\\\n", " ")
    for name, rest in re.findall(r"(?:^|\$ |`|bin/|worker )juggler ([a-z]+)([^`|;&#\n]*)", text, re.MULTILINE):
        command = main.get_command(None, name)
        assert command, f"juggler {name}"
        if isinstance(command, click.Group) and (words := re.match(r" ([a-z]+)", rest)):
            command = command.commands[words[1]]
        flags = {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
        assert set(re.findall(r" (--?[a-z][\w-]*)", rest)) <= {*flags, "--help"}, f"juggler {name}{rest}"
    variables = {get_variable_name(spec.name) for spec in dataclasses.fields(Settings)} | {"JUGGLER_MAVEN"}
    assert set(re.findall(r"JUGGLER_[A-Z_]*[A-Z]\b", text)) <= variables
    documented_metrics = re.findall(r"`(juggler_\w+)`", (ROOT / "docs" / "monitoring.md").read_text())
    assert set(re.findall(r"`(juggler_\w+)`", text)) <= set(documented_metrics)


@for_each_page
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCE.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", FENCE.sub("", target.read_text()), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], path


def test_readme_links_to_every_page():
    readme, *others = PAGES
    assert [page.name for page in others if f"(docs/{page.name}" not in readme.read_text()] == []
