"""A minimal definition, searches for it, and lookups of their results by record key."""

from pathlib import Path

from tests.support.services import read_topic, wait_until

DEFINITION = Path(__file__).with_name("plain.toml")


def make_search(search_id="s", *items, **other_keys):
    items = items or [{"id": "low", "score": 1}, {"id": "high", "score": 2}]
    return {"search_id": search_id, "items": list(items), **other_keys}


def read_records_by_key(settings, topic, key):
    return [record for record in read_topic(settings, topic) if record.key() == key.encode()]


def wait_for_record(settings, topic, key):
    """Return the only record of `topic` with `key`."""
    [record] = wait_until(lambda: read_records_by_key(settings, topic, key))
    return record
