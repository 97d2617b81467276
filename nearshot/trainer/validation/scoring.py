"""Held-out samples with one model's embeddings, and the retrieval metrics that they yield."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag

from nearshot.arrays import Ids, Mask, Scores, Vectors
from nearshot.registry.context import LibraryContext
from nearshot.registry.models import Model
from nearshot.retrieval import metrics
from nearshot.retrieval.evaluation import (
    Evaluation,
    Relevance,
    apply_text_gate,
    evaluate_retrieval,
)
from nearshot.trainer import diagnostics
from nearshot.trainer.data.dataset import LabeledSet, TrainingDataset, concatenate_photo_rows
from nearshot.trainer.data.embeddings import EmbeddingLoader
from nearshot.trainer.engine.objectives import PHOTO_TO_PHOTO_TEMPERATURE

MetricTree = dict[str, Any]
"""Metrics in the format of `evaluate`, such as `{"text_to_image": {"map": 0.9}}`."""


class TextSearchVectors(NamedTuple):
    """Query and photo vectors whose inner products are the scores of a text search."""

    texts: Vectors
    photos: Vectors


@dataclass(frozen=True, eq=False)
class EvaluationSet:
    """Held-out samples, embedded by the models that would serve searches.

    Attributes:
        labeled_set: The samples.
        photo_vectors: The embeddings of `labeled_set.unique_photo_rows` for search by example.
        text_search: The vectors of `labeled_set.unique_text_rows` and of the same photos for text
            search. None if the set or the model has no texts.
    """

    labeled_set: LabeledSet
    photo_vectors: Vectors
    text_search: TextSearchVectors | None

    def compute_metrics(self, photo_mask: Mask) -> MetricTree:
        """Return the metrics of the samples within `photo_mask`, a mask over photo rows."""
        samples = self.labeled_set.restrict_to_photos(photo_mask)
        if not len(samples):
            return {}
        if samples.kind == "pairs":
            return self._evaluate_pairs(samples).get_metrics()
        if samples.kind == "marks":
            return self._evaluate_marks(samples).get_metrics()
        return self._evaluate_retrieval(samples).get_metrics()

    def get_photo_vectors(self, photo_rows: Ids) -> Vectors:
        """Return the search-by-example embeddings of `photo_rows`, which must be in the set."""
        return self.photo_vectors[self.labeled_set.unique_photo_rows.searchsorted(photo_rows)]

    def compute_pair_distances(self, samples: LabeledSet) -> Scores:
        """Return the Euclidean distance between the two photos of each of `samples`."""
        anchors = self.get_photo_vectors(samples.anchor_rows)
        photos = self.get_photo_vectors(samples.photo_rows)
        return np.asarray(np.linalg.norm(anchors - photos, axis=1))

    def compute_text_scores(self, samples: LabeledSet) -> Scores:
        """Return the search score of the text and the photo of each of `samples`."""
        texts, photos = self._get_text_search_vectors(samples.anchor_rows, samples.photo_rows)
        return np.asarray(np.einsum("nd,nd->n", texts, photos))

    def compute_diagnostics(self, logit_scale: float) -> dict[str, float]:
        """Return the information bound, alignment and uniformity, given at least two pairs."""
        anchors, positives = self._get_positive_pairs()
        if len(anchors) < 2:
            return {}
        temperature = 1 / logit_scale if self.text_search else PHOTO_TO_PHOTO_TEMPERATURE
        return diagnostics.compute_diagnostics(anchors, positives, self.photo_vectors, temperature)

    def _get_positive_pairs(self) -> tuple[Vectors, Vectors]:
        """Return one positive pair per anchor, so that no pair's negatives include a positive."""
        positives = self.labeled_set.select_positives()
        _, first_indices = np.unique(positives.anchor_rows, return_index=True)
        anchor_rows = positives.anchor_rows[first_indices]
        photo_rows = positives.photo_rows[first_indices]
        if self.text_search:
            return self._get_text_search_vectors(anchor_rows, photo_rows)
        if positives.has_text_anchors:  # Without a text tower, a text's last photo is its anchor.
            _, reversed_indices = np.unique(positives.anchor_rows[::-1], return_index=True)
            anchor_rows = positives.photo_rows[::-1][reversed_indices]
        is_distinct = anchor_rows != photo_rows
        anchors = self.get_photo_vectors(anchor_rows[is_distinct])
        return anchors, self.get_photo_vectors(photo_rows[is_distinct])

    def _evaluate_pairs(self, samples: LabeledSet) -> Evaluation:
        if samples.is_positive.all() or not samples.is_positive.any():
            return Evaluation()
        distances = self.compute_pair_distances(samples)
        return Evaluation(verification=metrics.verify(distances, samples.is_positive))

    def _evaluate_marks(self, samples: LabeledSet) -> Evaluation:
        """Rank only each text's own marked photos, since the labels of the others are unknown."""
        rankable_text_rows = np.intersect1d(
            samples.anchor_rows[samples.is_positive], samples.anchor_rows[~samples.is_positive]
        )
        if self.text_search is None or not len(rankable_text_rows):
            return Evaluation()
        scores, relevant_indices = [], []
        for text_row in rankable_text_rows:
            text_marks = samples.select_samples(samples.anchor_rows == text_row)
            scores.append(self.compute_text_scores(text_marks))
            relevant_indices.append(np.flatnonzero(text_marks.is_positive))
        return Evaluation(text_to_image=metrics.rank(scores, relevant_indices))

    def _evaluate_retrieval(self, samples: LabeledSet) -> Evaluation:
        text_rows, text_indices = np.unique(samples.anchor_rows, return_inverse=True)
        photo_rows, photo_indices = np.unique(samples.photo_rows, return_inverse=True)
        if len(text_rows) < 2:
            return Evaluation()

        def load_text_search(indices: Ids) -> tuple[Vectors, Vectors]:
            return self._get_text_search_vectors(text_rows[indices], photo_rows)

        # Captions are validated by text search alone, unless the model has no text tower.
        is_class_set = samples.kind == "classes"
        include_image_search = is_class_set or self.text_search is None
        return evaluate_retrieval(
            Relevance(photo_indices, text_indices),
            photo_vectors=self.get_photo_vectors(photo_rows) if include_image_search else None,
            load_text_search=load_text_search if self.text_search else None,
            include_zero_shot=is_class_set,
        )

    def _get_text_search_vectors(self, text_rows: Ids, photo_rows: Ids) -> TextSearchVectors:
        assert self.text_search is not None
        return TextSearchVectors(
            self.text_search.texts[self.labeled_set.unique_text_rows.searchsorted(text_rows)],
            self.text_search.photos[self.labeled_set.unique_photo_rows.searchsorted(photo_rows)],
        )


class EvaluationPair(NamedTuple):
    """The same held-out samples, embedded by the active models and by the candidate."""

    before: EvaluationSet
    after: EvaluationSet


class SearchEmbedder:
    """Embeds the rows of `dataset` as searches would, including the effect of a model's head."""

    def __init__(self, context: LibraryContext, dataset: TrainingDataset) -> None:
        self._context = context
        self._dataset = dataset

    def embed_labeled_set(
        self, labeled_set: LabeledSet, text_model: Model | None, photo_model: Model
    ) -> EvaluationSet:
        """Embed `labeled_set` as if the two models had the text role and the photo role."""
        photo_rows = labeled_set.unique_photo_rows
        photo_vectors = self.embed_for_image_search(photo_model, photo_rows)
        text_search = None
        if text_model and text_model.supports_text and labeled_set.has_text_anchors:
            texts = self._dataset.get_texts(labeled_set.unique_text_rows)
            text_search = self.embed_for_text_search(text_model, texts, photo_rows)
        return EvaluationSet(labeled_set, photo_vectors, text_search)

    def embed_for_image_search(self, model: Model, photo_rows: Ids) -> Vectors:
        """Return the vectors of `photo_rows` for a search by example."""
        loader = EmbeddingLoader(self._context, model, self._dataset.photo_ids)
        return model.adapt_image_embeddings(loader.embed_photos(photo_rows))

    def embed_for_text_search(
        self, model: Model, texts: list[str], photo_rows: Ids
    ) -> TextSearchVectors:
        """Return the vectors for a search of `photo_rows` by `texts`."""
        loader = EmbeddingLoader(self._context, model, self._dataset.photo_ids)
        query_vectors, transform_photos = apply_text_gate(model.head, loader.embed_texts(texts))
        return TextSearchVectors(query_vectors, transform_photos(loader.embed_photos(photo_rows)))


def pool_folds(folds: Sequence[EvaluationSet]) -> EvaluationSet:
    """Merge the folds of a set with text anchors. Each photo keeps the score from its fold's model.

    A single fold has too few marks per text to rank them.
    """
    fold_sets = [fold.labeled_set for fold in folds]
    merged_set = replace(
        fold_sets[0],
        anchor_rows=np.concatenate([fold_set.anchor_rows for fold_set in fold_sets]),
        photo_rows=np.concatenate([fold_set.photo_rows for fold_set in fold_sets]),
        is_positive=np.concatenate([fold_set.is_positive for fold_set in fold_sets]),
    )
    photo_order = concatenate_photo_rows(fold_sets).argsort()
    photo_vectors = np.concatenate([fold.photo_vectors for fold in folds])[photo_order]

    # Each fold gets its own block of dimensions, and its photos are zero in the other blocks.
    text_blocks, photo_blocks = [], []
    merged_text_rows = merged_set.unique_text_rows
    for fold in folds:
        if fold.text_search is None:
            return EvaluationSet(merged_set, photo_vectors, None)
        texts, photos = fold.text_search
        text_block = np.zeros((len(merged_text_rows), texts.shape[1]), np.float32)
        text_block[merged_text_rows.searchsorted(fold.labeled_set.unique_text_rows)] = texts
        text_blocks.append(text_block)
        photo_blocks.append(photos)
    text_search = TextSearchVectors(np.hstack(text_blocks), block_diag(*photo_blocks)[photo_order])
    return EvaluationSet(merged_set, photo_vectors, text_search)


def average_metrics(fold_metrics: Sequence[MetricTree]) -> MetricTree:
    """Return the mean of each metric, over the folds that have it."""
    values_by_name: dict[str, list[Any]] = {}
    for metric_tree in fold_metrics:
        for name, value in metric_tree.items():
            values_by_name.setdefault(name, []).append(value)
    return {
        name: average_metrics(values) if isinstance(values[0], dict) else float(np.mean(values))
        for name, values in values_by_name.items()
    }
