"""Explaining a journaled search, by ranking its stored input again with the model that served it."""

from typing import Any

from stream_app.errors import JugglerError
from stream_app.messages.rankings import Arm
from stream_app.ranking.model import Model
from stream_app.ranking.ranker import Ranker
from stream_app.storage.journal import Journal
from stream_app.storage.journal_log import build_batch
from stream_app.storage.model_registry import ModelRegistry
from stream_app.storage.redis_store import RedisStore
from stream_app.storage.served_record import ServedRecord, concat_orders


def explain_journaled_search(store: RedisStore, search_id: str, model_path: str | None = None) -> list[dict[str, Any]]:
    """Return `Ranker.explain` for each page of the search `search_id`, first page first. Raises JugglerError.

    `model_path` is the file of the model that served it, for a model that the registry does not have.
    """
    if (search := Journal(store).find_search(search_id)) is None:
        raise JugglerError(
            f"The journal has no search {search_id}. It keeps a sample of recent searches. "
            "`POST /rank?explain=true` explains any search message."
        )
    registry, given_model = ModelRegistry(store), Model.load(model_path) if model_path else None
    return [_explain_record(registry, record, given_model) for record in search.records]


def _explain_record(registry: ModelRegistry, record: ServedRecord, given_model: Model | None) -> dict[str, Any]:
    arm, index = Arm[record.arm.upper()], registry.read_index()
    model = given_model if given_model and given_model.definition.fingerprint == record.fingerprint else None
    if arm == Arm.MODEL and given_model is None:
        if not (entry := next((e for e in index.entries.values() if str(e.version) == record.model), None)):
            raise JugglerError(
                f"Model {record.model} served this search, and is not in the registry: add --model FILE."
            )
        model = Model.from_bytes(registry.get_model_bytes(entry.version))
    if not (definition := model.definition if model else index.find_definition(record.fingerprint)):
        raise JugglerError(f"The definition of this search ({record.fingerprint}) is no longer in the registry.")
    ranker, batch = Ranker(definition, model), build_batch(definition, [record])
    if (ranked := ranker.reproduce_ranking(batch, arm, concat_orders(batch, [record.order]))) is None:
        cause = f"it was served by model {record.model}" if given_model else "another release of Juggler ranked it"
        raise JugglerError(f"The order of search {record.search_id} cannot be reproduced: {cause}.")
    explained = ranker.explain(batch, ranked)[0]
    return explained | {"model": record.model, "policy": explained["policy"] and (record.policy or explained["policy"])}
