"""Deriving a status's `Summary`: its health, who is served what, and the next step. No I/O."""

from collections.abc import Iterator, Sequence

from stream_app.config.definition import Route
from stream_app.config.settings import Topics
from stream_app.reporting.formatting import format_count, format_duration, format_percent, format_relative_time
from stream_app.reporting.status import (
    REPORT_TIMEOUT_SECONDS,
    Health,
    InstallationStatus,
    PolicyStatus,
    RouteDescription,
    Status,
    Summary,
    TrafficSlice,
)
from stream_app.reporting.worker_status import WorkerStatus
from stream_app.runtime.problem import Problem
from stream_app.storage.journal_health import find_journal_problems

_SILENT_WORKER_SECONDS = 120  # after this, a worker that was killed is taken to have been replaced
_REBALANCE_SECONDS, _STARTUP_SECONDS = 8, 120  # how long a worker may be unready without a problem
_JOURNAL_DELAY_SECONDS = 600
_DEAD_LETTER_FRACTION = 0.001


def summarize_status(status: Status, topics: Topics, other_problems: Sequence[Problem] = ()) -> Summary:
    """Return the summary of `status`. `other_problems` are those of the caller, such as an unreachable Kafka."""
    problems = [*other_problems, *_find_worker_problems(status), *_find_storage_problems(status)]
    problems = sorted(dict.fromkeys(problems), key=lambda problem: problem.severity != "critical")
    health, headline = _assess_health(status, topics, problems)
    return Summary(
        health=health,
        headline=headline,
        problems=problems,
        banner=_get_banner(status),
        slices=_describe_slices(status),
        routes=_describe_routes(status),
        next_step=_recommend_next_step(status, topics, problems),
    )


def describe_model(model_name: str | None, model_file: str | None) -> str:
    """Name what ranks a policy's searches: a file, a model of the registry, or default weights."""
    if model_name is None:
        return "default weights"
    return f"the file {model_file}" if model_file else f"model {model_name}"


def _find_worker_problems(status: Status) -> Iterator[Problem]:
    running = status.running_workers
    reported_codes = set() if isinstance(status, InstallationStatus) else {"registry_unavailable"}
    for worker in status.workers:
        subject = f"Worker {worker.id}"
        if (silence := status.time - worker.time) >= REPORT_TIMEOUT_SECONDS:
            if silence < _SILENT_WORKER_SECONDS:
                message = f"{subject} has not reported for {format_duration(silence)}."
                yield Problem("worker_silent", message, "Check that it runs, and that it can write to Redis.")
            continue
        unready_seconds = status.time - (worker.ready_at or worker.started)
        if not worker.ready and unready_seconds > (_REBALANCE_SECONDS if worker.ready_at else _STARTUP_SECONDS):
            message = f"{subject} has not been consuming from Kafka for {format_duration(unready_seconds)}."
            yield Problem(
                "kafka_disconnected",
                message,
                "Check the brokers with `juggler check`, and the worker's log.",
                "critical",
            )
        if not worker.healthy:
            message = f"{subject} has messages waiting, and processes none."
            yield Problem("worker_stalled", message, "Read its log, and restart it.", "critical")
        # Every worker has its own copy of one condition, with its own figures.
        yield from (problem for problem in worker.diagnostics if problem.code not in reported_codes)
        reported_codes.update(problem.code for problem in worker.diagnostics)
    roles = {worker.role for worker in running}
    if isinstance(status, InstallationStatus) and status.totals.since is not None:
        if not roles - {"learn"}:
            message = f"No rank worker has reported in the last {REPORT_TIMEOUT_SECONDS} s."
            yield Problem("no_rank_worker", message, "Start one with `juggler worker DEF`.", "critical")
        elif roles == {"rank"} and not any(worker.model_file for worker in running):
            message = "No worker has the role `learn`, so nothing is journaled or retrained."
            yield Problem("no_learn_worker", message, "Start one with `juggler worker DEF --role learn`.")
    if len({served.fingerprint for w in running if (served := w.policies.get(w.policy))}) > 1:
        message = "The workers run different definitions."
        yield Problem("mixed_definitions", message, "Finish the rolling restart, or give each its own JUGGLER_PREFIX.")
    yield from _find_dead_letter_problems(status)


def _find_dead_letter_problems(status: Status) -> Iterator[Problem]:
    last_time, history = status.totals.last_dead_letter_at, status.throughput.history
    recent_count = sum(point.dead_letters for point in history)
    if last_time and recent_count > _DEAD_LETTER_FRACTION * sum(point.rate for point in history):
        message = f"Searches are being dead-lettered, most recently {format_relative_time(last_time, status.time)}."
        yield Problem("dead_letters", message, "`juggler tail dead-letters` gives the reasons.")


def _find_storage_problems(status: Status) -> Iterator[Problem]:
    if not isinstance(status, InstallationStatus):
        action = "Ranking continues without Redis, but learning and model swaps wait for it."
        yield Problem("redis_unavailable", status.error or "Redis could not be read.", action)
        return
    watermark = status.journal.watermark
    if watermark and status.running_workers and (delay := status.time - watermark) > _JOURNAL_DELAY_SECONDS:
        message = f"The journal is {format_duration(delay)} behind Kafka."
        yield Problem("journal_behind", message, "Check that a worker learns, and that Redis is not full.")
    for problem in find_journal_problems(status.journal):
        if problem.code != "unmatched_outcomes" or status.traffic != "off":
            yield problem
    yield from status.experiment.problems if status.experiment else ()
    for name, policy in status.policies.items():
        yield from policy.problems
        if (last := policy.last_retraining) and last.status == "failed" and last.cause != "insufficient_data":
            yield Problem(
                "retraining_failed", f"The last retraining of policy {name} failed: {last.reason.rstrip('.')}."
            )


def _assess_health(status: Status, topics: Topics, problems: Sequence[Problem]) -> tuple[Health, str]:
    if problems:
        return problems[0].severity, format_count(len(problems), "problem")
    if not status.running_workers:
        return "waiting", "No worker has reported yet"
    if not (worker_count := sum(worker.ready for worker in status.running_workers)):
        return "waiting", "No worker is ready yet"
    workers = format_count(worker_count, "worker")
    if not _count_searches(status):
        return "waiting", f"{workers} connected, waiting for searches on {topics.searches}"
    return "healthy", f"{workers} connected, with no problem"


def _count_searches(status: Status) -> int:
    journaled = status.journal.searches + status.journal.waiting if isinstance(status, InstallationStatus) else 0
    return max(sum(status.totals.searches.values()), journaled)


def _get_banner(status: Status) -> str | None:
    if status.traffic == "off":
        return "Re-ranking is off: every search is returned in arrival order. Live lift is paused."
    if status.traffic == "shadow":
        return "Shadow mode: every search is returned in arrival order, and the model's order is only measured."
    return None


def _get_reference_worker(status: Status) -> WorkerStatus | None:
    """Return the rank worker whose settings are described: the one that answers, else the newest."""
    rank_workers = [worker for worker in status.running_workers if worker.role != "learn"]
    if status.worker and (status.worker.role != "learn" or not rank_workers):
        return status.worker
    return max(rank_workers, key=lambda worker: worker.started, default=None)


def _describe_policy(status: Status, name: str) -> str:
    if isinstance(status, InstallationStatus) and name in status.policies:
        return f"policy {name}, by {status.policies[name].serving}"
    worker = _get_reference_worker(status)
    return f"policy {name}, by {describe_model(worker.model, worker.model_file)}" if worker else f"policy {name}"


def _describe_slices(status: Status) -> list[TrafficSlice]:
    if not (worker := _get_reference_worker(status)):
        return []
    reranked, experiment = (
        worker.traffic_fraction,
        status.experiment if isinstance(status, InstallationStatus) else None,
    )
    has_model = bool(worker.model) or any(served.model for served in worker.policies.values())
    holdback = reranked * worker.holdback * has_model
    explore = min(reranked * worker.explore_fraction, reranked - holdback)
    served = reranked - holdback - explore
    if experiment:
        slices = [
            TrafficSlice(
                "model",
                served * fraction,
                f"{_describe_policy(status, name)}, in experiment {experiment.name}"
                if name in worker.policies
                else _describe_policy(status, worker.policy),
            )
            for name, fraction in experiment.fractions.items()
        ]
    elif has_model:
        slices = [TrafficSlice("model", served, _describe_policy(status, worker.policy))]
    else:
        slices = [TrafficSlice("default", served, "default weights, as no model is active")]
    slices += [
        TrafficSlice("explore", explore, "a randomized order, to measure position bias"),
        TrafficSlice("holdback", holdback, "default weights, as the control of live lift"),
        TrafficSlice("off", 1 - reranked, "arrival order"),
    ]
    return [traffic_slice for traffic_slice in slices if traffic_slice.fraction > 1e-9]


def _describe_routes(status: Status) -> list[RouteDescription]:
    if not isinstance(status, InstallationStatus) or status.traffic in ("off", "shadow"):
        return []
    worker = _get_reference_worker(status)
    fraction = worker.traffic_fraction if worker else 1
    ramp = f", for the {format_percent(fraction)} of users who are re-ranked" if fraction < 1 else ""
    assigned = [route.policy for route in status.routes] + list(
        status.experiment.fractions if status.experiment else ()
    )
    requested = [name for name in list(status.policies)[1:] if name not in assigned]
    return [
        RouteDescription(f"the search's own policy is {name}", _describe_policy(status, name) + ramp)
        for name in requested
    ] + [
        RouteDescription(
            _describe_condition(route),
            _describe_policy(status, route.policy) + ramp if route.policy else "arrival order",
        )
        for route in status.routes
    ]


def _describe_condition(route: Route) -> str:
    return " and ".join(
        f"{field} is {' or '.join(map(str, values if isinstance(values, list) else [values]))}"
        for field, values in route.when.items()
    )


def _recommend_next_step(status: Status, topics: Topics, problems: Sequence[Problem]) -> str:
    actions = [problem for problem in problems if problem.action]
    if actions and actions[0].severity == "critical":
        return actions[0].action
    if not isinstance(status, InstallationStatus):
        return "Bring Redis back. " + actions[0].action
    if not status.running_workers or not (policy := status.default_policy):
        return "Start a worker with `juggler worker DEF`."
    if waiting := [version for version, state in status.model_states.items() if state == "passed, waiting"]:
        version = max(waiting)
        return f"Model {version} passed the gate and is waiting. Serve it with `juggler models promote {version}`."
    if not _count_searches(status):
        return f"Send searches to the topic {topics.searches}, or replay a log with `juggler replay DEF LOG`."
    if actions:
        return actions[0].action
    if status.traffic == "off":
        return "Resume with `juggler traffic shadow`, or with a ramp such as `juggler traffic 5%`."
    if experiment := status.experiment:
        if experiment.winner:
            return f"Policy {experiment.winner} has won. Run `juggler experiment stop`, and make it the default."
        return f"Let experiment {experiment.name} run. `juggler experiment show` has every comparison."
    if not any(status.journal.outcomes.values()):
        return f"Send outcomes to the topic {topics.outcomes}. Without them nothing is learned."
    return _recommend_ramp_step(status, policy) if policy.model_name else _recommend_training_step(status, policy)


def _recommend_training_step(status: InstallationStatus, policy: PolicyStatus) -> str:
    if running := status.retraining.running:
        return f"Wait for the retraining, which is at: {running.stage.lower()}."
    if policy.pinned or policy.in_cooldown:
        return "Automatic promotion is suspended. `juggler models unpin` resumes it."
    next_time = status.retraining.next_run_time
    retrain = (
        f"The next retraining is {format_relative_time(max(next_time, status.time + 1), status.time)}; "
        if next_time
        else ""
    )
    retrain += "`juggler retrain` starts one now." if next_time else "`juggler retrain` starts a retraining."
    if any(worker.explore_fraction for worker in status.running_workers):
        return f"Let exploration measure position bias. {retrain}"
    latest = next((entry for entry in status.models if entry.fingerprint == policy.fingerprint), None)
    if latest and latest.gate_result and latest.gate_result.needs_exploration:
        if status.traffic == "shadow":
            return "The gate needs position bias measured, which shadow mode cannot do. Run `juggler traffic 25%`."
        if not any(event.action == "started exploring" for event in policy.history):
            return (
                "The gate needs position bias measured. Workers explore after a retraining of their own, unless "
                f"JUGGLER_EXPLORE is 0; or declare `[position_bias]`. {retrain}"
            )
    if latest and latest.gate_result and (required := latest.gate_result.required_searches):
        return f"Collect about {required:,} searches; the journal has {status.journal.searches:,}. {retrain}"
    if latest and status.model_states.get(latest.version) == "rejected":
        return f"The gate rejected model {latest.version}. See why with `juggler models show {latest.version}`."
    return f"No model is active yet. {retrain}"


def _recommend_ramp_step(status: InstallationStatus, policy: PolicyStatus) -> str:
    rows = [row for row in policy.lift_rows.model if row.is_objective]
    if worse := [row.label for row in rows if row.direction == "worse"]:
        return f"Live, {', '.join(worse)} is clearly worse. Consider `juggler models rollback`."
    worker = _get_reference_worker(status)
    fraction = worker.traffic_fraction if worker else 1
    if fraction < 1:
        next_fraction = next(step for step in (0.05, 0.25, 0.5, 1) if step > fraction)
        command = f"`juggler traffic {format_percent(next_fraction)}`"
        if not fraction:
            return f"Shadow mode cannot measure outcomes. Start the ramp with {command}."
        if better := [row.label for row in rows if row.direction == "better"]:
            return f"Live lift shows a gain in {better[0]}, and no objective falls. Ramp up with {command}."
        return f"Wait until live lift shows a gain, then ramp up with {command}."
    if policy.pinned:
        return "Nothing to do. The model is pinned until `juggler models unpin`."
    return "Nothing to do."
