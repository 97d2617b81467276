"""Task selection and metrics of the evaluation, on 2-D embeddings with known rankings."""

import json
import logging
from dataclasses import dataclass

import numpy as np
import pytest

from nearshot.arrays import l2_normalize
from nearshot.errors import NearshotError
from nearshot.retrieval import evaluation
from nearshot.retrieval.evaluation import index_captions

TWO_CLASSES = index_captions([("a", "cat"), ("b", "cat"), ("c", "dog"), ("d", "dog")]).relevance
PERFECT_RANKING = {"recall@1": 1, "recall@5": 1, "recall@10": 1, "map": 1}


def evaluate_caption_arrays(relevance, photo_vectors, text_vectors, head=None):
    load_texts = None if text_vectors is None else text_vectors.__getitem__
    return evaluation.evaluate_captions(relevance, photo_vectors.__getitem__, load_texts, head)


def evaluate_pair_arrays(vectors_a, vectors_b, is_same):
    return evaluation.evaluate_pairs(vectors_a.__getitem__, vectors_b.__getitem__, is_same)


def make_unit_vectors(*degrees):
    """Return 2-D unit vectors at these angles, so that similarity follows from the angles."""
    angles = np.radians(degrees)
    return l2_normalize(np.column_stack([np.cos(angles), np.sin(angles)]))


@dataclass
class AxisSwappingHead:
    """A fake head that swaps the axes of photos, and accepts texts below `max_degrees`."""

    max_degrees: float

    def adapt_image_embeddings(self, vectors):
        return vectors[:, ::-1]

    def adapt_text_embeddings(self, vectors):
        return vectors

    def accepts_text(self, vectors):
        return vectors[:, 0] > np.cos(np.radians(self.max_degrees))


def test_classes_get_all_retrieval_metrics():
    photo_vectors, text_vectors = make_unit_vectors(0, 60, 50, 90), make_unit_vectors(0, 90)

    metrics = evaluate_caption_arrays(TWO_CLASSES, photo_vectors, text_vectors).get_metrics()

    assert json.loads(json.dumps(metrics)) == {
        "text_to_image": {
            "recall@1": 1,
            "recall@5": 1,
            "recall@10": 1,
            "map": pytest.approx(5 / 6),
        },
        "image_to_image": {
            "recall@1": 0,  # It would be 1 if a query could retrieve itself.
            "recall@5": 1,
            "recall@10": 1,
            "map": pytest.approx((1 / 2 + 1 / 3 + 1 / 2 + 1 / 2) / 4),
        },
        "zero_shot_top1": 0.75,
    }


def test_equivalent_texts_and_repeated_photos_are_deduplicated():
    rows = [(7, "A  Cat"), (8, "ａ cat"), (7, "a cat"), (9, "dog"), (7, "dog"), (5, "x")]

    caption_index = index_captions(rows)

    assert caption_index.photo_keys == [7, 8, 9, 5]
    assert caption_index.texts == ["a cat", "dog", "x"]
    relevance = caption_index.relevance
    assert relevance.pair_count == 5
    assert sorted(relevance.get_photos(0)) == [0, 1]
    related_photos = [relevance.get_related_photos(index).tolist() for index in range(4)]
    assert related_photos == [[1, 2], [0], [0], []]
    assert relevance.find_photos_with_related().tolist() == [0, 1, 2]


def test_one_repeated_caption_does_not_enable_class_metrics():
    rows = [(photo, f"{prefix} {photo}") for photo in range(5) for prefix in "xy"]
    relevance = index_captions([*rows, (1, "x 0")]).relevance
    photo_vectors = make_unit_vectors(0, 20, 40, 60, 80)
    text_vectors = np.repeat(photo_vectors, 2, axis=0)

    metrics = evaluate_caption_arrays(relevance, photo_vectors, text_vectors).get_metrics()

    assert metrics == {"text_to_image": PERFECT_RANKING}


def test_singleton_classes_get_zero_shot_accuracy():
    relevance = index_captions([("a", "cat"), ("b", "dog")]).relevance
    photo_vectors, text_vectors = make_unit_vectors(0, 40), make_unit_vectors(0, 90)
    metrics = evaluate_caption_arrays(relevance, photo_vectors, text_vectors).get_metrics()
    assert set(metrics) == {"text_to_image", "zero_shot_top1"}
    assert metrics["zero_shot_top1"] == 0.5


def test_model_without_text_tower_gets_only_image_to_image():
    result = evaluate_caption_arrays(TWO_CLASSES, make_unit_vectors(0, 10, 80, 90), None)
    assert result.get_metrics() == {"image_to_image": PERFECT_RANKING}


@pytest.mark.parametrize(
    ("max_degrees", "expected_recalls"), [(1, [1, 1]), (45, [0, 1]), (120, [0, 0])]
)
def test_head_applies_only_to_texts_that_its_gate_accepts(max_degrees, expected_recalls):
    photo_vectors, text_vectors = make_unit_vectors(0, 10, 80, 90), make_unit_vectors(5, 85)
    head = AxisSwappingHead(max_degrees)
    result = evaluate_caption_arrays(TWO_CLASSES, photo_vectors, text_vectors, head)
    assert result.text_to_image.recall[1].tolist() == expected_recalls


def test_query_sampling_is_deterministic(monkeypatch, caplog):
    monkeypatch.setattr(evaluation, "MAX_QUERIES", 20)
    relevance = index_captions((photo, f"class {photo // 2}") for photo in range(100)).relevance
    vectors = l2_normalize(np.random.default_rng(0).normal(size=(150, 8)))
    photo_vectors, text_vectors = np.split(vectors, [100])

    with caplog.at_level(logging.INFO, "nearshot"):
        first_result = evaluate_caption_arrays(relevance, photo_vectors, text_vectors)
        second_result = evaluate_caption_arrays(relevance, photo_vectors, text_vectors)

    assert len(first_result.text_to_image.average_precision) == 20
    assert len(first_result.image_to_image.average_precision) == 20
    assert first_result.zero_shot is None  # It would need the embedding of every text.
    assert first_result.get_metrics() == second_result.get_metrics()
    assert "sample of 20 of the 100 queries" in caplog.text


def test_requested_zero_shot_uses_all_texts_although_queries_are_sampled(monkeypatch):
    monkeypatch.setattr(evaluation, "MAX_QUERIES", 3)
    vectors = make_unit_vectors(0, 20, 40, 60, 80)

    result = evaluation.evaluate_retrieval(
        evaluation.Relevance(np.arange(5), np.arange(5)),
        photo_vectors=vectors,
        load_text_search=lambda text_indices: (vectors[text_indices], vectors),
        include_zero_shot=True,
    )

    assert result.get_metrics() == {"text_to_image": PERFECT_RANKING, "zero_shot_top1": 1}


def test_photos_load_in_batches_and_only_sampled_texts_are_embedded(monkeypatch):
    monkeypatch.setattr(evaluation, "MAX_QUERIES", 20)
    vectors = l2_normalize(np.random.default_rng(0).normal(size=(20_000, 32)))
    caption_index = index_captions((photo, f"caption {photo}") for photo in range(len(vectors)))
    batch_sizes = []

    def load_vectors(indices):
        batch_sizes.append(len(indices))
        return vectors[indices]

    result = evaluation.evaluate_captions(caption_index.relevance, load_vectors, load_vectors)

    assert result.get_metrics()["text_to_image"]["recall@1"] == 1
    assert batch_sizes == [20, 8192, 8192, 3616]


@pytest.mark.parametrize(
    ("rows", "text_vectors", "message"),
    [
        ([], None, "0 distinct photo"),
        ([("a", "cat"), ("b", "Cat")], make_unit_vectors(0), "1 class"),
        ([("a", "cat"), ("a", "dog")], make_unit_vectors(0, 9), "1 distinct photo"),
        ([("a", "cat"), ("b", "dog")], None, "no text tower"),
    ],
)
def test_insufficient_labels_are_rejected(rows, text_vectors, message):
    relevance = index_captions(rows).relevance
    photo_vectors = make_unit_vectors(0, 90)[: relevance.photo_count]
    with pytest.raises(NearshotError, match=message):
        evaluate_caption_arrays(relevance, photo_vectors, text_vectors)


def test_pair_threshold_is_a_euclidean_distance():
    vectors_a, vectors_b = make_unit_vectors(0, 0), make_unit_vectors(60, 180)
    metrics = evaluate_pair_arrays(vectors_a, vectors_b, [True, False]).get_metrics()
    assert metrics == {"verification": pytest.approx({"auc": 1, "eer": 0, "threshold": 1.5})}


def test_pairs_with_a_single_label_are_rejected():
    with pytest.raises(NearshotError, match=r"2 pair\(s\) have same=true and 0 have same=false"):
        evaluate_pair_arrays(make_unit_vectors(0, 0), make_unit_vectors(60, 180), [True, True])
