"""Every setting: its variable, its flag, its default and its parser."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self
from urllib.parse import urlsplit

import platformdirs

from stream_app.errors import JugglerError

#: The message formats. Each is one module of `messages.codecs`.
FORMATS = ("json", "msgpack", "avro", "protobuf")
SASL_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM")

_SECONDS_PER_UNIT = {"ms": 1e-3, "s": 1, "": 1, "m": 60, "h": 3600, "d": 86400}
_BYTES_PER_UNIT = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9}
_BYTES_PER_UNIT |= {"kib": 2**10, "mib": 2**20, "gib": 2**30}


class SettingsError(JugglerError):
    """A setting has a value that cannot be used."""


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Topics(NamedTuple):
    searches: str
    ranked: str
    outcomes: str
    served: str
    control: str
    dead_letters: str
    catalog: str
    history_items: str


class SchemaRegistryConfig(NamedTuple):
    """How to reach a schema registry. `url` may be several URLs, separated by commas, and holds no credentials."""

    url: str
    username: str | None = None
    password: str | None = None
    ca_file: str | None = None


def _parse_quantity(text: str, units: Mapping[str, float], expected: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([a-z%]*)", text.lower())
    if not match or match[2] not in units:
        raise ValueError(expected)
    return float(match[1]) * units[match[2]]


def parse_duration(text: str) -> float:
    """Return the seconds in `text`. Like every parser here, raises ValueError with what it expected."""
    return _parse_quantity(text, _SECONDS_PER_UNIT, "a duration such as 500ms, 30s, 5m, 1h or 14d")


def _parse_timeout(text: str) -> float:
    if (seconds := parse_duration(text)) < 1:
        raise ValueError("a duration of at least 1s")
    return seconds


def parse_fraction(text: str) -> float:
    """Return the fraction in `text`, which is a number or a percentage."""
    expected = "a fraction between 0 and 1, such as 0.05 or 5%"
    if (value := _parse_quantity(text, {"": 1, "%": 0.01}, expected)) > 1:
        raise ValueError(expected)
    return value


def _parse_size(text: str) -> int:
    return int(_parse_quantity(text, _BYTES_PER_UNIT, "a size such as 512MB or 2GiB"))


def _parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError("a whole number of at least 1")
    return int(text)


def _create_choice_parser(*choices: str) -> Callable[[str], str]:
    def parse_choice(text: str) -> str:
        for choice in choices:
            if choice.lower() == text.lower():
                return choice
        raise ValueError("one of " + ", ".join(choices))

    return parse_choice


def _parse_boolean(text: str) -> bool:
    return _create_choice_parser("true", "false", "1", "0", "yes", "no")(text) in ("true", "1", "yes")


def _parse_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,200}", text):
        raise ValueError("a name of letters, digits, dots, dashes and underscores")
    return text


def _parse_file_path(text: str) -> str:
    if not Path(text).is_file():
        raise ValueError("the path of a file")
    return text


def _parse_address(text: str) -> Address:
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):(\d{1,5})", text.strip())
    if not match or int(match[3]) > 65535:
        raise ValueError("host:port")
    return Address(match[1] or match[2], int(match[3]))


def _parse_brokers(text: str) -> str:
    return ",".join(str(_parse_address(part.strip().removeprefix("kafka://"))) for part in text.split(","))


def split_redis_url(text: str) -> list[str]:
    """Return one URL for each host of `text`, such as `redis://:password@a:6379,b:6379/0`."""
    scheme, authority, suffix = re.split(r"://([^/?#]*)", text, maxsplit=1)
    credentials, separator, hosts = authority.rpartition("@")
    return [f"{scheme}://{credentials}{separator}{host.strip()}{suffix}" for host in hosts.split(",")]


def _parse_redis_url(text: str) -> str:
    expected = "a redis://, rediss:// or unix:// URL, with hosts separated by commas and any password percent-encoded"
    try:
        for url in map(urlsplit, split_redis_url(text)):
            _ = url.port
    except ValueError:
        raise ValueError(expected) from None
    if url.scheme not in ("redis", "rediss", "unix") or "@" in url.path + url.query + url.fragment:
        raise ValueError(expected)
    return text


def _parse_http_urls(text: str) -> str:
    urls = [url.strip() for url in text.split(",")]
    if not all(re.fullmatch(r"https?://[^\s@/]+(/[^\s@]*)?", url) for url in urls):
        raise ValueError("an http:// or https:// URL without credentials")
    return ",".join(urls)


def _parse_typed_topics(text: str) -> dict[str, str]:
    pairs = [part.partition("=") for part in text.split(",")]
    if not all(kind.strip() for _, _, kind in pairs):
        raise ValueError("topic=type pairs, such as shop.clicks=click,shop.orders=booking")
    return {_parse_name(topic.strip()): kind.strip() for topic, _, kind in pairs}


def _parse_sasl_extensions(text: str) -> dict[str, str]:
    matches = [re.fullmatch(r"([A-Za-z]+)=([!-~]+)", pair.strip()) for pair in text.split(",")]
    if not all(matches):
        raise ValueError("name=value pairs, such as logicalCluster=lkc-1,identityPoolId=pool-1")
    return {match[1]: match[2] for match in matches if match}


def _declare_setting(default: str | None, parse: Callable[[str], Any], help: str, *, secret: bool = False) -> Any:
    metadata = {"default": default, "parse": parse, "help": help, "secret": secret}
    return field(default=default and parse(default), repr=not secret, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The field `a_b` is the variable `JUGGLER_A_B` and the flag `--a-b`. Durations are seconds."""

    kafka: str = _declare_setting("127.0.0.1:9092", _parse_brokers, "Kafka brokers, separated by commas.")
    kafka_tls: bool | None = _declare_setting(
        None, _parse_boolean, "Use TLS. On by default with a CA, a certificate or SASL."
    )
    kafka_ca: str | None = _declare_setting(None, _parse_file_path, "PEM file of authorities to trust for Kafka.")
    kafka_cert: str | None = _declare_setting(None, _parse_file_path, "PEM client certificate, for mutual TLS.")
    kafka_key: str | None = _declare_setting(None, _parse_file_path, "PEM key of that certificate.")
    kafka_mechanism: str = _declare_setting("PLAIN", _create_choice_parser(*SASL_MECHANISMS), "SASL mechanism.")
    kafka_username: str | None = _declare_setting(None, str, "SASL user name, or OAuth client id.")
    kafka_password: str | None = _declare_setting(None, str, "SASL password, or OAuth client secret.", secret=True)
    kafka_token_url: str | None = _declare_setting(None, _parse_http_urls, "OAuth token endpoint, for OAUTHBEARER.")
    kafka_token_scope: str | None = _declare_setting(None, str, "OAuth scope to request.")
    kafka_token_file: str | None = _declare_setting(None, _parse_file_path, "File with a token, for OAUTHBEARER.")
    kafka_sasl_extensions: Mapping[str, str] | None = _declare_setting(
        None, _parse_sasl_extensions, "OAUTHBEARER extensions: name=value,name=value."
    )
    kafka_aws_region: str | None = _declare_setting(None, _parse_name, "Region, for AWS_MSK_IAM.")
    kafka_client_id: str = _declare_setting("juggler", _parse_name, "Client id, as quotas and broker logs see it.")
    kafka_rack: str | None = _declare_setting(None, str, "This worker's rack, to fetch from a replica in it.")
    kafka_instance_id: str | None = _declare_setting(None, _parse_name, "Unique worker id, for static membership.")
    kafka_compression: str = _declare_setting(
        "none", _create_choice_parser("none", "gzip", "snappy", "lz4", "zstd"), "Compression of produced batches."
    )
    kafka_request_timeout: float = _declare_setting("20s", _parse_timeout, "Timeout of a request to a broker.")
    kafka_session_timeout: float = _declare_setting(
        "8s", _parse_timeout, "How long an unresponsive worker keeps its partitions."
    )
    redis: str = _declare_setting("redis://127.0.0.1:6379", _parse_redis_url, "Redis URL.", secret=True)
    redis_sentinel: str | None = _declare_setting(
        None, str, "Name of the primary. The hosts of the Redis URL are then Sentinels."
    )
    redis_sentinel_password: str | None = _declare_setting(None, str, "Password of the Sentinels.", secret=True)
    schema_registry: str | None = _declare_setting(None, _parse_http_urls, "Schema registry URL.")
    schema_registry_username: str | None = _declare_setting(None, str, "Its user name or API key.")
    schema_registry_password: str | None = _declare_setting(None, str, "Its password or API secret.", secret=True)
    schema_registry_ca: str | None = _declare_setting(
        None, _parse_file_path, "PEM file of authorities to trust for it."
    )
    prefix: str = _declare_setting("juggler", _parse_name, "Prefix of topics, consumer groups and Redis keys.")
    format: str = _declare_setting("json", _create_choice_parser(*FORMATS), f"Message format: {', '.join(FORMATS)}.")
    start: str = _declare_setting(
        "earliest", _create_choice_parser("earliest", "latest"), "Where a new group starts: earliest or latest."
    )
    topic_searches: str | None = _declare_setting(None, _parse_name, "Replaces PREFIX.searches.")
    topic_ranked: str | None = _declare_setting(None, _parse_name, "Replaces PREFIX.ranked.")
    topic_outcomes: str | None = _declare_setting(None, _parse_name, "Replaces PREFIX.outcomes.")
    topic_served: str | None = _declare_setting(None, _parse_name, "Replaces PREFIX.served.")
    topic_control: str | None = _declare_setting(None, _parse_name, "Replaces PREFIX.control.")
    topic_dead_letters: str | None = _declare_setting(None, _parse_name, "Replaces PREFIX.dead-letters.")
    topic_catalog: str | None = _declare_setting(None, _parse_name, "Replaces PREFIX.catalog.")
    topic_history_items: str | None = _declare_setting(None, _parse_name, "Replaces PREFIX.history-items.")
    outcome_topics: Mapping[str, str] | None = _declare_setting(
        None, _parse_typed_topics, "More topics of outcomes, each of one type: topic=type,topic=type."
    )
    partitions: int = _declare_setting("4", _parse_count, "Partitions of each topic that Juggler creates.")
    replication_factor: int | None = _declare_setting(
        None, _parse_count, "Replicas of each topic that Juggler creates; by default the cluster's."
    )
    http: Address = _declare_setting("127.0.0.1:6066", _parse_address, "Where the worker serves HTTP.")  # noqa: RUF009
    token: str | None = _declare_setting(None, str, "Bearer token that the HTTP API requires.", secret=True)
    holdback: float = _declare_setting("0.05", parse_fraction, "Fraction of users kept on default weights.")
    explore: float = _declare_setting(
        "5%", parse_fraction, "Fraction of re-ranked traffic that is randomized while position bias is unmeasured."
    )
    outcome_wait: float = _declare_setting("30m", parse_duration, "How long a search waits for its outcomes.")
    retrain_every: float = _declare_setting("1h", parse_duration, "Time between retrainings; 0 for no timer.")
    retrain_timeout: float = _declare_setting("30m", parse_duration, "A longer retraining is stopped.")
    promote: Literal["auto", "manual"] = _declare_setting(
        "auto", _create_choice_parser("auto", "manual"), "auto, or manual to wait for `models promote`."
    )
    journal_bytes: int = _declare_setting("512MB", _parse_size, "Most memory that the journal takes in Redis.")
    journal_window: float = _declare_setting("14d", parse_duration, "How far back the journal reaches.")
    max_age: float = _declare_setting("1m", parse_duration, "A search ranked later than this counts as not shown.")
    state_dir: Path = _declare_setting(  # noqa: RUF009
        platformdirs.user_state_dir("juggler"), Path, "Directory that keeps a worker's last model."
    )

    def __post_init__(self) -> None:
        if (self.kafka_username is None) != (self.kafka_password is None):
            raise SettingsError("Set both JUGGLER_KAFKA_USERNAME and JUGGLER_KAFKA_PASSWORD.")
        if self.kafka_mechanism == "OAUTHBEARER" and not (
            self.kafka_token_file or (self.kafka_token_url and self.kafka_username)
        ):
            raise SettingsError(
                "OAUTHBEARER needs JUGGLER_KAFKA_TOKEN_FILE, or JUGGLER_KAFKA_TOKEN_URL with the client id in "
                "JUGGLER_KAFKA_USERNAME and the client secret in JUGGLER_KAFKA_PASSWORD."
            )
        if self.kafka_mechanism != "OAUTHBEARER" and (self.kafka_token_file or self.kafka_token_url):
            raise SettingsError("JUGGLER_KAFKA_TOKEN_URL and _TOKEN_FILE need JUGGLER_KAFKA_MECHANISM=OAUTHBEARER.")
        if (self.schema_registry_username is None) != (self.schema_registry_password is None):
            raise SettingsError("Set both JUGGLER_SCHEMA_REGISTRY_USERNAME and JUGGLER_SCHEMA_REGISTRY_PASSWORD.")
        if self.journal_window <= self.outcome_wait:
            raise SettingsError("JUGGLER_JOURNAL_WINDOW must be longer than JUGGLER_OUTCOME_WAIT.")
        # One topic may hold both searches and outcomes, which [transforms] then tells apart.
        names = [*self.topics, *(self.outcome_topics or ())]
        if self.topics.searches in self.outcome_sources:
            names.remove(self.topics.searches)
        if duplicates := {name for name in names if names.count(name) > 1}:
            raise SettingsError(f"The topic {min(duplicates)} is named for two purposes.")

    @classmethod
    def load(cls, environ: Mapping[str, str] = os.environ, /, **flags: str | None) -> Self:
        """Read each setting from its flag's text, else its variable. Empty text is the default."""
        values = {}
        for spec in dataclasses.fields(cls):
            text = flags.get(spec.name)
            if text := (environ.get(get_variable_name(spec.name), "") if text is None else text).strip():
                try:
                    values[spec.name] = spec.metadata["parse"](text)
                except ValueError as error:
                    actual = "" if spec.metadata["secret"] or "@" in text else f", got {text!r}"
                    source = f"{get_variable_name(spec.name)} ({get_flag_name(spec.name)})"
                    raise SettingsError(f"{source}: expected {error}{actual}.") from None
        return cls(**values)

    @property
    def topics(self) -> Topics:
        names = (getattr(self, f"topic_{role}") or f"{self.prefix}.{role.replace('_', '-')}" for role in Topics._fields)
        return Topics(*names)

    @property
    def outcome_sources(self) -> dict[str, str | None]:
        """Each topic of outcomes with its fixed type, or None where messages carry their own."""
        return {self.topics.outcomes: None, **(self.outcome_topics or {})}

    @property
    def redis_address(self) -> str:
        """The Redis URL without credentials or options, safe to print."""
        urls = [urlsplit(url) for url in split_redis_url(self.redis)]
        return f"{urls[0].scheme}://{','.join(url.netloc.rpartition('@')[2] for url in urls)}{urls[0].path}"

    @property
    def schema_registry_config(self) -> SchemaRegistryConfig | None:
        if not self.schema_registry:
            return None
        return SchemaRegistryConfig(
            self.schema_registry, self.schema_registry_username, self.schema_registry_password, self.schema_registry_ca
        )

    def get_group_id(self, role: str) -> str:
        """Return the consumer group of `role`, which is `rank` or `journal`."""
        return f"{self.prefix}.{role}"


def get_variable_name(name: str) -> str:
    """Return the environment variable of the setting `name`."""
    return f"JUGGLER_{name.upper()}"


def get_flag_name(name: str) -> str:
    """Return the command-line flag of the setting `name`."""
    return f"--{name.replace('_', '-')}"
