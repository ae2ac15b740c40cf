"""Confluent's own serializers and deserializers, with schemas of a producer's own for a plain search."""

import json
from base64 import b64decode

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONDeserializer, JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer, ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory, text_format


def create_client(registry):
    return SchemaRegistryClient({"url": registry.url})


def bind_topic(serializer, topic):
    return lambda message: serializer(message, SerializationContext(topic, MessageField.VALUE))


def create_message_class(file, name, *dependencies):
    """`file` and `dependencies` are FileDescriptorProtos in text format, or generated modules."""
    pool = descriptor_pool.DescriptorPool()
    for source in (*dependencies, file):
        if isinstance(source, str):
            pool.Add(text_format.Parse(source, descriptor_pb2.FileDescriptorProto()))
        else:
            pool.AddSerializedFile(source.DESCRIPTOR.serialized_pb)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def create_search_serializer(registry, format_name, topic, item_fields):
    """Return the function that serializes a search whose items have an `id` and the numbers `item_fields`."""
    client = create_client(registry)
    if format_name == "json":
        item = {"type": "object", "properties": {name: {"type": "number"} for name in item_fields}}
        schema = {"title": "Search", "type": "object", "properties": {"items": {"type": "array", "items": item}}}
        return bind_topic(JSONSerializer(json.dumps(schema), client), topic)
    if format_name == "avro":
        fields = [{"name": name, "type": "double", "default": 0} for name in item_fields]
        item = {"type": "record", "name": "Item", "fields": [*fields, {"name": "id", "type": "string"}]}
        fields = [{"name": "items", "type": {"type": "array", "items": item}}, {"name": "search_id", "type": "string"}]
        schema = {"type": "record", "name": "shop.Search", "fields": fields}
        return bind_topic(AvroSerializer(client, json.dumps(schema)), topic)
    fields = [f'field {{name: "{name}" number: {n} type: TYPE_DOUBLE}}' for n, name in enumerate(item_fields, 2)]
    file = f"""name: "shop.proto" package: "shop" syntax: "proto3"
        message_type {{name: "Item" field {{name: "id" number: 1 type: TYPE_STRING}} {" ".join(fields)}}}
        message_type {{name: "Search" field {{name: "search_id" number: 1 type: TYPE_STRING}}
            field {{name: "items" number: 2 label: LABEL_REPEATED type_name: ".shop.Item"}}}}"""
    message_class = create_message_class(file, "shop.Search")
    serialize = bind_topic(ProtobufSerializer(message_class, client), topic)
    return lambda search: serialize(message_class(**search))


def create_ranking_deserializer(registry, format_name, topic):
    """Return the function that reads a ranking as a dict, with the schema that is registered for `topic`."""
    client = create_client(registry)
    if format_name == "json":
        return bind_topic(JSONDeserializer(None, schema_registry_client=client), topic)
    if format_name == "avro":
        return bind_topic(AvroDeserializer(client), topic)
    schema_text = client.get_latest_version(f"{topic}-value").schema.schema_str
    file = descriptor_pb2.FileDescriptorProto.FromString(b64decode(schema_text))
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    message_class = message_factory.GetMessageClass(pool.FindMessageTypeByName("juggler.Ranking"))
    deserialize = bind_topic(ProtobufDeserializer(message_class, schema_registry_client=client), topic)
    absent = dict.fromkeys(message_class.DESCRIPTOR.fields_by_name)
    options = {"preserving_proto_field_name": True, "always_print_fields_with_no_presence": True}
    return lambda value: absent | json_format.MessageToDict(deserialize(value), **options)
