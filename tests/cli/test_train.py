import json

import pytest
from click.testing import CliRunner

from stream_app import Ranker
from stream_app.cli import main, train
from stream_app.config.definition_loader import load_definition
from stream_app.datasets.log_reader import read_log
from stream_app.datasets.log_writer import write_log
from stream_app.local.marketplace_simulator import Marketplace
from stream_app.messages.message_builder import build_search_messages
from stream_app.storage.model_registry import ModelRegistry
from stream_app.storage.redis_store import RedisStore
from tests.support.journals import make_fixed_model

HOTELS = load_definition("hotels")


def run_command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    path = tmp_path_factory.mktemp("log") / "searches.csv"
    write_log(HOTELS, Marketplace(3).generate_log(300), path)
    return path


@pytest.mark.parametrize("method", ["simulation", "classifier"])
def test_train_prints_the_gate_result_and_rank_equals_the_python_api(log, tmp_path, method):
    trained = run_command("train", "hotels", log, "--policy", "III", "--method", method, "--out", tmp_path / "m")
    assert f"Policy III by {method}, on the 90 newest searches" in trained.stdout
    assert "Gate result" in trained.stdout
    assert "Position bias: exponent" in trained.stdout
    searches = list(build_search_messages(HOTELS, read_log(HOTELS, log).batch))
    for flags in ([], ["--explain"]):
        printed = run_command("rank", tmp_path / "m", log, *flags).stdout.splitlines()
        assert list(map(json.loads, printed)) == Ranker.load(tmp_path / "m").rank(searches, explain=bool(flags))


def test_row_order_does_not_change_the_model(log, tmp_path):
    header, *rows = log.read_text().splitlines()
    (tmp_path / "reversed.csv").write_text("\n".join([header, *reversed(rows)]))
    results = [
        run_command("train", "hotels", path, "--policy", "IV", "--json") for path in (log, tmp_path / "reversed.csv")
    ]
    assert json.loads(results[0].stdout) == json.loads(results[1].stdout)
    bias = json.loads(results[0].stdout)["position_bias"]
    assert (bias["source"], bias["low"] < 0.65 < bias["high"]) == ("score", True)


def test_publishing_a_policy_that_no_worker_serves_says_so(log, settings, monkeypatch):
    ModelRegistry(RedisStore(settings)).register_definition(HOTELS)
    monkeypatch.setattr(train, "train_model", lambda definition, *_, **__: make_fixed_model(0.5, definition=definition))
    flags = "--publish", "--redis", settings.redis, "--prefix", settings.prefix
    monkeypatch.setenv("JUGGLER_STATE_DIR", str(settings.state_dir))
    assert "nothing serves it" in run_command("train", "hotels", log, "--policy", "III", *flags).stderr
    assert "nothing serves it" not in run_command("train", "hotels", log, *flags).stderr


def test_invalid_arguments_get_one_message(log, tmp_path):
    original_bytes = log.read_bytes()
    for arguments, message in [
        (("train", "hotels", log, "--policy", "X"), "the choices are: I, II"),
        (("train", "hotels", log, "--out", log), "would overwrite an input"),
        (("train", "hotels", log, "--out", tmp_path / "no" / "m"), f"{tmp_path / 'no'} does not exist"),
        (("rank", log, log), "is not a Juggler model"),
        (("rank", "hotels", tmp_path / "absent.csv"), "absent.csv"),
    ]:
        result = run_command(*arguments)
        assert (result.exit_code, result.stdout, message in result.stderr) == (1, "", True), result.stderr
    assert log.read_bytes() == original_bytes
