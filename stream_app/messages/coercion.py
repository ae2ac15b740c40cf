"""Coercion of raw values to ids, numbers, timestamps and categories, for messages and table cells alike."""

import csv
import hashlib
import math
import re
import unicodedata
from datetime import UTC, datetime
from functools import lru_cache

import msgspec
lazy from dateutil import parser as date_parser

MISSING_WORDS = frozenset({"", "null", "na", "n/a", "#n/a", "nan", "<na>", "\\n", "\\\\n"})
"""Spellings of a missing value, in lower case. As a category, upper-case `NA` is a value: Namibia, North America."""

MAX_EXACT_FLOAT_ID = 2.0**53
LIST_SEPARATOR = "|"

_BOOLEANS = {"true": "1", "false": "0"}
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+(e[-+]?[0-9]+)?|e[-+][0-9]+)")
_FORMATTED_NUMBERS = {
    mark: re.compile(
        rf"([-+]?(?:[1-9]\d{{0,2}}(?:[{other}'’\s]\d{{3}})+|[1-9]\d?(?:{other}\d\d)+{other}\d{{3}}|\d*))"
        rf"(?:{mark}(\d+))?(e[-+]?\d+)?",
        re.IGNORECASE,
    )
    for mark, other in ((r"\.", ","), (",", r"\."))
}
_ASCII_FORMS = {ord("−"): "-", **{code + 0xFEE0: chr(code) for code in b"+,-.0123456789"}}  # and full-width forms
_ACCOUNTING_NEGATIVE = re.compile(r"^\((\d.*)\)$|^(\d.*)-$")
_CURRENCY_SYMBOL = re.compile(r"(?:^|(?<=^[-(]))[$£¥₠-⃀]\s?|\s?[$£¥₠-⃀]$")
_COMPACT_DATE = re.compile(r"(19|20)[0-9]{2}(0[1-9]|1[0-2])[0-3][0-9]")
_FOUR_DIGIT_YEAR = re.compile(r"(?<![\d.])(19|20|21)\d\d(?!\d)|\d\.\d\d?\.\d{4}")
_DOTTED_DATE = re.compile(r"\d\d?\. ?\d\d?\. ?\d{4}")
_NUMPY_ELEMENTS = re.compile(r"(?:(?:'[^']*'|-?\d[-+.e\d]*|True|False|nan)(?: |$))++")
_EPOCH = datetime(1970, 1, 1)
_MAX_EPOCH_SECONDS = 1e11  # the year 5138; a larger count is in a finer unit
_MIN_DATE_SECONDS = 1e6  # a smaller count is days since an unknown epoch
_MAX_FORMATTED_LENGTH = 64


def is_missing(value: object) -> bool:
    """Return whether `value` denotes absence, as opposed to a value that cannot be parsed."""
    if isinstance(value, str):
        return value.strip().lower() in MISSING_WORDS
    return value is None or (isinstance(value, float) and not math.isfinite(value))


def to_id(value: object) -> str:
    """Return `value` as an id: 17, 17.0 and "17" are one id, and "017" is another."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def is_lossy_id(value: object) -> bool:
    """Return whether `value` is a float too large to hold all digits of an integer id."""
    return isinstance(value, float) and abs(value) >= MAX_EXACT_FLOAT_ID


def to_number(value: object, decimal_mark: str | None = None) -> float:
    """Return `value` as a finite number, or NaN. True is 1 and false is 0.

    Text may have a currency symbol, thousands separators and a decimal comma, and "(5)" and "5-" are negative.
    `decimal_mark` is "." or "," where it is known. Without it, "1.234" has a decimal point and "1,234" is ambiguous,
    which gives NaN.
    """
    if isinstance(value, str):
        value = value.strip()
        value = _BOOLEANS.get(value.lower(), value)
        if decimal_mark == "," and "." in value:
            return parse_formatted_number(value, ",")
    try:
        number = float(value)  # type: ignore[arg-type]
    except TypeError, OverflowError:
        return math.nan
    except ValueError:
        if not isinstance(value, str):
            return math.nan
        if decimal_mark:
            return parse_formatted_number(value, decimal_mark)
        with_point, with_comma = parse_formatted_number(value, "."), parse_formatted_number(value, ",")
        if math.isnan(with_point):
            return with_comma
        return with_point if math.isnan(with_comma) or not {",", "，"} & {*value} else math.nan
    return number if math.isfinite(number) else math.nan


def parse_formatted_number(text: str, decimal_mark: str) -> float:
    """Return the number that `text` denotes under `decimal_mark` ("." or ","), or NaN."""
    if len(text) > _MAX_FORMATTED_LENGTH:
        return math.nan
    text = _ACCOUNTING_NEGATIVE.sub(r"-\1\2", _CURRENCY_SYMBOL.sub("", text.translate(_ASCII_FORMS), 1))
    match = _FORMATTED_NUMBERS["," if decimal_mark == "," else r"\."].fullmatch(text)
    if not match or not (match[1].strip("+-") or match[2]):
        return math.nan
    number = float(f"{re.sub(r'[^-\d]', '', match[1])}.{match[2] or 0}{match[3] or ''}")
    return number if math.isfinite(number) else math.nan


def to_timestamp(value: object, day_first: bool | None = None) -> float:
    """Return `value` in epoch seconds, or NaN. A time without an offset is in UTC.

    Accepts ISO 8601, epoch seconds or a finer unit, an array [year, month, day, ...], and other formats with a
    four-digit year. "01/02/2027" is ambiguous, and gives NaN unless `day_first` is given.
    """
    if isinstance(value, str) and value[4:5] == "-":
        try:  # noqa: SIM105 - `suppress` would double the cost of an ISO date
            value = datetime.fromisoformat(value)
        except ValueError:
            pass
    if isinstance(value, datetime):
        return value.timestamp() if value.tzinfo else (value - _EPOCH).total_seconds()
    if isinstance(value, list | tuple):
        return _convert_date_array(value)
    if isinstance(value, dict):
        return math.nan
    text = to_id(value).strip()
    try:
        count = float(text)
    except ValueError:
        count = None
    if count is None or _COMPACT_DATE.fullmatch(text):
        return _parse_date_text(text, day_first) if len(text) <= _MAX_FORMATTED_LENGTH else math.nan
    return next((count / unit for unit in (1, 1e3, 1e6, 1e9) if abs(count / unit) < _MAX_EPOCH_SECONDS), math.nan)


def to_date(value: object, day_first: bool | None = None) -> float:
    """As `to_timestamp`, for a field of kind `date`: a small count, such as 20850 days, gives NaN."""
    seconds = to_timestamp(value, day_first)
    return math.nan if abs(seconds) < _MIN_DATE_SECONDS and not math.isnan(to_number(value)) else seconds


def _convert_date_array(parts: list[int] | tuple[int, ...]) -> float:
    """Convert [year, month, day, hour, minute, second, nanosecond], as Jackson writes it."""
    try:
        nanoseconds = parts[6] if len(parts) == 7 else 0
        return datetime(*parts[:6], tzinfo=UTC).timestamp() + nanoseconds / 1e9  # type: ignore[misc]
    except TypeError, ValueError, OverflowError:
        return math.nan


@lru_cache(4096)
def _parse_date_text(text: str, day_first: bool | None) -> float:
    try:
        return to_timestamp(datetime.fromisoformat(text.upper().removesuffix(" UTC")))
    except ValueError, OverflowError:
        if not _FOUR_DIGIT_YEAR.search(text):
            return math.nan
    if text[:4].isdigit() or _DOTTED_DATE.match(text):
        day_first = not text[:4].isdigit()
    try:
        # The two parses differ if the order of day and month is ambiguous, or if a default fills in an absent part.
        first, second = (
            date_parser.parse(
                text, default=default, dayfirst=order if day_first is None else day_first, tzinfos=_get_utc_offset
            )
            for default, order in ((datetime(2000, 1, 1), False), (datetime(2004, 3, 2), True))
        )
        return to_timestamp(first) if first == second else math.nan
    except ValueError, ArithmeticError:
        return math.nan


def _get_utc_offset(zone_name: str | None, offset: int | None) -> int:
    """Reject zone abbreviations such as CST, which name several zones."""
    if zone_name and offset is None:
        raise ValueError(zone_name)
    return offset or 0


def normalize_category(value: object) -> str | None:
    """Return the canonical text of the category `value`, or None if it is missing or not a scalar.

    5, 5.0 and "5" are one category. So are true, "TRUE" and 1, and texts that differ only in whitespace.
    """
    if not isinstance(value, str | int | float) or (is_missing(value) and str(value).strip() != "NA"):
        return None
    text = " ".join(unicodedata.normalize("NFC", to_id(value)).split())
    lower = text.lower()
    return to_id(float(text)) if _DECIMAL.fullmatch(lower) else _BOOLEANS.get(lower, text)


def encode_category(value: object) -> float:
    """Return the code of the category `value`, which is equal in every process, or NaN. False is 0 and true is 1."""
    text = normalize_category(value)
    return math.nan if text is None else hash_category(text)


def hash_category(text: str) -> float:
    """Return the code of `text`, a result of `normalize_category`."""
    if text in ("0", "1"):
        return float(text)
    digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=7).digest()
    return float(int.from_bytes(digest) >> 4)  # 52 bits, which a float holds exactly


def to_list(value: object) -> list[object] | None:
    """Return the elements of `value`, or None if it is missing or an object.

    Text is split at "|", unless it is an array literal of JSON, Python, numpy or SQL. Another scalar is its only
    element.
    """
    if isinstance(value, list | tuple):
        return list(value)
    if normalize_category(value) is None:
        return None
    if not isinstance(value, str):
        return [value]
    text = value.strip()
    if text[0] + text[-1] not in ("[]", "{}"):
        return list(text.replace("\x02", LIST_SEPARATOR).split(LIST_SEPARATOR))  # Hive's separator
    try:
        return list(msgspec.json.decode(text, type=list[str | int | float | bool | None]))
    except ValueError:
        quote = "'" if text[1] == "'" or ", '" in text else '"'
    text = " ".join(text[1:-1].split())
    delimiter = " " if _NUMPY_ELEMENTS.fullmatch(text) else ","
    try:
        return list(next(csv.reader([text], delimiter=delimiter, quotechar=quote, skipinitialspace=True), []))
    except csv.Error:
        return None
