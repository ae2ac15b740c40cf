from stream_app.config.definition_loader import parse_definition
from stream_app.messages.catalog_decoder import CatalogDecoder
from stream_app.messages.message_builder import build_catalog_messages

DEFINITION = parse_definition("""
items = { score = "number", price = "number", tags = "categories" }
catalog.fields = ["tags", "price"]
adjustments.engine = { kind = "position" }
policies.all.improve = ["ndcg"]
""")


def test_last_record_of_each_id_wins():
    records = [
        (b"a", b'{"id": "a", "price": 1}'),
        (b"b", None),
        (b"a", None),
        (b"b", b'{"price": "2.5", "tags": ["x", "y"]}'),
        (None, b'{"item_id": 3}'),
        (None, b'{"id": "d", "deleted": true}'),
        (None, b'{"price": 1}'),
        (b"e", b"{"),
        (None, None),
    ]
    keys, values = zip(*records, strict=True)
    update, rejected, repairs = CatalogDecoder(DEFINITION).decode(values, keys)
    messages = build_catalog_messages(DEFINITION, update)
    assert messages == [{"id": "b", "tags": ["x", "y"], "price": 2.5}, {"id": "3", "tags": None, "price": None}]
    assert update.deleted_ids == ["a", "d"]
    assert [index for index, _ in rejected] == [6, 7, 8]
    assert repairs["text", "price"] == 1
    assert build_catalog_messages(DEFINITION, CatalogDecoder(DEFINITION).convert(messages).update) == messages
