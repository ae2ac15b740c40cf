"""A/B tests between policies: their configuration, and their analysis with anytime-valid intervals."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np
from msgspec import Struct

from stream_app.batch import Floats
from stream_app.config.definition import Definition, require_choice
from stream_app.errors import JugglerError
from stream_app.experiment.accumulator import LiftAccumulator, select_totals
from stream_app.experiment.guardrails import MIN_GUARDRAIL_BUCKETS, has_sample_ratio_mismatch
from stream_app.experiment.lift import (
    POWER_QUANTILE,
    WEIGHT,
    WEIGHTED_SUM,
    Lift,
    LiftEstimate,
    LiftTotals,
    build_metric_lift,
    estimate_lift,
    get_sequential_critical_value,
)
from stream_app.runtime.problem import Problem

HOLDBACK_VARIANT = "holdback"
ALPHA = 0.05  # the probability that any interval of an experiment ever misses its true value
MIN_RELATIVE_EFFECT = 0.01  # the traffic needed is never planned for a smaller difference
_TIME_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1))


class ExperimentError(JugglerError):
    """An experiment's configuration is invalid."""


class Experiment(Struct, kw_only=True):
    """A split of the re-ranked traffic that matches no route."""

    name: str  # also the salt of the assignment
    shares: dict[str, float]  # the fraction of users of each policy
    metric: str = ""  # the primary metric, which decides the winner
    started_at: float = 0.0
    stopped_at: float | None = None


class Comparison(Struct):
    policy: str
    baseline: str  # another policy, or HOLDBACK_VARIANT
    lift: Lift


class ExperimentResult(Struct, kw_only=True):
    name: str
    started_at: float
    stopped_at: float | None
    shares: dict[str, float]
    metric: str
    searches: dict[str, int]  # by variant
    default_searches: dict[str, int]  # by policy: searches that default weights served, for lack of a model
    comparisons: list[Comparison]
    winner: str | None  # the policy that is clearly better than every other on `metric`
    winners_by_metric: dict[str, str]
    required_searches: int | None  # without a winner: the total at which the observed difference would show
    required_seconds: float | None  # the time until then, at the rate so far
    problems: list[Problem]

    def format_conclusion(self) -> str:
        """Return one or two sentences: the winner, or the traffic that a decision needs."""
        if self.winner:
            return f"Winner: {self.winner} is clearly better on {self.metric}."
        if self.required_searches is None or self.required_seconds is None:
            return f"Undecided on {self.metric}: too few searches have been finalized for an interval."
        unit, unit_seconds = next(
            (pair for pair in _TIME_UNITS if self.required_seconds >= 2 * pair[1]), _TIME_UNITS[-1]
        )
        duration = f"{max(2, self.required_seconds / unit_seconds):,.0f} more {unit}"
        estimate = f"Undecided on {self.metric}. A decision needs about {self.required_searches:,} searches in all"
        return f"{estimate}." if self.stopped_at else f"{estimate}: {duration} at the rate so far."


def build_experiment(
    definition: Definition, name: str, shares: Mapping[str, float], metric: str | None, now: float
) -> Experiment:
    """Return a validated experiment that starts `now`. Raises ExperimentError or DefinitionError.

    The default `metric` is the first outcome objective of the policies of `shares`, or else NDCG.
    """
    if not re.fullmatch(r"[\w.-]{1,100}", name):
        raise ExperimentError(
            f"Expected a name of at most 100 letters, digits, dots, dashes and underscores, got {name!r}."
        )
    for policy in shares:
        require_choice("policy", policy, definition.policies)
    if HOLDBACK_VARIANT in shares:
        raise ExperimentError(f"A policy in an experiment cannot be named {HOLDBACK_VARIANT}.")
    if len(shares) < 2:
        raise ExperimentError("Name at least two policies. `juggler status` compares one policy with the holdback.")
    total = sum(shares.values())
    if min(shares.values()) <= 0 or abs(total - 1) > 0.0101:  # allows 33% three times
        raise ExperimentError(f"Expected shares above 0% that add up to 100%, got a sum of {100 * total:g}%.")
    objectives = [objective for policy in shares for objective in definition.policies[policy].improve]
    outcome_objectives = [objective for objective in objectives if definition.metrics[objective].needs_outcomes]
    metric = metric or next(iter(outcome_objectives), definition.ndcg_metric)
    require_choice("--metric", metric, definition.metrics)
    normalized_shares = {policy: fraction / total for policy, fraction in shares.items()}
    return Experiment(name=name, shares=normalized_shares, metric=metric, started_at=now)


def analyze_experiment(
    definition: Definition,
    experiment: Experiment,
    accumulators: Mapping[str, LiftAccumulator],
    excluded_buckets: Sequence[int] = (),
    alpha: float = ALPHA,
) -> ExperimentResult:
    """Compare each policy of `experiment` with the holdback and with each other, from each variant's accumulator.

    An accumulator has the variant's served values as its treatment and, for exact metrics, the values under default
    weights as its control. All intervals are confidence sequences, and hold together with probability 1 − `alpha`:
    half of `alpha` goes to the primary metric, and each metric's share is divided among the comparisons.
    """
    policies = list(experiment.shares)
    variants = {name: accumulators.get(name) or LiftAccumulator() for name in (*policies, HOLDBACK_VARIANT)}
    totals = {
        name: select_totals(definition, accumulator.totals, excluded_buckets) for name, accumulator in variants.items()
    }
    pairs = [(policy, HOLDBACK_VARIANT) for policy in policies] + [(b, a) for a, b in combinations(policies, 2)]
    primary_alpha = alpha / 2 / len(pairs)
    secondary_alpha = primary_alpha / max(1, len(definition.metrics) - 1)
    updated_at = max(filter(None, (accumulator.updated_at for accumulator in variants.values())), default=None)

    comparisons, primary_estimates = [], {}
    for policy, baseline in pairs:
        lift = Lift(variants[policy].search_count, variants[baseline].search_count, [], updated_at)
        for name in definition.metrics:
            if estimate := _estimate_difference(definition, name, totals[policy], totals[baseline], baseline):
                metric_alpha = primary_alpha if name == experiment.metric else secondary_alpha
                critical_value = get_sequential_critical_value(
                    estimate.search_count, estimate.bucket_count, metric_alpha
                )
                lift.metrics.append(build_metric_lift(definition, name, estimate, critical_value))
                if name == experiment.metric and baseline != HOLDBACK_VARIANT:
                    primary_estimates[policy, baseline] = estimate
        comparisons.append(Comparison(policy, baseline, lift))

    winners = _find_winners(definition, policies, comparisons)
    search_count = sum(accumulator.search_count for accumulator in variants.values())
    required_searches = required_seconds = None
    if experiment.metric not in winners and len(primary_estimates) == len(pairs) - len(policies):
        factor = _estimate_traffic_factor(primary_estimates, primary_alpha)
        required_searches = int(float(f"{factor * search_count:.2g}"))
        required_seconds = max(0.0, (factor - 1) * ((updated_at or 0) - experiment.started_at))
    return ExperimentResult(
        name=experiment.name,
        started_at=experiment.started_at,
        stopped_at=experiment.stopped_at,
        shares=experiment.shares,
        metric=experiment.metric,
        searches={name: accumulator.search_count for name, accumulator in variants.items()},
        default_searches={policy: variants[policy].default_count for policy in policies},
        comparisons=comparisons,
        winner=winners.get(experiment.metric),
        winners_by_metric=winners,
        required_searches=required_searches,
        required_seconds=required_seconds,
        problems=_check_policies(definition, experiment) or _check_sample_ratios(definition, experiment, totals),
    )


def _estimate_difference(
    definition: Definition, name: str, totals: LiftTotals, baseline_totals: LiftTotals, baseline: str
) -> LiftEstimate | None:
    is_exact = not definition.metrics[name].needs_outcomes
    if name in totals and is_exact and baseline == HOLDBACK_VARIANT:
        return estimate_lift(totals[name], paired=True, min_buckets=MIN_GUARDRAIL_BUCKETS)
    if name not in totals or name not in baseline_totals:
        return None
    served, default = np.stack([totals[name], baseline_totals[name]], axis=1)
    if is_exact and default[:, WEIGHT].any():
        # The value under default weights is a covariate that the assignment cannot affect. Removing it cuts variance.
        default_mean = default[:, WEIGHTED_SUM].sum() / default[:, WEIGHT].sum()
        served[:, WEIGHTED_SUM] -= default[:, WEIGHTED_SUM] - default_mean * default[:, WEIGHT]
    return estimate_lift(served, paired=False, min_buckets=MIN_GUARDRAIL_BUCKETS)


def _find_winners(definition: Definition, policies: Sequence[str], comparisons: Sequence[Comparison]) -> dict[str, str]:
    """Return, by metric, the policy that is clearly better than each other policy."""
    win_counts = {name: dict.fromkeys(policies, 0) for name in definition.metrics}
    for comparison in comparisons:
        for lift in comparison.lift.metrics if comparison.baseline != HOLDBACK_VARIANT else ():
            rounding_error = 1e-9 * abs(lift.baseline)
            win_counts[lift.metric][comparison.policy] += lift.low > rounding_error
            win_counts[lift.metric][comparison.baseline] += lift.high < -rounding_error
    return {
        name: policy
        for name, counts in win_counts.items()
        for policy, count in counts.items()
        if count == len(policies) - 1
    }


def _estimate_traffic_factor(estimates: Mapping[tuple[str, str], LiftEstimate], alpha: float) -> float:
    """Return by what factor traffic must grow for the leading policy to be separated from the rest, with 80% power."""
    means = {}
    for (policy, baseline), estimate in estimates.items():
        means[policy], means[baseline] = estimate.treatment, estimate.control
    leader, factor = max(means, key=means.__getitem__), 1.0
    for estimate in (estimate for pair, estimate in estimates.items() if leader in pair):
        effect = max(abs(estimate.treatment - estimate.control), MIN_RELATIVE_EFFECT * abs(estimate.control), 1e-12)
        for _ in range(5):  # the critical value grows with the logarithm of the traffic, so this converges quickly
            critical_value = get_sequential_critical_value(factor * estimate.search_count, estimate.bucket_count, alpha)
            factor = max(factor, ((critical_value + POWER_QUANTILE) * estimate.get_standard_error() / effect) ** 2)
    return factor if math.isfinite(factor) else 1.0


def _check_policies(definition: Definition, experiment: Experiment) -> list[Problem]:
    if experiment.stopped_at or not (names := [name for name in experiment.shares if name not in definition.policies]):
        return []
    message = (
        f"The definition lacks the policy {', '.join(names)} of the experiment {experiment.name}, "
        f"so those users get the policy {definition.policy}."
    )
    return [Problem("experiment_policy_missing", message, "Restore the policy, or run `juggler experiment stop`.")]


def _check_sample_ratios(
    definition: Definition, experiment: Experiment, totals: Mapping[str, LiftTotals]
) -> list[Problem]:
    bucket_weights: dict[str, Floats] = {
        policy: totals[policy][definition.ndcg_metric][0, WEIGHT]
        for policy in experiment.shares
        if definition.ndcg_metric in totals[policy]
    }
    if not bucket_weights:
        return []
    total = np.sum(list(bucket_weights.values()), axis=0)
    for policy, fraction in experiment.shares.items():
        observed = bucket_weights.get(policy, 0 * total)
        if has_sample_ratio_mismatch(observed, fraction * total, total):
            message = (
                f"Policy {policy} has {observed.sum() / total.sum():.1%} of the searches of the experiment "
                f"{experiment.name} instead of {fraction:.1%}, so its results may be biased."
            )
            action = f"Check that every worker's definition has the policies {', '.join(experiment.shares)}."
            return [Problem("sample_ratio_mismatch", message, action)]
    return []
