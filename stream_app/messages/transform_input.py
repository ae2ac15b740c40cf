"""Snowplow's enriched events, which are lines of tab-separated values, as JSON that a transform can read."""

import re

import msgspec

ENRICHED_EVENT_START = re.compile(rb"(?:[^\t\n]*\t){3}\d{4}-\d\d-\d\d [^\t\n]*\t(?:[^\t\n]*\t){2}[-0-9a-fA-F]{36}\t")
"""The fields of an enriched event up to its `event_id`."""

_FIELD_COUNT = 131
_FIELD_NAMES = {  # by the index of the first; the others describe the browser, the campaign and legacy transactions
    0: "app_id platform etl_tstamp collector_tstamp dvce_created_tstamp event event_id",
    12: "user_id",
    15: "domain_userid domain_sessionidx network_userid geo_country geo_region geo_city",
    29: "page_url page_title page_referrer",
    52: "contexts se_category se_action se_label se_property se_value unstruct_event",
    122: "derived_contexts domain_sessionid derived_tstamp event_vendor event_name",
}
_FIELDS = [field for start, names in _FIELD_NAMES.items() for field in enumerate(names.split(), start)]


def convert_enriched_event(line: bytes) -> bytes | None:
    """Return the fields of the enriched event `line` that are not empty as a JSON object, or None if it is none."""
    if line.count(b"\t") != _FIELD_COUNT - 1 or not ENRICHED_EVENT_START.match(line):
        return None
    values = line.decode(errors="replace").split("\t")
    return msgspec.json.encode({name: values[index] for index, name in _FIELDS if values[index]})
