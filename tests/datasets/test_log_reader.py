import bz2
import gzip
import json
import logging
import random
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream_app.config.definition_loader import parse_definition
from stream_app.datasets import log_builder, tables
from stream_app.datasets.files import LogError
from stream_app.datasets.log_reader import inspect_log, read_log
from stream_app.datasets.log_writer import write_log

TOML = """
context = { city = "category", day = "date" }
items = { price = "number", tag = "category" }
outcomes = { click = 1, buy = 5 }
adjustments.engine = { kind = "position" }
policies.all.improve = ["ndcg"]
"""
DEFINITION = parse_definition(TOML)
HEADER = "search_id,timestamp,city,day,item_id,price,tag,position,click,buy"
ROWS = [
    "b,2027-01-02T10:00:00Z,Zürich,2027-02-01,7,1200.5,true,2,1,0",
    "b,2027-01-02T10:00:00Z,Zürich,2027-02-01,007,14.25,5,1,0,0",
    "a,2027-01-03T10:00:00Z,Oslo,,=1+1,,,1,1,1",
    "a,2027-01-03T10:00:00Z,Oslo,,NA,0,x,4,0,0",
]
CLEAN = "\n".join([HEADER, *ROWS]) + "\n"
MESSAGES = [
    {"search_id": "a", "item_id": "=1+1", "type": "click"},
    {"search_id": "a", "shown": ["NA"], "offset": 3},
    {
        "search_id": "a",
        "timestamp": 1798970400,
        "context": {"city": "Oslo"},
        "items": [{"id": "=1+1", "price": None}, {"id": "NA", "price": 0, "tag": "x"}],
    },
    {
        "search_id": "b",
        "timestamp": "2027-01-02T11:00:00+01:00",
        "context": {"city": "Zürich", "day": "2027-02-01"},
        "items": [{"id": "007", "price": "14.25", "tag": 5.0}, {"id": 7, "price": 1200.5, "tag": True}],
    },
    {"search_id": "a", "shown": ["=1+1", None]},
    {"search_id": "b", "item_id": 7, "type": "click"},
    {"search_id": "b", "item_id": "7", "type": "click"},
    {"search_id": "a", "item_id": "=1+1", "type": "buy"},
]


def format_lines(messages):
    return "".join(json.dumps(message) + "\n" for message in messages)


@pytest.fixture
def save_file(tmp_path):
    def save_file(content, name="log.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save_file


def assert_logs_equal(log, other):
    for name in ("search_ids", "user_ids", "timestamps", "context", "offsets", "item_ids", "items"):
        np.testing.assert_array_equal(getattr(log.batch, name), getattr(other.batch, name), name)
    np.testing.assert_array_equal(log.positions, other.positions)
    np.testing.assert_array_equal(log.outcomes, other.outcomes)


def assert_equals_clean_log(log):
    assert_logs_equal(log, read_log(DEFINITION, MESSAGES))


def test_table_gives_searches_oldest_first_with_items_in_position_order(save_file):
    log = read_log(DEFINITION, save_file(CLEAN))
    assert log.batch.search_ids == ["b", "a"]
    assert log.batch.item_ids.tolist() == ["007", "7", "=1+1", "NA"]
    assert log.batch.timestamps.tolist() == [datetime(2027, 1, day, 10, tzinfo=UTC).timestamp() for day in (2, 3)]
    assert [log.batch.labels[code] for code in log.batch.context[0]] == ["Zürich", "Oslo"]
    np.testing.assert_array_equal(log.batch.items[0], [14.25, 1200.5, np.nan, 0])
    assert log.positions.tolist() == [1, 2, 1, 4]
    assert log.outcomes.tolist() == [[False, True, True, False], [False, False, True, False]]


CSV_VARIANTS = {
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": CLEAN.replace("1200.5", '"1200,5"').replace("14.25", '"14,25"'),
    "spaces after commas": CLEAN.replace(",", ", "),
    "blank rows": "\n" + CLEAN.replace("\na", "\n\n  \n,,,,,,,,,\na") + "\n\n",
    "two files joined": CLEAN.replace("\na", f"\n{HEADER}\na", 1),
    "a title": "Searches, January\n\n" + CLEAN,
    "a spreadsheet's title": "Searches,,,,,,,,,\n,,,,,,,,,\n" + CLEAN,
    "an index column": f",{HEADER}\n" + "".join(f"{i},{row}\n" for i, row in enumerate(ROWS)),
    "headers as words": CLEAN.replace(HEADER, HEADER.replace("_", " ").title().replace(",", " ,")),
    "NULL": CLEAN.replace(",,,1", ",NULL,NULL,1").replace(",,", ",NULL,"),
    "NA": CLEAN.replace(",,,1", ",NA,NA,1").replace(",,", ",NA,"),
    "infinity": CLEAN.replace(",,,1", ",inf,,1"),
    "other spellings": CLEAN.replace("true", "TRUE").replace(",5,", ",5.0,").replace("1200.5", " 1.2005e3"),
    "outcomes as words": CLEAN.replace("1,1,1", "1,True,yes").replace("4,0,0", "4,f,"),
    "epoch milliseconds": CLEAN.replace("2027-01-03T10:00:00Z", "1798970400000"),
    "pandas's NA": CLEAN.replace(",,,1", ",<NA>,<NA>,1").replace(",,", ",<NA>,"),
    "every cell quoted": '"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1],
    "a value of two lines": CLEAN.replace("\n", ",note\n").replace("1,1,note", '1,1,"two\nlines"'),
    "backslash N": CLEAN.replace(",,,1", r",\N,\N,1").replace(",,", r",\N,"),
    "thousands separators": CLEAN.replace("1200.5", '"1,200.50"'),
    "continental numbers": CLEAN.replace(",", ";").replace("1200.5", "1.200,50").replace("14.25", "14,25"),
    "year-first slashes": CLEAN.replace("2027-02-01", "2027/02/01"),
    "month names": CLEAN.replace("2027-02-01", "1 Feb 2027"),
    "tabs and many commas": CLEAN.replace(",", "\t").replace("\n", "\ta, b, c, d, e, f, g, h, i, j, k, l, m\n"),
    "a long cell": CLEAN.replace("\n", ",note\n").replace("0,0,note", "0,0," + "x" * 200_000),
    "backslash escapes": CLEAN.replace("\n", ',"24\\""\n').replace('"24\\""', "title", 1),
    "backslash escapes and commas": CLEAN.replace("\n", ',"24\\", black"\n').replace('"24\\", black"', "title", 1),
    "a trailing backslash": CLEAN.replace("\n", ',"C:\\"\n'),
    "context on one row": CLEAN.replace("Oslo", "", 1),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_equals_clean_file(save_file, variant):
    log, report = inspect_log(DEFINITION, save_file(CSV_VARIANTS[variant]))
    assert_equals_clean_log(log)
    assert report.format_summary() == ""


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("log [1].CSV", CLEAN),
        ("part-00000", CLEAN),
        ("000000_0", gzip.compress(format_lines(MESSAGES).encode())),
        ("log.json", json.dumps(MESSAGES)),
        ("log.json", "\ufeff" + json.dumps(MESSAGES, indent=1)),
        ("log.json", "\n".join(json.dumps(message, indent=1) for message in MESSAGES)),
        ("console.txt", "".join(f"key\t{json.dumps(message)}\n" for message in MESSAGES)),
        ("log.csv.gz", gzip.compress(CLEAN.encode())),
        ("log.csv.bz2", bz2.compress(CLEAN.encode())),
        ("log.jsonl", "\ufeff" + format_lines(MESSAGES).replace("\n", "\r\n\n")),
        ("log.ndjson.gz", gzip.compress(format_lines(reversed(MESSAGES)).encode())),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_format_and_compression_are_detected(save_file, name, content):
    assert_equals_clean_log(read_log(DEFINITION, save_file(content, name)))


def test_parquet_types_equal_their_text(tmp_path):
    times = [datetime(2027, 1, day, 10, tzinfo=UTC) for day in (2, 2, 3, 3)]
    columns = {
        "search_id": pa.array(["b", "b", "a", "a"]).dictionary_encode(),
        "timestamp": pa.array(times, pa.timestamp("ns", "Asia/Tokyo")),
        "city": pa.array(["Zürich", "Zürich", "Oslo", "Oslo"], pa.large_string()),
        "day": [date(2027, 2, 1)] * 2 + [None] * 2,
        "item_id": ["7", "007", "=1+1", "NA"],
        "price": [Decimal("1200.5"), Decimal("14.25"), None, Decimal(0)],
        "tag": ["True", "5", None, "x"],
        "position": pa.array([2, 1, 1, 4], pa.float32()),
        "click": [True, False, True, None],
        "buy": pa.array([0, 0, 1, 0], pa.uint8()),
    }
    pq.write_table(pa.table(columns), tmp_path / "log.parquet")
    assert_equals_clean_log(read_log(DEFINITION, tmp_path / "log.parquet"))


@pytest.mark.parametrize("seed", range(4))
def test_row_order_and_file_split_do_not_matter(save_file, seed):
    rows = random.Random(seed).sample(ROWS, len(ROWS))
    first = save_file("\n".join([HEADER, *rows[:seed]]), "1.csv")
    second = save_file("\n".join([HEADER, *rows[seed:]]).replace(",", ";"), "2.csv")
    assert_equals_clean_log(read_log(DEFINITION, [first, second]))


def test_batch_and_chunk_size_do_not_matter(save_file, monkeypatch):
    monkeypatch.setattr(tables, "BATCH_ROWS", 1)
    monkeypatch.setattr(log_builder, "CHUNK_ROWS", 1)
    for variant in (
        "byte-order mark",
        "blank rows",
        "two files joined",
        "mixed line ends",
        "backslash escapes",
        "a value of two lines",
    ):
        log, report = inspect_log(DEFINITION, save_file(CSV_VARIANTS[variant]), max_items=4)
        assert_equals_clean_log(log)
        assert report.format_summary() == ""


def test_outcomes_in_messages_join_searches_in_a_table(save_file):
    table = save_file(CLEAN.replace("1,1,1", "1,0,0"))
    outcomes = save_file(format_lines(message for message in MESSAGES if "type" in message), "outcomes.jsonl")
    assert_equals_clean_log(read_log(DEFINITION, [outcomes, table]))


def test_columns_section_renames_headers(save_file):
    definition = parse_definition(TOML + 'columns = { price = "Cost (€)", day = "arrival", item_id = "sku" }')
    header = HEADER.replace("price", "Cost (€)").replace("day", "arrival").replace("item_id", "sku")
    assert_equals_clean_log(read_log(definition, save_file(CLEAN.replace(HEADER, header))))


@pytest.mark.parametrize(
    ("columns", "cells", "ids", "positions"),
    [
        ("arrival,position", ["2,1", "3,", "1,2"], "bca", [2, 1, 0]),
        ("arrival", ["2", "3", "1"], "bca", [1, 2, 3]),
        ("position", ["", "9", "3"], "bac", [3, 9, 0]),
        ("position", ["1", "0", "2"], "acb", [1, 2, 3]),
        ("position", ["1", "0", "0"], "cab", [1, 0, 0]),
        ("other", ["1", "2", "3"], "abc", [1, 2, 3]),
    ],
)
def test_items_arrive_by_arrival_else_position_else_id(save_file, columns, cells, ids, positions):
    rows = [f"s,Oslo,2027-01-01,{item},1,x,{cell}" for item, cell in zip("cab", cells, strict=True)]
    path = save_file("\n".join([f"search_id,city,day,item_id,price,tag,{columns}", *rows]))
    log, report = inspect_log(DEFINITION, path, outcomes=False)
    assert "".join(log.batch.item_ids) == ids
    assert log.positions.tolist() == positions
    assert report.has_positions == ("position" in columns)


def test_repairs_are_counted_and_logged_once(save_file, caplog):
    damaged = CLEAN.replace(",,=1+1,,", ",soon,=1+1,ask us,").replace("1,1,1", "1,1,0")
    path = save_file(damaged + "a,2027-01-03T10:00:00Z,Oslo,,=1+1,99,y,3,0,1\nTotal,,,,,1214.75,,,2,1\n")
    log, report = inspect_log(DEFINITION, path)
    assert_equals_clean_log(log)
    assert report.counts == {
        ("unreadable", "price"): 1,
        ("unreadable", "day"): 1,
        ("missing", "tag"): 1,
        ("duplicate", "item_id"): 1,
        ("no id", "item_id"): 1,
    }
    assert report.examples["unreadable", "price"] == "ask us"
    with caplog.at_level(logging.WARNING):
        read_log(DEFINITION, path)
    assert ["price (1): unreadable" in message for message in caplog.messages] == [True]


def test_invalid_messages_are_counted_and_skipped(save_file):
    invalid = [
        {"search_id": "c", "items": [{"price": 1}]},
        {"search_id": "b", "item_id": "7"},
        {"search_id": "b", "item_id": "7", "type": "wink"},
        {"search_id": "b", "item_id": "8", "type": "click"},
        {"search_id": "z", "item_id": "7", "type": "click"},
        {"search_id": "b", "items": [{"id": 1, "price": 1, "tag": 1}]},
    ]
    log, report = inspect_log(
        DEFINITION, save_file(format_lines(MESSAGES + invalid).encode() + b'\xff{"sea', "log.jsonl")
    )
    assert_equals_clean_log(log)
    assert {key: count for key, count in report.counts.items() if key[0] not in ("missing", "text")} == {
        ("rejected", "message"): 3,
        ("undeclared", "type"): 1,
        ("unknown", "item_id"): 1,
        ("unknown", "search_id"): 1,
        ("duplicate", "search_id"): 1,
    }
    assert "log.jsonl, line 9: " in report.examples["rejected", "message"]


def test_search_past_item_limit_is_skipped(save_file):
    log, report = inspect_log(DEFINITION, save_file(CLEAN + "".join(f"c,,,,{i},1,x,,0,0\n" for i in range(5001))))
    assert_equals_clean_log(log)
    assert "limit of 5,000" in report.examples["rejected", "search"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CLEAN.replace("price", "prices"), r"no column 'price' \(nearest: 'prices'\).*\[columns\]"),
        ("a.csv", CLEAN.replace("buy", "price"), "2 columns named 'price'"),
        ("a.csv", CLEAN.replace("1200.5", '"1,200"').replace("14.25", "14"), "'price' holds '1,200'"),
        ("a.csv", CSV_VARIANTS["decimal commas"].replace("NA;0", "NA;1.25"), "'price' holds '1.25'"),
        ("a.jsonl", format_lines(MESSAGES).replace("2027-02-01", "01/02/2027"), "'day' holds '01/02/2027'"),
        ("a.csv", CLEAN.replace("5,", "5 EUR,"), "holds '1200.5 EUR'"),
        ("a.csv", CLEAN.replace("2027-02-01", "01/02/2027"), "'day' holds '01/02/2027'; write ISO 8601"),
        ("a.csv", CLEAN.replace("2027-02-01", "46419"), "'day' holds '46419'"),
        ("a.csv", CLEAN.replace(",x,", ",x,y,"), "row 5: 11 cells under a header of 10"),
        ("a.csv", CLEAN.replace("\n", ",noon\n").replace("noon", "arrival", 1), "read as a position in the list"),
        ("a.csv", CLEAN[:-8], "row 5: 7 cells"),
        ("a.csv", CLEAN.encode("latin-1"), "save it as UTF-8"),
        ("a.csv", CLEAN.encode("utf-16"), "save it as UTF-8"),
        ("a.csv", "", "is empty"),
        ("a.csv", "\n".join(ROWS), "has no header row"),
        ("a.csv", HEADER + "\n", "no search found"),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-20], "cannot read"),
        ("a.parquet", CLEAN, "cannot read"),
        ("a.xlsx", b"PK\x03\x04", "Excel"),
        ("a.txt", "2 qid:1 1:0.5 2:0.1\n", "LETOR"),
        ("a.jsonl", '{"query": 1}\n' * 3, r"line 1: .*\[transforms\]"),
        ("a.csv", CLEAN.replace("007", "1.23457E+18"), "lost digits"),
        ("a.csv", CLEAN.replace("Oslo", '"Oslo', 1), "row 4: a quoted value does not end"),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
def test_ambiguous_or_corrupt_file_is_refused_with_cause(save_file, name, content, message):
    with pytest.raises(LogError, match=message):
        read_log(DEFINITION, save_file(content, name))


def test_error_names_absent_file(tmp_path):
    with pytest.raises(LogError, match=r"gone\.csv: No such file"):
        read_log(DEFINITION, tmp_path / "gone.csv")


cells = st.sampled_from(["5", "5.0", "05", "true", "FALSE", " x ", "N/A", "", "1e3", "-0.5", ".5", "nan", "?"])


@settings(max_examples=30)
@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=8))
def test_cell_and_message_value_are_coerced_alike(tmp_path_factory, pairs):
    path = tmp_path_factory.mktemp("cells") / "log.csv"
    rows = [f"s,,,,{i},{price},{tag},{i + 1},0,0" for i, (price, tag) in enumerate(pairs)]
    path.write_text("\n".join([HEADER, *rows]))
    items = [{"id": i, "price": price, "tag": tag} for i, (price, tag) in enumerate(pairs)]
    assert_logs_equal(read_log(DEFINITION, path), read_log(DEFINITION, [{"search_id": "s", "items": items}]))


texts = st.sampled_from(
    [
        "=1+1",
        "a/v",
        "x:y;z",
        "Zürich",
        "<b>",
        "007",
        "7",
        'q"',
        "a,b",
        "l\nf",
        " s",
        "#",
        "NA",
        "NULL",
        "1.0",
        "'=",
        "-5",
        "a|b",
        "[x]",
    ]
)
items = st.fixed_dictionaries({"id": texts, "price": st.none() | st.floats(), "tag": st.none() | texts})
searches = st.fixed_dictionaries(
    {
        "search_id": texts,
        "user_id": st.none() | texts,
        "timestamp": st.none() | st.integers(10**9, 2 * 10**12),
        "context": st.fixed_dictionaries({"city": texts, "day": st.none() | st.just("2027-02-01")}),
        "items": st.lists(items, min_size=1, max_size=4),
    }
)
events = st.fixed_dictionaries({"search_id": texts, "item_id": texts, "type": st.just("buy")})
pages = st.fixed_dictionaries({"search_id": texts, "shown": st.lists(st.none() | texts)})


@pytest.mark.parametrize("name", ["log.csv", "log.tsv.gz", "log.parquet", "log.jsonl.zst"])
@settings(max_examples=20)
@given(st.lists(searches, min_size=1, max_size=5), st.lists(events | pages, max_size=30))
def test_written_log_round_trips(tmp_path_factory, name, searches, events):
    log = read_log(DEFINITION, searches + events)
    path = tmp_path_factory.mktemp("written") / name
    write_log(DEFINITION, log, path, {"arm": ["model"] * len(log)})
    assert_logs_equal(read_log(DEFINITION, path), log)


def test_extra_columns_are_written_and_a_failed_write_leaves_the_old_file(tmp_path):
    log, path = read_log(DEFINITION, MESSAGES), tmp_path / "log.parquet"
    write_log(DEFINITION, log, path, {"model": ["3", None]})
    with pytest.raises((IndexError, ValueError)):
        write_log(DEFINITION, log, path, {"model": ["too few"]})
    assert pq.read_table(path)["model"].to_pylist() == ["3", "3", None, None]
    assert list(tmp_path.iterdir()) == [path]
