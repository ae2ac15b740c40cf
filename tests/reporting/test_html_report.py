"""`juggler evaluate`, and its report in Chromium."""

import base64
import errno
import json
import re
from itertools import combinations
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from stream_app.cli import main
from stream_app.cli.evaluation_output import print_comparison
from stream_app.config.definition_loader import parse_definition
from stream_app.datasets.log_writer import write_log
from stream_app.errors import WriteError
from stream_app.local.marketplace_simulator import Marketplace
from stream_app.local.shop_simulator import Shop
from stream_app.reporting import policy_comparison
from stream_app.reporting.comparison_results import PolicyComparison
from stream_app.reporting.evaluation_report import EvaluationReport
from tests.support.browser import DESKTOP, LAPTOP, PHONE, has_horizontal_overflow, page  # noqa: F401

HOSTILE = "<img src=x onerror=alert(1)>$\\frac{$ 名 {{7*7}}"
DEFINITION = f"""
name = '{HOSTILE}'
top_k = 8
policy = '{HOSTILE}'
context.destination_type = "category"
outcomes = {{ click = 1, booking = 5 }}
rules = {{ caps = [{{ field = "market", max = 2, top_k = 8 }}], max_move = 15 }}

[items]
utility = "number"
compensation = "number"
price = "number"
margin = "number"
market = "category"

[adjustments]
'{HOSTILE}' = {{ field = "utility", range = [0.8, 1.5] }}
compensation = {{ field = "compensation", range = [0.3, 1.5] }}

[metrics]
conversion = {{ kind = "rate", outcome = "booking" }}
price = {{ kind = "kendall", field = "price", best = "low" }}
margin = {{ kind = "average", field = "margin" }}
'{HOSTILE}' = {{ kind = "fairness", field = "market", stakeholder = '{HOSTILE}' }}

[policies]
'{HOSTILE}' = {{ improve = ["price"], floors = {{ ndcg = "-80%" }} }}
greedy = {{ improve = ["ndcg"], floors = {{ conversion = "900%" }} }}
"""


@pytest.fixture(scope="module", autouse=True)
def use_holdout():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(policy_comparison, "MIN_SEARCHES_FOR_HOLDOUT", 0)
        yield


@pytest.fixture(scope="module")
def evaluation(tmp_path_factory, use_holdout):
    """The JSON and the report of one run of the command."""
    directory, definition = tmp_path_factory.mktemp("evaluate"), parse_definition(DEFINITION)
    (directory / "hotels.toml").write_text(DEFINITION, encoding="utf-8")
    log = Marketplace(items=20, definition=definition).generate_log(2000)
    log.batch.item_ids += HOSTILE
    write_log(definition, log, directory / "log.parquet")
    arguments = ["evaluate", str(directory / "hotels.toml"), str(directory / "log.parquet")]
    result = CliRunner().invoke(main, [*arguments, "--json", "--out", str(directory / "report.html")])
    assert result.exit_code == 0, result.output
    report = EvaluationReport(definition, msgspec.json.decode(result.stdout, type=PolicyComparison))
    data = json.loads(result.stdout)
    served = data["policies"][HOSTILE]["results"]["simulation"]
    url = (directory / "report.html").as_uri()
    return SimpleNamespace(arguments=arguments, data=data, served=served, report=report, url=url)


def assert_numbers(text, expected):
    """Assert that the numbers in `text` are `expected`, rounded to the decimals shown."""
    shown = re.findall(r"[-+]?\d+(?:\.\d+)?", re.sub(r"(?<=\d),", "", text.replace("−", "-")))
    assert len(shown) == len(expected), text
    for number, value in zip(shown, expected, strict=True):
        assert float(number) == pytest.approx(value, abs=0.5001 * 10 ** -len(number.partition(".")[2])), text


def assert_delta(cell, delta):
    if cell.strip() == "same":
        assert delta["low"] == delta["high"] == 0
    else:
        factor = 1 if "τ" in cell else 100 / delta["default"]
        assert_numbers(cell, [factor * delta["change"], *sorted((factor * delta["low"], factor * delta["high"]))])


def read_table(table):
    """Return each row's cells by the first line of its header, without role tags."""
    script = (
        "rows => rows.map(row => [row.cells[0].firstChild.data.trim(), [...row.cells].slice(1).map(c => c.innerText)])"
    )
    return dict(table.locator("tbody tr").evaluate_all(script))


def test_first_screen_has_the_decision_money_and_certainty(evaluation, page):  # noqa: F811
    page.goto(evaluation.url)
    data, served = evaluation.data, evaluation.served
    assert data["verdict"]["status"] == "promoted"
    assert page.locator("h2").first.inner_text() == f"Roll out policy “{HOSTILE}”"
    assert page.locator("#summary").bounding_box()["height"] < LAPTOP["height"]
    assert [(total["field"], total["outcome"]) for total in data["totals"]] == [
        ("margin", "booking"),
        (None, "booking"),
        (None, "click"),
    ]
    for card, total in zip(page.locator(".total").all(), data["totals"], strict=True):
        default, change, low, high = (total["delta"][key] for key in ("default", "change", "low", "high"))
        assert_numbers(
            card.inner_text(), [1000, change, 100 * change / default, default, default + change, 95, low, high]
        )

    price_row, average = page.locator(".metric", has_text="average price"), served["averages"]["price"]
    assert_numbers(
        price_row.locator(".levels").inner_text(), [-average["default"], -average["default"] - average["change"]]
    )
    assert_delta(price_row.locator(".change").inner_text(), average)
    assert f"{served['changes']['price']['change']:+.3f} τ" in price_row.inner_text()
    assert "in the top 8" in page.locator(".metric", has_text="per 100 searches").inner_text()
    assert "average margin" in page.locator(".stakeholder", has_text="worse off").inner_text()
    assert "Clearly worse: " in page.locator(".recommendation").inner_text()

    bias = data["position_bias"]
    assert_numbers(page.locator("#position-bias").inner_text(), [bias["exponent"], bias["low"], bias["high"]])
    assert served["changes"]["plain ndcg"]["high"] < 0
    assert_delta(page.locator("#naive-ndcg").inner_text(), served["changes"]["plain ndcg"])


def test_rising_price_is_no_gain_even_if_its_order_improves(evaluation, page):  # noqa: F811
    comparison = msgspec.convert(evaluation.data, PolicyComparison)
    averages = comparison.served_result.averages
    averages["price"] = replace(averages["price"], default=-147.7, change=-1.0, low=-1.2, high=-0.8)
    assert comparison.served_result.deltas["price"].low > 0
    page.set_content(EvaluationReport(evaluation.report.definition, comparison).to_html())
    price_row = page.locator(".metric", has_text="average price")
    assert price_row.locator(".levels").inner_text() == "147.7 → 148.7"
    assert price_row.locator(".worse").inner_text() == "+0.7%"
    assert "average price (+0.7%)" in page.locator(".recommendation").inner_text()


def test_every_table_equals_the_json(evaluation, page):  # noqa: F811
    page.goto(evaluation.url)
    data, impact = evaluation.data, evaluation.data["impact"]
    policy_table = page.locator("details.policy[open] table")
    results = data["policies"][HOSTILE]["results"] | {"LambdaMART": data["baselines"]["lambdamart"]}
    methods = [
        name.replace("best fixed weights", "fixed") for name in policy_table.locator("thead th").all_inner_texts()[2:]
    ]
    assert {"simulation", "LambdaMART"} <= set(methods)
    for name, cells in read_table(policy_table).items():
        for method, cell in zip(methods, cells[1:], strict=True):
            assert_delta(cell, results[method]["changes"][name.replace("naive NDCG", "plain ndcg")])

    for selector, columns in (("#segments table", data["segments"]), ("#rules table", data["rules"])):
        rows = read_table(page.locator(selector))
        assert len(columns) >= 2
        for name in columns[0]["changes"].keys() - {"plain ndcg"}:
            for cell, column in zip(rows[name], columns, strict=True):
                assert_delta(cell, column["changes"][name])
    assert data["rules"][0]["changes"][HOSTILE]["low"] > 0  # a cap on markets makes them more even

    figures = " ".join(page.locator("#movement .figure, .move-row b").all_inner_texts())
    fractions = [impact["first_item_changed"], impact["page_overlap"], *(move["fraction"] for move in impact["moves"])]
    assert_numbers(figures, [100 * fraction for fraction in fractions])
    groups = [group for shift in impact["exposure"] for group in (*shift["gainers"], *reversed(shift["losers"]))]
    for row, group in zip(page.locator(".exposure-row").all(), groups, strict=True):
        assert_numbers(row.locator("small").inner_text(), [group["default"], group["model"]])
    expected_ids = [item["item_id"] for item in impact["example"]["items"][:8]]
    assert page.locator(".after .item-name b").all_text_contents() == expected_ids
    rows = page.locator("#trade-off tbody tr").all()
    for row, point in zip(rows, data["trade_off"], strict=True):
        for cell, key in zip(row.locator("td").all_inner_texts(), ("metric", "ndcg"), strict=True):
            assert_delta(cell, point[key])


def test_report_is_one_inert_file_that_fits_every_screen(evaluation, page):  # noqa: F811
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.goto(evaluation.url)
    assert [url for url in urls if not url.startswith("data:")] == [evaluation.url]
    assert page.title().startswith(HOSTILE)
    page.locator("details").evaluate_all("all => all.forEach(details => details.open = true)")
    assert "conversion" in page.locator(".policy", has_text="greedy").locator(".note").first.inner_text()
    count_cut_tables = "all => all.filter(table => table.scrollWidth > table.clientWidth).length"
    for size in (DESKTOP, LAPTOP, PHONE):
        page.set_viewport_size(size)
        assert not has_horizontal_overflow(page)
        assert bool(page.locator(".scroll").evaluate_all(count_cut_tables)) == (size is PHONE)
    table = page.locator("#segments .scroll")
    table.evaluate("table => table.scrollLeft = 200")
    assert table.locator("tbody th").first.bounding_box()["x"] == pytest.approx(table.bounding_box()["x"])

    images = page.locator("img").evaluate_all("all => all.map(image => image.src)")
    assert len(images) == 3
    for image in images:
        page.set_content(base64.b64decode(image.partition(",")[2]).decode())
        boxes = page.locator("text").evaluate_all("all => all.map(text => text.getBoundingClientRect().toJSON())")
        for first, second in combinations(boxes, 2):
            overlap_x = min(first["right"], second["right"]) - max(first["left"], second["left"])
            overlap_y = min(first["bottom"], second["bottom"]) - max(first["top"], second["top"])
            assert min(overlap_x, overlap_y) < 2


def test_drafted_definition_omits_what_does_not_apply(page):  # noqa: F811
    shop = Shop(0)
    comparison = policy_comparison.compare_policies(shop.definition, shop.generate_log(1500), policies=["margin"])
    page.set_content(EvaluationReport(shop.definition, comparison).to_html())
    assert page.locator(".policy thead th").all_inner_texts() == [
        "Metric",
        "default weights",
        "simulation",
        "LambdaMART",
    ]
    assert page.locator("#classifier, #rules, #segments").count() == 0
    assert comparison.position_bias.source == "bounded"
    assert "not measured" in page.locator("#position-bias").inner_text()
    plot = base64.b64decode(page.locator("#relevance img").get_attribute("src").partition(",")[2]).decode()
    assert ("not measured" in plot, "estimate" in plot) == (True, False)
    for link in page.locator("nav a").all():
        assert page.locator(link.get_attribute("href")).count() == 1


def test_tables_equal_the_json_and_a_notebook_shows_the_report(evaluation, page):  # noqa: F811
    report = evaluation.report
    assert report.to_dict() == evaluation.data
    rows = {(row["policy"], row["method"], row["metric"]): row for row in report.changes.to_pylist()}
    assert rows[HOSTILE, "simulation", "price"]["change"] == evaluation.served["changes"]["price"]["change"]
    assert (None, "lambdamart", "ndcg") in rows
    assert all(table.num_rows for table in report.get_tables().values())
    page.set_content(f"<h1>Notebook</h1>{report._repr_html_()}")
    assert page.frame_locator("iframe").locator("h2").first.inner_text().startswith("Roll out")
    assert page.locator("h1").evaluate("heading => getComputedStyle(heading).fontSize") == "32px"


def test_terminal_shows_methods_rules_and_position_bias(evaluation, capsys):
    print_comparison(evaluation.report.definition, evaluation.report.comparison)
    output = capsys.readouterr().out
    for expected in ("LambdaMART", "at most 2 per market", "no model", "per 1,000 searches", "Position bias: exponent"):
        assert expected in output


def test_full_disk_keeps_the_previous_report(evaluation, tmp_path, monkeypatch):
    def write_part(path, text, encoding):
        path.write_bytes(text[:100].encode())
        raise OSError(errno.ENOSPC, "No space left on device")

    (path := tmp_path / "report.html").write_text("previous")
    monkeypatch.setattr(Path, "write_text", write_part)
    with pytest.raises(WriteError, match=re.escape(f"{path}: No space left")):
        evaluation.report.save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["previous"]


def test_report_never_overwrites_a_log(evaluation):
    result = CliRunner().invoke(main, [*evaluation.arguments, "--out", evaluation.arguments[-1]])
    assert "expected a .html file" in result.stderr
