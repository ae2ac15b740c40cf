"""The Python API, and the commands that rank and explain."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from stream_app import JugglerError, Ranker, evaluate, train
from stream_app.cli import main
from stream_app.datasets.log_reader import read_log
from stream_app.datasets.log_writer import write_log
from stream_app.local.marketplace_simulator import Marketplace
from stream_app.messages.message_builder import build_search_messages

READERS = {"pandas": pd.read_parquet, "polars": pl.read_parquet, "arrow": pq.read_table}
for_each_library = pytest.mark.parametrize("read_table", READERS.values(), ids=READERS)
SHOP = """
[context]
sort = "category"
[items]
score = "number"
margin = "number"
[catalog]
fields = ["margin"]
[outcomes]
click = 1
[adjustments]
score = { field = "score" }
margin = { field = "margin" }
[policies]
only.improve = ["ndcg"]
[[routes]]
when = { sort = "price" }
skip = true
"""


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    """A log, and the model that its file gives."""
    directory, marketplace = tmp_path_factory.mktemp("api"), Marketplace(items=12)
    write_log(marketplace.definition, marketplace.generate_log(500), directory / "log.parquet")
    train("hotels", directory / "log.parquet", policy="III", out=directory / "model")
    return directory / "log.parquet", directory / "model"


@for_each_library
def test_table_gives_the_model_and_rankings_of_its_file(read_table, paths):
    log_path, model_path = paths
    table = read_table(log_path)
    model = train("hotels", table, policy="III", seed=np.int64(0))
    assert model.to_bytes() == model_path.read_bytes()
    assert model.verdict is model.gate_result
    ranked, rankings = Ranker.load(model).rank(table), Ranker.load(model_path).rank(log_path)
    assert type(ranked) is type(table)
    assert nw.from_native(ranked).select("search_id", "item_id", "position", "score", "arm", "model").rows() == [
        (ranking["search_id"], item_id, position, score, ranking["arm"], model.digest)
        for ranking in rankings
        for position, (item_id, score) in enumerate(zip(ranking["items"], ranking["scores"], strict=True), 1)
    ]


def test_evaluation_has_tables_of_the_input_library_and_renders(paths, tmp_path):
    report = evaluate("hotels", pl.read_parquet(paths[0]), policies="III", out=tmp_path / "report.html")
    rows = report.changes.filter(policy="III", method="simulation", metric="margin")
    assert rows["low"].item() <= rows["change"].item() <= rows["high"].item()
    assert "srcdoc" in report._repr_html_()
    assert (tmp_path / "report.html").read_text().lower().startswith("<!doctype html")


@pytest.fixture
def shop(tmp_path):
    (tmp_path / "shop.toml").write_text(SHOP)
    (tmp_path / "catalog.csv").write_text("item_id,margin\n7,0\n8,5\n")
    (tmp_path / "log.csv").write_text(
        "search_id,item_id,sort,score\n1,7,best,2\n1,8,best,1\n2,7,price,2\n2,8,price,1\n"
    )
    return tmp_path


@pytest.mark.parametrize("read_csv", [pd.read_csv, pl.read_csv])
def test_table_is_ranked_with_catalog_and_routes_and_keeps_integer_ids(read_csv, shop):
    ranker, table = Ranker.load(shop / "shop.toml", catalog=read_csv(shop / "catalog.csv")), read_csv(shop / "log.csv")
    ranked = nw.from_native(ranker.rank(table, explain=True))
    assert ranked.select("search_id", "item_id", "arm", "default_position").rows() == [
        (1, 8, "default", 1),
        (1, 7, "default", 2),
        (2, 7, "skipped", 2),
        (2, 8, "skipped", 1),
    ]
    assert nw.from_native(ranker.rank(table[:0])).schema == nw.from_native(ranker.rank(table)).schema


def test_rank_command_applies_catalog_and_routes(shop):
    arguments = [str(shop / "shop.toml"), str(shop / "log.csv"), "--catalog", str(shop / "catalog.csv")]
    result = CliRunner().invoke(main, ["rank", *arguments], catch_exceptions=False)
    rankings = list(map(json.loads, result.stdout.splitlines()))
    assert [(ranking["items"], ranking["arm"]) for ranking in rankings] == [
        (["8", "7"], "default"),
        (["7", "8"], "skipped"),
    ]
    assert rankings == Ranker.load(shop / "shop.toml", catalog=shop / "catalog.csv").rank(shop / "log.csv")


def test_numpy_scalars_rank_as_python_scalars_do(shop):
    def build_search(integer, number, text):
        items = [{"id": integer(n), "score": number(n / 2), "margin": integer(n % 3)} for n in range(5)]
        return {
            "search_id": integer(1),
            "context": {"sort": text("best")},
            "items": items,
            "previous_items": [integer(1)],
        }

    ranker = Ranker.load(shop / "shop.toml")
    assert ranker.rank(build_search(np.int32, np.float32, np.str_)) == ranker.rank(build_search(int, float, str))


def test_table_without_an_item_id_is_refused_by_name(shop):
    with pytest.raises(JugglerError, match="item_id"):
        Ranker.load(shop / "shop.toml").rank(pd.DataFrame({"search_id": [1], "score": [1.0], "sort": ["best"]}))


def test_ranker_loads_in_a_forked_child(shop):
    model_path = Path(__file__).parent / "golden" / "format_1" / "classifier.model"
    script = """
import os, signal, sys
from stream_app import Ranker
def rank_search():
    model_ranking = Ranker.load(sys.argv[1]).rank({"search_id": 1, "items": [{"id": 7}, {"id": 8}]})
    return model_ranking, Ranker.load("shop.toml", catalog="catalog.csv").rank({"search_id": 1, "items": [7, 8]})
expected, preloaded = rank_search(), Ranker.load("shop.toml", catalog="catalog.csv")
if os.fork() == 0:
    signal.alarm(120)
    os._exit(rank_search() != expected or preloaded.rank({"search_id": 1, "items": [7, 8]}) != expected[1])
print(os.wait()[1], *expected[1]["items"])
"""
    environment = os.environ | {"OMP_NUM_THREADS": "4"}  # OpenMP's thread pool does not survive a fork
    result = subprocess.run([sys.executable, "-c", script, model_path], cwd=shop, env=environment, capture_output=True)
    assert result.stdout == b"0 8 7\n", result.stderr.decode()


@pytest.mark.parametrize("build_ids", [np.array, lambda ids: list(np.array(ids)), tuple, pd.Series, pl.Series])
def test_lists_of_ids_may_be_any_sequence(build_ids):
    search = {"search_id": "s", "items": build_ids([1, 2, 3]), "previous_items": build_ids([3, 1])}
    assert Ranker.load("shop").rank(search)["items"] == ["3", "1", "2"]


def test_lazy_frame_ranks_as_its_table(paths):
    ranker = Ranker.load(paths[1])
    assert ranker.rank(pl.scan_parquet(paths[0])).equals(ranker.rank(pl.read_parquet(paths[0])))


def test_pickled_ranker_ranks_the_same_in_another_process(paths):
    ranker = Ranker.load(paths[1])
    searches = list(build_search_messages(ranker.definition, read_log(ranker.definition, paths[0]).batch))
    expected = ranker.rank(searches)
    program = "import pickle, sys; rank, s = pickle.load(sys.stdin.buffer); pickle.dump(rank(s), sys.stdout.buffer)"
    output = subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps((ranker.rank, searches)))
    assert pickle.loads(output) == expected


def test_ranker_with_a_catalog_is_not_pickled(shop):
    with pytest.raises(TypeError, match="load it in each process"):
        pickle.dumps(Ranker.load(shop / "shop.toml", catalog=shop / "catalog.csv"))
