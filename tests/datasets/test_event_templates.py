import uuid
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from stream_app.config.definition_loader import parse_definition
from stream_app.datasets.files import LogError
from stream_app.datasets.inference.drafting import infer_definition
from stream_app.datasets.log_reader import inspect_log, read_log
from stream_app.datasets.log_writer import write_log
from tests.support import tracker_events as trackers
from tests.support.sample_logs import generate_impressions

SIZE = {"search_count": 60, "size": 6}
ROWS = list(generate_impressions(**SIZE))


def assert_log_equals_rows(definition, log):
    assert log.batch.item_ids.tolist() == [f"p{row['item']}" for row in ROWS]
    assert log.positions.tolist() == [row["position"] for row in ROWS]
    assert log.outcomes.tolist() == [[row[name] for row in ROWS] for name in ("click", "buy")]
    assert [[log.batch.labels[code] for code in row] for row in log.batch.context] == [[r["device"] for r in ROWS[::6]]]
    for name, values in zip(definition.items, log.batch.items, strict=True):
        assert values.tolist() == [row[name] for row in ROWS]


@pytest.mark.parametrize(
    ("convert_search", "fields", "purchase", "has_values"),
    [
        (trackers.to_metarank_records, ["price", "rating"], "purchase", False),
        (trackers.to_ubi_records, [], "purchase", False),
        (partial(trackers.to_ubi_records, impressions=True), [], "purchase", False),
        (trackers.to_algolia_records, ["price"], "purchase", True),
        (trackers.to_segment_records, ["price"], "Order Completed", True),
        (partial(trackers.to_segment_records, list_id="home"), ["price"], "Order Completed", True),
        (trackers.to_ga4_records, ["price"], "purchase", True),
        (trackers.to_snowplow_records, ["price"], "transaction", True),
        (partial(trackers.to_snowplow_records, self_describing=True), ["price"], "transaction", True),
    ],
)
def test_draft_reads_a_trackers_events_whole(tmp_path, convert_search, fields, purchase, has_values):
    path = trackers.write_records(tmp_path / "events.jsonl", trackers.generate_records(convert_search, **SIZE))
    definition = parse_definition(infer_definition([path], {}))
    assert (list(definition.items), definition.outcomes[purchase]) == (fields, 5)
    log, report = inspect_log(definition, path)
    assert_log_equals_rows(definition, log)
    assert report.format_summary() == ""
    if has_values:
        np.testing.assert_allclose(log.outcome_values[1], [2 * row["price"] if row["buy"] else np.nan for row in ROWS])


@pytest.mark.parametrize("export_name", ["export.jsonl", "export.csv"])
def test_events_in_parquet_are_transformed_and_an_export_is_not(tmp_path, export_name):
    path = tmp_path / "events.parquet"
    pq.write_table(pa.Table.from_pylist(list(trackers.generate_records(trackers.to_ga4_records, **SIZE))), path)
    definition = parse_definition(infer_definition([path], {}))
    write_log(definition, read_log(definition, path), tmp_path / export_name)
    assert_log_equals_rows(definition, read_log(definition, tmp_path / export_name))


def test_catalog_events_keep_their_keys_and_an_export_needs_none(tmp_path):
    path = trackers.write_records(
        tmp_path / "log.jsonl", trackers.generate_records(trackers.to_metarank_records, **SIZE)
    )
    path.write_text(path.read_text().replace('"rating"', '"avgRating"'))
    definition = parse_definition(infer_definition([path], {}))
    write_log(definition, read_log(definition, path), tmp_path / "export.jsonl")
    log, report = inspect_log(definition, tmp_path / "export.jsonl")
    assert (log.batch.items[1].tolist(), report.format_summary()) == ([row["rating"] for row in ROWS], "")


def write_enriched_events(path, records):
    indices = {"event_id": 6, "domain_userid": 15, "contexts": 52, "unstruct_event": 58, "derived_tstamp": 124}
    with path.open("w") as file:
        for number, record in enumerate(records):
            values = {indices[name]: value for name, value in record.items()}
            values |= {3: "2026-03-01 00:00:00.000", 6: str(uuid.UUID(int=number))}
            print(*(values.get(index, "") for index in range(131)), sep="\t", file=file)


def write_upper_case_table(path, records):
    table = pa.Table.from_pylist(records)
    pyarrow.csv.write_csv(table.rename_columns([name.upper() for name in table.column_names]), path)


@pytest.mark.parametrize("write_events", [write_enriched_events, write_upper_case_table])
def test_snowplow_events_in_delimited_text(tmp_path, write_events):
    convert_search = partial(trackers.to_snowplow_records, self_describing=True)
    write_events(tmp_path / "events", list(trackers.generate_records(convert_search, **SIZE)))
    definition = parse_definition(infer_definition([tmp_path / "events"], {}))
    assert_log_equals_rows(definition, read_log(definition, tmp_path / "events"))


@pytest.mark.parametrize("is_server_side", [False, True])
def test_user_id_is_the_one_that_links_orders_to_lists(tmp_path, is_server_side):
    """Either lists precede the login, or orders come from a server, which has no anonymous id."""
    records = list(trackers.generate_records(trackers.to_segment_records, **SIZE))
    for record in records:
        record["anonymousId"] = f"browser of {record['userId']}"
        if (record.get("event") == "Order Completed") == is_server_side:
            del record["anonymousId" if is_server_side else "userId"]
    path = trackers.write_records(tmp_path / "events.jsonl", records)
    definition = parse_definition(infer_definition([path], {}))
    assert_log_equals_rows(definition, read_log(definition, path))


def test_events_without_their_searches_are_refused_with_the_cause(tmp_path):
    events = [
        record for record in trackers.generate_records(trackers.to_ubi_records, **SIZE) if "action_name" in record
    ]
    with pytest.raises(LogError, match="has outcome events, but no search"):
        infer_definition([trackers.write_records(tmp_path / "events.jsonl", events)], {})
