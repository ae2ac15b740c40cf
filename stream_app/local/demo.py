"""The demo: a real worker on a local Kafka and Redis, from default weights to a model that passed the gate."""

import asyncio
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import aiohttp
import msgspec

from stream_app.config.settings import Settings, get_variable_name
from stream_app.errors import JugglerError
from stream_app.feedback.publishing import read_journal
from stream_app.kafka.clients import run_coroutine
from stream_app.local.demo_state import DemoEvent, DemoState
from stream_app.local.demo_traffic import (
    TrafficGenerator,
    TrafficSource,
    build_demo_definition_text,
    open_traffic_generator,
)
from stream_app.local.processes import find_free_port
from stream_app.local.services import Services, run_local_services
from stream_app.ranking.model import Model
from stream_app.ranking.relevance_model import HISTORY_LABEL, ITEM_EFFECT_LABEL
from stream_app.reporting.input_importance import compute_input_importance
from stream_app.reporting.lift_rows import build_delta_rows
from stream_app.reporting.status import InstallationStatus, RetrainingSummary
from stream_app.runtime.tasks import run_until_first_completed
from stream_app.storage.model_registry import ModelRegistry
from stream_app.storage.redis_store import RedisStore

DEFAULT_SEARCH_COUNT = 24_000
SEARCH_RATE = 1500  # per second, and a tenth of that while a retraining needs the CPU
ATTRIBUTION_WINDOW_SECONDS = 3
HOLDBACK = 0.5  # so that a few seconds of traffic can show a lift
_MIN_SEARCHES_PER_ROUND, _MAX_SEARCHES_PER_ROUND = 3000, 10_000
_TIMEOUT_SECONDS = 600
_POLL_SECONDS = 0.6
_TRAINER_FAILURE_CAUSES = ("killed", "hung", "timeout", "error")
_KAFKA_RETENTION = {  # a long demo must not fill the disk
    "log.retention.bytes": 2**26,
    "log.segment.bytes": 2**25,
    "log.retention.check.interval.ms": 5000,
    "log.segment.delete.delay.ms": 1000,
}


class DemoError(JugglerError):
    """The demo's worker or one of its services failed."""


def run_demo(state: DemoState, definition_source: str | None, source: TrafficSource, search_count: int) -> None:
    """Send `search_count` searches of `source` to a new worker. No process outlives the call.

    `definition_source` is the path or preset of the source's definition, or None for `build_demo_definition_text`.
    """
    with run_local_services(state.report_progress, _KAFKA_RETENTION) as services:
        ports = f"Kafka is on port {services.kafka.port}, and Redis on port {services.redis.port}."
        state.report_event(DemoEvent.SERVICES, ports)
        run_coroutine(_Demo(state, services, definition_source, source, search_count).run())


class _Demo:
    _http: aiohttp.ClientSession
    _traffic: TrafficGenerator

    def __init__(
        self,
        state: DemoState,
        services: Services,
        definition_source: str | None,
        source: TrafficSource,
        search_count: int,
    ) -> None:
        self._state, self._source, self._search_count = state, source, search_count
        directory = services.group.directory
        settings = {
            "http": f"127.0.0.1:{find_free_port()}",
            "state_dir": directory / "state",
            "holdback": HOLDBACK if source.responds_to_order else 0,
            "outcome_wait": ATTRIBUTION_WINDOW_SECONDS,
            "retrain_every": 0,
        } | ({} if source.responds_to_order else {"explore": 0})
        variables = services.environment | {get_variable_name(name): str(value) for name, value in settings.items()}
        inherited = {name: text for name, text in os.environ.items() if not name.startswith(get_variable_name(""))}
        self._settings = Settings.load(variables)
        self._log_path, definition_path = directory / "worker.log", directory / "definition.toml"
        if definition_source is None:
            definition_path.write_text(build_demo_definition_text(), encoding="utf-8")
        command = [sys.executable, "-P", "-m", "stream_app", "worker", "--", definition_source or str(definition_path)]
        worker = services.group.spawn(command, self._log_path, inherited | variables)
        self._processes = {"Kafka": services.kafka.process, "Redis": services.redis.process, "The worker": worker}

    @property
    def _status(self) -> InstallationStatus:
        assert self._state.status
        return self._state.status

    async def run(self) -> None:
        async with aiohttp.ClientSession(f"http://{self._settings.http}", raise_for_status=True) as self._http:
            await run_until_first_completed(self._poll_status(), self._run_scenario())

    async def _run_scenario(self) -> None:
        state, definition = self._state, self._source.definition
        state.report_progress("Starting a worker (the first run compiles its kernels)")
        await self._wait_until(lambda status: status.worker and status.worker.ready)
        state.dashboard_url = f"http://{self._settings.http}/"
        state.report_event(DemoEvent.DASHBOARD, state.dashboard_url)
        text = f"It has no model for {definition.name}, policy {definition.policy}, so it ranks by default weights."
        state.report_event(DemoEvent.WORKER, text)
        async with open_traffic_generator(self._settings, self._source) as self._traffic:
            await self._publish_catalog()
            if await self._train_until_promoted() and self._traffic.search_count < self._search_count:
                await self._send_searches(self._search_count, "Serving the model")
                await self._wait_for_finalization()
        self._report_summary()

    async def _publish_catalog(self) -> None:
        if item_count := await self._traffic.publish_catalog():
            self._state.report_progress("Loading the catalog")
            await self._wait_until(
                lambda status: status.input.catalog and status.input.catalog.item_count == item_count
            )
            field_count = len(self._source.definition.catalog.fields)
            text = f"The worker holds {field_count} fields of {item_count:,} hotels, so searches need not carry them."
            self._state.report_event(DemoEvent.CATALOG, text)

    async def _train_until_promoted(self) -> bool:
        """Send searches and retrain, until a model is served or no search is left. Returns whether one is served."""
        traffic, state, total = self._traffic, self._state, self._search_count
        if self._source.responds_to_order:
            round_size = min(max(total // 3, _MIN_SEARCHES_PER_ROUND), _MAX_SEARCHES_PER_ROUND)
        else:  # a log's outcomes cannot show a lift, so it is all spent on training
            round_size = total - total // 10
        while traffic.search_count < total:
            await self._send_searches(min(traffic.search_count + round_size, total), "Serving default weights")
            text = f"{traffic.outcome_count:,} have come back from {traffic.search_count:,} searches."
            state.report_event(DemoEvent.OUTCOMES, text)
            result = await self._request_retraining()
            if result.version is None:
                state.report_event(DemoEvent.NO_MODEL, f"The retraining {result.status}: {result.reason}")
                continue
            bias = self._status.policies[self._source.definition.policy].position_bias
            text = f"Model {result.version} is {result.status}: {result.reason.rstrip('.')}.\nPosition bias: {bias}."
            state.report_event(DemoEvent.GATE, text)
            if result.status == "promoted":
                await self._report_swap(result.version)
                return True
        return False

    async def _report_swap(self, version: int) -> None:
        if text := _describe_relevance_model(self._settings, version):
            self._state.report_event(DemoEvent.RELEVANCE, text)
        await self._wait_until(lambda status: status.worker and status.worker.model)
        holdback = f" {HOLDBACK:.0%} of users keep default weights, as the control." * self._source.responds_to_order
        self._state.report_event(DemoEvent.SWAP, f"Model {version} is served, with no restart.{holdback}")

    async def _send_searches(self, target_count: int, stage: str) -> None:
        start_count = self._traffic.search_count

        async def report_progress() -> None:
            while True:
                fraction = (self._traffic.search_count - start_count) / (target_count - start_count)
                self._state.report_progress(stage, fraction)
                await asyncio.sleep(0.1)

        await run_until_first_completed(self._traffic.send_searches(target_count, SEARCH_RATE), report_progress())

    async def _wait_for_finalization(self) -> None:
        self._state.report_progress("Waiting for the last outcomes")
        window_end = time.time() + ATTRIBUTION_WINDOW_SECONDS
        await self._wait_until(lambda status: (status.journal.watermark or 0) > window_end)
        await self._wait_until(lambda status: not status.journal.waiting)

    async def _request_retraining(self) -> RetrainingSummary:
        state, traffic, previous_result = self._state, self._traffic, self._status.retraining.last
        # Simulated users keep searching meanwhile, as real ones would.
        extra_count = (self._search_count - traffic.search_count) // 10 * self._source.responds_to_order
        background = asyncio.create_task(traffic.send_searches(traffic.search_count + extra_count, SEARCH_RATE / 10))
        state.report_progress("Waiting for the last outcomes")
        await asyncio.sleep(ATTRIBUTION_WINDOW_SECONDS)
        state.report_event(DemoEvent.RETRAINING, "It trains on the journal, and is evaluated on held-out searches.")
        state.report_progress("Retraining")
        (await self._http.post("/retrain")).release()

        def is_finished(status: InstallationStatus) -> bool:
            if running := status.retraining.running:
                state.report_progress(f"Retraining: {running.stage.lower()}", running.fraction)
            return status.retraining.last != previous_result

        await self._wait_until(is_finished)
        result = self._status.retraining.last
        assert result
        traffic.stop_sending()
        await background
        if result.cause in _TRAINER_FAILURE_CAUSES:
            raise self._create_error(f"The retraining failed: {result.reason}.")
        return result

    def _report_summary(self) -> None:
        state, status, worker = self._state, self._status, self._status.worker
        assert worker
        counts = (
            f"{sum(worker.searches.values()):,} searches ranked, {sum(worker.dead_letters.values()):,} dead letters"
        )
        if worker.model:
            directions = [row.direction for row in state.table_rows if row.is_objective]
            counts_text = (
                f"{directions.count('better')} are clearly better and {directions.count('worse')} clearly worse"
            )
            conclusion = f"Model {worker.model} is active. Of its {len(directions)} objectives, {counts_text}."
        elif status.history:
            conclusion = (
                f"Default weights are back: the guardrail {status.history[0].action} {status.history[0].reason}."
            )
        else:
            gate_result = status.models[0].gate_result if status.models else None
            conclusion = "No model passed the gate, so default weights still serve."
            if gate_result and gate_result.required_searches:
                conclusion += f" About {gate_result.required_searches:,} searches would decide."
        state.report_event(DemoEvent.SUMMARY, f"{counts}, {self._traffic.outcome_count:,} outcomes.\n{conclusion}")

    def _update_table(self) -> None:
        """Show live lift once it covers every metric, and until then the gate's estimates."""
        state, definition, status = self._state, self._source.definition, self._status
        lift = status.lift.model
        if self._source.responds_to_order and lift and len(lift.metrics) == len(definition.metrics):
            state.table_title = f"Live lift: {lift.searches:,} searches by the model, {lift.holdback:,} held back"
            state.table_rows = status.lift_rows.model
        elif status.models and (gate_result := status.models[0].gate_result):
            state.table_title = (
                f"Model {status.models[0].version}, estimated on {gate_result.search_count:,} held-out searches"
            )
            state.table_rows = build_delta_rows(definition, gate_result.deltas)

    async def _poll_status(self) -> None:
        while all(process.poll() is None for process in self._processes.values()):
            # The worker is still starting, or its status lacks what Redis holds.
            with suppress(aiohttp.ClientError, msgspec.ValidationError):
                async with self._http.get("/status") as response:
                    self._state.status = msgspec.json.decode(await response.read(), type=InstallationStatus)
                self._update_table()
            await asyncio.sleep(_POLL_SECONDS)
        name, process = next(item for item in self._processes.items() if item[1].returncode is not None)
        raise self._create_error(f"{name} exited with code {process.returncode}.")

    async def _wait_until(self, condition: Callable[[InstallationStatus], object]) -> None:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not (self._state.status and condition(self._state.status)):
            if time.monotonic() > deadline:
                raise self._create_error(f"Timed out after {_TIMEOUT_SECONDS} s at: {self._state.stage}.")
            await asyncio.sleep(0.05)

    def _create_error(self, message: str) -> DemoError:
        return DemoError(f"{message} The worker's log ends:\n{self._log_path.read_text(errors='replace')[-2000:]}")


def _describe_relevance_model(settings: Settings, version: int) -> str | None:
    """Say how much item effects and user history contribute to the model `version`, on the journal's searches."""
    model = Model.from_bytes(ModelRegistry(RedisStore(settings)).get_model_bytes(version))
    if not model.relevance_model:
        return None
    log = read_journal(settings, model.definition)
    importance = compute_input_importance(model.definition, model.relevance_model, log)
    item_effects = importance.get(ITEM_EFFECT_LABEL, 0)
    history = sum(fraction for name, fraction in importance.items() if name.partition(":")[0] == HISTORY_LABEL)
    return (
        f"Of what it predicts, {item_effects:.0%} is item quality learned by id, {history:.0%} the user's history, "
        f"and {1 - item_effects - history:.0%} the fields."
    )
