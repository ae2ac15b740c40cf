"""The trainer: a low-priority child process that trains every served policy, and its supervision."""

import logging
import multiprocessing
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple

import psutil

from stream_app.config.definition import Definition
from stream_app.config.settings import Settings
from stream_app.errors import InsufficientDataError, JugglerError, TrainingError
from stream_app.feedback.publishing import load_active_model, read_journal
from stream_app.progress import ProgressCallback
from stream_app.ranking.model import Model
from stream_app.ranking.ranker import Ranker
from stream_app.runtime.logging_setup import format_redacted_error
from stream_app.runtime.subprocesses import spawn_process, stop_process
from stream_app.storage.journal import Journal
from stream_app.storage.redis_store import RedisStore
from stream_app.storage.retraining_state import FailureCause
lazy from stream_app.training.pipeline import train_models

logger = logging.getLogger(__name__)

HANG_TIMEOUT_SECONDS = 15  # a trainer that is neither running nor runnable for this long is stopped
CATCH_UP_TIMEOUT_SECONDS = 10  # the longest wait for the journal to store what is still in Kafka
_HEARTBEAT_SECONDS = 0.5
_NICENESS = 10

type TrainFunction = Callable[[Settings, Sequence[Definition], ProgressCallback], Sequence[Model | TrainingError]]


class TrainerFailure(NamedTuple):
    cause: FailureCause
    reason: str


class _Progress(NamedTuple):
    stage: str
    fraction: float


def train_from_journal(
    settings: Settings, definitions: Sequence[Definition], progress: ProgressCallback
) -> Sequence[Model | TrainingError]:
    """Train each of `definitions`, which differ only in their policy, on one read of the journal."""
    started_at, journal = time.time(), Journal(RedisStore(settings))
    while not journal.is_finalized(started_at) and time.time() < started_at + CATCH_UP_TIMEOUT_SECONDS:
        time.sleep(0.1)
    log = read_journal(settings, definitions[0], progress)
    incumbents = [load_active_model(settings, definition) for definition in definitions]
    results = train_models(definitions, log, incumbents=incumbents, progress=progress)
    for model in results:
        if isinstance(model, Model):  # a model that workers would refuse must fail here
            Ranker(model.definition, Model.from_bytes(model.to_bytes())).warm_up()
    return results


def run_trainer(
    train: TrainFunction,
    settings: Settings,
    definitions: Sequence[Definition],
    progress: ProgressCallback,
    send_heartbeat: Callable[[], bool],
) -> list[Model | TrainerFailure] | None:
    """Call `train` in a child process, and return a model or a failure for each of `definitions`. Blocks.

    `send_heartbeat` is called twice a second. If it returns False, the child is stopped and the result is None.
    """
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with receiver:
        with sender:
            process = spawn_process("trainer", _NICENESS, _train_and_send, train, settings, definitions, sender)
        logger.info("Retraining in process %d.", process.pid)
        try:
            reply = _supervise_process(process.pid or 0, receiver, settings.retrain_timeout, progress, send_heartbeat)
        finally:
            stop_process(process)
    if isinstance(reply, TrainerFailure):
        return [reply] * len(definitions)
    return (
        None
        if reply is None
        else [Model.from_bytes(result) if isinstance(result, bytes) else result for result in reply]
    )


def _supervise_process(
    pid: int, receiver: Connection, timeout: float, progress: ProgressCallback, send_heartbeat: Callable[[], bool]
) -> list[bytes | TrainerFailure] | TrainerFailure | None:
    started_at = active_at = heartbeat_at = time.monotonic()
    cpu_seconds = 0.0
    while True:
        try:
            if receiver.poll(0.1):
                message: _Progress | list[bytes | TrainerFailure] | TrainerFailure = receiver.recv()
                if not isinstance(message, _Progress):
                    return message
                progress(*message)
            if (now := time.monotonic()) - heartbeat_at < _HEARTBEAT_SECONDS:
                continue
            process = psutil.Process(pid)
            heartbeat_at, previous_cpu_seconds, cpu_seconds = now, cpu_seconds, sum(process.cpu_times()[:2])
            if cpu_seconds > previous_cpu_seconds or process.status() == psutil.STATUS_RUNNING:
                active_at = now
        except EOFError, OSError, psutil.Error:
            return TrainerFailure("killed", "the trainer was killed, perhaps for lack of memory")
        if now - active_at > HANG_TIMEOUT_SECONDS:
            return TrainerFailure("hung", "the trainer hung, and was stopped")
        if now - started_at > timeout > 0:
            return TrainerFailure("timeout", "the trainer was stopped at JUGGLER_RETRAIN_TIMEOUT")
        if not send_heartbeat():
            return None


def _train_and_send(
    train: TrainFunction, settings: Settings, definitions: Sequence[Definition], sender: Connection
) -> None:
    try:
        results = train(settings, definitions, lambda stage, fraction: sender.send(_Progress(stage, fraction)))
        sender.send(
            [result.to_bytes() if isinstance(result, Model) else _describe_failure(result) for result in results]
        )
    except Exception as error:
        sender.send(_describe_failure(error))


def _describe_failure(error: Exception) -> TrainerFailure:
    if isinstance(error, JugglerError):
        return TrainerFailure("insufficient_data" if isinstance(error, InsufficientDataError) else "error", str(error))
    logger.error("The trainer failed with %s", format_redacted_error(error))
    return TrainerFailure(
        "error", f"the trainer failed with {type(error).__name__}; the worker's log has the traceback"
    )
