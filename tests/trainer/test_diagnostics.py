"""The embedding diagnostics, against naive loops and their extreme values."""

import itertools
import math

import numpy as np
import pytest
import torch

from nearshot.arrays import l2_normalize
from nearshot.trainer import losses
from nearshot.trainer.diagnostics import (
    compute_alignment,
    compute_information_bound,
    compute_total_variance,
    compute_uniformity,
)


@pytest.fixture(params=range(3))
def positive_pairs(request):
    rng = np.random.default_rng(request.param)
    anchors = rng.normal(size=(9, 5))
    return l2_normalize(anchors), l2_normalize(anchors + rng.normal(size=(9, 5)))


def test_information_bound_is_log_k_minus_infonce(positive_pairs):
    anchors, positives = positive_pairs
    loss = losses.infonce(torch.from_numpy(anchors), torch.from_numpy(positives), 0.2).item()
    bound = compute_information_bound(anchors, positives, 0.2)
    assert bound == pytest.approx(math.log(9) - loss, abs=1e-5)


def test_information_bound_ranges_from_zero_to_log_k():
    collapsed, orthogonal = np.ones((8, 8)), np.eye(8)
    assert compute_information_bound(collapsed, collapsed, 0.1) == pytest.approx(0, abs=1e-5)
    assert compute_information_bound(orthogonal, orthogonal, 0.01) == pytest.approx(math.log(8))


def test_alignment_and_uniformity_match_naive_loops(positive_pairs):
    anchors, positives = positive_pairs
    squared_distances = [math.dist(*pair) ** 2 for pair in zip(anchors, positives, strict=True)]
    expected_alignment = np.mean(squared_distances)
    assert compute_alignment(anchors, positives) == pytest.approx(expected_alignment, abs=1e-5)

    kernels = [math.exp(-2 * math.dist(*pair) ** 2) for pair in itertools.combinations(anchors, 2)]
    assert compute_uniformity(anchors) == pytest.approx(math.log(np.mean(kernels)), abs=1e-5)


def test_total_variance_ignores_vector_norms():
    assert compute_total_variance(np.array([[1, 1], [5, 5]])) == pytest.approx(0, abs=1e-9)
    assert compute_total_variance(np.array([[3, 0], [-1, 0]])) == pytest.approx(1)
