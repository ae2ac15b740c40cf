import numpy as np
import pytest

from stream_app.config.definition_loader import load_definition
from stream_app.errors import JugglerError
from stream_app.experiment.assignment import TrafficLevel, assign_arms, assign_variants
from stream_app.messages.rankings import Arm
from stream_app.messages.search_decoder import SearchDecoder
from stream_app.storage.served_record import compute_sampling_hashes


def make_batch(user_ids):
    searches = [{"search_id": number, "user_id": user_id, "items": []} for number, user_id in enumerate(user_ids)]
    return SearchDecoder(load_definition("hotels")).convert(searches).batch


@pytest.fixture(scope="module")
def batch():
    return make_batch([None] * 40_000)


@pytest.mark.parametrize("text", ["off", "shadow", "100%", "12.5%", "0.01%"])
def test_traffic_level_round_trips(text):
    assert str(TrafficLevel.parse(text)) == text


@pytest.mark.parametrize("text", ["", "on", "50", "0.5", "101%", "-1%", "nan%"])
def test_invalid_traffic_level_is_refused(text):
    with pytest.raises(JugglerError, match="0% to 100%"):
        TrafficLevel.parse(text)


def test_arms_have_their_fractions_under_a_ramp_and_in_a_journal_sample(batch):
    arms = assign_arms(batch, TrafficLevel(0.5), 0.4, 0.1)
    assert np.mean(arms != Arm.OFF) == pytest.approx(0.5, abs=0.01)
    sampled_arms = arms[(arms != Arm.OFF) & (compute_sampling_hashes(batch.search_ids) < 0.5)]
    assert np.mean(sampled_arms == Arm.HOLDBACK) == pytest.approx(0.4, abs=0.015)
    assert np.mean(sampled_arms == Arm.EXPLORE) == pytest.approx(0.1, abs=0.01)


def test_fractions_of_0_and_1_are_exact(batch):
    assert set(assign_arms(batch, TrafficLevel(), 0)) == {Arm.MODEL}
    assert set(assign_arms(batch, TrafficLevel(), 0, 1)) == {Arm.EXPLORE}
    assert set(assign_arms(batch, TrafficLevel(), 1, 1)) == {Arm.HOLDBACK}
    for level in ("off", "shadow"):
        assert set(assign_arms(batch, TrafficLevel.parse(level), 0.5, 0.5)) == {Arm.OFF}


def test_raising_the_ramp_keeps_the_arm_of_every_reranked_search(batch):
    before, after = assign_arms(batch, TrafficLevel(0.2), 0.1), assign_arms(batch, TrafficLevel(0.6), 0.1)
    assert (after == before)[before != Arm.OFF].all()


def test_exploration_takes_searches_only_from_the_model_arm(batch):
    before, after = assign_arms(batch, TrafficLevel(0.8), 0.1), assign_arms(batch, TrafficLevel(0.8), 0.1, 0.3)
    assert set(zip(before[before != after], after[before != after], strict=True)) == {(Arm.MODEL, Arm.EXPLORE)}


def test_user_stays_in_one_arm_and_one_variant():
    batch = make_batch([f"u-{number % 50}" for number in range(500)])
    for assigned in (assign_arms(batch, TrafficLevel(0.7), 0.5), assign_variants(batch, "test", [0.3, 0.3, 0.4])):
        by_round = assigned.reshape(10, 50)
        assert (by_round == by_round[0]).all()
        assert len(set(by_round[0])) == 3


def test_placeholder_user_id_is_randomized_by_search():
    arms = assign_arms(make_batch(["anonymous"] * 2000), TrafficLevel(), 0.5)
    assert np.mean(arms == Arm.HOLDBACK) == pytest.approx(0.5, abs=0.05)


def test_variants_have_their_shares_independently_of_the_arm_and_of_other_experiments(batch):
    variants = assign_variants(batch, "spring", [0.2, 0.0, 0.8])
    in_holdback = assign_arms(batch, TrafficLevel(), 0.3) == Arm.HOLDBACK
    for subset in (slice(None), in_holdback, assign_variants(batch, "summer", [0.2, 0.8]) == 0):
        assert np.bincount(variants[subset]) / len(variants[subset]) == pytest.approx([0.2, 0, 0.8], abs=0.015)
