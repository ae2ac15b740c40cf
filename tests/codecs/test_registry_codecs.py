"""Avro, Protobuf and JSON Schema, against Confluent's serializers and a stand-in for the registry's server."""

import datetime
import json
import sys
import uuid
from decimal import Decimal

import fastavro
import numpy as np
import pytest
from click.testing import CliRunner
from confluent_kafka.schema_registry import Schema, SchemaReference
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.confluent.type import decimal_pb2
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from google.protobuf import timestamp_pb2, wrappers_pb2
from google.type import date_pb2
from hypothesis import HealthCheck, given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from stream_app.cli import main
from stream_app.config.definition_loader import load_definition, parse_definition, read_presets
from stream_app.config.settings import Settings, SettingsError
from stream_app.errors import DefinitionError, InvalidMessageError
from stream_app.local.marketplace_simulator import Marketplace
from stream_app.messages.catalog_decoder import CatalogDecoder
from stream_app.messages.codecs import SchemaUnavailableError, get_codec
from stream_app.messages.message_builder import build_outcome_messages, build_search_messages
from stream_app.messages.outcome_decoder import OutcomeDecoder
from stream_app.messages.search_decoder import SearchDecoder
from stream_app.runtime.extras import MissingExtraError
from tests.support.confluent_serializers import (
    bind_topic,
    create_client,
    create_message_class,
    create_search_serializer,
)
from tests.support.http_servers import SchemaRegistryServer, format_basic_auth
from tests.support.services import wait_until

BINARY_FORMATS = ["avro", "protobuf"]
PATHS = '\n[paths]\nitems = "hits.hits"\nid = "_id"\nprice = "_source.price"\nitem_id = "product.id"\n'
SEARCH = {"search_id": "s", "items": [{"id": "a", "score": 0.0}, {"id": "b", "score": 2.5}]}


def create_codec(registry, format_name, **options):
    """Return a codec with an empty cache."""
    config = Settings(schema_registry=registry.url, **options).schema_registry_config
    return type(get_codec(format_name))(config)


@pytest.mark.parametrize("paths", ["", PATHS], ids=["plain", "paths"])
@pytest.mark.parametrize("format_name", [*BINARY_FORMATS, "json"])
def test_searches_and_outcomes_decode_as_their_plain_json_does(registry, format_name, paths):
    definition, log = parse_definition(read_presets()["hotels"] + paths), Marketplace(0).generate_log(20)
    codec = create_codec(registry, format_name)
    searches = list(build_search_messages(definition, log.batch, to_encode=True))
    values = map(codec.create_encoder(definition, "search", "searches"), searches)
    batch = SearchDecoder(definition, codec).decode(values).batch
    assert (batch.search_ids, batch.user_ids) == (log.batch.search_ids, log.batch.user_ids)
    for name in ("items", "context", "offsets", "item_ids"):
        np.testing.assert_array_equal(getattr(batch, name), getattr(log.batch, name))

    outcomes = [*build_outcome_messages(definition, log), {"search_id": 7, "shown": ["a", None, "b"], "offset": 3}]
    values = list(map(codec.create_encoder(definition, "outcome", "outcomes"), outcomes))
    expected = OutcomeDecoder(definition).read_records([json.dumps(outcome).encode() for outcome in outcomes])
    assert list(OutcomeDecoder(definition, codec).read_records(values)) == list(expected)


@pytest.mark.parametrize("format_name", BINARY_FORMATS)
def test_catalog_items_and_bare_ids_survive_round_trip(registry, format_name):
    text = read_presets()["hotels"].replace("[items]\n", '[items]\ntags = "categories"\n')
    definition = parse_definition(text + '\n[catalog]\nfields = ["price", "tags"]\n')
    codec = create_codec(registry, format_name)
    encode = codec.create_encoder(definition, "catalog", "catalog")
    values = [encode({"id": 1, "price": 0.0, "tags": ["x", "y"]}), encode({"id": "b", "deleted": True})]
    update = CatalogDecoder(definition, codec).decode(values).update
    assert (update.item_ids, update.deleted_ids, update.items.tolist()) == (["1"], ["b"], [[0], [2]])
    value = codec.create_encoder(definition, "search", "searches")({"search_id": "s", "items": ["a", 2]})
    assert SearchDecoder(definition, codec).decode([value]).batch.item_ids.tolist() == ["a", "2"]


def test_avro_logical_types_and_references_arrive_as_json_values(registry):
    client = create_client(registry)
    money = {"type": "record", "name": "shop.Money", "fields": [
        {"name": "amount", "type": {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}},
    ]}  # fmt: skip
    client.register_schema("money", Schema(json.dumps(money), "AVRO"))
    search = {"type": "record", "name": "shop.Search", "fields": [
        {"name": "id", "type": {"type": "string", "logicalType": "uuid"}},
        {"name": "time", "type": {"type": "long", "logicalType": "timestamp-millis"}},
        {"name": "day", "type": {"type": "int", "logicalType": "date"}},
        {"name": "price", "type": ["null", "shop.Money"]},
    ]}  # fmt: skip
    schema = Schema(json.dumps(search), "AVRO", [SchemaReference("shop.Money", "money", 1)])
    time = datetime.datetime(2027, 1, 2, 3, tzinfo=datetime.UTC)
    message = {"id": uuid.UUID(int=1), "time": time, "day": time.date(), "price": {"amount": Decimal("12.50")}}
    value = bind_topic(AvroSerializer(client, schema), "searches")(message)
    assert create_codec(registry, "avro").create_decoder()(value) == {
        "id": str(uuid.UUID(int=1)),
        "time": "2027-01-02T03:00:00Z",
        "day": "2027-01-02",
        "price": {"amount": 12.5},
    }


def test_deeply_nested_avro_is_refused_without_overflowing_stack(registry):
    schema = {"type": "record", "name": "Node", "fields": [{"name": "parent", "type": ["null", "Node"]}]}
    prefix = b"\0" + create_client(registry).register_schema("nodes", Schema(json.dumps(schema), "AVRO")).to_bytes(4)
    decode = create_codec(registry, "avro").create_decoder()
    assert decode(prefix + b"\2\0") == {"parent": {"parent": None}}
    with pytest.raises(InvalidMessageError, match="depth limit"):
        decode(prefix + b"\2" * 1_000_000 + b"\0")


def test_protobuf_defaults_enums_maps_imports_and_nested_types_arrive_as_json_values(registry):
    common = """name: "common.proto" package: "common" syntax: "proto3"
        enum_type {name: "Device" value {name: "DESKTOP" number: 0} value {name: "PHONE" number: 1}}"""
    file = """name: "shop.proto" package: "shop" syntax: "proto3"
        dependency: ["common.proto", "google/protobuf/timestamp.proto", "google/protobuf/wrappers.proto"]
        dependency: ["google/type/date.proto", "confluent/type/decimal.proto"]
        message_type {name: "Unused"}
        message_type {name: "Events" nested_type {name: "Search"
            nested_type {name: "ScoresEntry" options {map_entry: true}
                field {name: "key" number: 1 type: TYPE_STRING} field {name: "value" number: 2 type: TYPE_DOUBLE}}
            field {name: "id" number: 1 type: TYPE_INT64}
            field {name: "discount" number: 2 type: TYPE_DOUBLE}
            field {name: "user_id" number: 3 type: TYPE_STRING}
            field {name: "device" number: 4 type_name: ".common.Device"}
            field {name: "time" number: 5 type_name: ".google.protobuf.Timestamp"}
            field {name: "rating" number: 6 type_name: ".google.protobuf.DoubleValue"}
            field {name: "stars" number: 7 type_name: ".google.protobuf.DoubleValue"}
            field {name: "scores" number: 8 label: LABEL_REPEATED type_name: ".shop.Events.Search.ScoresEntry"}
            field {name: "day" number: 10 type_name: ".google.type.Date"}
            field {name: "price" number: 11 type_name: ".confluent.type.Decimal"}
            field {name: "shown" number: 9 label: LABEL_REPEATED type: TYPE_STRING}}}"""
    message_class = create_message_class(
        file, "shop.Events.Search", common, timestamp_pb2, wrappers_pb2, date_pb2, decimal_pb2
    )
    message = message_class(
        id=2**60,
        time={"seconds": 86400},
        stars={"value": 0},
        scores={"a": 1.5},
        day={"year": 2027, "month": 1, "day": 2},
        price={"value": (1250).to_bytes(2), "scale": 2},
    )
    value = bind_topic(ProtobufSerializer(message_class, create_client(registry)), "searches")(message)
    assert create_codec(registry, "protobuf").create_decoder()(value) == {
        "id": 2**60,
        "discount": 0,
        "device": "DESKTOP",
        "time": "1970-01-02T00:00:00Z",
        "stars": 0,
        "day": "2027-01-02",
        "price": 12.5,
        "scores": {"a": 1.5},
    }


@pytest.mark.parametrize("format_name", BINARY_FORMATS)
def test_known_schema_outlasts_outage_and_unknown_one_waits(registry, format_name):
    codec = create_codec(registry, format_name)
    known, unknown = (
        create_search_serializer(registry, format_name, "searches", fields)(SEARCH)
        for fields in (["score"], ["score", "added"])
    )
    decode = codec.create_decoder()
    assert decode(known) == SEARCH
    registry.is_down = True
    with pytest.raises(SchemaUnavailableError, match=registry.url):
        decode(unknown)
    assert (codec.count_ready([known, b"{}", None]), codec.count_ready([known, unknown, known])) == (None, 1)
    assert decode(known) == SEARCH
    registry.is_down = False
    wait_until(lambda: codec.count_ready([unknown]) is None)
    assert decode(unknown)["items"][1] == {"id": "b", "score": 2.5, "added": 0}


@pytest.mark.parametrize("format_name", BINARY_FORMATS)
def test_invalid_value_gives_its_cause(registry, format_name):
    [other_format] = set(BINARY_FORMATS) - {format_name}
    decode = create_codec(registry, format_name).create_decoder()
    valid, foreign = (
        create_search_serializer(registry, name, name, ["score"])(SEARCH) for name in (format_name, other_format)
    )
    for value, expected in [
        (b'{"search_id": 1}', "looks like json"),
        (b"\0\0\0\0\x63abc", "no schema with the id 99"),
        (foreign, f"the {other_format.upper()} schema"),
        (valid[:-3], "of the schema 1"),
    ]:
        with pytest.raises(InvalidMessageError, match=expected):
            decode(value)

    @given(st.integers(5, len(valid)), st.binary(max_size=20))
    @hypothesis_settings(suppress_health_check=list(HealthCheck))
    def check_corrupted_value(cut, noise):
        decoded = SearchDecoder(definition, codec).decode([valid[:cut] + noise + valid[cut:], valid])
        assert len(decoded.accepted_indices) + len(decoded.rejected) == 2
        assert 1 in decoded.accepted_indices

    definition, codec = load_definition("hotels"), create_codec(registry, format_name)
    check_corrupted_value()


def test_credentials_are_sent_and_read_only_account_uses_registered_schema():
    definition, login = load_definition("hotels"), {"schema_registry_username": "key"}
    with SchemaRegistryServer(format_basic_auth("key", "hunter2")) as registry:
        with pytest.raises(SchemaUnavailableError, match="JUGGLER_SCHEMA_REGISTRY_USERNAME") as raised:
            create_codec(registry, "avro", **login, schema_registry_password="hunter2-wrong").check_registry()
        assert "hunter2" not in str(raised.value)
        values = set()
        for registry.is_read_only in (False, True):
            codec = create_codec(registry, "avro", **login, schema_registry_password="hunter2")
            values.add(codec.create_encoder(definition, "search", "searches")({"search_id": "s", "items": []}))
        assert len(values) == 1
        with pytest.raises(SchemaUnavailableError, match=r"other-value.*denied"):
            codec.create_encoder(definition, "search", "other")({})
        assert codec.count_ready([b"any"]) == 0


def test_missing_registry_extra_or_valid_field_name_is_reported(registry, monkeypatch):
    with pytest.raises(SettingsError, match="JUGGLER_SCHEMA_REGISTRY"):
        get_codec("avro").create_decoder()
    with pytest.raises(DefinitionError, match="@time"):
        get_codec("avro").format_schema(
            parse_definition(read_presets()["hotels"] + '[paths]\ntimestamp = "@time"'), None
        )
    monkeypatch.setitem(sys.modules, "fastavro", None)
    with pytest.raises(MissingExtraError, match=r"pip install '\.\[avro\]'"):
        create_codec(registry, "avro").create_decoder()


def test_command_prints_avro_and_protobuf_schemas():
    records = json.loads(CliRunner().invoke(main, ["schema", "hotels", "--format", "avro"]).stdout)
    assert [record["name"] for record in fastavro.parse_schema(records)] == [
        "juggler.Search",
        "juggler.Outcome",
        "juggler.Ranking",
    ]
    text = (
        CliRunner()
        .invoke(main, ["schema", "hotels", "--message", "ranking"], env={"JUGGLER_FORMAT": "protobuf"})
        .stdout
    )
    for line in ("package juggler;", "repeated string items = 2;", "map<string, double> weights = 4;"):
        assert line in text
