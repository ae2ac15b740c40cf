"""The dashboard of real workers, in Chromium, and `juggler status` beside it."""

import dataclasses
import json
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import confluent_kafka
import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

from stream_app.cli import main
from stream_app.client.replay import replay_log
from stream_app.config.definition_loader import load_definition, parse_definition, read_presets
from stream_app.config.settings import get_variable_name
from stream_app.feedback.publishing import publish_model
from stream_app.kafka.clients import run_coroutine
from stream_app.local.marketplace_simulator import Marketplace
from stream_app.local.services import Kafka
from tests.support.browser import DESKTOP, LAPTOP, PHONE, has_horizontal_overflow, page, run_prefix_proxy  # noqa: F401
from tests.support.journals import make_fixed_model
from tests.support.services import produce_messages, wait_until

HOSTILE = "<img src=x onerror=alert(1)></script><b>$style" + "W" * 40
SEARCH = {"search_id": "s", "items": [{"id": "a", "utility": 1}]}
expect.set_options(timeout=90_000)


def build_hostile_definition():
    """Return the preset, with markup in its name, a field, an adjustment, a metric, a stakeholder and a policy."""
    text = read_presets()["hotels"] + '\n[[routes]]\nwhen = { country = "c-8" }\nskip = true\n'
    for name in ("hotels", "guest_rating", "compensation", "providers", "VI"):
        text = re.sub(rf'"{name}"|^{name}\b', json.dumps(name + HOSTILE), text, flags=re.MULTILINE)
    return text


def call_in_thread(function, *arguments, **options):
    """Playwright runs an event loop in the test's thread, so code with a loop of its own needs another."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments, **options).result()


@pytest.fixture
def run_command(variables):
    def run(*arguments):
        environment = {get_variable_name(name): str(value) for name, value in variables.items()}
        result = call_in_thread(CliRunner().invoke, main, list(map(str, arguments)), env=environment)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run


@contextmanager
def produce_searches_steadily(settings, rate):
    producer = confluent_kafka.Producer({"bootstrap.servers": settings.kafka, "linger.ms": 0})
    stop_event = threading.Event()

    def produce():
        start_time, count = time.monotonic(), 0
        while not stop_event.wait(start_time + count / rate - time.monotonic()):
            count += 1
            producer.produce(settings.topics.searches, json.dumps(SEARCH | {"search_id": f"r{count}"}).encode())
        producer.flush(30)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(produce)
        try:
            yield
        finally:
            stop_event.set()


def test_new_installation_then_traffic_on_several_workers(page, start_worker, settings, run_command):  # noqa: F811
    worker = start_worker("hotels", token="sesame")
    page.clock.set_system_time(time.time() - 600)
    paths = set()
    page.on("request", lambda request: paths.add(re.sub(r"http://[^/]+", "", request.url)))
    with run_prefix_proxy(worker.url, "/tools/juggler") as url:
        page.goto(url.replace("//", "//anyone:sesame@"))
        expect(page.locator("#health")).to_contain_text(
            f"1 worker connected, waiting for searches on {settings.topics.searches}"
        )
        expect(page.locator("#next-step code")).to_have_text("juggler replay DEF LOG")
        expect(page.locator("#serving")).to_contain_text("100%default weights")
        expect(page.locator("#workers")).to_contain_text(re.compile(r"started (\d+ (s|min) ago|just now)"))
        assert page.locator("#next-step").inner_text() in run_command("status").replace("`", "")

        with produce_searches_steadily(settings, 25):
            expect(page.locator("#tiles .figure").first).to_have_text(re.compile(r"^2[456] "))
            wait_until(lambda: 24 <= json.loads(run_command("status", "--json"))["rates"]["searches"] <= 26)
        expect(page.locator("#next-step")).to_contain_text(settings.topics.outcomes)
        expect(page.locator("#tiles .figure").nth(2)).to_have_text("0 searches waiting")
        assert json.loads(run_command("status", "--json"))["lag"]["rank"] == 0

        produce_messages(settings, settings.topics.searches, [b"not a search"] * 3)
        expect(page.locator("#tiles .figure").nth(3)).to_have_text(re.compile(r"^3 +in \d+ (s|min)$"))
        page.goto("about:blank")
    assert paths == {"/tools/juggler", "/tools/juggler/status"}

    assert worker.stop() == 0
    assert "No rank worker" in run_command("status")
    workers = [start_worker("hotels", "--role", "rank", wait=False) for _ in range(2)]
    page.goto(workers[0].wait_ready().url)
    expect(page.locator("#workers .badge")).to_have_text(["ready", "ready"])
    for partition in range(settings.partitions):
        produce_messages(settings, settings.topics.searches, [b"not a search"], partition=partition)
    expect(page.locator("#tiles .figure").nth(3)).to_contain_text(f"{3 + settings.partitions} ")
    expect(page.locator("#totals")).to_contain_text("All workers, past and present, over the last")
    expect(page.locator("#health")).to_contain_text("No worker has the role learn")


def test_models_lift_and_the_traffic_switch(page, start_worker, settings, run_command, tmp_path):  # noqa: F811
    (source := tmp_path / "hostile.toml").write_text(build_hostile_definition())
    definition, manual = parse_definition(source.read_text()), dataclasses.replace(settings, promote="manual")
    worker = start_worker(source, holdback=0.5, outcome_wait="1s", promote="manual")
    page.goto(worker.url)
    expect(page.locator("#definition")).to_have_text(f"hotels{HOSTILE}")
    expect(page.locator("#serving")).to_contain_text("country is c-8: arrival order")

    publish_model(manual, make_fixed_model(0.9, definition=load_definition("hotels").with_options(policy="III")))
    publish_model(manual, make_fixed_model(12.5, definition=definition, utility=11.0))
    expect(page.locator("#models .badge")).to_have_text(["passed, waiting", "other definition"])
    expect(page.locator("#next-step code")).to_have_text("juggler models promote 2")
    run_command("models", "promote", 2)
    expect(page.locator("#models .badge").first).to_have_text("active")
    expect(page.locator("#models")).to_contain_text("Promoted model 2")
    expect(page.locator("#weights")).to_have_text("Model 2 has not ranked a search yet.")
    expect(page.locator("#serving .slice b")).to_have_text(["50%", "50%"])

    log = Marketplace(items=32).generate_log(700)
    call_in_thread(run_coroutine, replay_log(settings, definition, log))
    expect(page.locator("#learning")).to_contain_text(re.compile(r"\d{3} searches, 0 waiting"))
    expect(page.locator("#lift .row")).to_have_count(11)
    expect(page.locator("#lift h3")).to_have_text(["customers", f"providers{HOSTILE}", "system"])
    expect(page.locator("#totals")).to_contain_text(f"guest_rating{HOSTILE}: missing")
    wait_until(
        lambda: (
            sum(worker.get_status()["worker"]["searches"].values()) == 700
            and not worker.get_status()["journal"]["waiting"]
        )
    )
    for metric in worker.get_status()["lift"]["model"]["metrics"]:
        name, kind = metric["metric"], definition.metrics[metric["metric"]].kind
        if kind == "kendall":
            figures = "{change:+.3f} τ{low:+.3f} to {high:+.3f}".format(**metric)
        elif metric["paired"]:
            figures = "{:+.1%}{:+.1%} to {:+.1%}".format(
                *(metric[key] / metric["baseline"] for key in ("change", "low", "high"))
            )
        else:
            figures = "{relative:+.1%}{relative_low:+.1%} to {relative_high:+.1%}".format(**metric)
        label = page.get_by_text("outcome gain (for ndcg)" if name == "ndcg" else name, exact=True)
        expect(page.locator("#lift .row", has=label)).to_contain_text(figures.replace("-", "−"))
    expect(page.locator("#series circle").first).to_be_attached()
    assert "where destination_type is beach" in run_command("status", "--by", "destination_type")

    weight = page.locator("#weights .row", has_text="compensation").locator("div").last
    expect(weight).to_have_text("12.50")
    assert page.locator("main img, main script").count() == 0
    for size in (PHONE, DESKTOP, LAPTOP):
        page.set_viewport_size(size)
        assert not has_horizontal_overflow(page)
        assert weight.evaluate("cell => cell.scrollWidth <= cell.clientWidth && cell.clientHeight < 30")

    run_command("traffic", "off")
    publish_model(settings, make_fixed_model(0.5, definition=definition))
    expect(page.locator("#banner")).to_contain_text("arrival order")
    expect(page.locator("#serving")).to_have_text("100%arrival order")
    expect(page.locator("#models")).to_contain_text("Promoted model 3")
    expect(page.locator("#weights")).to_contain_text("arrival order")
    expect(page.locator("#series .swap-label").first).to_have_text("model 3")
    page.select_option("#scope", "overall")
    expect(page.locator("#lift .badge")).to_have_text("paused")
    assert "(paused)" in run_command("status")

    run_command("traffic", "20%")
    run_command("models", "rollback")
    expect(page.locator("#banner")).to_be_hidden()
    expect(page.locator("#models .badge")).to_have_text(["rolled back", "active", "other definition"])
    expect(page.locator("#weights")).to_contain_text("Model 2")
    run_command("experiment", "start", "spring", "III=25%", "IV=75%")
    expect(page.locator("#serving .slice b")).to_have_text(["2.5%", "7.5%", "10%", "80%"])
    expect(page.locator("#experiment")).to_contain_text("Undecided on outcome gain (for ndcg)")
    page.select_option("#policy", "IV")
    expect(page.locator("#weights")).not_to_contain_text("Model 2")


def test_model_file_and_outages(page, start_worker, own_redis, group, tmp_path):  # noqa: F811
    kafka = Kafka(group)
    kafka.configure()
    kafka.start()
    make_fixed_model(0.5).save(path := tmp_path / "best.model")
    worker = start_worker("hotels", "--role", "rank", "--model", path, kafka=kafka.address, redis=own_redis.url)
    page.goto(worker.url)
    for section in ("#serving", "#models", "#lift"):
        expect(page.locator(section)).to_contain_text(f"the file {path}")
    expect(page.locator("#health .problem")).to_have_count(0)

    kafka.process.send_signal(signal.SIGSTOP)
    own_redis.kill()
    expect(page.locator("#health")).to_contain_text(f"Redis at {own_redis.url}")
    expect(page.locator("#learning")).to_have_text("Unknown while Redis is unavailable.")
    expect(page.locator("#serving")).to_contain_text(f"the file {path}")
    expect(page.locator("#tiles .stale")).to_contain_text(re.compile(r"Lag \(stale\)0 as of \d+ s ago"))
    expect(page.locator("#health")).to_contain_text("has not been consuming from Kafka")

    worker.process.send_signal(signal.SIGSTOP)
    kafka.process.send_signal(signal.SIGCONT)
    expect(page.locator("#connection")).to_contain_text(re.compile(r"does not answer. The figures below are \d+ s old"))
    own_redis.start()
    worker.process.send_signal(signal.SIGCONT)
    expect(page.locator("#connection")).to_be_empty()
    expect(page.locator("#health .problem")).to_have_count(0)


def test_status_costs_a_rank_worker_no_heavy_import():
    code = "import sys, stream_app.reporting.dashboard, stream_app.worker.status_service; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"duckdb", "lightgbm", "matplotlib", "pyarrow", "scipy.special"} & set(modules)
