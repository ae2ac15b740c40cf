"""`juggler models`."""

from datetime import UTC, datetime
from pathlib import Path

import click
from msgspec import to_builtins

from stream_app.cli.export import definition_option
from stream_app.cli.options import REDIS, with_settings
from stream_app.cli.output import print_json, print_line, print_table
from stream_app.config.settings import Settings
from stream_app.errors import JugglerError
from stream_app.runtime.atomic_write import write_atomically
lazy from stream_app.cli.gate_output import describe_gate_status, print_gate_result
lazy from stream_app.config.definition import Definition
lazy from stream_app.config.definition_loader import load_definition
lazy from stream_app.ranking.model import Model
lazy from stream_app.storage.model_registry import ModelRegistry
lazy from stream_app.storage.redis_store import RedisStore
lazy from stream_app.storage.registry_index import DeploymentEvent, ModelEntry, RegistryIndex

_LISTED_EVENTS = 10

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_policy_option = click.option("--policy", help="One of the definition's policies, instead of its default one.")


@click.group("models")
def command() -> None:
    """List, inspect, promote, roll back and pin the registry's models."""


@command.command("list")
@json_option
@with_settings(*REDIS)
def list_models(as_json: bool, settings: Settings) -> None:
    """List the registry's models, and the latest changes."""
    index = _open_registry(settings).read_index()
    entries = [index.entries[version] for version in sorted(index.entries, reverse=True)]
    if as_json:
        return print_json([to_builtins(entry) | {"state": _get_state(index, entry)} for entry in entries])
    if entries:
        headers = "Model", "State", "Created (UTC)", "Policy", "Method", "Definition", "Gate", "Reason"
        print_table(headers, (_build_entry_row(index, entry) for entry in entries))
    else:
        click.echo("The registry has no model yet. `juggler retrain` requests one.")
    if index.history:
        rows = (_build_event_row(index, event) for event in reversed(index.history[-_LISTED_EVENTS:]))
        print_table(("Time (UTC)", "Policy", "Event", "Then serving", "Reason"), rows, "History")
    return None


@command.command("show")
@click.argument("version", metavar="[N]", type=int, required=False)
@click.option(
    "--out", "output_path", type=click.Path(dir_okay=False, allow_dash=True), help="Also write the model's file."
)
@definition_option
@_policy_option
@json_option
@with_settings(*REDIS)
def show_model(
    version: int | None,
    output_path: str | None,
    source: str | None,
    policy: str | None,
    as_json: bool,
    settings: Settings,
) -> None:
    """Show a model's gate result; by default, that of the active model."""
    registry = _open_registry(settings)
    index = registry.read_index()
    if version is not None:
        entry = index.get_entry(version)
    else:
        deployment = index.get_deployment(_select_definition(registry, source, policy))
        if not (active_entry := index.get_active_entry(deployment)):
            serving = "Workers serve a model file" if deployment.served_file else "Default weights are active"
            raise JugglerError(f"{serving}. Name a model of `juggler models list`.")
        entry = active_entry
    model_bytes, state = registry.get_model_bytes(entry.version), _get_state(index, entry)
    if output_path == "-":
        return click.echo(model_bytes, nl=False)
    if output_path:
        with write_atomically(Path(output_path)) as temporary_path:
            temporary_path.write_bytes(model_bytes)
    if as_json:
        return print_json(to_builtins(entry) | {"state": state})
    click.echo(f"Model {entry.version}, created {format_time(entry.created)} UTC{state and f', {state}'}.")
    return print_gate_result(Model.from_bytes(model_bytes))


@command.command("promote")
@click.argument("version", metavar="N", type=int)
@with_settings(*REDIS)
def promote_model(version: int, settings: Settings) -> None:
    """Serve a model, whatever its gate result."""
    registry = _open_registry(settings)
    _print_event(registry, registry.promote_model(version))


@command.command("rollback")
@definition_option
@_policy_option
@with_settings(*REDIS)
def roll_back_model(source: str | None, policy: str | None, settings: Settings) -> None:
    """Serve the previous model, or default weights. Other policies keep theirs."""
    registry = _open_registry(settings)
    event = registry.roll_back_model(_select_definition(registry, source, policy))
    _print_event(registry, event, "The timer promotes nothing until `juggler models unpin` or another promotion.")


@command.command("pin")
@click.argument("version", metavar="[N]", type=int, required=False)
@definition_option
@_policy_option
@with_settings(*REDIS)
def pin_model(version: int | None, source: str | None, policy: str | None, settings: Settings) -> None:
    """Keep a model active; by default, the current one."""
    registry = _open_registry(settings)
    event = registry.pin_model(version, _select_definition(registry, source, policy))
    _print_event(registry, event, "Neither retraining nor the guardrail changes that until `juggler models unpin`.")


@command.command("unpin")
@definition_option
@_policy_option
@with_settings(*REDIS)
def unpin_model(source: str | None, policy: str | None, settings: Settings) -> None:
    """End a pin, or the cooldown after a rollback."""
    registry = _open_registry(settings)
    _print_event(
        registry, registry.unpin_model(_select_definition(registry, source, policy)), "Retraining may promote again."
    )


def format_time(timestamp: float) -> str:
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d %H:%M:%S}"


def _open_registry(settings: Settings) -> ModelRegistry:
    return ModelRegistry(RedisStore(settings))


def _select_definition(registry: ModelRegistry, source: str | None, policy: str | None) -> Definition | None:
    """Return the definition that the options name, or None for that of the worker that started last."""
    if not (source or policy):
        return None
    definition = load_definition(source) if source else registry.read_index().get_deployment().definition
    return definition.with_options(policy=policy)


def _print_event(registry: ModelRegistry, event: DeploymentEvent, consequence: str = "") -> None:
    """Print what serves after `event`, then its `consequence` for the registry's models."""
    index = registry.read_index()
    deployment = index.deployments[event.fingerprint]
    serving = f"Model {deployment.active_version} is" if deployment.active_version else "Default weights are"
    if (model_file := deployment.served_file) and model_file.rollback_reason is not None:
        print_line(f"Default weights are active instead of the file {model_file.digest}, until `juggler models unpin`.")
    elif model_file:
        print_line(f"The model file {model_file.digest} is served. {serving} active for workers without `--model`.")
    else:
        suffix = f" for the policy {deployment.definition.policy}" if deployment is not index.get_deployment() else ""
        print_line(f"{serving} active{suffix}. {consequence}".strip())


def _get_state(index: RegistryIndex, entry: ModelEntry) -> str:
    deployment = index.deployments[entry.fingerprint]
    return "" if deployment.active_version != entry.version else "pinned" if deployment.pinned else "in service"


def _build_entry_row(index: RegistryIndex, entry: ModelEntry) -> tuple[object, ...]:
    gate = (describe_gate_status(entry.gate_result), entry.gate_result.reason) if entry.gate_result else ("none", "")
    origin = format_time(entry.created), entry.policy, entry.method, entry.fingerprint[:8]
    return entry.version, _get_state(index, entry), *origin, *gate


def _build_event_row(index: RegistryIndex, event: DeploymentEvent) -> tuple[object, ...]:
    deployment = index.deployments.get(event.fingerprint)
    policy = deployment.definition.policy if deployment else ""
    return format_time(event.time), policy, event.action, event.version or "default weights", event.reason
