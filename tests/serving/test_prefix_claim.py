import asyncio

import pytest
from msgspec.structs import replace

from stream_app.config.definition_loader import load_definition
from stream_app.kafka.admin import ensure_topics
from stream_app.kafka.clients import run_coroutine
from stream_app.serving.control_follower import ControlFollower
from stream_app.serving.prefix_claim import PrefixClaim, PrefixConflictError
from stream_app.storage.model_registry import ModelRegistry
from stream_app.storage.redis_store import RedisStore

HOTELS, SHOP = load_definition("hotels"), load_definition("shop")


@pytest.fixture(autouse=True)
def control_topic(settings):
    run_coroutine(ensure_topics(settings, [settings.topics.control]))


async def try_claim(settings, definition, rename=False):
    control = ControlFollower(settings)
    claim = PrefixClaim(settings, control)
    await control.read_to_end()
    try:
        await claim.acquire(definition, rename=rename)
    except PrefixConflictError:
        return False
    return True


def test_edited_definition_joins_and_unrelated_one_needs_rename(settings):
    edited = replace(HOTELS, top_k=5, items=HOTELS.items | {"stars": "number"})
    same_name_only = replace(HOTELS, items={"title": "category"})
    steps = [(HOTELS, False, True), (edited, False, True), (same_name_only, False, False), (SHOP, False, False)]
    steps += [(SHOP, True, True), (SHOP, False, True), (HOTELS, False, False)]
    for definition, rename, expected in steps:
        assert run_coroutine(try_claim(settings, definition, rename)) == expected


def test_registry_decides_when_the_control_topic_has_no_claim(settings):
    ModelRegistry(RedisStore(settings)).register_definition(HOTELS)
    assert [run_coroutine(try_claim(settings, definition)) for definition in (SHOP, HOTELS)] == [False, True]


def test_only_an_otherwise_unchanged_definition_may_take_a_new_name(settings):
    assert run_coroutine(try_claim(settings, HOTELS))
    ModelRegistry(RedisStore(settings)).register_definition(HOTELS)
    definitions = replace(HOTELS, name="villas", top_k=5), replace(HOTELS, name="stays")
    assert [run_coroutine(try_claim(settings, definition)) for definition in definitions] == [False, True]


def test_one_of_two_simultaneous_claims_wins(settings):
    async def claim_both():
        return await asyncio.gather(try_claim(settings, HOTELS), try_claim(settings, SHOP))

    assert sorted(run_coroutine(claim_both())) == [False, True]
