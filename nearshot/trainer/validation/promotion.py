"""The significance test of a candidate against the active model, and the promotion rule."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from nearshot.arrays import Ids, Mask
from nearshot.trainer.data.dataset import concatenate_photo_rows
from nearshot.trainer.validation.scoring import EvaluationPair, MetricTree, average_metrics

MIN_DISTINCT_PHOTOS = 20  # Held out, with each duplicate group counted once.
JACKKNIFE_GROUP_COUNT = 16
SIGNIFICANCE_LEVEL = 0.005  # One-sided, for each metric.
MIN_IMPROVEMENT = 0.002
MAX_REGRESSION = 0.02
MIN_RETENTION = 0.9

_TESTED_METRICS = (  # The two keys into a MetricTree, and a title.
    ("text_to_image", "map", "text-to-image mAP"),
    ("image_to_image", "map", "image-to-image mAP"),
    ("verification", "auc", "verification AUC"),
)


@dataclass(frozen=True)
class MetricDelta:
    """One held-out metric with the active model and with the candidate."""

    title: str
    before: float
    after: float
    margin_of_error: float
    """The t-quantile times the jackknife standard error of `gain`. Infinite if it is unknown."""

    @property
    def gain(self) -> float:
        """The change of the metric, `after - before`."""
        return self.after - self.before

    @property
    def gain_to_margin_ratio(self) -> float:
        return self.gain / (self.margin_of_error + 1e-9)

    def __str__(self) -> str:
        return f"{self.title} went from {self.before:.3f} to {self.after:.3f}"


@dataclass(frozen=True)
class SetComparison:
    """The metrics of the active model and of the candidate on one set's held-out samples."""

    set_name: str
    distinct_photo_count: int
    before: MetricTree
    after: MetricTree
    deltas: list[MetricDelta]


class PromotionDecision(NamedTuple):
    """Whether the candidate becomes the active model, and an explanation for the user."""

    is_promoted: bool
    reason: str


def compare_models(
    set_name: str, folds: Sequence[EvaluationPair], duplicate_group_ids: Ids
) -> SetComparison:
    """Average the metrics over `folds`, and estimate the margin of error of each difference.

    The estimate is a delete-a-group jackknife (Kott 2001) over duplicate groups. Queries cannot be
    the sampling unit: two classes give only two, and every photo affects every query's ranking.

    Args:
        set_name: The name of the labeled set.
        folds: The held-out samples of each fold, with both models' embeddings.
        duplicate_group_ids: The duplicate group of each photo row.
    """

    def compute_metrics(photo_mask: Mask) -> tuple[MetricTree, MetricTree]:
        return (
            average_metrics([fold.before.compute_metrics(photo_mask) for fold in folds]),
            average_metrics([fold.after.compute_metrics(photo_mask) for fold in folds]),
        )

    held_out_rows = concatenate_photo_rows([fold.before.labeled_set for fold in folds])
    held_out_group_ids = np.unique(duplicate_group_ids[held_out_rows])
    jackknife_groups = held_out_group_ids.searchsorted(duplicate_group_ids) % JACKKNIFE_GROUP_COUNT
    replicate_count = min(JACKKNIFE_GROUP_COUNT, len(held_out_group_ids))
    before, after = compute_metrics(np.ones(len(duplicate_group_ids), np.bool_))
    replicates = [compute_metrics(jackknife_groups != group) for group in range(replicate_count)]

    deltas = []
    for section, key, title in _TESTED_METRICS:
        if section not in before or section not in after:
            continue
        replicate_gains = [
            replicate_after[section][key] - replicate_before[section][key]
            for replicate_before, replicate_after in replicates
            if section in replicate_before and section in replicate_after
        ]
        margin = _compute_margin_of_error(replicate_gains, replicate_count)
        deltas.append(MetricDelta(title, before[section][key], after[section][key], margin))
    return SetComparison(set_name, len(held_out_group_ids), before, after, deltas)


def decide_promotion(
    new_sets: Sequence[SetComparison],
    earlier_sets: Sequence[SetComparison],
    retention: dict[str, float],
    held_out_fraction: float,
) -> PromotionDecision:
    """Promote a candidate that significantly improves a new set, and harms nothing else.

    Args:
        new_sets: The results on the sets of this run.
        earlier_sets: The results on the sets of earlier runs.
        retention: By type of unrelated query, the fraction of the top hits that were retained.
        held_out_fraction: The fraction of the labeled photos that was held out, from which the
            reason estimates how many more are needed.
    """
    if not new_sets:
        return PromotionDecision(
            False, "There are no labels to validate on. Pass --validate, or run `evaluate`."
        )
    max_photo_count = max(comparison.distinct_photo_count for comparison in new_sets)
    if max_photo_count < MIN_DISTINCT_PHOTOS:
        missing_count = math.ceil((MIN_DISTINCT_PHOTOS - max_photo_count) / held_out_fraction)
        return PromotionDecision(
            False,
            f"Too few examples to validate: {max_photo_count} distinct photo(s) could be held out. "
            f"At least {missing_count} more are needed.",
        )
    testable_deltas = [
        (delta, comparison.distinct_photo_count)
        for comparison in new_sets
        for delta in comparison.deltas
        if comparison.distinct_photo_count >= MIN_DISTINCT_PHOTOS
    ]
    if not testable_deltas:
        return PromotionDecision(
            False,
            f"No metric can be computed on the held-out examples. At least {MIN_DISTINCT_PHOTOS} "
            "more are needed, with both right and wrong photos for the same text.",
        )

    for comparison in (*new_sets, *earlier_sets):
        for delta in comparison.deltas:
            if -delta.gain > max(MAX_REGRESSION, delta.margin_of_error):
                reason = f"Regression on {comparison.set_name}: held-out {delta}."
                return PromotionDecision(False, reason)

    improvements = [
        delta
        for delta, _ in testable_deltas
        if delta.gain > max(MIN_IMPROVEMENT, delta.margin_of_error)
    ]
    if not improvements:
        best_delta, photo_count = max(
            testable_deltas, key=lambda pair: pair[0].gain_to_margin_ratio
        )
        reason = _explain_insignificant_gain(best_delta, photo_count / held_out_fraction)
        return PromotionDecision(False, reason)
    return _decide_by_retention(improvements, retention)


def _compute_margin_of_error(replicate_gains: list[float], replicate_count: int) -> float:
    # A replicate lacks the metric if the group that it omits was needed to compute it.
    if replicate_count < 2 or len(replicate_gains) < replicate_count:
        return math.inf
    degrees_of_freedom = replicate_count - 1
    standard_error = np.sqrt(degrees_of_freedom * np.var(replicate_gains))
    return float(stdtrit(degrees_of_freedom, 1 - SIGNIFICANCE_LEVEL) * standard_error)


def _decide_by_retention(
    improvements: list[MetricDelta], retention: dict[str, float]
) -> PromotionDecision:
    summary = f"Held-out {' and '.join(map(str, improvements))}"
    for query_type, fraction in retention.items():
        if fraction < MIN_RETENTION:
            return PromotionDecision(
                False,
                f"{summary}, but unrelated {query_type} retained only {fraction:.0%} of their top "
                f"hits. The minimum is {MIN_RETENTION:.0%}.",
            )
    if not retention:
        return PromotionDecision(True, f"{summary}.")
    min_fraction = min(retention.values())
    return PromotionDecision(
        True, f"{summary}. Unrelated queries retained {min_fraction:.0%} of their top hits."
    )


def _explain_insignificant_gain(delta: MetricDelta, labeled_photo_count: float) -> str:
    if delta.gain <= MIN_IMPROVEMENT:
        return f"No improvement over the active model: held-out {delta}."
    summary = f"Held-out {delta}, which may be noise"
    if math.isinf(delta.margin_of_error):
        return f"{summary}. At least {MIN_DISTINCT_PHOTOS} more examples are needed to test it."
    # The margin of error shrinks with the square root of the sample size.
    growth_factor = (delta.margin_of_error / delta.gain) ** 2
    missing_count = math.ceil(labeled_photo_count * (growth_factor - 1))
    return (
        f"{summary} (margin of error ±{delta.margin_of_error:.3f}). "
        f"If the gain is real, about {missing_count:,} more photos would make it significant."
    )
