"""Statistics of an embedding space, in NumPy. Every function L2-normalizes its `(N, D)` inputs."""

import numpy as np

from nearshot.arrays import Vectors, l2_normalize


def compute_information_bound(anchors: Vectors, positives: Vectors, temperature: float) -> float:
    """Return `log N − InfoNCE`, a lower bound in nats on the pairs' mutual information.

    Row i of `anchors` and of `positives` is a pair, and the other N − 1 positives are its negatives
    (van den Oord et al. 2018). The bound holds only if the pairs are held out and random.
    """
    logits = l2_normalize(anchors) @ l2_normalize(positives).T / temperature
    loss = np.mean(np.logaddexp.reduce(logits, axis=1) - logits.diagonal())
    return float(np.log(len(logits)) - loss)


def compute_alignment(anchors: Vectors, positives: Vectors) -> float:
    """Return the mean squared distance of positive pairs, 0 at best (Wang and Isola 2020)."""
    return float(np.square(l2_normalize(anchors) - l2_normalize(positives)).sum(axis=1).mean())


def compute_uniformity(vectors: Vectors) -> float:
    """Return `log mean exp(−2·D²)` over all pairs (Wang and Isola 2020).

    It is 0 for a collapsed embedding, and near −4 for a uniform one.
    """
    vectors = l2_normalize(vectors)
    cosines = (vectors @ vectors.T)[np.triu_indices(len(vectors), k=1)]
    squared_distances = 2 - 2 * cosines
    return float(np.log(np.exp(-2 * squared_distances).mean()))


def compute_total_variance(vectors: Vectors) -> float:
    """Return the mean squared distance from the centroid: 0 if collapsed, and at most 1."""
    return float(l2_normalize(vectors).var(axis=0).sum())


def compute_diagnostics(
    anchors: Vectors, positives: Vectors, photos: Vectors, temperature: float
) -> dict[str, float]:
    """Return the held-out pairs' bound and alignment, and the uniformity of `photos`, by title."""
    return {
        "information bound": compute_information_bound(anchors, positives, temperature),
        "alignment": compute_alignment(anchors, positives),
        "uniformity": compute_uniformity(photos),
    }
