import json

import pytest
from click.testing import CliRunner

from stream_app.cli import main
from tests.support.sample_logs import write_table

DEFINITION = """
top_k = 2
items = { score = "number", seller = "category", spent = "number", colour = "category" }
outcomes = { click = 1, buy = 5 }
adjustments.score = { field = "score" }
policies.all.improve = ["ndcg"]
"""


@pytest.fixture
def run_validate(tmp_path):
    """Ten searches of four items. Default weights swap the top two of one, and the last two of two others."""
    rows = ["search_id,item_id,position,score,seller,spent,colour,click,buy"]
    for search, scores in enumerate(["3421", "4312", "4312", *["4321"] * 7]):
        for position, score in enumerate(scores, 1):
            click = int(position == 1 and search < 6)
            score = "ask \x1b[31mus" if (search, position) == (9, 4) else score
            rows.append(f"{search},{position},{position},{score},[bold]{position % 2},{click * 9},,{click},0")
    (tmp_path / "log.csv").write_text("\n".join(rows))
    (tmp_path / "shop.toml").write_text(DEFINITION)
    paths = [str(tmp_path / name) for name in ("shop.toml", "log.csv")]
    return lambda *flags: CliRunner().invoke(main, ["validate", *paths, *flags], catch_exceptions=False).stdout


def test_report_has_counts_and_repairs(run_validate):
    report = json.loads(run_validate("--json"))
    assert (report["searches"], report["items"], report["searches_with_outcome"]) == (10, 40, 6)
    assert report["outcomes"] == {"click": 6, "buy": 0}
    assert (report["reordered"], report["reordered_top"]) == (0.3, 0.1)
    assert report["fields"][0]["values"] == [1, 3, 4]
    assert [(repair["kind"], repair["field"], repair["count"]) for repair in report["repairs"]] == [
        ("empty", "colour", 40),
        ("unreadable", "score", 1),
    ]


def test_advice_is_printed_and_log_text_is_escaped(run_validate):
    printed = run_validate()
    for expected in (
        "found 10 searches, 6 of them with an outcome",
        "No item has the outcome buy",
        "change the incoming order of 30.0% of searches",
        "spent gives the outcome away",
        "colour has no values",
        "[bold]1",
        r"ask \x1b[31mus",
    ):
        assert expected in printed


def test_advice_names_categories_that_differ_only_in_typography(run_validate, tmp_path):
    path = tmp_path / "log.csv"
    path.write_text(path.read_text().replace("[bold]0", "Joe's").replace("[bold]1", "joe’s"))
    assert any("\"Joe's\" and 'joe’s'" in line for line in json.loads(run_validate("--json"))["advice"])


def test_report_names_heavy_users_outliers_leaks_and_position_bias(tmp_path):
    def convert_row(row):
        user_id = {0: "crawler", 1: "guest"}.get(row["search"] % 5, row["user"])
        score = 999999 if (row["search"], row["position"]) == (7, 3) else row["price"]
        converts = row["search"] % 10 < 7
        columns = {"search_id": row["search"], "item_id": row["item"], "position": row["position"], "user_id": user_id}
        columns |= {"score": score, "seller": row["seller"], "spent": 1, "colour": row["flag"], "click": row["click"]}
        return columns | {"buy": converts and row["position"] == 2, "basket": row["search"] if converts else ""}

    path = write_table(tmp_path / "log.csv", convert_row, search_count=300)
    (tmp_path / "shop.toml").write_text(DEFINITION + 'context.basket = "number"')
    report = json.loads(CliRunner().invoke(main, ["validate", str(tmp_path / "shop.toml"), str(path), "--json"]).stdout)
    assert report["heavy_users"] == [{"user_id": "crawler", "fraction": 0.2}]
    assert report["position_bias"]["source"] == "bounded"
    for expected in ("'crawler' makes 20.0%", "such as 999999", "basket gives the outcome away", "[position_bias]"):
        assert expected in " ".join(report["advice"])
