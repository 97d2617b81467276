"""Retrieval, zero-shot and verification evaluation of embeddings against labels."""

import tempfile
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from nearshot.arrays import Ids, Scores, VectorLoader, Vectors, iter_batches
from nearshot.encoders.heads import Head
from nearshot.encoders.tokenizer import normalize_text
from nearshot.errors import NearshotError
from nearshot.progress import logger
from nearshot.retrieval import metrics
from nearshot.retrieval.metrics import MetricValues, Ranking, Verification

MAX_QUERIES = 10_000  # The mean of this many values in [0, 1] has a standard error below 0.005.

VectorTransform = Callable[[Vectors], Vectors]
"""Maps `(n, dimension)` encoder embeddings to `(n, d)` embeddings, as a head does."""

TextSearchLoader = Callable[[Ids], tuple[Vectors, Vectors]]
"""Maps `n` text indices to their `(n, d)` query vectors and the `(photo_count, d)` gallery."""


class Relevance:
    """A sparse boolean matrix that records which texts describe which photos."""

    def __init__(self, photo_indices: Ids, text_indices: Ids) -> None:
        """Build it from parallel arrays of relevant pairs. Indices count from 0, without gaps."""
        self.photo_count = int(photo_indices.max(initial=-1)) + 1
        self.text_count = int(text_indices.max(initial=-1)) + 1
        values = np.ones(len(photo_indices), np.bool_)
        shape = (self.photo_count, self.text_count)
        self._texts_by_photo = csr_array((values, (photo_indices, text_indices)), shape=shape)
        self._photos_by_text = self._texts_by_photo.T.tocsr()
        self.pair_count = int(self._texts_by_photo.nnz)  # A repeated pair counts once.

    def get_photos(self, text_index: int) -> Ids:
        """Return the indices of the photos that the text describes."""
        return _get_row_indices(self._photos_by_text, text_index)

    def get_texts(self, photo_index: int) -> Ids:
        """Return the indices of the texts that describe the photo."""
        return _get_row_indices(self._texts_by_photo, photo_index)

    def get_related_photos(self, photo_index: int) -> Ids:
        """Return the indices of the other photos that share a text with the photo."""
        # One row at a time: the full sparse product is quadratic in the size of a class.
        groups = [self.get_photos(text_index) for text_index in self.get_texts(photo_index)]
        photo_indices = np.unique(np.concatenate(groups))
        related_indices: Ids = photo_indices[photo_indices != photo_index]
        return related_indices

    def find_photos_with_related(self) -> Ids:
        """Return the ascending indices of the photos that share a text with another photo."""
        is_shared_text = np.diff(self._photos_by_text.indptr) > 1
        return np.flatnonzero(self._texts_by_photo @ is_shared_text)


@dataclass(frozen=True, eq=False)
class CaptionIndex[Key: Hashable]:
    """The distinct photos and texts of a caption set. `relevance` indexes these two lists."""

    photo_keys: list[Key]
    texts: list[str]
    relevance: Relevance


@dataclass(frozen=True, eq=False)
class Evaluation:
    """Per-query results, with None for each task that does not apply.

    For the same labels, the results of two models are aligned query by query.
    """

    text_to_image: Ranking | None = None
    image_to_image: Ranking | None = None
    zero_shot: MetricValues | None = None
    """Per photo, the top-1 accuracy of classifying it by its nearest text."""
    verification: Verification | None = None

    def get_metrics(self) -> dict[str, Any]:
        """Return the mean metrics of each task, under the keys of `evaluate --json`."""
        metrics_by_task: dict[str, Any] = {}
        if self.text_to_image is not None:
            metrics_by_task["text_to_image"] = self.text_to_image.figures()
        if self.image_to_image is not None:
            metrics_by_task["image_to_image"] = self.image_to_image.figures()
        if self.zero_shot is not None:
            metrics_by_task["zero_shot_top1"] = float(self.zero_shot.mean())
        if self.verification is not None:
            metrics_by_task["verification"] = self.verification.figures()
        return metrics_by_task


def index_captions[Key: Hashable](captions: Iterable[tuple[Key, str]]) -> CaptionIndex[Key]:
    """Number the distinct photos and normalized texts of (photo key, text) rows, in input order.

    Use photo ids as keys, so that identical files count as one photo.
    """
    photo_indices: dict[Key, int] = {}
    text_indices: dict[str, int] = {}
    photo_column, text_column = [], []
    for photo_key, text in captions:
        photo_column.append(photo_indices.setdefault(photo_key, len(photo_indices)))
        text_column.append(text_indices.setdefault(normalize_text(text), len(text_indices)))
    relevance = Relevance(np.array(photo_column, np.int64), np.array(text_column, np.int64))
    return CaptionIndex(list(photo_indices), list(text_indices), relevance)


def evaluate_captions(
    relevance: Relevance,
    load_photo_vectors: VectorLoader,
    load_text_vectors: VectorLoader | None,
    head: Head | None = None,
    temporary_directory: Path | None = None,
) -> Evaluation:
    """Evaluate a model on captions or classes, with each task that the labels support.

    Args:
        relevance: The labels.
        load_photo_vectors: Loads the encoder's embeddings by photo index.
        load_text_vectors: Loads them by text index, or None if the model has no text tower.
        head: The model's head, which is applied as a search would apply it.
        temporary_directory: The location of the memory-mapped gallery.

    Raises:
        NearshotError: If there are fewer than two photos or texts, or no task applies.
    """
    photo_count, text_count = relevance.photo_count, relevance.text_count
    if photo_count < 2 or text_count < 2:
        raise NearshotError(
            f"Cannot evaluate {photo_count} distinct photo(s) with {text_count} class(es) or "
            "caption(s). Provide at least two of each."
        )
    # A few captions that repeat by chance are not classes, and their metrics would mislead.
    has_classes = 2 * len(relevance.find_photos_with_related()) >= photo_count
    if load_text_vectors is None and not has_classes:
        raise NearshotError(
            "The model has no text tower, and too few photos share a class or caption for "
            "image-to-image retrieval. Provide classes of at least two photos, or pairs."
        )

    @cache
    def load_gallery(transform: VectorTransform) -> Vectors:
        index_batches = iter_batches(np.arange(photo_count))
        vector_batches = (transform(load_photo_vectors(indices)) for indices in index_batches)
        return _write_memory_map(vector_batches, photo_count, temporary_directory)

    def load_text_search(text_indices: Ids) -> tuple[Vectors, Vectors]:
        assert load_text_vectors is not None
        query_vectors, transform = apply_text_gate(head, load_text_vectors(text_indices))
        return query_vectors, load_gallery(transform)

    has_one_text_per_photo = relevance.pair_count == photo_count
    return evaluate_retrieval(
        relevance,
        photo_vectors=load_gallery(_get_photo_transform(head)) if has_classes else None,
        load_text_search=None if load_text_vectors is None else load_text_search,
        # Zero-shot classification needs every text, but only `MAX_QUERIES` texts are embedded.
        include_zero_shot=text_count <= MAX_QUERIES and (has_classes or has_one_text_per_photo),
    )


def evaluate_retrieval(
    relevance: Relevance,
    *,
    photo_vectors: Vectors | None,
    load_text_search: TextSearchLoader | None,
    include_zero_shot: bool,
) -> Evaluation:
    """Run the selected retrieval tasks, each on at most `MAX_QUERIES` sampled queries.

    Args:
        relevance: The labels.
        photo_vectors: The `(photo_count, d)` embeddings for image-to-image retrieval, or None to
            skip it. It is also skipped if no two photos share a text.
        load_text_search: Loads the embeddings for text-to-image retrieval, or None to skip it.
        include_zero_shot: Whether to classify the photos too. It needs `load_text_search`.
    """
    image_to_image = None
    if photo_vectors is not None and len(relevance.find_photos_with_related()):
        image_to_image = rank_image_to_image(relevance, photo_vectors)
    if load_text_search is None:
        return Evaluation(image_to_image=image_to_image)

    all_text_indices = np.arange(relevance.text_count)
    query_indices = _sample_queries(all_text_indices)
    text_vectors, gallery = load_text_search(query_indices)
    score_rows = metrics.iter_similarity_rows(text_vectors, gallery)
    text_to_image = metrics.rank(score_rows, map(relevance.get_photos, query_indices))

    zero_shot = None
    if include_zero_shot:
        if len(query_indices) < relevance.text_count:
            text_vectors, gallery = load_text_search(all_text_indices)
        zero_shot = _compute_zero_shot_accuracy(relevance, gallery, text_vectors)
    return Evaluation(text_to_image, image_to_image, zero_shot)


def evaluate_pairs(
    load_vectors_a: VectorLoader,
    load_vectors_b: VectorLoader,
    is_same: ArrayLike,
    head: Head | None = None,
) -> Evaluation:
    """Evaluate pair verification by the Euclidean distance between embeddings.

    Args:
        load_vectors_a: Loads the encoder's embeddings of the first photos, by pair index.
        load_vectors_b: Loads those of the second photos.
        is_same: The `(pair_count,)` labels.
        head: The model's head, which is applied to both sides.

    Raises:
        NearshotError: If all pairs have the same label.
    """
    is_same = np.asarray(is_same, np.bool_)
    if is_same.all() or not is_same.any():
        raise NearshotError(
            f"{is_same.sum()} pair(s) have same=true and {(~is_same).sum()} have same=false. "
            "Provide at least one of each."
        )
    transform = _get_photo_transform(head)
    distance_batches = []
    for indices in iter_batches(np.arange(len(is_same))):
        differences = transform(load_vectors_a(indices)) - transform(load_vectors_b(indices))
        distance_batches.append(np.linalg.norm(differences, axis=1))
    return Evaluation(verification=metrics.verify(np.concatenate(distance_batches), is_same))


def rank_image_to_image(relevance: Relevance, photo_vectors: Vectors) -> Ranking:
    """Use each photo that shares a text as a leave-one-out query for the photos that share it."""
    query_indices = _sample_queries(relevance.find_photos_with_related())

    def iter_leave_one_out_scores() -> Iterator[Scores]:
        score_rows = metrics.iter_similarity_rows(photo_vectors[query_indices], photo_vectors)
        for photo_index, scores in zip(query_indices, score_rows, strict=True):
            scores[photo_index] = -np.inf
            yield scores

    positives = map(relevance.get_related_photos, query_indices)
    return metrics.rank(iter_leave_one_out_scores(), positives)


def apply_text_gate(head: Head | None, text_vectors: Vectors) -> tuple[Vectors, VectorTransform]:
    """Return query vectors and a photo transform whose inner products equal a search's scores.

    A search uses `head` only for the texts that its gate accepts, and the base model for the rest.
    If there are both kinds, the result has twice the dimension of `text_vectors`.
    """
    if head is None:
        return text_vectors, np.asarray
    is_accepted = head.accepts_text(text_vectors)[:, None]
    if not is_accepted.any():
        return text_vectors, np.asarray
    adapted_vectors = head.adapt_text_embeddings(text_vectors)
    if is_accepted.all():
        return adapted_vectors, head.adapt_image_embeddings

    # Each photo is [adapted, base], and each text is zero in the half that it does not use.
    def concatenate_embeddings(photo_vectors: Vectors) -> Vectors:
        return np.hstack([head.adapt_image_embeddings(photo_vectors), photo_vectors])

    adapted_half = np.where(is_accepted, adapted_vectors, 0)
    base_half = np.where(is_accepted, 0, text_vectors)
    return np.hstack([adapted_half, base_half]), concatenate_embeddings


def _compute_zero_shot_accuracy(
    relevance: Relevance, photo_vectors: Vectors, text_vectors: Vectors
) -> MetricValues:
    """Return, for each sampled photo, whether its nearest text is one of its labels."""
    query_indices = _sample_queries(np.arange(len(photo_vectors)))
    score_rows = metrics.iter_similarity_rows(photo_vectors[query_indices], text_vectors)
    return metrics.rank(score_rows, map(relevance.get_texts, query_indices)).recall[1]


def _sample_queries(query_indices: Ids) -> Ids:
    """Cap the query count, so that time is linear in the gallery size. The seed is fixed."""
    query_count = len(query_indices)
    if query_count <= MAX_QUERIES:
        return query_indices
    logger.info(f"Scoring a fixed random sample of {MAX_QUERIES:,} of the {query_count:,} queries.")
    return np.sort(np.random.default_rng(0).choice(query_indices, MAX_QUERIES, replace=False))


def _get_photo_transform(head: Head | None) -> VectorTransform:
    return np.asarray if head is None else head.adapt_image_embeddings


def _get_row_indices(matrix: csr_array, row: int) -> Ids:
    """Return the nonzero columns of `row`, without the overhead of `matrix[row]`."""
    return np.asarray(matrix.indices[matrix.indptr[row] : matrix.indptr[row + 1]], np.int64)


def _write_memory_map(
    vector_batches: Iterable[Vectors], row_count: int, directory: Path | None
) -> Vectors:
    """Concatenate the batches in an unlinked file, so that the OS can page the array out."""
    with tempfile.TemporaryFile(dir=directory) as file:
        for vectors in vector_batches:
            file.write(np.asarray(vectors, np.float32).tobytes())
        file.flush()
        return np.asarray(np.memmap(file, np.float32, "r")).reshape(row_count, -1)
