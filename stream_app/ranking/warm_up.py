"""A sample batch and model that exercise every kernel of a ranker, so that no search waits for compilation."""

from msgspec.structs import replace

from stream_app.batch import Batch
from stream_app.config.definition import Definition
from stream_app.messages.search_decoder import SearchDecoder
from stream_app.messages.transform import BYPASS_KEY
from stream_app.ranking.boosted_trees import BoostedTrees, ItemTrees
from stream_app.ranking.effects import Effects
from stream_app.ranking.item_features import ItemFeature
from stream_app.ranking.meta_features import MetaFeature, MetaFeatureExtractor
from stream_app.ranking.model import Model
from stream_app.ranking.relevance_model import PositionBias, RelevanceModel

_SAMPLE_TREES = """num_tree_per_iteration=1
Tree=0
split_feature=0
threshold=1.5
decision_type=0
left_child=-1
right_child=-2
leaf_value=0 1
internal_value=0
"""


def build_sample_batch(definition: Definition) -> Batch:
    """Return searches of 0, 1 and 3 items, with all fields missing."""
    searches = [
        {BYPASS_KEY: True, "search_id": size, "items": [{"id": item} for item in range(size)]} for size in (0, 1, 3)
    ]
    return SearchDecoder(replace(definition, paths={})).convert(searches).batch


def build_sample_model(definition: Definition) -> tuple[Model, MetaFeatureExtractor]:
    """Return a model for `definition` with a part of each kind, and the extractor of its meta-features."""
    row_count, metric_count = 1 + len(definition.outcomes), len(definition.policy_metrics)
    meta_features = [MetaFeature("size", "number of items")]
    category_fields = [name for name, kind in definition.items.items() if kind != "number"]
    relevance_model = RelevanceModel(
        [ItemFeature("adjustment", next(iter(definition.adjustments)), (1.0,))],
        BoostedTrees([0.0], meta_features, _SAMPLE_TREES),
        PositionBias.from_exponent(0.0),
        [[0.0]] * row_count,
        [1.0] * row_count,
        ItemTrees([], meta_features, _SAMPLE_TREES),
        [Effects([], field=name) for name in (None, *category_fields)],
    )
    weights = [1.0] * (len(definition.adjustments) + metric_count)
    model = Model(
        definition=definition,
        candidates=[weights],
        relevance_model=relevance_model,
        metric_weights=[1.0] * metric_count,
        score_std=1.0,
    )
    return model, MetaFeatureExtractor(definition, meta_features)
