"""The paper's analysis of its classifier: prediction quality on holdout searches, and meta-feature importance."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from msgspec import Struct, field
from scipy.special import softmax

from stream_app.batch import Floats, Ints, SearchLog
from stream_app.ranking.boosted_trees import BoostedTrees, MetaModelPredictor
from stream_app.ranking.model import Model
from stream_app.ranking.scoring import Scorer
from stream_app.training.classifier import assign_labels

META_FEATURE_FAMILIES = ("search", "histogram", "comparison")


class ClassificationScores(Struct):
    """Macro averages, one label against the rest, over the labels that occur."""

    precision: float
    recall: float
    f1: float
    false_positive_rate: float
    auc: float


class SectionResult(Struct):
    name: str
    best_weights: dict[str, float] = field(name="best")  # its best candidate; over several folds, the most frequent
    label_count: int = field(name="labelled")  # holdout searches for which it was best
    predicted_count: int = field(name="predicted")  # holdout searches for which the classifier chose it


class ClassifierAnalysis(Struct):
    sections: list[SectionResult]
    classifier: ClassificationScores
    majority: ClassificationScores  # of always predicting the most frequent training label
    importance: dict[str, float]  # each meta-feature family's fraction of the trees' splits


def compute_classification_scores(labels: Ints, probabilities: Floats) -> Floats:
    """Return the fields of `ClassificationScores` for `labels` [search] and `probabilities` [search, label]."""
    predictions, rows = probabilities.argmax(axis=1), []
    for label in np.unique(labels):
        is_positive, is_predicted = labels == label, predictions == label
        true_positives = (is_positive & is_predicted).sum()
        positive_scores, negative_scores = (
            probabilities[is_positive, label],
            np.sort(probabilities[~is_positive, label]),
        )
        rank_sum = sum(np.searchsorted(negative_scores, positive_scores, side).mean() for side in ("left", "right"))
        precision = true_positives / max(is_predicted.sum(), 1)
        f1 = 2 * true_positives / (is_predicted.sum() + is_positive.sum())
        false_positive_rate = (is_predicted.sum() - true_positives) / max(len(negative_scores), 1)
        auc = rank_sum / 2 / len(negative_scores) if len(negative_scores) else 0.5
        rows.append((precision, true_positives / is_positive.sum(), f1, false_positive_rate, auc))
    return np.asarray(np.mean(rows, axis=0))


def compute_family_importance(ensembles: Iterable[BoostedTrees]) -> dict[str, float]:
    """Return each meta-feature family's fraction of the splits in `ensembles`; all 0 if there is no split."""
    split_counts: Counter[str] = Counter()
    for ensemble in ensembles:
        for feature, count in ensemble.count_splits().items():
            split_counts[feature.family] += count
    return {family: split_counts[family] / max(split_counts.total(), 1) for family in META_FEATURE_FAMILIES}


def analyze_classifier(folds: Sequence[tuple[Model, SearchLog]]) -> ClassifierAnalysis:
    """Analyze `folds`, each a classifier model and its holdout set."""
    definition, section_names = folds[0][0].definition, folds[0][0].diagnostics.section_names
    scorer = Scorer(definition, ())
    scores, ensembles, counts = [], [], np.zeros((2, len(section_names)), np.int64)
    for model, holdout in folds:
        assert model.classifier
        ensembles.append(model.classifier)
        predict = MetaModelPredictor(definition, model.classifier).predict
        logits = np.concatenate([predict(scorer.score(chunk.batch)) for chunk in holdout.iter_chunks()])
        labels = assign_labels(definition, holdout, np.array(model.candidates))
        majority = np.tile(model.diagnostics.label_counts, (len(holdout), 1))
        scores.append([compute_classification_scores(labels, values) for values in (softmax(logits, axis=1), majority)])
        counts += [np.bincount(values, minlength=len(section_names)) for values in (labels, logits.argmax(axis=1))]
    sections = []
    for index, name in enumerate(section_names):
        candidate = Counter(tuple(model.candidates[index]) for model, _ in folds).most_common(1)[0][0]
        weights = dict(zip(definition.adjustments, candidate, strict=True))
        sections.append(SectionResult(name, weights, *counts[:, index].tolist()))
    classifier_scores, majority_scores = (ClassificationScores(*row) for row in np.mean(scores, axis=0).tolist())
    return ClassifierAnalysis(sections, classifier_scores, majority_scores, compute_family_importance(ensembles))
