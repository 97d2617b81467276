"""The miner against a naive loop."""

import numpy as np
import pytest

from nearshot.arrays import l2_normalize
from nearshot.trainer import mining
from nearshot.trainer.mining import COPY, RIGHT, UNKNOWN, WRONG
from nearshot.vector_index.knn import search_knn

NEGATIVE_COUNT = 6


class MiningProblem:
    """20 anchors and 300 candidates. Most are positives, which forces the search to go deep."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.anchors = l2_normalize(self.rng.normal(size=(20, 8)))
        self.positives = l2_normalize(self.rng.normal(size=(20, 8)))
        self.candidates = l2_normalize(self.rng.normal(size=(300, 8)))
        self.labels = self.rng.choice(
            [WRONG, UNKNOWN, RIGHT, COPY], (20, 300), p=[0.01, 0.03, 0.9, 0.06]
        )

    def get_labels(self, anchor_indices, candidate_ids):
        return self.labels[anchor_indices, candidate_ids]

    def search(self, queries, k):
        return search_knn(queries, self.candidates, k)

    def list_usable_candidates(self, anchor_index):
        """Return all valid negatives of one anchor, best first."""
        anchor = self.anchors[anchor_index]
        positive_score = anchor @ self.positives[anchor_index]
        max_unknown_score = positive_score - 0.05 * abs(positive_score)
        scores = self.candidates @ anchor
        usable_ids = []
        for candidate_id in np.argsort(-scores):
            label = self.labels[anchor_index, candidate_id]
            if label == WRONG or (label == UNKNOWN and scores[candidate_id] <= max_unknown_score):
                usable_ids.append(candidate_id)
        return usable_ids


@pytest.fixture(params=range(5))
def problem(request):
    return MiningProblem(request.param)


def test_hard_negatives_are_highest_ranked_usable_candidates(problem):
    negative_ids = mining.hard_negatives(
        problem.anchors, problem.positives, problem.search, problem.get_labels, NEGATIVE_COUNT
    )
    assert (negative_ids >= 0).mean() > 0.5
    for anchor_index, anchor_negative_ids in enumerate(negative_ids):
        padded_ids = problem.list_usable_candidates(anchor_index) + [-1] * NEGATIVE_COUNT
        assert anchor_negative_ids.tolist() == padded_ids[:NEGATIVE_COUNT]


def test_random_negatives_are_distinct_usable_candidates_and_fill_each_row(problem):
    negative_ids = mining.random_negatives(
        problem.anchors,
        problem.positives,
        problem.candidates,
        problem.get_labels,
        NEGATIVE_COUNT,
        problem.rng,
    )
    assert (negative_ids >= 0).mean() > 0.5
    for anchor_index, anchor_negative_ids in enumerate(negative_ids):
        usable_ids = problem.list_usable_candidates(anchor_index)
        sampled_ids = set(anchor_negative_ids) - {-1}
        assert sampled_ids <= set(usable_ids)
        assert len(sampled_ids) == min(NEGATIVE_COUNT, len(usable_ids))


def test_mates_are_other_photos_of_same_group():
    group_ids, photo_rows = np.array([3, 1, 3, 2, 1, 3]), np.arange(10, 16)
    sampled_rows = mining.mates(group_ids, photo_rows, 30, np.random.default_rng(0))
    assert list(map(set, sampled_rows)) == [{12, 15}, {14}, {10, 15}, {-1}, {11}, {10, 12}]
