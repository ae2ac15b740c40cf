"""Small files in the layouts that warehouses, connectors and data frame libraries produce."""

import json
import math
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stream_app.config.definition_loader import parse_definition
from stream_app.datasets import tables
from stream_app.datasets.files import LogError
from stream_app.datasets.log_reader import inspect_log, read_log
from tests.support.tracker_events import write_records

TOML = """
items = { cost = "number" }
outcomes = { tap = 1 }
adjustments.engine = { kind = "position" }
policies.all.improve = ["ndcg"]
"""
ITEMS = [{"id": "31", "cost": 4.5}, {"id": "32", "cost": 8.75}]
SEARCH = {"search_id": "k", "items": ITEMS}
TAP = {"search_id": "k", "item_id": "32", "type": "tap"}
ROWS = {"search_id": ["k", "k"], "item_id": ["31", "32"], "cost": [4.5, 8.75], "tap": [0, 1]}
HEADER = "search_id,item_id,cost,tap\n"
UNJOINED = "search_id,item_id,position,cost\nk,31,1,4.5\nk,32,2,8.75\n"
ROW_WITH_ITEMS = {"search_id": "k", "items": [item | {"tap": index} for index, item in enumerate(ITEMS)]}
UNWRAP = '"(.payload // .) | (strings | fromjson) // ."'

# By name: the definition's further keys, and the files. Each holds one search, two items and a tap on the second.
LAYOUTS = {
    "backslash N": ("", {"a.csv": HEADER + "k,31,4.5,\\N\nk,32,8.75,1\n"}),
    "float ids": ("", {"a.csv": HEADER + "k,31.0,4.5,0\nk,32.0,8.75,0\n", "b.jsonl": [TAP | {"item_id": 32}]}),
    "decimal ids": ("", {"a.parquet": pa.table(ROWS | {"item_id": [Decimal("31.000"), Decimal("32.000")]})}),
    "dictionaries": (
        "",
        {"a.parquet": pa.table(ROWS | {"item_id": pa.DictionaryArray.from_arrays([2, 0], ["32", "9", "31"])})},
    ),
    "currency symbols": ("", {"a.csv": HEADER + "k,31,$4.50,FALSCH\nk,32,8.75 €,WAHR\n"}),
    "Hive's separators": ("", {"a": "search_id\x01item_ids\x01cost\x01tap\nk\x0131|32\x014.5\x028.75\x010\x021\n"}),
    "numpy's lists": ("", {"a.csv": "search_id,item_ids,cost,tap\nk,['31' '32'],[4.5  8.75],[False  True]\n"}),
    "escaped commas": ("", {"a.csv": "note," + HEADER + "a\\, b\\\nc,k,31,4.5,\\\\N\nd\\\\,k,32,8.75,1\n"}),
    "literal quotes": (
        "",
        {"a.tsv": ("note," + HEADER + '"a,k,31,4.5,\\N\n"b" c,k,32,8.75,1\n\\.\n').replace(",", "\t")},
    ),
    "table of events": (
        "",
        {"a.csv": "search_id,item_id,event,cost\nk,32,tap,\nk,31,impression,4.5\nk,32,impression,8.75\n"},
    ),
    "table of events in JSON": (
        "",
        {"a.jsonl": [TAP, *(TAP | {"type": "shown", "item_id": item["id"], "cost": item["cost"]} for item in ITEMS)]},
    ),
    "JSON rows with a column named type": ("", {"a.json": pa.table(ROWS | {"type": ["new", "used"]}).to_pylist()}),
    "outcome messages": ("", {"a.csv": UNJOINED, "b.jsonl": [TAP]}),
    "outcome flags": ("", {"b.csv": "search_id,item_id,tap\nk,32,1\n", "a.csv": UNJOINED}),
    "outcome types": ("", {"a.csv": UNJOINED, "b.csv": "search_id,item_id,type\nk,32,Tap\nk,31,hover\n"}),
    "list of structs": ("", {"a.parquet": pa.Table.from_pylist([ROW_WITH_ITEMS])}),
    "list of structs in JSON": ("", {"a.jsonl": [ROW_WITH_ITEMS]}),
    "parallel lists": (
        "",
        {"a.parquet": pa.table({name: [column] for name, column in ROWS.items()} | {"search_id": ["k"]})},
    ),
    "parallel lists in CSV": ("", {"a.csv": 'search_id,item_ids,cost,tap\nk,31|32,"[4.5, 8.75]",0|1\n'}),
    "list of tapped ids": (
        'columns.tap = "tapped_ids"',
        {"a.csv": "search_id,items,cost,tapped_ids\nk,31|32,4.5|8.75,32\n"},
    ),
    "struct": ('columns.cost = "cost.net"', {"a.parquet": pa.table(ROWS | {"cost": [{"net": 4.5}, {"net": 8.75}]})}),
    "flat JSON rows": ("", {"a.json": pa.table(ROWS).to_pylist()}),
    "query": (
        "",
        {
            "a.sql": "FROM read_csv('_rows') SELECT * RENAME (price AS cost);",
            "_rows": HEADER.replace("cost", "price") + "k,31,4.5,0\nk,32,8.75,1\n",
        },
    ),
    "empty search first": ("", {"a.jsonl": [SEARCH | {"items": []}, SEARCH, SEARCH | {"items": ["9"]}, TAP]}),
    "list of item ids": ("", {"a.jsonl": [SEARCH, TAP | {"item_id": ["32"]}]}),
    "order with items": ("", {"a.jsonl": [SEARCH | {"type": "tap", "items": ITEMS[1:]}, SEARCH]}),
    "JSON in a string": (
        f"transforms = {{ searches = {UNWRAP}, outcomes = {UNWRAP} }}",
        {"a.jsonl": [{"offset": 0, "payload": json.dumps(SEARCH)}], "b.txt": f"k\t{json.dumps(TAP)}\n"},
    ),
    "change event": (
        "transforms.searches = '.after | values | .items |= fromjson'",
        {"a.jsonl": [{"op": "c", "after": SEARCH | {"items": json.dumps(ITEMS)}}, TAP]},
    ),
    "arrays of one value": (
        """transforms.searches = 'select(.hits) | .items = [.hits[] | {id: ._id, cost: .fields["c.d"][0]}]'""",
        {
            "a.jsonl": [
                {"search_id": "k", "hits": [{"_id": i["id"], "fields": {"c.d": [i["cost"]]}} for i in ITEMS]},
                TAP,
            ]
        },
    ),
}


def write_files(directory, files):
    """Write `files`, and return the paths of those that are parts of the log."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, pa.Table):
            pq.write_table(content, path)
        elif isinstance(content, list):
            write_records(path, content)
        else:
            path.write_text(content)
    return [directory / name for name in files if not name.startswith("_")]


def assert_expected_log(log):
    assert (log.batch.search_ids, log.batch.item_ids.tolist()) == (["k"], ["31", "32"])
    assert (log.batch.items.tolist(), log.positions.tolist()) == ([[4.5, 8.75]], [1, 2])
    assert log.outcomes.tolist() == [[False, True]]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_gives_the_expected_log(tmp_path, layout):
    keys, files = LAYOUTS[layout]
    assert_expected_log(read_log(parse_definition(TOML + keys), write_files(tmp_path, files)))


@pytest.mark.parametrize("create_table", [pa.table, pd.DataFrame, pl.DataFrame])
def test_data_frame_equals_its_file(create_table):
    assert_expected_log(read_log(parse_definition(TOML), create_table(ROWS)))


def test_pandas_column_may_mix_types():
    assert_expected_log(
        read_log(parse_definition(TOML), pd.DataFrame(ROWS | {"item_id": [31, "32"], "cost": ["4.5", 8.75]}))
    )


@pytest.mark.parametrize(
    ("keys", "files", "message"),
    [
        ("", {"a.parquet": pa.table(ROWS | {"search_id": [2.0**60] * 2})}, "'search_id' holds the id .* lost digits"),
        ("", {"a.parquet": pa.table(ROWS | {"cost": [{"net": 4.5}] * 2})}, r"'cost' \(nearest: 'cost.net'"),
        ("", {"a.parquet": pa.table(ROWS | {"cost": [[4.5]] * 2})}, "'cost' holds lists"),
        ("", {"a.csv": "search_id,items,cost,tap\nk,31|32,1|2|3,0|1\n"}, "lists in 'cost' are not as long"),
        ("", {"a.jsonl": [SEARCH | {"items": [{"id": 1, "cost": "AcI="}]}]}, r"decimal\.handling\.mode"),
        ("", {"a.jsonl": [SEARCH | {"items": [{"id": 1, "cost": [4.5]}]}]}, r"\[transforms\]"),
        ("", {"a.jsonl": [SEARCH | {"timestamp": 46400.5}]}, "a count of days"),
        ('context.day = "date"', {"a.jsonl": [SEARCH | {"context": {"day": 20900}}]}, "'day' holds '20900'"),
        ('context.day = "date"', {"a.csv": "day," + HEADER + "20900,k,31,4.5,0\n"}, "'day' holds '20900'"),
        ('columns.tap = "grade"', {"a.csv": "search_id,item_id,cost,grade\nk,31,1,3\n"}, 'tap_2 = "grade >= 2"'),
        ("", {"a.csv": UNJOINED}, "--outcomes tap=FILE"),
        ('catalog.fields = ["cost"]', {"a.csv": "search_id,item_id,tap\nk,31,1\n"}, "--catalog FILE"),
        ("", {"a.sql": "FROM absent_table"}, "absent_table"),
    ],
)
def test_lossy_or_unreadable_layout_is_refused_with_cause(tmp_path, keys, files, message):
    with pytest.raises(LogError, match=message):
        read_log(parse_definition(TOML + keys), write_files(tmp_path, files))


@pytest.mark.parametrize("as_directory", [True, False])
def test_partition_directories_are_columns(tmp_path, as_directory):
    partitions = {"a": "shop=north%2Feast", "b": "shop=__HIVE_DEFAULT_PARTITION__"}
    files = {
        f"{name}/part-0.snappy.parquet": pa.table(ROWS | {"search_id": [key] * 2}) for key, name in partitions.items()
    }
    paths = write_files(tmp_path, files | {"_SUCCESS": "", "_temporary/0.csv": "x"})
    batch = read_log(parse_definition(TOML + 'context.shop = "category"'), tmp_path if as_directory else paths).batch
    assert (batch.search_ids, [batch.labels.get(code) for code in batch.context[0]]) == (
        ["a", "b"],
        ["north/east", None],
    )


def test_json_rows_keep_the_spelling_of_text(tmp_path):
    row = {"search_id": "0A1B2C3D-0000-4000-8000-00000000000F", "item_id": "10:30", "cost": 1, "tap": 1}
    batch = read_log(parse_definition(TOML), write_records(tmp_path / "a.json", [row])).batch
    assert (batch.search_ids, batch.item_ids.tolist()) == ([row["search_id"]], ["10:30"])


@pytest.mark.parametrize("row_group_size", [1, 3, 100])
def test_plain_and_converted_parquet_columns_stay_aligned(tmp_path, monkeypatch, row_group_size):
    monkeypatch.setattr(tables, "BATCH_ROWS", 4)
    item_ids, taps = list("abcdefghijk"), [index % 3 == 0 for index in range(11)]
    table = pa.table({"search_id": ["k"] * 11, "item_id": item_ids, "cost": range(11), "tap": taps})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=row_group_size)
    log = read_log(parse_definition(TOML), tmp_path / "a.parquet")
    assert (log.batch.item_ids.tolist(), log.outcomes.tolist()) == (item_ids, [taps])
    assert log.batch.items.tolist() == [list(range(11))]


def test_impression_events_make_up_a_search_without_items():
    shown = [
        {"search_id": "k", "shown": [item_id], "offset": offset}
        for item_id, offset in (("32", 4), ("33", 0), ("32", 2))
    ]
    log = read_log(parse_definition(TOML), [*shown, TAP, {"search_id": "k"}])
    assert (log.batch.item_ids.tolist(), log.positions.tolist()) == (["33", "32"], [1, 3])
    assert log.outcomes.tolist() == [[False, True]]


@pytest.mark.parametrize(
    ("cells", "expected", "is_counted"),
    [
        ("ZA,1 NA,2", ["ZA", "NA"], False),
        ("north,NA NA,2", ["north", None], False),
        ("ZA,NA NA,2", ["ZA", None], True),
        ("north,1 NA,2", ["north", None], True),
    ],
)
def test_na_in_csv_is_a_category_among_codes(tmp_path, cells, expected, is_counted):
    rows = "".join(f"{index},31,0,{pair}\n" for index, pair in enumerate(cells.split()))
    paths = write_files(tmp_path, {"a.csv": "search_id,item_id,tap,land,cost\n" + rows})
    log, report = inspect_log(parse_definition(TOML + 'context.land = "category"'), paths)
    assert [log.batch.labels.get(code) for code in log.batch.context[0]] == expected
    assert report.counts["ambiguous", "land"] == is_counted


@pytest.mark.parametrize("days", ["03/02/2027 13/02/2027", "2/3/2027 2/13/2027", "03.02.2027 13.02.2027"])
def test_column_decides_the_order_of_day_and_month(tmp_path, days):
    rows = "".join(f"{day},{index},31,1,0\n" for index, day in enumerate(days.split()))
    paths = write_files(tmp_path, {"a.csv": "day," + HEADER + rows})
    context = read_log(parse_definition(TOML + 'context.day = "date"'), paths).batch.context
    assert context[0].astype("datetime64[s]").astype(str).tolist() == ["2027-02-03T00:00:00", "2027-02-13T00:00:00"]


@pytest.mark.parametrize(
    ("positions", "expected", "repair"),
    [
        ("1,2 1,2 0,1", [1, 2, 1, 2, 1, 0], "zero"),
        ("0,1 0,1 0,0", [1, 2, 1, 2, 1, 1], "from zero"),
        ("0,1 0,1 1,2", [1, 2, 1, 2, 2, 3], "from zero"),
    ],
)
def test_one_search_does_not_decide_the_first_position(tmp_path, positions, expected, repair):
    searches = enumerate(positions.split())
    rows = "".join(
        f"{cell},{search},{item},1,0\n" for search, cells in searches for item, cell in enumerate(cells.split(","))
    )
    log, report = inspect_log(parse_definition(TOML), write_files(tmp_path, {"a.csv": "position," + HEADER + rows}))
    assert (log.positions.tolist(), list(report.counts)) == (expected, [(repair, "position")])


def test_count_above_one_is_reported(tmp_path):
    log, report = inspect_log(
        parse_definition(TOML), write_files(tmp_path, {"a.csv": HEADER + "k,31,4.5,0\nk,32,8.75,3\n"})
    )
    assert_expected_log(log)
    assert report.counts == {("flattened", "tap"): 1}


@pytest.mark.parametrize("as_messages", [False, True])
def test_outcome_without_search_id_goes_to_the_last_search_that_showed_the_item(as_messages):
    start, day = 1.8e9, 86_400
    impressions = [
        ("old", "u", 0, 1),
        ("last", "u", 1, 1),
        ("unshown", "u", 2, None),
        ("other", "v", 3, 1),
        ("later", "u", 5, 1),
    ]
    table = pa.Table.from_pylist(
        [
            {
                "search_id": search,
                "user_id": user,
                "timestamp": start + days * day,
                "item_id": "a",
                "position": position,
                "cost": 1,
            }
            for search, user, days, position in impressions
        ]
    )
    orders = [
        {"user_id": user, "timestamp": start + days * day, "item_id": item, "value": 9.5}
        for user, days, item in (("u", 4, "a"), ("u", 4, "b"), ("u", 12.1, "a"), ("v", 2, "a"), ("w", 4, "a"))
    ]
    definition = parse_definition(TOML)
    if as_messages:
        rows = table.to_pylist()
        messages = [row | {"item_id": None, "items": ["a"]} for row in rows] + [{"search_id": "unshown", "shown": []}]
        log, report = inspect_log(definition, messages + [order | {"type": "tap"} for order in orders])
    else:
        log, report = inspect_log(definition, table, outcome_tables={"tap": pa.Table.from_pylist(orders)})
    np.testing.assert_equal(log.outcome_values, [[math.nan, 9.5, math.nan, math.nan, math.nan]])
    assert (log.outcomes.sum(), report.counts["unattributed", "user_id"]) == (1, 4)


@pytest.mark.parametrize(("keys", "tap_count"), [("", 0), ("attribution_days = 30", 1)])
def test_attribution_days_limits_the_age_of_the_search(keys, tap_count):
    search = SEARCH | {"user_id": "ann", "timestamp": "2027-01-01"}
    tap = TAP | {"search_id": None, "user_id": "ann", "timestamp": "2027-01-20"}
    assert read_log(parse_definition(TOML + keys), [search, tap]).outcomes.sum() == tap_count


def test_users_that_are_not_requested_are_read_for_attribution():
    definition, table = parse_definition(TOML), pa.table(ROWS | {"user_id": ["ann"] * 2, "tap": [0, 0]})
    assert read_log(definition, table, users=False).batch.user_ids == [None]
    taps = pa.table({"user_id": ["ann"], "item_id": ["32"]})
    assert_expected_log(read_log(definition, table, users=False, outcome_tables={"tap": taps}))
