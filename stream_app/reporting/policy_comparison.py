"""`juggler evaluate`: every policy by every method, and LambdaMART, on searches that training did not see."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from stream_app.batch import Batch, Floats, Ints, SearchLog
from stream_app.config.definition import Definition, Policy
from stream_app.errors import DefinitionError, TrainingError
from stream_app.evaluation.ips_estimator import NAIVE_NDCG, EvaluationResult, OrderFunction, compute_joint_gain
from stream_app.evaluation.position_bias import estimate_position_bias
from stream_app.evaluation.promotion_gate import apply_promotion_gate
from stream_app.progress import ProgressCallback, ignore_progress
from stream_app.ranking.gate_result import GateResult
from stream_app.ranking.model import Model
from stream_app.ranking.ranker import Ranker
from stream_app.ranking.routing import drop_skipped_searches
from stream_app.relevance.lambdamart import fit_lambdamart
from stream_app.reporting.auxiliary_metrics import AuxiliaryMetrics
from stream_app.reporting.classifier_analysis import analyze_classifier
from stream_app.reporting.comparison_results import (
    MethodResult,
    PolicyComparison,
    PolicyResult,
    RuleCost,
    SegmentResult,
    TradeOffPoint,
)
from stream_app.reporting.impact_analysis import analyze_impact
from stream_app.reporting.relevance_analysis import analyze_relevance_model
from stream_app.reporting.rule_variants import iter_rule_variants
from stream_app.training.candidate_search import fit_fixed_weights
from stream_app.training.pipeline import fit_policy
from stream_app.training.training_setup import TrainingSetup, build_training_setup, check_log_size, prepare_training

METHODS = ("simulation", "classifier", "fixed")
FOLD_COUNT = 5
MIN_SEARCHES_FOR_HOLDOUT = 5000  # a smaller log is cross-validated
_MAX_THREADS = 2  # each holds a sample of the log
_TRADE_OFF_FLOORS = ("0%", "-3%", "-10%")
_MAX_SEGMENT_FIELDS = 3
_MAX_SEGMENTS_PER_FIELD = 5
_MIN_SEGMENT_SEARCHES = 100


class _ModelSpec(NamedTuple):
    definition: Definition
    method: str

    def fit(self, setup: TrainingSetup, seed: int) -> Model | TrainingError:
        try:
            if self.method == "fixed":
                return fit_fixed_weights(self.definition, setup.training_set, setup.relevance_model, seed)
            return fit_policy(self.definition.with_options(method=self.method), setup, seed=seed)
        except TrainingError as error:
            return error


class _Fold(NamedTuple):
    """The columns of `result` are default weights, `models`, LambdaMART, then the served model without each rule."""

    holdout: SearchLog
    models: list[Model | TrainingError]
    result: EvaluationResult


def compare_policies(
    definition: Definition,
    log: SearchLog,
    *,
    policies: Sequence[str] = (),
    trade_off: str | None = None,
    seed: int = 0,
    progress: ProgressCallback = ignore_progress,
) -> PolicyComparison:
    """Train and evaluate `policies`, by default all, and the curve of NDCG against the metric named `trade_off`.

    Raises TrainingError if `log` is too small. A method that cannot serve a policy is no error: its notes say why.
    """
    log = drop_skipped_searches(definition, log)
    check_log_size(log)
    policy_names = list(dict.fromkeys(policies or definition.policies))
    definition = definition.with_options(policy=None if definition.policy in policy_names else policy_names[0])
    keys = [(policy, method) for policy in policy_names for method in METHODS]
    specs = [_ModelSpec(definition.with_options(policy=policy), method) for policy, method in keys]
    specs += _build_trade_off_specs(definition, trade_off) if trade_off else []
    served_index, auxiliary = keys.index((definition.policy, definition.method)), AuxiliaryMetrics(definition)
    fold_count = FOLD_COUNT if len(log) < MIN_SEARCHES_FOR_HOLDOUT else 1
    folds: list[_Fold] = []
    with threadpool_limits(1, "blas"):  # as in training, so that the models are those of `juggler train`
        for setup in _iter_setups(definition, log, fold_count, progress):
            models = []
            with ThreadPoolExecutor(min(os.process_cpu_count() or 1, _MAX_THREADS)) as pool:  # kernels release the GIL
                for model in pool.map(partial(_ModelSpec.fit, setup=setup, seed=seed), specs):
                    models.append(model)
                    progress("Comparing policies", (len(folds) + 0.8 * len(models) / len(specs)) / fold_count)
            rankers = [model if isinstance(model, Model) else _build_order_function(definition) for model in models]
            rankers.append(fit_lambdamart(definition, setup.training_set))
            rankers += [
                _build_order_function(variant, models[served_index]) for _, variant in iter_rule_variants(definition)
            ]
            folds.append(_Fold(setup.holdout, models, setup.evaluate(auxiliary.definition, rankers)))
            progress("Comparing policies", len(folds) / fold_count)
    result = EvaluationResult.concat([fold.result for fold in folds]) if fold_count > 1 else folds[0].result
    holdout = SearchLog.concat([fold.holdout for fold in folds]) if fold_count > 1 else folds[0].holdout
    method_results = [
        _build_method_result(spec, [fold.models[index] for fold in folds], result, index + 1, auxiliary)
        for index, spec in enumerate(specs)
    ]
    served_model = next((model for fold in folds if isinstance(model := fold.models[served_index], Model)), None)
    served_column, lambdamart_column = served_index + 1, len(specs) + 1
    lambdamart_deltas, timestamps = result.compute_deltas(lambdamart_column), holdout.batch.timestamps
    comparison = PolicyComparison(
        name=definition.name,
        policy=definition.policy,
        method=definition.method,
        search_count=len(log),
        training_count=len(setup.training_set),
        evaluated_count=len(holdout),
        fold_count=fold_count,
        period=None if np.isnan(timestamps).all() else (float(np.nanmin(timestamps)), float(np.nanmax(timestamps))),
        position_bias=result.position_bias,
        gate_result=None,
        totals=[],
        impact=None,
        segments=[],
        rule_costs=[],
        defaults={name: delta.default for name, delta in auxiliary.select_declared(lambdamart_deltas).items()},
        policies=_group_by_policy(specs[: len(keys)], method_results, folds),
        baselines={
            "lambdamart": MethodResult(
                deltas=auxiliary.select_declared(lambdamart_deltas),
                averages=auxiliary.select_averages(lambdamart_deltas),
                joint_gain=compute_joint_gain(definition, lambdamart_deltas),
            )
        },
        correlations=_compute_correlations(definition, result).tolist(),
        trade_off=[
            TradeOffPoint(spec.definition.policy, point.deltas[definition.ndcg_metric], point.deltas[trade_off])
            for index, (spec, point) in enumerate(zip(specs, method_results, strict=True))
            if trade_off and index >= len(keys) and all(isinstance(fold.models[index], Model) for fold in folds)
        ],
        relevance_analysis=analyze_relevance_model(definition, setup.relevance_model, holdout),
    )
    if served_model:
        comparison.gate_result = _apply_gate(served_model, result.select_columns([0, served_column]), auxiliary)
        comparison.totals = auxiliary.build_totals(result.compute_deltas(served_column))
        comparison.impact = analyze_impact(definition, holdout, *_compute_orders(definition, folds, served_index))
        comparison.segments = list(_iter_segments(definition, holdout.batch, result.select_columns([0, served_column])))
        comparison.rule_costs = [
            RuleCost(rule, auxiliary.select_declared(result.compute_deltas(served_column, baseline_column=column)))
            for column, (rule, _) in enumerate(iter_rule_variants(definition), lambdamart_column + 1)
        ]
    return comparison


def select_trade_off_metric(definition: Definition, name: str | None = None) -> str | None:
    """Return `name`, else a metric of money, else the served policy's first. Raises DefinitionError."""
    names = [
        other
        for other in dict.fromkeys([*definition.objectives, *definition.metrics])
        if other != definition.ndcg_metric
    ]
    if name is None:
        return max(
            names, key=lambda other: (definition.metrics[other].spec.sums_amounts, other == "margin"), default=None
        )
    if name not in names:
        raise DefinitionError(f"the trade-off metric is {name!r}; the choices are: {', '.join(names)}")
    return name


def _build_trade_off_specs(definition: Definition, metric: str) -> list[_ModelSpec]:
    """Return policies that range from improving only NDCG to improving only `metric`."""
    ndcg = definition.ndcg_metric
    policies = {f"{ndcg} alone": Policy(improve=[ndcg]), "both": Policy(improve=[ndcg, metric])}
    policies |= {f"floor {floor}": Policy(improve=[metric], floors={ndcg: floor}) for floor in _TRADE_OFF_FLOORS}
    return [
        _ModelSpec(replace(definition, policy=name, policies={name: policy}, routes=[]), "simulation")
        for name, policy in policies.items()
    ]


def _iter_setups(
    definition: Definition, log: SearchLog, fold_count: int, progress: ProgressCallback
) -> Iterator[TrainingSetup]:
    if fold_count == 1:
        yield prepare_training(definition, log, progress)
        return
    position_bias, fold_indices = estimate_position_bias(definition, log), np.arange(len(log)) % fold_count
    for fold in range(fold_count):
        training_set, holdout = (
            log.take(np.flatnonzero(mask)) for mask in (fold_indices != fold, fold_indices == fold)
        )
        yield build_training_setup(definition, training_set, holdout, position_bias, ignore_progress)


def _build_order_function(definition: Definition, model: Model | TrainingError | None = None) -> OrderFunction:
    """Return a function that ranks by `model` under the rules of `definition`, or else by default weights."""
    ranker = Ranker(definition, replace(model, definition=definition) if isinstance(model, Model) else None)
    return lambda batch: ranker.rank_batch(batch).order


def _compute_orders(definition: Definition, folds: Sequence[_Fold], model_index: int) -> tuple[Ints, Ints]:
    """Return the default order and the model's, as item indices into the concatenated holdout sets."""
    default_orders, model_orders, offset = [], [], 0
    for fold in folds:
        rank_by_default = _build_order_function(definition)
        rank_by_model = _build_order_function(definition, fold.models[model_index])
        for chunk in fold.holdout.iter_chunks():
            default_orders.append(rank_by_default(chunk.batch) + offset)
            model_orders.append(rank_by_model(chunk.batch) + offset)
            offset += len(chunk.positions)
    return np.concatenate(default_orders), np.concatenate(model_orders)


def _build_method_result(
    spec: _ModelSpec,
    fits: Sequence[Model | TrainingError],
    result: EvaluationResult,
    column: int,
    auxiliary: AuxiliaryMetrics,
) -> MethodResult:
    models = [fit for fit in fits if isinstance(fit, Model)]
    errors = [str(fit) for fit in fits if isinstance(fit, TrainingError)]
    if not models:
        return MethodResult(notes=errors[:1])
    notes = list(dict.fromkeys(note for model in models for note in model.notes))
    if errors:
        notes.append(f"Default weights served {len(errors)} of {len(fits)} folds: {errors[0]}")
    deltas = result.compute_deltas(column)
    mean_weights = np.mean([model.candidates[0] for model in models], axis=0).tolist()
    return MethodResult(
        deltas=auxiliary.select_declared(deltas),
        averages=auxiliary.select_averages(deltas),
        joint_gain=compute_joint_gain(spec.definition, deltas),
        weights=dict(zip(spec.definition.adjustments, mean_weights, strict=True)) if spec.method == "fixed" else None,
        notes=notes,
    )


def _group_by_policy(
    specs: Sequence[_ModelSpec], method_results: Sequence[MethodResult], folds: Sequence[_Fold]
) -> dict[str, PolicyResult]:
    policies: dict[str, PolicyResult] = {}
    for index, (definition, method) in enumerate(specs):
        floors = {name: str(floor) for name, floor in definition.floors.items()}
        policy = policies.setdefault(definition.policy, PolicyResult(definition.objectives, floors, {}))
        policy.results[method] = method_results[index]
        trained = [(model, fold.holdout) for fold in folds if isinstance(model := fold.models[index], Model)]
        if method == "classifier" and trained:
            policy.classifier_analysis = analyze_classifier(trained)
    return policies


def _apply_gate(model: Model, result: EvaluationResult, auxiliary: AuxiliaryMetrics) -> GateResult:
    gate_result = apply_promotion_gate(model, result)
    return replace(gate_result, deltas=list(auxiliary.select_declared(gate_result.deltas).values()))


def _iter_segments(definition: Definition, batch: Batch, result: EvaluationResult) -> Iterator[SegmentResult]:
    """Yield the largest segments of the routed context fields, then of those whose largest cover the most searches."""
    routed_fields = {name for route in definition.routes for name in route.when}
    candidates = []
    for (name, kind), column in zip(definition.context.items(), batch.context, strict=True):
        codes, counts = np.unique(column[~np.isnan(column)], return_counts=True)
        largest = np.argsort(-counts, kind="stable")[:_MAX_SEGMENTS_PER_FIELD]
        largest = largest[counts[largest] >= _MIN_SEGMENT_SEARCHES]
        if kind == "category" and len(largest) > 1:
            candidates.append(((name not in routed_fields, -counts[largest].sum()), name, column, codes[largest]))
    for _, name, column, codes in sorted(candidates, key=lambda candidate: candidate[0])[:_MAX_SEGMENT_FIELDS]:
        for code in codes.tolist():
            indices = np.flatnonzero(column == code)
            deltas = result.take(indices).compute_deltas(1)
            yield SegmentResult(
                field=name,
                value=batch.labels.get(code, ""),
                search_count=len(indices),
                deltas={delta.metric: delta for delta in deltas if delta.metric in definition.policy_metrics},
            )


def _compute_correlations(definition: Definition, result: EvaluationResult) -> Floats:
    """Return Pearson's r [metric, metric], with naive NDCG for NDCG, whose per-search estimate is mostly noise."""
    names = [NAIVE_NDCG if name == definition.ndcg_metric else name for name in definition.metrics]
    columns = [result.metric_values[:, result.names.index(name), 0] for name in names]
    matrix = np.eye(len(names))
    for row, column in combinations(range(len(names)), 2):
        pair = np.array([columns[row], columns[column]])
        pair = pair[:, ~np.isnan(pair).any(axis=0)]
        if pair.size and (ranges := np.ptp(pair, axis=1, keepdims=True)).all():
            matrix[row, column] = matrix[column, row] = np.corrcoef(pair / ranges)[0, 1]
    return matrix
