"""The parts of a head that are fitted without gradients: its gates and its decision thresholds.

A gate restricts an adapter to inputs near the training data, so other searches stay unchanged. The
thresholds are calibrated on held-out photos.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nearshot.arrays import Mask, Scores, Vectors, l2_normalize
from nearshot.encoders.heads import Head, PhotoGate, TextGate
from nearshot.retrieval import metrics
from nearshot.trainer.data.dataset import LabeledSet, LabelKind
from nearshot.trainer.validation.scoring import EvaluationSet

# Set by `python -m benchmarks heads`. Rephrased texts score above these, and unrelated ones below.
MIN_CLASS_SIMILARITY = 0.45
MIN_MARK_SIMILARITY = 0.8
MIN_CAPTION_SIMILARITY_RANGE = (0.45, 0.7)  # Within it, the captions determine the value.
MAX_DISTANCE_RATIO = 0.92  # Between the nearest prototype and the second nearest.

MATCH_FALSE_NEGATIVE_RATE = 0.04
"""The fraction of positives below the match threshold. Set by `python -m benchmarks heads`."""

MIN_CALIBRATION_SAMPLES = 5  # Of each label.
MAX_CALIBRATION_SAMPLES = 1024  # For the steps that compare all pairs.
MAX_SHARED_WORDS = 100


def fit_photo_gate(prototypes_by_set: Sequence[Vectors], background_vectors: Vectors) -> PhotoGate:
    """Return a gate that is open near each set's photos, and closed for most background photos.

    The radii come from each set's own similarities, so they suit any encoder and image domain.

    Args:
        prototypes_by_set: For each labeled set, `(N, D)` embeddings of at least two photos.
        background_vectors: `(B, D)` embeddings of the rest of the library. B may be 0.
    """
    inner_similarities, outer_similarities = [], []
    for prototypes in prototypes_by_set:
        similarities = prototypes @ prototypes.T
        median_similarity = np.median(similarities[np.triu_indices(len(prototypes), 1)])
        low_neighbor_similarity = np.quantile(_compute_neighbor_similarities(similarities), 0.05)
        inner = (low_neighbor_similarity + median_similarity) / 2

        background_similarities = (background_vectors @ prototypes.T).max(axis=1)
        unrelated_similarities = background_similarities[background_similarities < inner]
        outer = median_similarity
        if len(unrelated_similarities):
            outer = max(outer, np.quantile(unrelated_similarities, 0.95))
        outer = min(outer, inner - 0.1 * (1 - inner) - 1e-4)  # The ramp needs a minimum width.

        inner_similarities.append(np.full(len(prototypes), inner, np.float32))
        outer_similarities.append(np.full(len(prototypes), outer, np.float32))
    return PhotoGate(
        prototypes=np.concatenate(prototypes_by_set),
        inner_similarity=np.concatenate(inner_similarities),
        outer_similarity=np.concatenate(outer_similarities),
    )


def fit_text_gate(
    kinds: Sequence[LabelKind],
    vectors_by_set: Sequence[Vectors],
    center: Vectors,
    excluded_vectors: Vectors,
) -> TextGate:
    """Return a nearest-prototype gate in which each labeled set is one subject.

    Args:
        kinds: The kind of each labeled set.
        vectors_by_set: For each labeled set, `(N, D)` text embeddings.
        center: A `(D,)` mean text embedding, which is subtracted before any comparison.
        excluded_vectors: `(E, D)` text embeddings. A query nearest to one of them is rejected.
    """
    prototypes_by_subject, min_similarities, max_distance_ratios = [], [], []
    for kind, vectors in zip(kinds, vectors_by_set, strict=True):
        prototypes = l2_normalize(vectors - center)
        min_similarity, max_distance_ratio = _compute_text_limits(kind, prototypes)
        prototypes_by_subject.append(prototypes)
        min_similarities.append(min_similarity)
        max_distance_ratios.append(max_distance_ratio)

    # The excluded texts are a last subject, whose minimum similarity no query can reach.
    prototypes_by_subject.append(l2_normalize(excluded_vectors - center))
    min_similarities.append(np.inf)
    max_distance_ratios.append(1)

    prototype_counts = [len(prototypes) for prototypes in prototypes_by_subject]
    return TextGate(
        center=center,
        prototypes=np.concatenate(prototypes_by_subject),
        subject_indices=np.repeat(np.arange(len(prototype_counts)), prototype_counts),
        min_similarity=np.array(min_similarities, np.float32),
        max_distance_ratio=np.array(max_distance_ratios, np.float32),
    )


def find_shared_words(texts: Sequence[str]) -> list[str]:
    """Return the words that occur in several of `texts`, such as "milk" among brands of milk.

    Such a word is broader than any one class. The head separates those classes, so it would degrade
    the results for the word, and the text gate must reject it.
    """
    text_counts: Counter[str] = Counter()
    for text in texts:
        text_counts.update(dict.fromkeys(text.split(), 1))
    return [word for word, count in text_counts.most_common(MAX_SHARED_WORDS) if count > 1]


def calibrate_thresholds(
    head: Head, labeled_sets: Sequence[LabeledSet], held_out_folds: Sequence[EvaluationSet]
) -> Head:
    """Return `head` with a match threshold per text subject, and a distance threshold for pairs.

    Args:
        head: The head that was trained on all folds.
        labeled_sets: Its training sets, in order.
        held_out_folds: The folds of all sets, each embedded by a head that was trained without it.
    """
    match_thresholds = None
    if head.text_gate:
        thresholds = []
        for labeled_set in labeled_sets:
            if labeled_set.has_text_anchors:
                folds = [
                    fold for fold in held_out_folds if fold.labeled_set.name == labeled_set.name
                ]
                thresholds.append(_compute_match_threshold(folds))
        thresholds.append(np.nan)  # For the gate's last subject, the excluded texts.
        match_thresholds = np.array(thresholds, np.float32)
    pair_threshold = _compute_pair_threshold(held_out_folds)
    return replace(head, match_thresholds=match_thresholds, pair_threshold=pair_threshold)


def _compute_text_limits(kind: LabelKind, prototypes: Vectors) -> tuple[float, float]:
    """Return a subject's minimum similarity and maximum distance ratio."""
    if kind == "captions" and len(prototypes):
        # A new caption lies between the training captions, so there is no ratio test. It must be
        # about as close to one of them as they are to each other.
        similarities = prototypes[:MAX_CALIBRATION_SAMPLES] @ prototypes.T
        low_similarity = np.quantile(_compute_neighbor_similarities(similarities), 0.02)
        return float(np.clip(low_similarity, *MIN_CAPTION_SIMILARITY_RANGE)), 1
    min_similarity = MIN_MARK_SIMILARITY if kind == "marks" else MIN_CLASS_SIMILARITY
    return min_similarity, MAX_DISTANCE_RATIO


def _compute_neighbor_similarities(similarities: Scores) -> Scores:
    """Return each row's maximum off-diagonal entry. This overwrites the diagonal."""
    np.fill_diagonal(similarities, -1)
    return np.asarray(similarities.max(axis=1))


def _compute_match_threshold(folds: Sequence[EvaluationSet]) -> float:
    """Return the score below which a hit is not a match, or NaN with too few positives."""
    positive_scores: list[float] = []
    for fold in folds:
        if fold.text_search:
            positive_scores += fold.compute_text_scores(
                fold.labeled_set.select_positives()
            ).tolist()
    if len(positive_scores) < MIN_CALIBRATION_SAMPLES:
        return np.nan
    return float(np.quantile(positive_scores, MATCH_FALSE_NEGATIVE_RATE))


def _compute_pair_threshold(folds: Sequence[EvaluationSet]) -> float | None:
    """Return the distance at the equal error rate, from labeled pairs or else from classes."""
    for kind in ("pairs", "classes"):
        fold_pairs = [
            _compute_pair_distances(fold) for fold in folds if fold.labeled_set.kind == kind
        ]
        if not fold_pairs:
            continue
        distances = np.concatenate([fold_distances for fold_distances, _ in fold_pairs])
        is_same = np.concatenate([fold_is_same for _, fold_is_same in fold_pairs])
        if min(is_same.sum(), (~is_same).sum()) >= MIN_CALIBRATION_SAMPLES:
            return metrics.verify(distances, is_same).threshold
    return None


def _compute_pair_distances(fold: EvaluationSet) -> tuple[Scores, Mask]:
    """Return distances and same/different labels: of the labeled pairs, or of all photo pairs."""
    labeled_set = fold.labeled_set
    if labeled_set.kind == "pairs":
        return fold.compute_pair_distances(labeled_set), labeled_set.is_positive
    sample_indices = np.random.default_rng(0).permutation(len(labeled_set))
    samples = labeled_set.select_samples(sample_indices[:MAX_CALIBRATION_SAMPLES])
    vectors = fold.get_photo_vectors(samples.photo_rows)
    distances = np.sqrt((2 - 2 * vectors @ vectors.T).clip(0))
    indices_a, indices_b = np.triu_indices(len(samples), 1)
    is_same = samples.anchor_rows[indices_a] == samples.anchor_rows[indices_b]
    return distances[indices_a, indices_b], is_same
