"""The promotion rule, and the reason that it gives."""

import pytest

from nearshot.trainer.validation.promotion import MetricDelta, SetComparison, decide_promotion


def make_comparison(gain, margin=0.01, photo_count=50):
    return SetComparison(
        "birds", photo_count, {}, {}, [MetricDelta("mAP", 0.5, 0.5 + gain, margin)]
    )


@pytest.mark.parametrize(
    ("new_set", "earlier_set", "retention", "is_promoted", "expected_phrase"),
    [
        (make_comparison(0.1), make_comparison(-0.01), 0.95, True, "retained 95%"),
        (make_comparison(0.1), make_comparison(-0.05), 0.95, False, "Regression on birds"),
        (make_comparison(0.1), make_comparison(-0.05, margin=0.1), 0.95, True, "went from"),
        (make_comparison(0.1), make_comparison(0), 0.8, False, "retained only 80%"),
        (make_comparison(0), make_comparison(0), 1, False, "No improvement"),
        (make_comparison(0.125, margin=0.25), make_comparison(0), 1, False, "about 300 more"),
        (make_comparison(0.1, photo_count=12), make_comparison(0), 1, False, "At least 16 more"),
    ],
)
def test_decision_and_reason(new_set, earlier_set, retention, is_promoted, expected_phrase):
    decision = decide_promotion(
        [new_set], [earlier_set], {"text queries": retention}, held_out_fraction=0.5
    )
    assert decision.is_promoted == is_promoted
    assert expected_phrase in decision.reason
