"""`juggler demo`, as a process with its own Kafka, Redis and worker."""

import os
import pty
import re
import signal
import subprocess
import sys
import urllib.request
from contextlib import suppress

import psutil
import pytest
from click.testing import CliRunner

from stream_app.cli import main
from stream_app.datasets.log_writer import write_log
from stream_app.local.marketplace_simulator import Marketplace
from tests.support.services import build_environment, is_alive, wait_until


@pytest.fixture
def demo(tmp_path):
    """Yields functions to start the demo and read its output, then checks that no process or file is left."""
    processes, descendants = [], []
    temporary_directory = tmp_path / "scratch"
    temporary_directory.mkdir()

    def start_demo(*arguments, output=subprocess.PIPE):
        env = build_environment(format="msgpack", promote="manual", token="t") | {
            "TMPDIR": str(temporary_directory),
            "TERM": "xterm",
        }
        command = [sys.executable, "-m", "stream_app", "demo", *map(str, arguments)]
        command = ["sh", "-c", 'trap "" INT; exec "$@"', "sh", *command]  # as a script's `&` leaves SIGINT
        processes.append(subprocess.Popen(command, stdout=output, stderr=output, env=env, text=True))
        return processes[0]

    def read_until_dashboard(lines):
        text = ""
        while not (address := re.search(r"http://127\.0\.0\.1:\d+/", text)):
            text += next(lines)
        descendants.extend(psutil.Process(processes[0].pid).children(recursive=True))
        assert len(descendants) >= 3
        with urllib.request.urlopen(address[0]) as response:
            assert b"<title>Juggler</title>" in response.read()
        return text

    yield start_demo, read_until_dashboard
    processes[0].kill()
    processes[0].communicate()
    wait_until(lambda: not any(map(is_alive, descendants)), 5)
    wait_until(lambda: not list(temporary_directory.glob("juggler-*")), 5)


def run_to_end(demo, *arguments):
    start_demo, read_until_dashboard = demo
    process = start_demo(*arguments)
    text = read_until_dashboard(process.stdout) + process.stdout.read()
    assert (process.wait(), process.stderr.read()) == (0, ""), text
    assert "\x1b" not in text
    return text


def test_demo_promotes_a_model_and_shows_its_lift(demo):
    text = run_to_end(demo, "--searches", 12_000)
    headings = re.findall(r"^ *\d+ s  (\w+)", text, re.MULTILINE)
    assert (
        " ".join(dict.fromkeys(headings))
        == "Services Dashboard Worker Catalog Outcomes Retraining Gate Relevance Swap Summary"
    )
    assert "Live lift" in text
    assert "9 fields of 9,000 hotels" in text
    assert "12,000 searches ranked, 0 dead letters" in text
    for stakeholder in ("providers", "system"):
        assert re.search(rf"^ {stakeholder} .* better *$", text, re.MULTILINE), text
    assert re.search(r"is active. Of its 11 objectives, (9|10|11) are clearly better and 0 clearly worse", text)


def test_too_small_log_ends_without_a_model(demo, tmp_path):
    marketplace = Marketplace()
    write_log(marketplace.definition, marketplace.generate_log(130), tmp_path / "log.csv")
    text = run_to_end(demo, "--definition", "hotels", "--log", tmp_path / "log.csv", "--searches", 105)
    assert "The retraining failed: too little data: found 95 searches" in text
    assert "Model 1, estimated on 31 held-out searches" in text
    assert "105 searches ranked" in text
    assert "No model passed the gate, so default weights still serve." in text
    assert "Swap" not in text


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_signal_restores_the_terminal(demo, stop_signal):
    start_demo, read_until_dashboard = demo
    controller_fd, terminal_fd = pty.openpty()
    process = start_demo(output=terminal_fd)
    os.close(terminal_fd)
    with os.fdopen(controller_fd, errors="replace") as terminal:
        text = read_until_dashboard(terminal)
        while "searches ranked" not in text:
            text += next(terminal)
        process.send_signal(stop_signal)
        with suppress(OSError):  # Linux ends a terminal with an error
            for line in terminal:
                text += line
    assert process.wait() == 130
    assert text.rindex("\x1b[?25h") > text.rindex("\x1b[?25l")  # the cursor shows again
    assert "Interrupted" in text
    assert "Traceback" not in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--log", "log.csv"], "--log needs --definition"),
        (["--definition", "shop"], "Give a log of shop with --log"),
        (["--definition", "hotels", "--log", "absent.csv"], "absent.csv"),
    ],
)
def test_invalid_arguments_fail_before_any_service_starts(arguments, message):
    result = CliRunner().invoke(main, ["demo", *arguments])
    assert result.exit_code
    assert message in result.stderr
