"""The values and rows that reading a log had to repair or skip."""

import re
from collections import Counter
from dataclasses import dataclass, field

from stream_app.datasets.files import LogError

REPAIR_DESCRIPTIONS = {
    "missing": "empty, read as missing",
    "empty": "has no value at all; check its column, path or transform",
    "text": "a number in quotes, read as the number",
    "unreadable": "unreadable, read as missing",
    "ambiguous": "NA, read as missing and not as a category",
    "lossy": "a float id past 2^53, or a list past the limit; digits or entries are lost",
    "flattened": "a count or grade above 1, read as 1",
    "duplicate": "repeated, the first one with content is kept",
    "conflict": "differs between the rows of a search, one value is kept",
    "from zero": "counted from 0, read as counted from 1",
    "zero": "0 where positions count from 1, read as not shown",
    "no id": "absent from a row, which was skipped",
    "rejected": "unusable, skipped",
    "unknown": "not in the log, the outcome was skipped",
    "unattributed": "no search of that user showed the item within attribution_days, the outcome was skipped",
    "undeclared": "not in [outcomes], the outcome was skipped",
    "not in catalog": "not in the catalog, its fields are missing",
    "matched": "read from a column with another name",
}
FORMAT_ADVICE = {
    "number": "write plain numbers such as -1234.5, with one decimal mark in a file and no units",
    "date": "write ISO 8601, such as 2027-01-31 or 2027-01-31T10:00:00Z, or epoch seconds",
    "outcome": "write 1 or 0",
    "position": "it is read as a position in the list. If it is something else, declare it as a field of another name",
    "category": "write one value, or declare the field as `categories` if it is a list",
    "categories": 'write a list, or "a|b"',
}

NUMERIC_DATE = re.compile(r"\s*(\d\d?)[/-](\d\d?)[/-]\d{4}")
"""A date whose day and month may be in either order."""

_HARMLESS_KINDS = ("missing", "text")
_MIN_UNREADABLE_PHRASES = 10
_BASE64 = re.compile(r"(?:[\w+/]{4})*(?:[\w+/]{2}==|[\w+/]{3}=|[\w+/]{4})")


@dataclass
class RepairReport:
    """Counts by (kind, field), with the kinds of `REPAIR_DESCRIPTIONS`, and the first example of some."""

    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    examples: dict[tuple[str, str], str] = field(default_factory=dict)
    readable_counts: Counter[str] = field(default_factory=Counter)  # by field
    has_positions: bool = False  # if not, items count as shown in arrival order
    search_count: int = 0  # in the whole log; known before its first chunk

    def add(self, kind: str, name: str, count: int = 1, example: object = None) -> None:
        """Count `count` repairs of `kind` in the field `name`."""
        if count > 0:
            self.counts[kind, name] += int(count)
            if example is not None:
                self.examples.setdefault((kind, name), str(example)[:300])

    def require_readable(self, kinds: dict[str, str], source: str) -> None:
        """Raise LogError if most values of one of the fields `kinds` (by name) in `source` are unreadable,
        or a date is ambiguous.

        A few phrases, such as "ask us", are missing values and not a wrong format.
        """
        for name, kind in kinds.items():
            count, example = self.counts["unreadable", name], self.examples.get(("unreadable", name), "")
            is_phrase = kind in ("number", "date") and not re.search(r"[\d=+\[{]", example)
            is_ambiguous = kind == "date" and NUMERIC_DATE.match(example)
            is_majority = count > self.readable_counts[name] and not (is_phrase and count < _MIN_UNREADABLE_PHRASES)
            if is_majority or is_ambiguous:
                advice = FORMAT_ADVICE[kind]
                if kind == "number" and _BASE64.fullmatch(example):
                    advice += ". If this is a base64 decimal of Kafka Connect, set decimal.handling.mode to double"
                elif example.startswith(("[", "{")):
                    advice += ". [paths] or [transforms] can select a nested value"
                total = count + self.readable_counts[name]
                raise LogError(
                    f"{source}: {name!r} holds {example[:60]!r}; {advice}. {count:,} of {total:,} values are unreadable"
                )

    def format_summary(self) -> str:
        """Return one line with every repair that could change a result, or "" if there is none."""
        return "; ".join(
            f"{name} ({count:,}): {REPAIR_DESCRIPTIONS[kind]}"
            for (kind, name), count in self.counts.most_common()
            if kind not in _HARMLESS_KINDS
        )
