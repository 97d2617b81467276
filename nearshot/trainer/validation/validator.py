"""Comparison of a candidate with the active models, on held-out samples and unrelated queries."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nearshot.arrays import Ids
from nearshot.encoders.heads import Head
from nearshot.indexer.ingest import find_unavailable_photos
from nearshot.progress import logger
from nearshot.registry.artifacts import read_head
from nearshot.registry.context import LibraryContext
from nearshot.registry.models import Model
from nearshot.registry.stock_queries import REGRESSION_QUERIES
from nearshot.trainer.data.builder import TrainingData
from nearshot.trainer.data.dataset import LabeledSet, concatenate_photo_rows
from nearshot.trainer.data.splits import FOLD_COUNT, MAX_VALIDATION_CANDIDATES
from nearshot.trainer.engine.loop import TrainingRun
from nearshot.trainer.result import QueryComparison
from nearshot.trainer.validation.promotion import SetComparison, compare_models
from nearshot.trainer.validation.scoring import (
    EvaluationPair,
    MetricTree,
    SearchEmbedder,
    pool_folds,
)
from nearshot.vector_index.knn import search_knn

MAX_GALLERY_SIZE = 4096
MAX_GALLERY_SIZE_FOR_NEW_ENCODER = 400  # A new encoder has to embed every gallery photo.
TARGET_QUERY_COUNT = 100
MIN_IMAGE_QUERY_COUNT = 10

# Retention is the fraction of a query's former top 10 that is in its new top 20.
RETENTION_K_BEFORE = 10
RETENTION_K_AFTER = 20

COMPARISON_QUERY_COUNT = 5
COMPARISON_HIT_COUNT = 8


@dataclass(frozen=True)
class Candidate:
    """A newly trained and registered model.

    Attributes:
        model: The model that would be promoted.
        run: Its training curves, triplets and settings.
        fold_models: For each validation fold in order, a model that was trained without that fold.
    """

    model: Model
    run: TrainingRun
    fold_models: list[Model]


@dataclass(frozen=True)
class ValidationResults:
    """The measurements on which the promotion decision and the report are based.

    Attributes:
        new_sets: The results on this run's sets, or on the `--validate` set.
        earlier_sets: The results on the sets of earlier runs.
        held_out_fraction: The fraction of the new sets' photos that was used for validation.
        retention: By type of unrelated query, the fraction of the top hits that were retained.
        diagnostics: By title, the (before, after) values of the embedding diagnostics.
        comparisons: The training texts whose top hits changed most.
    """

    new_sets: list[SetComparison]
    earlier_sets: list[SetComparison]
    held_out_fraction: float
    retention: dict[str, float]
    diagnostics: dict[str, tuple[float, float]]
    comparisons: list[QueryComparison]

    def merge_new_set_metrics(self) -> tuple[MetricTree, MetricTree]:
        """Return the metrics before and after. If two sets have a metric, the newer one's wins."""
        before: MetricTree = {}
        after: MetricTree = {}
        for comparison in self.new_sets:
            before |= comparison.before
            after |= comparison.after
        return before, after


class Validator:
    """Evaluates `candidate` and the active models on the same data."""

    def __init__(self, context: LibraryContext, data: TrainingData, candidate: Candidate) -> None:
        self._store = context.store
        self._data = data
        self._candidate = candidate
        self._embedder = SearchEmbedder(context, data.dataset)
        self._training_rows = concatenate_photo_rows(data.dataset.labeled_sets)
        self._active_text_model = context.registry.get_text_model()
        self._active_photo_model = context.registry.get_photo_model()
        new_roles = context.registry.get_roles_after_switch(candidate.model)
        self._takes_photo_role = new_roles.photo_model_id == candidate.model.id

    def validate(self) -> ValidationResults:
        """Run every comparison. This embeds and stores what the candidate's encoder lacks."""
        data = self._data
        new_folds: dict[LabeledSet, list[EvaluationPair]] = {}
        earlier_folds: dict[LabeledSet, list[EvaluationPair]] = {}
        for labeled_set in data.dataset.labeled_sets:
            if labeled_set.name not in data.new_set_names:
                earlier_folds[labeled_set] = self._embed_folds(labeled_set)
            elif data.validation_set is None:
                new_folds[labeled_set] = self._embed_folds(labeled_set)
        held_out_fraction = len(self._candidate.fold_models) / FOLD_COUNT
        if data.validation_set is not None:
            unseen_set = self._drop_training_photos(data.validation_set)
            evaluation_pair = self._embed_before_and_after(
                unseen_set, self._active_text_model, self._active_photo_model, self._candidate.model
            )
            new_folds[unseen_set] = [evaluation_pair]
            held_out_fraction = 1

        retention: dict[str, float] = {}
        comparisons: list[QueryComparison] = []
        if new_folds:
            gallery_rows = self._sample_gallery()
            retention = self._measure_retention(gallery_rows)
            if self._candidate.model.supports_text:
                newest_set = list(new_folds)[-1]
                comparisons = self._compare_top_hits(newest_set, gallery_rows)
        return ValidationResults(
            new_sets=self._compare_sets(new_folds),
            earlier_sets=[result for result in self._compare_sets(earlier_folds) if result.deltas],
            held_out_fraction=held_out_fraction,
            retention=retention,
            diagnostics=self._compare_diagnostics(new_folds),
            comparisons=comparisons,
        )

    def _embed_folds(self, labeled_set: LabeledSet) -> list[EvaluationPair]:
        """Embed each non-empty fold with the models that were trained without it."""
        pairs = []
        for fold, fold_model in enumerate(self._candidate.fold_models):
            held_out_set = self._data.split.get_validation_fold(labeled_set, fold)
            if len(held_out_set):
                text_model = _load_fold_model(self._active_text_model, fold)
                photo_model = _load_fold_model(self._active_photo_model, fold)
                pairs.append(
                    self._embed_before_and_after(held_out_set, text_model, photo_model, fold_model)
                )
        if labeled_set.kind == "marks" and pairs:
            pooled_before = pool_folds([pair.before for pair in pairs])
            pooled_after = pool_folds([pair.after for pair in pairs])
            return [EvaluationPair(pooled_before, pooled_after)]
        return pairs

    def _embed_before_and_after(
        self, labeled_set: LabeledSet, text_model: Model, photo_model: Model, new_model: Model
    ) -> EvaluationPair:
        """Embed with `text_model` and `photo_model`, then with `new_model` in its roles."""
        takes_text_role = self._candidate.model.supports_text
        before = self._embedder.embed_labeled_set(
            labeled_set, text_model if takes_text_role else None, photo_model
        )
        after = self._embedder.embed_labeled_set(
            labeled_set,
            new_model if takes_text_role else None,
            new_model if self._takes_photo_role else photo_model,
        )
        return EvaluationPair(before, after)

    def _drop_training_photos(self, validation_set: LabeledSet) -> LabeledSet:
        """Drop training photos and their duplicates, and subsample a large set."""
        split = self._data.split
        group_ids = split.duplicate_group_ids
        photo_mask = ~np.isin(group_ids, group_ids[self._training_rows])
        leaked_count = np.count_nonzero(~photo_mask[validation_set.unique_photo_rows])
        if leaked_count:
            logger.warning(
                f"Skipped {leaked_count:,} validation photo(s) that are in the training data, "
                "or are duplicates of photos in it."
            )
        if len(validation_set.unique_photo_rows) > MAX_VALIDATION_CANDIDATES:
            logger.info(
                f"Validating on a fixed sample of about {MAX_VALIDATION_CANDIDATES:,} photos."
            )
            photo_mask &= split.folds >= 0
        return validation_set.restrict_to_photos(photo_mask)

    def _compare_sets(
        self, folds_by_set: dict[LabeledSet, list[EvaluationPair]]
    ) -> list[SetComparison]:
        return [
            compare_models(labeled_set.name, folds, self._data.split.duplicate_group_ids)
            for labeled_set, folds in folds_by_set.items()
        ]

    def _compare_diagnostics(
        self, folds_by_set: dict[LabeledSet, list[EvaluationPair]]
    ) -> dict[str, tuple[float, float]]:
        """Compute the diagnostics on the first fold of the newest set that has one."""
        for folds in reversed(folds_by_set.values()):
            if folds:
                logit_scale = self._active_text_model.encoder.spec.logit_scale
                before = folds[0].before.compute_diagnostics(logit_scale)
                after = folds[0].after.compute_diagnostics(logit_scale)
                return {title: (before[title], after[title]) for title in after if title in before}
        return {}

    def _sample_gallery(self) -> Ids:
        """Return sorted photo rows that represent the library: background and training photos."""
        dataset, model = self._data.dataset, self._candidate.model
        rng = np.random.default_rng(0)
        training_rows = rng.permutation(self._training_rows)[:MAX_GALLERY_SIZE]
        rows = np.union1d(dataset.background_rows, training_rows)
        active_encoder_ids = {
            self._active_text_model.encoder_id,
            self._active_photo_model.encoder_id,
        }
        is_already_embedded = active_encoder_ids == {model.encoder_id}
        gallery_size = MAX_GALLERY_SIZE if is_already_embedded else MAX_GALLERY_SIZE_FOR_NEW_ENCODER
        rows = np.sort(rng.permutation(rows)[:gallery_size])
        photo_ids = dataset.photo_ids[rows]
        return rows[~np.isin(photo_ids, find_unavailable_photos(self._store, model, photo_ids))]

    def _measure_retention(self, gallery_rows: Ids) -> dict[str, float]:
        """Measure how much the top hits change for queries that are unrelated to the training."""
        model = self._candidate.model
        retention = {}
        if model.supports_text:
            texts = [text for text in REGRESSION_QUERIES if text not in self._data.dataset.texts]
            retention["text queries"] = compute_top_k_retention(
                self._search_texts(self._active_text_model, texts, gallery_rows, RETENTION_K_AFTER),
                self._search_texts(model, texts, gallery_rows, RETENTION_K_AFTER),
            )

        # An image query is unrelated if neither it nor any of its hits is a training photo.
        is_training_photo = np.isin(gallery_rows, self._training_rows)
        stride = max(1, len(gallery_rows) // TARGET_QUERY_COUNT)
        query_indices = np.flatnonzero(~is_training_photo)[::stride]
        hits_before = self._search_images(self._active_photo_model, query_indices, gallery_rows)
        is_unrelated = ~is_training_photo[hits_before].any(axis=1)
        if is_unrelated.sum() >= MIN_IMAGE_QUERY_COUNT:
            photo_model = model if self._takes_photo_role else self._active_photo_model
            hits_after = self._search_images(photo_model, query_indices[is_unrelated], gallery_rows)
            retention["image queries"] = compute_top_k_retention(
                hits_before[is_unrelated], hits_after
            )
        return retention

    def _compare_top_hits(
        self, labeled_set: LabeledSet, gallery_rows: Ids
    ) -> list[QueryComparison]:
        """Return the top hits of the texts in `labeled_set` whose results changed most."""
        if not labeled_set.has_text_anchors:
            return []
        dataset = self._data.dataset
        samples = labeled_set.select_samples(np.isin(labeled_set.photo_rows, gallery_rows))
        texts = dataset.get_texts(samples.unique_text_rows[:TARGET_QUERY_COUNT])
        if not texts:
            return []
        k = min(COMPARISON_HIT_COUNT, len(gallery_rows))
        hits_before = self._search_texts(self._active_text_model, texts, gallery_rows, k)
        hits_after = self._search_texts(self._candidate.model, texts, gallery_rows, k)
        overlap_counts = (hits_before[:, :, None] == hits_after[:, None]).sum(axis=(1, 2))
        gallery_ids = dataset.photo_ids[gallery_rows]
        return [
            QueryComparison(
                texts[index],
                before=gallery_ids[hits_before[index]].tolist(),
                after=gallery_ids[hits_after[index]].tolist(),
            )
            for index in overlap_counts.argsort(kind="stable")[:COMPARISON_QUERY_COUNT]
        ]

    def _search_texts(self, model: Model, texts: list[str], gallery_rows: Ids, k: int) -> Ids:
        """Return `(len(texts), k)` indices into `gallery_rows`."""
        vectors = self._embedder.embed_for_text_search(model, texts, gallery_rows)
        return search_knn(vectors.texts, vectors.photos, k).ids

    def _search_images(self, model: Model, query_indices: Ids, gallery_rows: Ids) -> Ids:
        """Return each query's neighbors, except itself. All indices are into `gallery_rows`."""
        vectors = self._embedder.embed_for_image_search(model, gallery_rows)
        return search_knn(vectors[query_indices], vectors, RETENTION_K_AFTER + 1).ids[:, 1:]


def compute_top_k_retention(hits_before: Ids, hits_after: Ids) -> float:
    """Return the fraction of each query's former top 10 that is in its new top 20.

    Both arguments are `(queries, k)` ids, best first, padded with -1.
    """
    top_before = hits_before[:, :RETENTION_K_BEFORE]
    top_after = hits_after[:, :RETENTION_K_AFTER]
    is_retained = (top_before[:, :, None] == top_after[:, None, :]).any(axis=2)
    return float(is_retained[top_before >= 0].mean())


def save_fold_heads(model: Model, fold_heads: Sequence[Head]) -> None:
    """Save a head's cross-validation heads with it.

    The head itself was trained on every fold, so later runs validate against these instead.
    """
    assert model.directory
    for fold, head in enumerate(fold_heads):
        fold_directory = _get_fold_directory(model.directory, fold)
        fold_directory.mkdir(parents=True, exist_ok=True)
        head.save(fold_directory)


def _load_fold_model(model: Model, fold: int) -> Model:
    """Return `model` with its head for `fold`, if it has one.

    Otherwise `model` may have seen the fold, which can only bias the test against promotion.
    """
    if model.directory is None:
        return model
    fold_directory = _get_fold_directory(model.directory, fold)
    return replace(model, head=read_head(fold_directory)) if fold_directory.exists() else model


def _get_fold_directory(model_directory: Path, fold: int) -> Path:
    return model_directory / "trials" / str(fold)  # Existing libraries use this name.
