import hashlib
import subprocess
import sys
from pathlib import Path

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from stream_app import Ranker
from stream_app.config.definition import Adjustment
from stream_app.errors import ModelError
from stream_app.ranking.boosted_trees import BoostedTrees
from stream_app.ranking.model import FORMAT, Model
from tests.support.factories import get_trained_model, make_small_definition
from tests.support.reference_ranking import build_hotel_searches


@pytest.mark.parametrize("method", ["simulation", "classifier"])
def test_saved_model_ranks_the_same_under_the_same_name(method, tmp_path):
    model = get_trained_model(method=method)
    model.save(tmp_path / "m")
    assert Ranker.load(tmp_path / "m").rank(build_hotel_searches(30)) == Ranker(model.definition, model).rank(
        build_hotel_searches(30)
    )
    assert list(tmp_path.iterdir()) == [tmp_path / "m"]


@given(st.data())
def test_damage_is_refused(data):
    content = get_trained_model().to_bytes()
    index = data.draw(st.integers(0, 90) | st.integers(0, len(content) - 1))
    flipped = content[:index] + bytes([content[index] ^ data.draw(st.integers(1, 255))]) + content[index + 1 :]
    with pytest.raises(ModelError):
        Model.from_bytes(data.draw(st.sampled_from([content[:index], flipped])))


def test_newer_format_and_foreign_file_have_distinct_errors(tmp_path):
    newer = msgpack.packb(msgpack.unpackb(get_trained_model().to_bytes()) | {"format": FORMAT + 1})
    with pytest.raises(ModelError, match="newer than 2: upgrade Juggler"):
        Model.from_bytes(newer)
    (tmp_path / "log.csv").write_text("a,b\n")
    with pytest.raises(ModelError, match=r"log\.csv is not a Juggler model"):
        Ranker.load(tmp_path / "log.csv")


@pytest.mark.parametrize("part", [{"metric_weights": [1.0]}, {"candidates": [[1.0]]}])
def test_inconsistent_shapes_are_refused_before_a_kernel_runs(part):
    model = replace(get_trained_model(), **part)
    with pytest.raises(ModelError, match="damaged"):
        Ranker(model.definition, model)


def test_warm_up_without_a_model_compiles_every_kernel(tmp_path):
    for method in ("simulation", "classifier"):
        get_trained_model(method=method).save(tmp_path / method)
    script = """
import gc, sys, numba
from stream_app import Ranker
def count_signatures():
    return sum(len(o.signatures) for o in gc.get_objects() if isinstance(o, numba.core.dispatcher.Dispatcher))
Ranker.load("shop").warm_up()
before = count_signatures()
for path in sys.argv[1:]:
    searches = [{"search_id": n, "items": [{"id": i} for i in range(n)], "previous_items": [0]} for n in (0, 1, 500)]
    Ranker.load(path).rank(searches, explain=True)
print(before > 0, count_signatures() - before)
"""
    result = subprocess.run([sys.executable, "-c", script, *Path(tmp_path).iterdir()], capture_output=True, text=True)
    assert result.stdout == "True 0\n", result.stderr


def build_negative_weight_model():
    definition = replace(make_small_definition(), adjustments={"price": Adjustment(field="price", weight=-1.0)})
    return Model(definition=definition, candidates=[[-1.0]], classifier=BoostedTrees([0.0]))


@pytest.mark.parametrize("version", [0, -5, True, 1.0, "1", None])
def test_invalid_format_is_refused(version):
    envelope = msgpack.unpackb(build_negative_weight_model().to_bytes())
    assert envelope["format"] == 2
    with pytest.raises(ModelError, match=f"got {version!r}"):
        Model.from_bytes(msgpack.packb(envelope | {"format": version}))


def test_format_1_model_keeps_the_lowest_value_for_a_missing_one():
    model = build_negative_weight_model()
    envelope = msgpack.unpackb(model.to_bytes())
    body = msgpack.packb({k: v for k, v in msgpack.unpackb(envelope["body"]).items() if k != "missing_as_lowest"})
    envelope |= {"format": 1, "body": body, "sha256": hashlib.sha256(body).digest()}
    format_1_model = Model.from_bytes(msgpack.packb(envelope))
    edited_model = Model.from_bytes(replace(format_1_model, notes=["edited"]).to_bytes())
    search = {"search_id": 1, "items": [{"id": "none"}, {"id": "low", "price": 1}, {"id": "high", "price": 2}]}
    first_items = [Ranker(model.definition, m).rank(search)["items"][0] for m in (model, format_1_model, edited_model)]
    assert first_items == ["low", "none", "none"]
