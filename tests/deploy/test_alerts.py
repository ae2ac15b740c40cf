"""The alert rules, run by promtool on the series that a real worker exposes."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from stream_app.feedback.publishing import publish_model
from tests.support.journals import make_fixed_model
from tests.support.services import produce_messages, wait_until

ROOT = Path(__file__).parents[2]
RULES = ROOT / "deploy" / "alerts.yml"
MANUAL = ROOT / "docs" / "monitoring.md"
FIRING_ALERTS = 'group by (alertname, job) (ALERTS{alertstate="firing"})'
ALERTS = re.findall(r"alert: (\w+)", RULES.read_text())

# A series is its value at the start, and its increase per minute.
HEALTHY_SERIES = {
    "juggler_ready": (1, 0),
    "juggler_healthy": (1, 0),
    "juggler_redis_up": (1, 0),
    "juggler_traffic_ratio": (1, 0),
    "juggler_bad_input_alarm": (0, 0),
    "juggler_lag_searches": (200, 0),
    'juggler_searches_total{arm="model"}': (0, 6000),
    "juggler_model_failures_total": (3, 0),
    'juggler_dead_letters_total{reason="x"}': (0, 2),
    'juggler_model_info{model="1"}': (1, 0),
    "juggler_model_age_seconds": (0, 60),
    "juggler_journal_delay_seconds": (1, 0),
    'juggler_retrainings_total{status="promoted"}': (0, 1 / 60),
    'juggler_retrainings_total{status="failed"}': (5, 0),
    'juggler_outcomes_total{result="joined"}': (0, 100),
    'juggler_outcomes_total{result="unsampled"}': (0, 5000),
    'juggler_outcomes_total{result="unmatched"}': (0, 10),
    'juggler_outcomes_total{result="invalid"}': (0, 10),
}
FAILED, PROMOTED = (f'juggler_retrainings_total{{status="{status}"}}' for status in ("failed", "promoted"))
FAULTS = [
    (None, {}),
    (None, {'juggler_outcomes_total{result="unmatched"}': (0, 100), "juggler_traffic_ratio": (0, 0)}),
    (None, {FAILED: (0, 1 / 600)}),
    ("JugglerAbsent", dict.fromkeys(HEALTHY_SERIES) | {"juggler_ready": "1x1400 stale"}),
    ("JugglerWorkerStuck", {"juggler_healthy": (0, 0)}),
    ("JugglerWorkerStuck", {"juggler_ready": (0, 0)}),
    ("JugglerLag", {"juggler_lag_searches": (600, 0)}),
    ("JugglerBadInput", {"juggler_bad_input_alarm": (1, 0)}),
    ("JugglerDeadLetters", {'juggler_dead_letters_total{reason="x"}': (0, 10)}),
    ("JugglerFallbacks", {"juggler_model_failures_total": (0, 1)}),
    ("JugglerDrift", {'juggler_problem{code="drift",severity="critical"}': (1, 0)}),
    ("JugglerFloorBroken", {'juggler_problem{code="floor_broken",severity="warning"}': (1, 0)}),
    ("JugglerSampleRatioMismatch", {'juggler_problem{code="sample_ratio_mismatch",severity="warning"}': (1, 0)}),
    ("JugglerProblem", {'juggler_problem{code="heavy_user",severity="warning"}': (1, 0)}),
    ("JugglerModelOld", {"juggler_model_age_seconds": (200_000, 60)}),
    ("JugglerNoModel", {'juggler_model_info{model="none"}': (1, 0), "juggler_model_age_seconds": None}),
    ("JugglerRetrainingFails", {FAILED: (0, 1 / 60)}),
    ("JugglerRetrainingFails", {FAILED: (0, 1 / 1440), PROMOTED: (7, 0)}),
    ("JugglerOutcomesUnjoined", {'juggler_outcomes_total{result="unmatched"}': (0, 20)}),
    ("JugglerOutcomesStopped", {name: (9, 0) for name in HEALTHY_SERIES if "outcomes" in name}),
    ("JugglerJournalBehind", {"juggler_journal_delay_seconds": (0, 60)}),
    ("JugglerRedisDown", {"juggler_redis_up": (0, 0)}),
]


def build_test_case(alert, changes):
    """Return a promtool test with a ready installation, and one whose series have `changes`."""
    input_series = [
        {
            "series": f'{name.rstrip("}")}{"," if "{" in name else "{"}job="{job}",instance="{instance}"}}',
            "values": values if isinstance(values, str) else "{}+{}x1500".format(*values),
        }
        for job, series in (("healthy", {"juggler_ready": (1, 0)}), ("faulty", HEALTHY_SERIES | changes))
        for name, values in series.items()
        for instance in "ab"
        if values
    ]
    expected = [{"labels": f'{{alertname="{alert}",job="faulty"}}', "value": 1}] if alert else []
    query = {"expr": FIRING_ALERTS, "eval_time": "25h", "exp_samples": expected}
    return {"name": f"{alert} {changes}", "interval": "1m", "input_series": input_series, "promql_expr_test": [query]}


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool, from Prometheus")
def test_each_fault_fires_only_its_alert_for_its_installation(tmp_path):
    assert {alert for alert, _ in FAULTS} == {None, *ALERTS}
    never_scraped = {
        "expr": FIRING_ALERTS,
        "eval_time": "1h",
        "exp_samples": [{"labels": '{alertname="JugglerAbsent"}', "value": 1}],
    }
    cases = [*(build_test_case(*fault) for fault in FAULTS), {"interval": "1m", "promql_expr_test": [never_scraped]}]
    (tmp_path / "tests.json").write_text(
        json.dumps({"rule_files": [str(RULES)], "evaluation_interval": "10m", "tests": cases})
    )
    for arguments in (["check", "rules", RULES], ["test", "rules", tmp_path / "tests.json"]):
        process = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
        assert process.returncode == 0, process.stdout + process.stderr


def test_manual_lists_every_problem_code_and_rules_use_no_other():
    source = "".join(path.read_text() for path in (ROOT / "stream_app").rglob("*.py"))
    codes = set(re.findall(r'\bProblem\(\s*"(\w+)"', source))
    section = MANUAL.read_text().partition("## Problems")[2].partition("\n## ")[0]
    first_cells = "".join(re.findall(r"^\|([^|]*)\|", section, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", first_cells)) == codes
    assert set("|".join(re.findall(r'code[=!~]+"([^"]+)"', RULES.read_text())).split("|")) <= codes


def test_rules_and_manual_match_what_a_worker_exposes(start_worker, settings):
    worker = start_worker("hotels")
    produce_messages(settings, settings.topics.searches, [b"not a search", {"search_id": "s", "items": [{"id": 1}]}])
    publish_model(settings, make_fixed_model(0.5))

    def scrape_families():
        return list(text_string_to_metric_families(worker.request("/metrics")[1].decode()))

    def scrape_samples():
        return [sample for family in scrape_families() for sample in family.samples]

    rules = RULES.read_text()
    wait_until(lambda: set(re.findall(r"juggler_\w+", rules)) <= {sample.name for sample in scrape_samples()})
    samples = scrape_samples()
    for name, label, values in re.findall(r'(juggler_\w+)\{(?!code)(\w+)[=!~]+"([^"]+)"', rules):
        exposed_values = {sample.labels[label] for sample in samples if sample.name == name}
        assert set(values.split("|")) <= exposed_values | {"none"}, name

    manual = MANUAL.read_text()
    names = {family.name + "_total" * (family.type == "counter") for family in scrape_families()}
    assert set(re.findall(r"juggler_\w+", manual)) == {name for name in names if name.startswith("juggler_")}
    assert re.findall(r"^\| `(Juggler[A-Z]\w+)`", manual, re.MULTILINE) == ALERTS
