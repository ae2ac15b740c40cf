import numpy as np
import pytest

from stream_app.config.definition import Metric
from stream_app.config.definition_loader import load_definition
from stream_app.experiment.lift import Lift, MetricLift
from stream_app.ranking.gate_result import MetricDelta
from stream_app.reporting.formatting import FormattedDelta, describe_metric, format_number
from stream_app.reporting.lift_rows import build_lift_rows
from stream_app.reporting.lift_summaries import build_lift_series
from stream_app.storage.lift_store import LiftPoint

SHOP = load_definition("shop")


@pytest.mark.parametrize(
    ("metric", "values", "expected"),
    [
        (Metric(kind="rate"), (0.04, 0.002, -0.001, 0.005), "4.00 4.20 +5.0% −2.5% to +12.5% unclear"),
        (Metric(kind="average", best="low"), (-200, 10, 8, 14), "200.0 190.0 −5.0% −7.0% to −4.0% better"),
        (Metric(kind="value"), (-2, -1, -1.5, -0.5), "−2.00 −3.00 −50.0% −75.0% to −25.0% worse"),
        (Metric(kind="kendall"), (0.001, 0.05, 0.04, 0.06), "0.001 0.051 +0.050 τ +0.040 to +0.060 better"),
        (Metric(kind="ndcg"), (0, 0, 0, 0), "0.00 0.00 same  same"),
    ],
)
def test_delta_is_formatted_in_its_metrics_units(metric, values, expected):
    fields = dict(zip(("default", "change", "low", "high"), values, strict=True))
    delta = FormattedDelta(metric, MetricDelta(metric="m", basis="exact", deviation=1, **fields))
    assert " ".join([delta.before, delta.after, delta.difference, delta.interval, delta.direction]) == expected


def test_non_finite_numbers_are_formatted():
    assert [format_number(value) for value in (np.inf, -np.inf, np.nan)] == ["∞", "−∞", "–"]


def test_lift_rows_with_one_unit_share_a_scale():
    rate = MetricLift("conversion", None, False, False, 0.04, -0.002, -0.005, 0.001, -0.05, -0.12, 0.03, 0.004)
    fairness = MetricLift("sellers", None, False, True, 10.0, 0.3, 0.2, 0.4, 0.03, 0.02, 0.04, 0.1)
    sellers, conversion = build_lift_rows(SHOP, Lift(1000, 50, [rate, fairness]))

    assert (conversion.before, conversion.after, conversion.difference) == ("4.00", "3.80", "−5.0%")
    assert (conversion.interval, conversion.minimum_detectable_effect) == ("−12.0% to +3.0%", "±10.0%")
    assert (sellers.interval, sellers.minimum_detectable_effect) == ("+2.0% to +4.0%", "")
    assert (conversion.direction, sellers.direction) == ("unclear", "better")
    assert conversion.bar + sellers.bar == pytest.approx(np.array([-12, -5, 3, 2, 3, 4]) / 12)


@pytest.mark.parametrize(("newest_count", "expected_starts"), [(100, [0]), (500, [0, 1])])
def test_series_omits_a_period_that_has_just_begun(newest_count, expected_starts):
    metrics = [MetricLift("sellers", None, False, True, 10.0, 0.3, 0.2, 0.4, 0.03, 0.02, 0.04, 0.1)]
    periods = [LiftPoint(0, 1, Lift(1000, 0, metrics)), LiftPoint(1, 2, Lift(newest_count, 0, metrics))]
    (series,) = build_lift_series(SHOP, periods)
    assert [point.start for point in series.points] == expected_starts
    assert (series.unit, series.points[0].change) == ("%", pytest.approx(3))


def test_live_and_offline_quantities_are_named_apart():
    lifts = [MetricLift(name, None, False, False, 2.76, 0, -1, 1, 0, -1, 1, 1) for name in ("ndcg", "conversion")]
    ndcg, conversion = build_lift_rows(SHOP, Lift(1000, 50, lifts))
    assert ndcg.label.startswith("outcome gain")
    assert conversion.description.endswith("at any position")
    assert describe_metric(SHOP, SHOP.metrics["conversion"]).endswith("in the top 20")
