"""From a log to models with gate results."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from stream_app.batch import SearchLog
from stream_app.config.definition import MAX_TOP_K, Definition
from stream_app.errors import TrainingError
from stream_app.evaluation.promotion_gate import apply_promotion_gate, build_floor_tests
from stream_app.progress import ProgressCallback, ignore_progress
from stream_app.ranking.gate_result import GateResult
from stream_app.ranking.input_profile import build_input_profile
from stream_app.ranking.model import Model
from stream_app.ranking.routing import drop_skipped_searches, select_own_searches
from stream_app.training.candidate_search import CandidateSearch
from stream_app.training.classifier import fit_classifier
from stream_app.training.training_setup import MIN_SEARCHES, TrainingSetup, build_training_setup, prepare_training

_MAX_REFIT_SEARCHES = 10_000
_MAX_CALIBRATION_STEPS = 3
_MIN_MARGIN_STEP = 0.002
_MAX_CALIBRATED_ERROR = 0.08  # of the default. A wider interval calls for more data, not for a smaller gain
_MAX_FRACTION_BEYOND_TOP_K = 0.2
_EVALUATION_STAGE = "Evaluating on the holdout"
_OWN_TRAFFIC_NOTE = "It was trained and gated only on the searches that the routes give to this policy."


def train_model(
    definition: Definition,
    log: SearchLog,
    *,
    incumbent: Model | None = None,
    default_policy: str | None = None,
    refit: bool = False,
    seed: int = 0,
    progress: ProgressCallback = ignore_progress,
) -> Model:
    """Fit on the training set of `log`, and apply the gate on its holdout. Raises TrainingError.

    `default_policy` serves the searches that match no route; by default, it is the policy of `definition`.
    With `refit`, a log too small to spare the holdout is then fitted whole, and the gate result is that of the first
    fit. Never refit a model that the gate result alone will activate.
    """
    log = drop_skipped_searches(definition, log)
    with threadpool_limits(1, "blas"):  # sums round differently on more threads, and that would change the model
        setup = prepare_training(definition, log, progress)
        model = _train_policy(definition, default_policy or definition.policy, log, setup, incumbent, seed, progress)
        if not refit or len(log) >= _MAX_REFIT_SEARCHES or _OWN_TRAFFIC_NOTE in model.notes:
            return model
        window = log.slice(len(log) - len(setup.training_set) - len(setup.holdout), len(log))
        setup = build_training_setup(definition, window, setup.holdout, setup.position_bias, progress)
        refitted = fit_policy(
            definition, setup, seed=seed, gate_margins=model.diagnostics.gate_margins, progress=progress
        )
    note = "The log is small, so after the gate, the model was fitted again on the training set and the holdout."
    return replace(refitted, notes=[*refitted.notes, note], gate_result=model.gate_result)


def train_models(
    definitions: Sequence[Definition],
    log: SearchLog,
    *,
    incumbents: Sequence[Model | None] = (),
    seed: int = 0,
    progress: ProgressCallback = ignore_progress,
) -> list[Model | TrainingError]:
    """Return a gated model, or the error, for each of `definitions`, which differ only in their policy.

    The first has the default policy. All share one relevance model. Raises InsufficientDataError for a small `log`.
    """
    results: list[Model | TrainingError] = []
    log = drop_skipped_searches(definitions[0], log)
    with threadpool_limits(1, "blas"):
        setup = prepare_training(definitions[0], log, progress)
        for definition, incumbent in itertools.zip_longest(definitions, incumbents):
            try:
                results.append(_train_policy(definition, definitions[0].policy, log, setup, incumbent, seed, progress))
            except TrainingError as error:
                results.append(error)
    return results


def fit_policy(
    definition: Definition,
    setup: TrainingSetup,
    *,
    seed: int = 0,
    gate_margins: Mapping[str, float] | None = None,
    progress: ProgressCallback = ignore_progress,
) -> Model:
    """Return an ungated model for the definition's policy and method. Raises TrainingError.

    Floors on outcome metrics are raised by `gate_margins`, by default as far as their tests on the holdout need.
    """
    log = setup.training_set
    if definition.method == "classifier":
        model = fit_classifier(definition, log, progress)
    else:
        value_bounds = setup.get_value_bounds(definition)
        search = CandidateSearch(definition, log, setup.relevance_model, value_bounds, seed, progress)
        model = _calibrate_floors(search, setup) if gate_margins is None else search.build_model(gate_margins)
    return replace(model, input_profile=build_input_profile(model, log.batch))


def _calibrate_floors(search: CandidateSearch, setup: TrainingSetup) -> Model:
    """Return the model with about the smallest gate margins that pass the tests of its floors; else with none.

    These models share nearly all of their error on the holdout, so choosing among them does not bias the estimate.
    """
    model = first_model = search.build_model()
    definition = model.definition
    if not any(definition.metrics[name].needs_outcomes for name in definition.floors):
        return model
    for attempt in itertools.count():
        shortfalls = {}
        for test in build_floor_tests(definition, setup.evaluate(definition, [model])):
            if test.delta.metric in definition.floors and test.delta.default and not test.passes:
                if test.delta.change - test.lower_bound > _MAX_CALIBRATED_ERROR * abs(test.delta.default):
                    return first_model
                shortfalls[test.delta.metric] = (test.threshold - test.lower_bound) / abs(test.delta.default)
        if not shortfalls:
            return model
        if attempt == _MAX_CALIBRATION_STEPS:
            break
        margins = search.compute_floor_slack(model)
        raised = {
            name: margins[name] + (1 + 0.25 * attempt) * gap + _MIN_MARGIN_STEP for name, gap in shortfalls.items()
        }
        previous_model, model = model, search.build_model(model.diagnostics.gate_margins | raised)
        if model.metric_weights == previous_model.metric_weights:  # the floors cannot be raised further
            break
    return first_model


def _train_policy(
    definition: Definition,
    default_policy: str,
    log: SearchLog,
    setup: TrainingSetup,
    incumbent: Model | None,
    seed: int,
    progress: ProgressCallback,
) -> Model:
    """Train on all searches. If that model does not pass on the policy's own searches, train on those instead.

    Where they are too few to decide either model, the first stands.
    """

    def apply_gate(model: Model, gate_setup: TrainingSetup) -> GateResult:
        progress(_EVALUATION_STAGE, 0)
        result = gate_setup.evaluate(definition, [model, incumbent] if incumbent else [model])
        progress(_EVALUATION_STAGE, 1)
        return apply_promotion_gate(model, result)

    model = fit_policy(definition, setup, seed=seed, progress=progress)
    gate_result, notes = apply_gate(model, setup), list(model.notes)
    own_setup = _restrict_to_own_searches(definition, default_policy, setup)
    if gate_result.status != "inconclusive" and own_setup:
        own_status = apply_gate(model, own_setup).status
        if {gate_result.status, own_status} != {"promoted"}:
            own_model = fit_policy(definition, own_setup, seed=seed, progress=progress)
            own_result = apply_gate(own_model, own_setup)
            if own_result.status == "promoted" or "rejected" in (gate_result.status, own_status):
                model, gate_result, notes = own_model, own_result, [*own_model.notes, _OWN_TRAFFIC_NOTE]
    notes += _describe_truncated_metrics(definition, setup.holdout)
    if (window_size := len(setup.training_set) + len(setup.holdout)) < len(log):
        notes.append(f"Preferences have shifted, so only the newest {window_size:,} searches were used.")
    return replace(model, notes=notes, gate_result=gate_result)


def _restrict_to_own_searches(
    definition: Definition, default_policy: str, setup: TrainingSetup
) -> TrainingSetup | None:
    """Return `setup` with only the searches that the policy serves, or None if that is all or too few."""
    training_set, holdout = (
        select_own_searches(definition, log, default_policy) for log in (setup.training_set, setup.holdout)
    )
    if holdout is setup.holdout or min(len(training_set), len(holdout)) < MIN_SEARCHES:
        return None
    return dataclasses.replace(setup, training_set=training_set, holdout=holdout)


def _describe_truncated_metrics(definition: Definition, log: SearchLog) -> list[str]:
    """Return a note for each policy metric that counts an outcome, if many of those occur beyond its top k."""
    notes = []
    for name in definition.policy_metrics:
        if outcome := (metric := definition.metrics[name]).outcome:
            positions, top_k = log.positions[log.outcomes[list(definition.outcomes).index(outcome)]], metric.top_k
            beyond_count = int((positions > (top_k or definition.top_k)).sum())
            if beyond_count > _MAX_FRACTION_BEYOND_TOP_K * len(positions):
                notes.append(
                    f"{name} covers the top {top_k or definition.top_k}, but {beyond_count / len(positions):.0%} of "
                    f"“{outcome}” outcomes are further down. Live lift counts those too, and will show a smaller "
                    f"change. To cover them, set the metric's top_k to {min(int(positions.max()), MAX_TOP_K)}."
                )
    return notes
