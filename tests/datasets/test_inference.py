import gzip
import json

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest

from stream_app.config.definition_loader import parse_definition
from stream_app.datasets.files import LogError
from stream_app.datasets.inference import sampling
from stream_app.datasets.inference.drafting import infer_definition
from stream_app.datasets.log_reader import inspect_log, read_log
from stream_app.datasets.log_writer import write_log
from stream_app.ranking.ranker import Ranker
from stream_app.training.pipeline import train_model
from tests.support import sample_logs


def draft_definition(path, outcomes=(), **role_headers):
    return parse_definition(infer_definition([path], role_headers, outcomes))


def assert_trains_with_incoming_order_as_default(definition, path):
    log = read_log(definition, path)
    assert len(log) == 600
    assert (log.batch.get_positions(Ranker(definition).rank_batch(log.batch).order) == log.positions).all()
    assert log.positions.tolist() == [*range(1, 17)] * 600
    assert train_model(definition, log).gate_result.deltas[0].change > 0


@pytest.mark.parametrize(
    ("convert_row", "ids", "items", "outcomes"),
    [
        (
            sample_logs.to_grocery_row,
            ["Request ID", "SKU", "Slot"],
            ["unit_price", "avg_rating", "margin_eur", "seller_id", "organic"],
            {"clicked": 1, "purchased": 5},
        ),
        (
            sample_logs.to_job_row,
            ["serpId", "jobId", "displayRank"],
            ["position_field", "company", "salary", "easy_apply", "cpc"],
            {"applied": 1},
        ),
        (sample_logs.to_ferry_row, ["suche", "fähre", "platz"], ["preis", "kabine"], {"geklickt": 1, "gebucht": 5}),
    ],
)
def test_draft_trains_and_has_no_outcome_or_position_field(tmp_path, convert_row, ids, items, outcomes):
    path = sample_logs.write_table(tmp_path / "log.csv", convert_row)
    definition = draft_definition(path)
    assert [definition.columns[name] for name in ("search_id", "item_id", "position")] == ids
    assert list(definition.items) == items
    assert definition.outcomes == outcomes
    assert_trains_with_incoming_order_as_default(definition, path)


def test_message_dump_gets_paths_and_its_score(tmp_path):
    path = sample_logs.write_search_engine_dump(tmp_path / "dump.jsonl")
    definition = draft_definition(path)
    expected = {"items": "hits.hits", "id": "_id", "price": "_source.price", "outcome_search_id": "query"}
    assert expected.items() <= definition.paths.items()
    assert definition.adjustments["engine"].field == "score"
    assert_trains_with_incoming_order_as_default(definition, path)


def test_format_and_sample_size_do_not_change_draft(tmp_path, monkeypatch):
    path = sample_logs.write_table(tmp_path / "log.csv", sample_logs.to_grocery_row)
    definition = draft_definition(path)
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(path), tmp_path / "log.parquet")
    assert draft_definition(tmp_path / "log.parquet") == definition
    write_log(definition, read_log(definition, path), tmp_path / "log.jsonl")
    from_messages = draft_definition(tmp_path / "log.jsonl")
    assert (from_messages.items, from_messages.paths) == (definition.items, {})
    monkeypatch.setattr(sampling, "SAMPLE_ROWS", 3000)
    assert draft_definition(path) == definition


def test_leaking_columns_are_excluded_with_a_comment(tmp_path):
    def convert_row(row):
        after = {"engine_rank": 17 - row["position"], "returned": row["buy"] and row["item"] % 2 == 0}
        after |= {"x1": row["click"] and row["search"] % 3 == 0, "converted": row["search"] % 2}
        after["review"] = row["rating"] if row["buy"] and row["search"] % 4 == 0 else ""
        return sample_logs.to_grocery_row(row) | after

    text = infer_definition([sample_logs.write_table(tmp_path / "log.csv", convert_row)], {})
    definition = parse_definition(text)
    assert [*definition.context, *definition.items][:2] == ["device", "unit_price"]
    assert len(definition.items) == 5
    assert "returned" not in definition.outcomes
    for header in ("engine_rank", "returned", "converted", "review", "Revenue", "Dwell Seconds"):
        assert f"#   {header!r}: " in text


def test_without_positions_the_score_is_the_default_order(tmp_path):
    def convert_row(row):
        return {"qid": row["search"], "doc": row["item"], "bm25 score": row["score"], "click": row["click"]}

    definition = draft_definition(sample_logs.write_table(tmp_path / "log.csv", convert_row))
    assert definition.adjustments["engine"].field == "bm25_score"


def test_headers_are_escaped_in_toml(tmp_path):
    header = 'x"\n[evil]\n\\ 名'
    path = sample_logs.write_table(
        tmp_path / "log.csv", lambda row: sample_logs.to_job_row(row) | {header: f"{row['seller']}\n]"}
    )
    definition = draft_definition(path)
    assert definition.columns["x_evil_名"] == header
    assert len(read_log(definition, path)) == 600


def test_options_override_inference(tmp_path):
    path = sample_logs.write_table(
        tmp_path / "log.csv", lambda row: {"a": row["search"], "b": row["item"], "c": row["price"], "d": row["click"]}
    )
    with pytest.raises(LogError, match="Name it with --outcome"):
        draft_definition(path, search_id="a")
    with pytest.raises(LogError, match="no column is named 'z'; there are: 'a', 'b', 'c', 'd'"):
        draft_definition(path, search_id="z")
    definition = draft_definition(path, ["d"], search_id="a", item_id="b")
    assert (list(definition.items), list(definition.outcomes)) == (["c"], ["d"])


def test_score_price_and_randomization_flag_are_recognized(tmp_path):
    def convert_row(row):
        is_random = row["search"] % 4 == 0
        columns = {
            "srch_id": row["search"],
            "prop_id": row["item"],
            "position": row["position"],
            "random_bool": is_random,
        }
        columns |= {"log_historical_price": row["margin"], "price_usd": row["price"], "review_score": row["rating"]}
        return columns | {"model_output": row["price"] if is_random else row["score"], "click": row["click"]}

    definition = draft_definition(sample_logs.write_table(tmp_path / "log.csv", convert_row, search_count=100))
    assert (definition.adjustments["engine"].field, definition.position_bias.randomized) == (
        "model_output",
        "random_bool",
    )
    assert ("price_usd" in definition.metrics, "log_historical_price" in definition.metrics) == (True, False)
    assert not definition.context
    assert (definition.top_k, definition.metrics["conversion"].top_k) == (8, 16)


@pytest.mark.parametrize("is_repeated", [False, True])
def test_revenue_is_excluded_at_a_high_conversion_rate(tmp_path, is_repeated):
    def convert_row(row):
        converts = row["search"] % 10 < 7
        purchase = converts and row["position"] == 1 + row["search"] % 3
        revenue = row["search"] * 1.5 if purchase or (converts and is_repeated) else ""
        return {
            "search_id": row["search"],
            "item_id": row["item"],
            "price": row["price"],
            "purchase": purchase,
            "revenue": revenue,
        }

    definition = draft_definition(sample_logs.write_table(tmp_path / "log.csv", convert_row, search_count=40))
    assert [*definition.context, *definition.items] == ["price"]


def test_grades_become_outcomes_with_their_gains(tmp_path):
    path = tmp_path / "log.csv"
    rows = "".join(f"{search},{item},{item},{grade}\n" for search in range(9) for item, grade in enumerate("2140", 1))
    path.write_text("search_id,item_id,position,label\n" + rows)
    definition = draft_definition(path)
    gains = (read_log(definition, path).outcomes.T * list(definition.outcomes.values())).max(axis=1)
    assert gains.tolist() == [2, 1, 4, 0] * 9


@pytest.mark.parametrize(
    ("noise", "has_flag", "expected"), [(0.2, False, "score"), (2, False, None), (2, True, "score")]
)
def test_score_that_explains_the_order_is_the_baseline(tmp_path, noise, has_flag, expected):
    rng = np.random.default_rng(0)

    def convert_row(row):
        columns = {name: row[name] for name in ("search", "item", "position", "click")}
        return columns | {"score": row["score"] + rng.normal(0, noise), "random": has_flag and row["search"] % 4 == 0}

    definition = draft_definition(sample_logs.write_table(tmp_path / "log.csv", convert_row, search_count=60))
    assert definition.adjustments["engine"].field == expected


def test_draft_of_a_directory_covers_all_its_parts(tmp_path):
    """JSON rows without their nulls, as Spark writes them, and an empty part."""
    for row in sample_logs.generate_impressions(search_count=60, size=6):
        record = {"search_id": row["search"], "item_id": row["item"], "click": row["click"]}
        record |= {"price": row["price"] if row["item"] % 7 else "None", "tags": f"{{a,t{row['seller']}}}"}
        record |= {"rating": row["rating"]} if row["position"] != 4 else {}
        path = tmp_path / f"device={row['device']}" / f"part-{row['position'] % 2}.json"
        path.parent.mkdir(exist_ok=True)
        with path.open("a") as file:
            print(json.dumps(record), file=file)
    (tmp_path / "part-2.json.gz").write_bytes(gzip.compress(b""))
    definition = draft_definition(tmp_path)
    assert definition.context == {"device": "category"}
    assert definition.items == {"price": "number", "tags": "categories", "rating": "number"}


def test_table_of_events_gives_an_outcome_for_each_other_type(tmp_path):
    rows = list(sample_logs.generate_impressions(search_count=60, size=6))
    lines = [
        f"{row['search']},{row['item']},{name},{row['price'] if name == 'impression' else ''}\n"
        for row in rows
        for name in ("click", "buy", "impression")
        if row.get(name, True)
    ]
    (tmp_path / "log.csv").write_text("search_id,item_id,event_name,price\n" + "".join(lines))
    definition = draft_definition(tmp_path / "log.csv")
    assert (definition.items, definition.outcomes) == ({"price": "number"}, {"click": 1, "buy": 5})
    log, report = inspect_log(definition, tmp_path / "log.csv")
    assert log.outcomes.sum(axis=1).tolist() == [sum(row[name] for row in rows) for name in ("click", "buy")]
    assert (len(log.positions), report.counts) == (len(rows), {})


def test_position_is_the_item_id_of_a_log_without_one(tmp_path):
    path = tmp_path / "log.csv"
    rows = [
        f"r{search},{rank},0.{search}{7 - rank},{int(rank == 1 + search % 2)}"
        for search in range(5)
        for rank in (1, 2, 3)
    ]
    path.write_text("\n".join(["request_id,rank,bm25,clicked", *rows]))
    log = read_log(draft_definition(path), path)
    assert (len(log), len(log.positions), log.outcomes.sum()) == (5, 15, 5)


def test_log_without_search_id_is_refused(tmp_path):
    path = tmp_path / "log.csv"
    rows = [
        f"2027-03-01 08:00:{second:02},{second % 5},{1 + second % 3},{int(second % 4 == 0)}" for second in range(30)
    ]
    path.write_text("\n".join(["timestamp,item_id,position,click", *rows]))
    with pytest.raises(LogError, match="no column groups rows into searches"):
        draft_definition(path)


def test_draft_whose_outcomes_do_not_join_is_refused(tmp_path):
    path = sample_logs.write_table(tmp_path / "log.csv", sample_logs.to_job_row, search_count=20)
    (tmp_path / "hires.csv").write_text("search_id,item_id\nx1,4\nx2,5\n")
    with pytest.raises(LogError, match=r"no hire joins.*search_id \(2\)"):
        infer_definition([path], {}, outcome_tables=[("hire", tmp_path / "hires.csv")])
