import pickle

import msgspec
import pytest

from stream_app.config.definition import Floor, Metric
from stream_app.config.definition_loader import build_definition, load_definition, parse_definition, read_presets
from stream_app.errors import DefinitionError

HOTELS = read_presets()["hotels"]


def test_hotels_preset_matches_the_paper():
    hotels = load_definition("hotels")
    assert (hotels.top_k, len(hotels.metrics), len(hotels.policies)) == (30, 11, 7)
    assert [adjustment.range for adjustment in hotels.adjustments.values()] == [(0.8, 1.5), (0.3, 1.5), None]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("top_k", "topk", "is 'topk'; the choices are: name, top_k"),
        ("top_k = 30", "top_k = 0", "top_k"),
        ('policy = "VI"', 'policy = "X"', "policy is 'X'; the choices are: I, II"),
        ('policy = "VI"', "", "policy is missing"),
        ('field = "utility"', 'field = "market"', "adjustments.utility.field is 'market'; the choices are: utility,"),
        ('field = "utility"', 'field = "utility", transform = ""', "adjustments.utility.transform is missing"),
        ("[0.8, 1.5]", "[1.2, 1.5]", "the weight 1 is outside its range"),
        ('kind = "ndcg"', 'kind = "dcg"', "metrics.ndcg.kind is 'dcg'; the choices are: ndcg, map"),
        ('kind = "ndcg"', 'kind = "ndcg", bins = 3', r"a key of metrics.ndcg \(ndcg\) is 'bins'"),
        ('best = "low"', 'best = "cheap"', "metrics.price.best is 'cheap'"),
        ('["ndcg", "margin"]', '["ndcg", "profit"]', "a metric of policies.III is 'profit'"),
        ('["ndcg", "margin"]', '["ndcg"]\nIII.floors = { price = "lots" }', "floors.price is 'lots'"),
        ("click = 1", "price = 1", r"outcomes.price: that name is used by \[items\]"),
        ("[outcomes]", '[columns]\nprize = "p"\n[outcomes]', r"\[columns\] is 'prize'"),
        ("[outcomes]", "[outcomes", "not valid TOML"),
        ("[outcomes]", "[rules]\nmax_moves = 3\n[outcomes]", "a key of rules is 'max_moves'; the choices are: demote"),
        ("[outcomes]", '[rules]\ncaps = [{ field = "x", max = 2 }]\n[outcomes]', r"rules.caps\[0\].field is 'x'"),
        ("[outcomes]", '[rules]\ncaps = [{ field = "market", max = 0 }]\n[outcomes]', r"rules.caps\[0\]: .*>= 1"),
        ("[outcomes]", '[rules]\ndemote = [{ field = "price", equals = "a" }]\n[outcomes]', "price is a number"),
        ("[outcomes]", '[history]\nfields = ["x"]\n[outcomes]', "history.fields is 'x'"),
        ("[outcomes]", '[[routes]]\nwhen = { country = "DE" }\n[outcomes]', "either a policy or skip"),
        ("[outcomes]", "[[routes]]\nwhen = { price = 1 }\nskip = true\n[outcomes]", "when is 'price'"),
        ("[outcomes]", '[position_bias]\nrandomized = "r"\nexponent = 1\n[outcomes]', "set one of them"),
        ('["ndcg", "margin"]', '["ndcg"]\nIII.floors = { margin = "<= 0.1" }', "a level of margin needs >="),
    ],
)
def test_invalid_definition_error_names_the_key_and_the_choices(old, new, message):
    with pytest.raises(DefinitionError, match=message):
        parse_definition(HOTELS.replace(old, new, 1))


def test_file_with_bom_and_crlf_loads(tmp_path):
    (tmp_path / "d.toml").write_text(HOTELS, "utf-8-sig", newline="\r\n")
    assert load_definition(tmp_path / "d.toml") == load_definition("hotels")
    with pytest.raises(DefinitionError, match="The presets are: hotels, shop"):
        load_definition("motels")


def test_only_a_policy_without_an_outcome_metric_gets_the_default_floor():
    hotels = load_definition("hotels")
    assert hotels.with_options(policy="V").floors == hotels.guardrail_floors == {"ndcg": Floor(-0.02, True)}
    assert hotels.floors == {}


def test_equivalent_definitions_have_one_fingerprint():
    hotels = load_definition("hotels")
    equivalent = [
        pickle.loads(pickle.dumps(hotels)),
        build_definition(msgspec.to_builtins(hotels)),
        parse_definition(HOTELS.replace('"penalty" }', '"penalty", weight = 1.0 }') + '[columns]\nprice = "p"'),
    ]
    assert {definition.fingerprint for definition in equivalent} == {hotels.fingerprint}
    assert hotels.with_options(policy="I").fingerprint != hotels.fingerprint


@pytest.mark.parametrize(
    ("section", "changes_fingerprint"),
    [
        ("[rules]\ncaps = []\n[history]\nfields = []", False),
        ("[position_bias]\nexponent = 0.4", False),
        ('[catalog]\nfields = ["price"]', False),
        ('[[routes]]\nwhen = { country = ["DE"] }\npolicy = "I"', False),
        ("[rules]\nmax_move = 0", True),
        ('[history]\nfields = ["market"]', True),
    ],
)
def test_later_section_changes_the_fingerprint_only_if_models_depend_on_it(section, changes_fingerprint):
    definition = parse_definition(f"{HOTELS}\n{section}")
    assert (definition.fingerprint != load_definition("hotels").fingerprint) == changes_fingerprint
    assert build_definition(msgspec.json.decode(msgspec.json.encode(definition))) == definition


def test_later_metric_key_changes_the_fingerprint_only_when_set():
    class ExtendedMetric(Metric, frozen=True, kw_only=True):
        decay: float | None = None

    hotels = load_definition("hotels")
    unset, with_value = (
        msgspec.structs.replace(hotels, metrics=hotels.metrics | {"ndcg": ExtendedMetric(kind="ndcg", decay=decay)})
        for decay in (None, 0.5)
    )
    assert unset.fingerprint == hotels.fingerprint != with_value.fingerprint


@pytest.mark.parametrize(
    ("value", "default", "expected_min_change"),
    [("-2%", -50, -1), (0.5, 9, 0.5), (">= 0.1", 0.04, 0.06), (">= 10%", 0.04, 0.06), ("<= 120", -130, 10)],
)
def test_floor_gives_the_minimum_change(value, default, expected_min_change):
    assert Floor.parse(value).get_min_change(default) == pytest.approx(expected_min_change)
