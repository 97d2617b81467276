"""The closed-form metrics, checked against brute-force reference implementations."""

from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nearshot.arrays import l2_normalize
from nearshot.retrieval import metrics

deterministic_settings = settings(derandomize=True, deadline=None, max_examples=100, database=None)


def compute_reference_metrics(is_positive_by_rank):
    """Return recall@1, recall@5, recall@10 and average precision for one order without ties."""
    ranks = [rank for rank, is_positive in enumerate(is_positive_by_rank, start=1) if is_positive]
    average_precision = np.mean([count / rank for count, rank in enumerate(ranks, start=1)])
    return [ranks[0] <= 1, ranks[0] <= 5, ranks[0] <= 10, average_precision]


def create_labeled_list_strategy(value_strategy, max_size):
    """Generate lists of (value, is_positive) that contain both labels."""
    lists = st.lists(st.tuples(value_strategy, st.booleans()), min_size=2, max_size=max_size)
    return lists.filter(lambda items: len({is_positive for _, is_positive in items}) == 2)


@deterministic_settings
@given(create_labeled_list_strategy(st.integers(0, 2), max_size=6), st.integers(0, 8))
def test_tied_scores_give_the_mean_over_all_orders(items, leading_negative_count):
    metrics_by_order = []
    for permutation in permutations(items):
        ranked_items = sorted(permutation, key=lambda item: -item[0])  # Stable within a tie.
        labels = [False] * leading_negative_count + [label for _, label in ranked_items]
        metrics_by_order.append(compute_reference_metrics(labels))
    scores, is_positive = np.array(items + [(3, False)] * leading_negative_count, np.float32).T

    means = metrics.rank([scores], [np.flatnonzero(is_positive)]).figures()

    assert list(means) == ["recall@1", "recall@5", "recall@10", "map"]
    assert list(means.values()) == pytest.approx(np.mean(metrics_by_order, axis=0))


def test_per_query_values_match_the_reference():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(40, 300))
    positives = [rng.choice(300, count, replace=False) for count in range(1, 41)]
    expected = [
        compute_reference_metrics(np.isin(order, positive_indices))
        for order, positive_indices in zip(np.argsort(-scores), positives, strict=True)
    ]

    ranking = metrics.rank(scores, positives)

    actual = np.column_stack([*ranking.recall.values(), ranking.average_precision])
    np.testing.assert_allclose(actual, expected)


def test_constant_scores_give_chance_recall_at_any_positive_index():
    ranking = metrics.rank(np.ones((2, 100)), [[0], [99]])
    for k, recalls in ranking.recall.items():
        assert recalls == pytest.approx([k / 100, k / 100])


@pytest.mark.parametrize(("scores", "positive_indices"), [([1, np.nan], [0]), ([1, 2], [])])
def test_rank_rejects_nan_and_queries_without_positives(scores, positive_indices):
    with pytest.raises(ValueError, match="needs a positive"):
        metrics.rank(np.array([scores]), [positive_indices])


@pytest.mark.parametrize("block_size", [1, 35, 10**6])
def test_similarity_rows_are_independent_of_block_size(monkeypatch, block_size):
    queries, gallery = np.split(l2_normalize(np.random.default_rng(0).normal(size=(17, 4))), [7])
    monkeypatch.setattr(metrics, "MAX_SCORES_PER_BLOCK", block_size)
    rows = list(metrics.iter_similarity_rows(queries, gallery))
    np.testing.assert_allclose(rows, queries @ gallery.T, atol=1e-6)


def compute_reference_auc(positive_distances, negative_distances):
    credits = []
    for positive in positive_distances:
        for negative in negative_distances:
            if positive == negative:
                credits.append(0.5)
            else:
                credits.append(1.0 if positive < negative else 0.0)
    return np.mean(credits)


@deterministic_settings
@given(create_labeled_list_strategy(st.integers(0, 8), max_size=30))
def test_verification_matches_the_reference(pairs):
    positives = [distance for distance, is_same in pairs if is_same]
    negatives = [distance for distance, is_same in pairs if not is_same]

    def compute_error_rates(threshold):
        false_accept_rate = np.mean([distance <= threshold for distance in negatives])
        false_reject_rate = np.mean([distance > threshold for distance in positives])
        return false_accept_rate, false_reject_rate

    def compute_rate_gap(threshold):
        false_accept_rate, false_reject_rate = compute_error_rates(threshold)
        return abs(false_accept_rate - false_reject_rate)

    verification = metrics.verify(*zip(*pairs, strict=True))

    assert verification.auc == pytest.approx(compute_reference_auc(positives, negatives))
    for (distance, is_same), placement in zip(pairs, verification.placements, strict=True):
        if is_same:
            assert placement == pytest.approx(compute_reference_auc([distance], negatives))
        else:
            assert placement == pytest.approx(compute_reference_auc(positives, [distance]))
    error_curve = [compute_error_rates(threshold) for threshold in range(-1, 9)]
    lower_bound, upper_bound = max(map(min, error_curve)), min(map(max, error_curve))
    assert lower_bound - 1e-9 <= verification.eer <= upper_bound + 1e-9
    smallest_gap = min(map(compute_rate_gap, positives + negatives))
    assert compute_rate_gap(verification.threshold) == pytest.approx(smallest_gap)


@pytest.mark.parametrize(
    ("distances", "auc", "eer", "threshold"),
    [
        ([0.1, 0.2, 0.8, 0.9], 1, 0, 0.5),
        ([0.1, 0.6, 0.4, 0.9], 0.75, 0.5, 0.5),
        ([0.1, 0.5, 0.5, 0.9], 0.875, 0.25, 0.3),
        ([0.8, 0.9, 0.1, 0.2], 0, 1, 0.5),
        ([0.3, 0.3, 0.3, 0.3], 0.5, 0.5, 0.3),
    ],
)
def test_verification_matches_hand_computed_values(distances, auc, eer, threshold):
    actual = metrics.verify(distances, [True, True, False, False]).figures()
    assert actual == pytest.approx({"auc": auc, "eer": eer, "threshold": threshold})


def test_verification_rejects_a_single_class():
    with pytest.raises(ValueError, match="both true and false"):
        metrics.verify([0.1, 0.2], [True, True])
