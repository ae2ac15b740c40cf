import json
import random
from itertools import groupby
from operator import itemgetter

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from stream_app.batch import UNKNOWN_ARM
from stream_app.cli import main
from stream_app.config.definition_loader import parse_definition
from stream_app.datasets import log_builder, tables
from stream_app.datasets.log_reader import iter_log_chunks, read_log
from stream_app.datasets.log_writer import write_log
from stream_app.messages.message_builder import build_outcome_messages, build_search_messages
from stream_app.messages.rankings import Arm
from stream_app.ranking.model import Model
from tests.support.sample_logs import generate_impressions

DEFINITION = parse_definition("""
context = { device = "category" }
items = { price = "number", margin = "number", seller = "category", tags = "categories" }
outcomes = { click = 1, purchase = 5 }
catalog.fields = ["price", "margin", "seller", "tags"]
history.fields = ["seller", "tags"]
position_bias.randomized = "shuffled"
adjustments.engine = { kind = "position" }
policies.all.improve = ["ndcg"]
""")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """One log as `joined.parquet`, and as tables of impressions, clicks, order lines and items."""
    directory = tmp_path_factory.mktemp("tables")
    joined, impressions, clicks, orders, catalog = [], [], [], [], {}
    for search_id, rows in groupby(generate_impressions(), itemgetter("search")):
        rows = list(rows)
        search = {"search_id": search_id, "timestamp": rows[0]["time"], "user_id": rows[0]["user"]}
        search |= {"device": rows[0]["device"], "shuffled": search_id % 50 == 0}
        impressions.append(search | {"item_ids": [row["item"] for row in rows]})
        for row in rows:
            item = {
                "item_id": row["item"],
                "price": row["price"],
                "margin": row["margin"],
                "seller": f"s{row['seller']}",
            }
            catalog[row["item"]] = item = item | {"tags": ["=new", "a|b", "eco"][: row["item"] % 4]}
            outcomes = {"click": row["click"], "purchase": row["buy"], "purchase_value": 7.5 if row["buy"] else None}
            joined.append(search | item | {"position": row["position"]} | outcomes)
            clicks += [{"search_id": search_id, "item_id": row["item"]}] * row["click"]
            orders += [
                {"customer_id": row["user"], "ordered_at": row["time"], "sku": row["item"], "amount": 7.5}
            ] * row["buy"]
    random.Random(0).shuffle(joined)
    for name, rows in (("joined", joined), ("impressions", impressions), ("catalog", list(catalog.values()))):
        pq.write_table(pa.Table.from_pylist(rows), directory / f"{name}.parquet")
    for name, rows in (("clicks", clicks), ("orders", orders)):
        pyarrow.csv.write_csv(pa.Table.from_pylist(rows), directory / f"{name}.csv")
    return directory


def run_command(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def list_content(log):
    """Return all that `log` holds, as comparable plain data."""
    optional = log.batch.history_features, log.randomized, log.arms, log.model_positions
    messages = [*build_search_messages(DEFINITION, log.batch), *build_outcome_messages(DEFINITION, log)]
    return messages, [None if column is None else np.nan_to_num(column, nan=-9).tolist() for column in optional]


def test_four_tables_give_the_model_of_the_joined_table(directory):
    separate = [directory / "impressions.parquet", "--catalog", directory / "catalog.parquet"]
    separate += ["--outcomes", f"click={directory}/clicks.csv", "--outcomes", f"purchase={directory}/orders.csv"]
    results = []
    for name, log in (("joined", [directory / "joined.parquet"]), ("separate", separate)):
        definition_path, model_path = directory / f"{name}.toml", directory / f"{name}.model"
        definition_path.write_text(run_command("init", *log))
        report = json.loads(run_command("validate", definition_path, *log, "--json"))
        training = json.loads(run_command("train", definition_path, *log, "--out", model_path, "--json"))
        model = Model.load(model_path)
        scores = [json.loads(line)["scores"] for line in run_command("rank", model_path, *log).splitlines()]
        results.append(
            (model.definition.fingerprint, report["outcomes"], report["fields"], training["verdict"], scores)
        )
    assert results[0] == results[1]
    assert model.definition.catalog.fields == ("price", "margin", "seller", "tags")
    assert model.definition.position_bias.randomized == "shuffled"


def test_chunks_that_spill_to_disk_equal_the_whole_log(directory, monkeypatch):
    options = {"catalog": directory / "catalog.parquet"}
    expected = read_log(DEFINITION, directory / "joined.parquet", **options)
    assert np.nanmax(expected.batch.history_features) > 0
    monkeypatch.setattr(tables, "BATCH_ROWS", 2048)
    monkeypatch.setattr(log_builder, "CHUNK_ROWS", 1000)
    outcome_tables = [("click", directory / "clicks.csv"), ("purchase", directory / "orders.csv")]
    for name, outcomes in (("joined", []), ("impressions", outcome_tables)):
        path = directory / f"{name}.parquet"
        chunks = list(iter_log_chunks(DEFINITION, path, outcome_tables=outcomes, memory_bytes=50_000, **options))
        assert len(chunks) == 11
        assert list_content(expected.concat(chunks)) == list_content(expected)
    newest = read_log(DEFINITION, directory / "joined.parquet", max_items=1610, **options)
    assert list_content(newest) == list_content(expected.slice(500, 600))


@pytest.mark.parametrize("name", ["log.csv", "log.parquet", "log.jsonl"])
def test_lists_values_arms_and_model_positions_round_trip(directory, tmp_path, name):
    log = read_log(DEFINITION, directory / "joined.parquet").slice(0, 60)
    log.arms = np.resize(np.array([Arm.MODEL, Arm.EXPLORE, UNKNOWN_ARM], np.uint8), len(log))
    log.model_positions = 16 - log.positions
    write_log(DEFINITION, log, tmp_path / name)
    assert list_content(read_log(DEFINITION, tmp_path / name)) == list_content(log)


def test_csv_export_has_no_cell_that_a_spreadsheet_runs(tmp_path):
    texts = ["=1+1", "+x", "-x", "@x", "\t=x"]
    searches = [
        {
            "search_id": text,
            "user_id": text,
            "context": {"device": text},
            "items": [{"id": text, "price": -1, "tags": [text]}],
        }
        for text in texts
    ]
    log = read_log(DEFINITION, searches)
    write_log(DEFINITION, log, tmp_path / "log.csv", {"model": texts})
    cells = [cell for row in pyarrow.csv.read_csv(tmp_path / "log.csv").to_pylist() for cell in row.values()]
    assert not [cell for cell in cells if isinstance(cell, str) and cell.startswith(tuple("=+-@\t"))]
    assert list_content(read_log(DEFINITION, tmp_path / "log.csv")) == list_content(log)
