import dataclasses
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from stream_app.cli.options import with_settings
from stream_app.config.settings import Settings, SettingsError, get_variable_name


def test_defaults():
    settings = Settings.load({})
    assert (settings.outcome_wait, settings.retrain_every, settings.max_age) == (1800, 3600, 60)
    assert (settings.journal_bytes, settings.journal_window) == (512_000_000, 14 * 86400)
    assert (str(settings.http), settings.holdback, settings.token) == ("127.0.0.1:6066", 0.05, None)
    assert settings.topics.dead_letters == "juggler.dead-letters"


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("kafka", "kafka://a:1, [::1]:2", "a:1,[::1]:2"),
        ("holdback", "10%", 0.1),
        ("holdback", "0", 0),
        ("outcome_wait", "250ms", 0.25),
        ("outcome_wait", "1.5", 1.5),
        ("journal_bytes", "2 GiB", 2**31),
        ("format", "MsgPack", "msgpack"),
        ("kafka_tls", "No", False),
        ("prefix", "", "juggler"),
        ("redis", "redis://:a%2Cb@one:1,[::1]:2/0", "redis://:a%2Cb@one:1,[::1]:2/0"),
        ("kafka_sasl_extensions", "logicalCluster=lkc-1, pool=p", {"logicalCluster": "lkc-1", "pool": "p"}),
        ("topic_outcomes", "juggler.searches", "juggler.searches"),
        (
            "outcome_topics",
            "shop.clicks=click, orders=booking",
            {"shop.clicks": "click", "orders": "booking"},
        ),
    ],
)
def test_text_is_parsed(name, text, value):
    assert getattr(Settings.load({get_variable_name(name): text}), name) == value


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("holdback", "5", r"JUGGLER_HOLDBACK \(--holdback\): expected a fraction between 0 and 1.*got '5'"),
        ("max_age", "soon", "expected a duration"),
        ("promote", "always", "one of auto, manual"),
        ("http", "6066", "host:port"),
        ("prefix", "a{b}", "a name of letters"),
        ("kafka_ca", "absent.pem", "the path of a file"),
        ("kafka_username", "alice", "Set both"),
        ("topic_ranked", "juggler.searches", "named for two purposes"),
        ("kafka_mechanism", "oauthbearer", "JUGGLER_KAFKA_TOKEN_URL"),
        ("kafka_session_timeout", "0", "at least 1s"),
        ("redis", "redis://one:1,two:port", "hosts separated by commas"),
        ("journal_window", "10m", "longer than JUGGLER_OUTCOME_WAIT"),
    ],
)
def test_invalid_value_error_names_setting(name, text, message):
    with pytest.raises(SettingsError, match=message):
        Settings.load({get_variable_name(name): text})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("redis", "http://:hunter2@host"),
        ("redis", "redis://:hunter2/x@host"),
        ("redis", "redis://:12#hunter2@host"),
        ("schema_registry", "https://alice:hunter2@host"),
        ("kafka", "alice:hunter2@host:9092"),
    ],
)
def test_error_contains_no_secret(name, text):
    with pytest.raises(SettingsError) as error:
        Settings.load({get_variable_name(name): text})
    assert "hunter2" not in str(error.value)


def test_repr_and_address_contain_no_secret():
    redis = "rediss://me:hunter2@host:1/0?ssl_password=hunter2"
    settings = Settings(redis=redis, token="hunter2", kafka_username="me", kafka_password="hunter2")
    assert "hunter2" not in repr(settings)
    assert settings.redis_address == "rediss://host:1/0"


def test_flag_overrides_variable():
    @click.command()
    @with_settings("prefix")
    def command(settings):
        click.echo(f"{settings.prefix} {settings.holdback}")

    variables = {"JUGGLER_PREFIX": "variable", "JUGGLER_HOLDBACK": "0.5"}
    assert CliRunner().invoke(command, ["--prefix", "flag"], env=variables).output == "flag 0.5\n"


def test_docs_list_every_setting_with_its_default():
    rows = (Path(__file__).parents[2] / "docs/settings.md").read_text().splitlines()
    for spec in dataclasses.fields(Settings):
        [row] = [row for row in rows if row.startswith(f"| `{get_variable_name(spec.name)}` ")]
        if spec.metadata["default"] and spec.name != "state_dir":
            assert f"`{spec.metadata['default']}`" in row
