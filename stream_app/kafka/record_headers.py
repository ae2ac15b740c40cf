"""Which Kafka headers of a search its ranking keeps."""

import re
from collections.abc import Sequence
from functools import lru_cache

type Headers = Sequence[tuple[str, bytes | None]]

#: Set by `juggler replay`: the search waits until the worker has read the catalog and outcomes that precede it.
SYNCHRONIZE_HEADER = "juggler-synchronize"

# Headers that give the type, schema or encoding of a record's value, so a consumer would decode a ranking as a search.
_PAYLOAD_HEADER = re.compile(
    r"""
      __(Content|Key)?TypeId__ | spring_json_header_types | spring\.message\.value\.type | json_.*TypeId.*  # Spring
    | ce[_-].+                                               # CloudEvents
    | __value_schema_id | value\.schema\..+                  # Confluent's and Cloudera's registries
    | apicurio\.value\..+
    | content[-_]?(type|encoding|length|md5) | avro\.schema | schema[-_.]?(id|version|name)? | message[-_]?type
    | juggler-synchronize
    """,
    re.VERBOSE | re.IGNORECASE,
)
_TRACE_HEADERS = ("ce_traceparent", "ce_tracestate")


def remove_payload_headers(headers: Headers) -> Headers:
    """Return `headers` without those that describe the record's value. Tracing and correlation headers stay."""
    return [header for header in headers if not _describes_payload(header[0])]


@lru_cache(256)
def _describes_payload(name: str) -> bool:
    return name not in _TRACE_HEADERS and _PAYLOAD_HEADER.fullmatch(name) is not None
