"""Retrieval metrics (recall@k, mAP) and verification metrics (AUC, EER), in pure NumPy.

If scores tie, a metric is its expectation over all orders of the tied items (McSherry and Najork
2008). The input order therefore never matters, and a collapsed model scores exactly at chance.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nearshot.arrays import Ids, Scores, Vectors

RECALL_CUTOFFS = (1, 5, 10)
MAX_SCORES_PER_BLOCK = 2**25  # 128 MB of float32.

MetricValues = NDArray[np.float64]
"""One value per query or per pair."""


@dataclass(frozen=True, eq=False)
class Ranking:
    """Retrieval metrics per query, which allow a paired comparison of two models."""

    recall: dict[int, MetricValues]
    """For each k in `RECALL_CUTOFFS`, the probability that the top k contain a positive."""
    average_precision: MetricValues

    def figures(self) -> dict[str, float]:
        """Return the means over all queries, keyed `recall@1`, `recall@5`, `recall@10`, `map`."""
        means = {f"recall@{k}": float(values.mean()) for k, values in self.recall.items()}
        means["map"] = float(self.average_precision.mean())
        return means


@dataclass(frozen=True, eq=False)
class Verification:
    """How well a distance separates positive (same) pairs from negative (different) pairs."""

    auc: float
    """The area under the ROC curve."""
    eer: float
    """The equal error rate."""
    threshold: float
    """The maximum accepted distance at which the false accept and reject rates are closest."""
    placements: MetricValues
    """For each pair, the fraction of the opposite class against which it is ordered correctly.

    Their mean over either class is `auc`, and their variance gives the standard error of `auc`
    (DeLong et al. 1988).
    """

    def figures(self) -> dict[str, float]:
        """Return the scalar metrics, keyed `auc`, `eer` and `threshold`."""
        return {"auc": self.auc, "eer": self.eer, "threshold": self.threshold}


def iter_similarity_rows(queries: Vectors, gallery: Vectors) -> Iterator[Scores]:
    """Yield the rows of `queries @ gallery.T`, computed in blocks to bound memory."""
    rows_per_block = max(1, MAX_SCORES_PER_BLOCK // len(gallery))
    for start in range(0, len(queries), rows_per_block):
        yield from queries[start : start + rows_per_block] @ gallery.T


def rank(scores: Iterable[Scores], positives: Iterable[ArrayLike]) -> Ranking:
    """Compute tie-aware recall@k and average precision for each query.

    Args:
        scores: For each query, the `(gallery_size,)` scores. Higher scores rank first.
        positives: For each query, the gallery indices of its positives.

    Raises:
        ValueError: If a query has no positive, or a score is NaN.
    """
    recalls, average_precisions = [], []
    harmonic_numbers = np.zeros(0)  # harmonic_numbers[n] = 1 + 1/2 + ... + 1/n
    for query_index, (row, positive_indices) in enumerate(zip(scores, positives, strict=True)):
        if len(harmonic_numbers) <= len(row):
            harmonic_numbers = np.append(0, np.cumsum(1 / np.arange(1, len(row) + 1)))
        positive_scores = np.sort(row[np.asarray(positive_indices, np.int64)])
        if not len(positive_scores) or np.isnan(row).any():
            raise ValueError(
                f"Each query needs a positive and no NaN score, but query {query_index} has "
                f"{len(positive_scores)} positive(s) and {np.isnan(row).sum()} NaN score(s)."
            )
        # Items that score below every positive affect neither metric.
        competing_scores = np.sort(row[row >= positive_scores[0]])
        # Each of these four arrays has one count per positive, with the best positive last.
        above, tied = _count_greater_and_equal(competing_scores, positive_scores)
        positives_above, positives_tied = _count_greater_and_equal(positive_scores, positive_scores)
        recalls.append(
            [_compute_recall(k, above[-1], tied[-1], positives_tied[-1]) for k in RECALL_CUTOFFS]
        )

        # A positive is equally likely to be at each position j = 1..tied within its tie. Its
        # expected precision there is (positives_above + 1 + (j - 1)·positive_fraction) /
        # (above + j), and the sum over j has a closed form.
        positive_fraction = (positives_tied - 1) / np.maximum(tied - 1, 1)
        reciprocal_rank_sums = harmonic_numbers[above + tied] - harmonic_numbers[above]
        tie_terms = positive_fraction * (tied - (above + 1) * reciprocal_rank_sums)
        precision_sums = (positives_above + 1) * reciprocal_rank_sums + tie_terms
        average_precisions.append((precision_sums / tied).mean())

    recalls_by_cutoff = np.reshape(recalls, (-1, len(RECALL_CUTOFFS))).T
    recall = dict(zip(RECALL_CUTOFFS, recalls_by_cutoff, strict=True))
    return Ranking(recall, np.array(average_precisions))


def verify(distances: ArrayLike, same: ArrayLike) -> Verification:
    """Compute the ROC AUC, the equal error rate and its threshold for labeled pairs.

    Args:
        distances: The `(pair_count,)` distances. Smaller means more similar.
        same: The `(pair_count,)` labels, true for positive pairs.

    Raises:
        ValueError: If either class is missing, or a distance is NaN.
    """
    distances = np.asarray(distances, np.float64)
    is_positive = np.asarray(same, np.bool_)
    if is_positive.all() or not is_positive.any() or np.isnan(distances).any():
        raise ValueError(
            "same must contain both true and false, and distances no NaN. Got "
            f"{is_positive.sum()} true, {(~is_positive).sum()} false and "
            f"{np.isnan(distances).sum()} NaN."
        )
    positive_distances = np.sort(distances[is_positive])
    negative_distances = np.sort(distances[~is_positive])
    positive_count, negative_count = len(positive_distances), len(negative_distances)

    placements = np.empty(len(is_positive))
    greater, equal = _count_greater_and_equal(negative_distances, distances[is_positive])
    placements[is_positive] = (greater + equal / 2) / negative_count
    greater, equal = _count_greater_and_equal(positive_distances, distances[~is_positive])
    placements[~is_positive] = 1 - (greater + equal / 2) / positive_count

    thresholds = np.unique(distances)
    false_accept_rates = negative_distances.searchsorted(thresholds, "right") / negative_count
    false_reject_rates = 1 - positive_distances.searchsorted(thresholds, "right") / positive_count
    # The difference increases with the threshold, from -1 when no pair is accepted.
    rate_differences = false_accept_rates - false_reject_rates
    eer = np.interp(0, np.append(-1, rate_differences), np.append(0, false_accept_rates))
    best_index = int(np.abs(rate_differences).argmin())
    # The midpoint to the next distance leaves a margin for unseen pairs.
    threshold = thresholds[best_index : best_index + 2].mean()
    auc = placements[is_positive].mean()
    return Verification(float(auc), float(eer), float(threshold), placements)


def _compute_recall(k: int, above_count: int, tied_count: int, tied_positive_count: int) -> float:
    """Return the probability that the top `k` contain a positive (a hypergeometric tail).

    `above_count` items outscore the best positive. `tied_count` items have its score, and
    `tied_positive_count` of those are positives.
    """
    miss_probability = 1.0
    for drawn_count in range(min(k - above_count, tied_count)):
        miss_probability *= 1 - tied_positive_count / (tied_count - drawn_count)
    return 1 - miss_probability


def _count_greater_and_equal(
    sorted_values: NDArray[np.floating], keys: NDArray[np.floating]
) -> tuple[Ids, Ids]:
    """For each of `keys`, count the ascending `sorted_values` that exceed it and that equal it."""
    starts = sorted_values.searchsorted(keys, "left")
    ends = sorted_values.searchsorted(keys, "right")
    return len(sorted_values) - ends, ends - starts
