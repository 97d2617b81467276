"""Mining of hard negatives and hard positives, on NumPy arrays with any k-NN search function.

The public functions' names and parameter names, and the four labels, are public API.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from nearshot.arrays import Ids, Mask, Scores, Vectors

# The labels of an (anchor, candidate) pair.
WRONG = -1  # A known negative.
UNKNOWN = 0
RIGHT = 1  # A known positive.
COPY = 2  # A near-duplicate of a positive, which is used as neither a positive nor a negative.

FALSE_NEGATIVE_MARGIN = 0.05
"""Relative to the positive's score, as in Moreira et al. 2024 ("NV-Retriever")."""

MAX_CANDIDATES_PER_SEARCH = 1 << 22
"""The limit on `anchor_count * k` in one search call, which bounds memory."""

CandidateLabels = NDArray[np.int8]

SearchFunction = Callable[[Vectors, int], tuple[Scores, Ids]]
"""Maps `(n, D)` queries and k to `(n, k)` scores and ids, best first. Short rows end in id -1."""

LabelFunction = Callable[[Ids, Ids], CandidateLabels]
"""Maps `(n, 1)` anchor indices and `(n, k)` candidate ids to `(n, k)` labels."""


def usable(labels: CandidateLabels, scores: Scores, positive_scores: Scores) -> Mask:
    """Return an `(n, k)` mask of the candidates that may serve as negatives.

    An unlabeled candidate that scores near or above the anchor's positive is probably a false
    negative, and training against it does harm (Qu et al. 2021, "RocketQA").

    Args:
        labels: `(n, k)` labels of each anchor's candidates.
        scores: `(n, k)` similarities between each anchor and its candidates.
        positive_scores: `(n,)` similarities between each anchor and its positive.
    """
    max_scores = (positive_scores - FALSE_NEGATIVE_MARGIN * np.abs(positive_scores))[:, None]
    return np.asarray((labels == WRONG) | ((labels == UNKNOWN) & (scores <= max_scores)))


def hard_negatives(
    anchors: Vectors, positives: Vectors, search: SearchFunction, label: LabelFunction, count: int
) -> Ids:
    """Return the highest-ranked `usable` candidates of each anchor.

    Args:
        anchors: `(n, D)` embeddings.
        positives: `(n, D)` embeddings, one for each anchor.
        search: A k-NN search over the candidates.
        label: Labels the results of `search`.
        count: The number of negatives per anchor.

    Returns:
        `(n, count)` candidate ids, best first. Short rows are padded with -1.
    """
    positive_scores = np.einsum("nd,nd->n", anchors, positives)
    negative_ids = np.full((len(anchors), count), -1, np.int64)

    # A large class fills the top ranks with positives, so its anchors are retried with a larger k.
    pending_indices = np.arange(len(anchors))
    k = 8 * count
    while len(pending_indices):
        batch_size = max(1, MAX_CANDIDATES_PER_SEARCH // k)
        retry_indices = []
        for start in range(0, len(pending_indices), batch_size):
            indices = pending_indices[start : start + batch_size]
            scores, candidate_ids = search(anchors[indices], k)
            labels = label(indices[:, None], candidate_ids)
            is_usable = (candidate_ids >= 0) & usable(labels, scores, positive_scores[indices])
            negative_ids[indices] = _take_first_usable(candidate_ids, is_usable, count)

            is_incomplete = negative_ids[indices, -1] < 0
            has_more_candidates = candidate_ids[:, -1] >= 0
            retry_indices.append(indices[is_incomplete & has_more_candidates])
        pending_indices = np.concatenate(retry_indices)
        k *= 4
    return negative_ids


def random_negatives(
    anchors: Vectors,
    positives: Vectors,
    candidates: Vectors,
    label: LabelFunction,
    count: int,
    rng: np.random.Generator,
) -> Ids:
    """Return uniformly sampled `usable` rows of the `(K, D)` `candidates`, as a baseline.

    The other arguments and the result are as for `hard_negatives`.
    """

    def search_in_random_order(queries: Vectors, k: int) -> tuple[Scores, Ids]:
        sort_keys = rng.random((len(queries), len(candidates)), np.float32)
        candidate_ids = sort_keys.argsort(axis=1)[:, :k]
        scores = np.take_along_axis(queries @ candidates.T, candidate_ids, axis=1)
        padding = (0, 0), (0, k - candidate_ids.shape[1])
        return np.pad(scores, padding), np.pad(candidate_ids, padding, constant_values=-1)

    return hard_negatives(anchors, positives, search_in_random_order, label, count)


def hard_positives(anchors: Vectors, candidates: Vectors, rows: Ids, count: int) -> Ids:
    """Return the `count` lowest-scoring positives of each anchor, lowest first.

    Args:
        anchors: `(n, D)` embeddings.
        candidates: `(K, D)` embeddings.
        rows: `(n, k)` rows of `candidates` that are known positives of each anchor.
        count: The number of entries to select from each row of `rows`.
    """
    column_scores = [np.einsum("nd,nd->n", anchors, candidates[column]) for column in rows.T]
    order = np.stack(column_scores, axis=1).argsort(axis=1, kind="stable")
    return np.take_along_axis(rows, order[:, :count], axis=1)


def mates(topics: Ids, photos: Ids, count: int, rng: np.random.Generator) -> Ids:
    """Sample, with replacement, other photos from the same group as each photo.

    Args:
        topics: `(n,)` group ids, such as classes.
        photos: `(n,)` photo rows.
        count: The number of samples per photo.
        rng: The source of randomness.

    Returns:
        `(n, count)` entries of `photos`, or -1 for a photo that is alone in its group.
    """
    order = topics.argsort(kind="stable")
    sorted_group_ids = topics[order]
    group_starts = sorted_group_ids.searchsorted(topics, "left")[:, None]
    group_sizes = sorted_group_ids.searchsorted(topics, "right")[:, None] - group_starts
    indices_in_group = order.argsort()[:, None] - group_starts
    # A cyclic shift by 1 to size − 1 reaches every member of the group except the photo itself.
    shifts = rng.integers(1, np.maximum(group_sizes, 2), (len(topics), count))
    sampled_photos = photos[order][group_starts + (indices_in_group + shifts) % group_sizes]
    return np.where(group_sizes > 1, sampled_photos, -1)


def _take_first_usable(candidate_ids: Ids, is_usable: Mask, count: int) -> Ids:
    """Return the first `count` usable ids of each row, padded with -1."""
    order = np.argsort(~is_usable, axis=1, kind="stable")[:, :count]
    return np.take_along_axis(np.where(is_usable, candidate_ids, -1), order, axis=1)
