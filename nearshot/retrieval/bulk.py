"""Operations that stream all stored embeddings: zero-shot classification and export.

Worker threads read and convert batches of vectors, while the calling thread consumes them.
"""

import os
import zipfile
from collections.abc import Buffer, Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.lib.format import write_array_header_1_0
from numpy.typing import DTypeLike

from nearshot.arrays import Scores, Vectors
from nearshot.atomic_writes import write_atomically
from nearshot.concurrency import CPU_COUNT, map_in_threads
from nearshot.errors import NearshotError, UsageError
from nearshot.registry.context import LibraryContext
from nearshot.registry.models import Model
from nearshot.retrieval.query import select_query_model
from nearshot.retrieval.texts import embed_texts, validate_query_text
from nearshot.store.bulk_reads import FileBatch, iter_embedded_files, load_vector_batch
from nearshot.store.database import Store
from nearshot.store.file_queries import ALL_FILES, FileFilter

_VECTOR_DTYPE = "<f4"
_MAX_THREAD_COUNT = 4  # The calling thread cannot consume the output of more.
_MMAP_THRESHOLD_BYTES = 30 * 2**20  # glibc ignores a block of 32 MiB or more.
_MAX_SINGLE_THREAD_PRODUCTS = 2**18  # OpenBLAS uses its thread pool for a larger multiplication.
_ROWS_PER_BLOCK = 16


@dataclass(frozen=True, slots=True)
class Classification:
    """The best label for one photo."""

    path: Path
    label: str
    score: float
    """The cosine similarity between the photo and `label`."""


@dataclass(frozen=True)
class ClassificationBatch:
    """The fields of consecutive `Classification`s, as lists of equal length."""

    paths: list[str]
    labels: list[str]
    scores: list[float]

    def __iter__(self) -> Iterator[Classification]:
        return map(Classification, map(Path, self.paths), self.labels, self.scores, strict=True)


def validate_labels(labels: Sequence[str]) -> dict[str, str]:
    """Return the distinct `labels`, keyed by the normalized text that is embedded for each.

    Raises:
        UsageError: If a label is invalid, or there are fewer than two distinct labels.
    """
    labels_by_text = {validate_query_text(label): label for label in labels}
    if len(labels_by_text) < 2:
        raise UsageError(
            f"Classification needs at least two different labels, got {len(labels_by_text)}."
        )
    return labels_by_text


def classify_photos(
    context: LibraryContext, labels_by_text: dict[str, str], file_filter: FileFilter
) -> Iterator[ClassificationBatch]:
    """Assign the nearest label to each photo that passes `file_filter`, under its first path.

    `labels_by_text` comes from `validate_labels`. The labels are embedded during this call, and
    the photos are classified lazily, in path order.
    """
    text_model = context.registry.get_text_model()
    text_vectors = embed_texts(text_model, list(labels_by_text))
    model = select_query_model(context.registry, text_model, text_vectors)
    label_vectors = model.adapt_text_embeddings(text_vectors)
    labels = np.array(list(labels_by_text.values()), object)

    def classify_batch(batch: FileBatch) -> ClassificationBatch:
        has_vector, vectors = load_vector_batch(context.store, model.encoder_id, batch.photo_ids)
        if not has_vector.any():
            return ClassificationBatch([], [], [])
        scores = _compute_scores(model.adapt_image_embeddings(vectors), label_vectors)
        return ClassificationBatch(
            paths=list(compress(batch.paths, has_vector.tolist())),
            labels=labels[scores.argmax(axis=1)].tolist(),
            scores=scores.max(axis=1).tolist(),
        )

    file_batches = iter_embedded_files(context.store, model.encoder_id, file_filter)
    batches = _map_batches(classify_batch, _select_first_files(file_batches))
    return (batch for batch in batches if batch.paths)


def validate_export_path(output_path: Path) -> None:
    """Raise `UsageError` if `output_path` is not a .npz file in an existing directory."""
    is_npz = output_path.suffix.lower() == ".npz"
    if not is_npz or output_path.is_dir() or not output_path.parent.is_dir():
        raise UsageError(
            f"Cannot export to {output_path}. Pass a .npz file in an existing directory."
        )


def export_embeddings(store: Store, model: Model, output_path: Path) -> int:
    """Write a .npz file with the arrays `paths` and `vectors`, and return its row count.

    There is one row per file. The vectors are streamed, so they need not fit in memory.

    Raises:
        NearshotError: If another run deletes one of the vectors during the export.
    """

    def load_embeddings(batch: FileBatch) -> Vectors:
        has_vector, vectors = load_vector_batch(store, model.encoder_id, batch.photo_ids)
        if not has_vector.all():
            raise NearshotError(
                f"Another run removed {batch.paths[has_vector.argmin()]} from the library during "
                "the export. Export again."
            )
        return np.ascontiguousarray(model.adapt_image_embeddings(vectors), _VECTOR_DTYPE)

    # A .npy header precedes the data and holds the row count, so the files are listed first.
    batches = list(iter_embedded_files(store, model.encoder_id, ALL_FILES))
    row_count = sum(len(batch.paths) for batch in batches)
    max_path_length = max((max(map(len, batch.paths)) for batch in batches), default=1)
    path_dtype = np.dtype((np.str_, max_path_length))
    path_chunks = (np.array(batch.paths, path_dtype).tobytes() for batch in batches)
    vector_shape = (row_count, model.encoder.spec.dimension)
    with (
        write_atomically(output_path, is_exclusive=False) as output_file,
        zipfile.ZipFile(output_file, "w") as archive,
        closing(_map_batches(load_embeddings, batches)) as vector_batches,
    ):
        _write_npy_member(archive, "paths", path_dtype, (row_count,), path_chunks)
        vector_chunks = _flush_between_chunks(output_file, vector_batches)
        _write_npy_member(archive, "vectors", _VECTOR_DTYPE, vector_shape, vector_chunks)
    return row_count


def _map_batches[Result](
    function: Callable[[FileBatch], Result], batches: Iterable[FileBatch]
) -> Generator[Result]:
    # Freeing a large block raises glibc's dynamic mmap and trim thresholds: see mallopt(3). The
    # buffers of one batch are then reused by the next, which avoids 90% of the page faults.
    np.empty(_MMAP_THRESHOLD_BYTES, np.uint8)
    thread_count = min(CPU_COUNT, _MAX_THREAD_COUNT)
    return map_in_threads(function, batches, thread_count, max_pending=thread_count + 2)


def _compute_scores(vectors: Vectors, label_vectors: Vectors) -> Scores:
    """Return the `(len(vectors), len(label_vectors))` dot products.

    A few labels are multiplied in small blocks. Between multiplications, the thread pool of
    OpenBLAS would busy-wait for longer than all the other work takes.
    """
    if _ROWS_PER_BLOCK * label_vectors.size > _MAX_SINGLE_THREAD_PRODUCTS:
        return vectors @ label_vectors.T
    block_count, dimension = len(vectors) // _ROWS_PER_BLOCK, vectors.shape[1]
    block_rows, remaining_rows = np.split(vectors, [block_count * _ROWS_PER_BLOCK])
    block_scores = block_rows.reshape(block_count, _ROWS_PER_BLOCK, dimension) @ label_vectors.T
    return np.concatenate([*block_scores, remaining_rows @ label_vectors.T])


def _select_first_files(batches: Iterable[FileBatch]) -> Iterator[FileBatch]:
    """Drop each file whose photo has an earlier file in `batches`."""
    is_seen = np.zeros(0, np.bool_)  # By photo id.
    for batch in batches:
        max_photo_id = int(batch.photo_ids.max())
        if max_photo_id >= len(is_seen):
            is_seen = np.pad(is_seen, (0, max_photo_id + 1))
        photo_ids, first_indices = np.unique(batch.photo_ids, return_index=True)
        indices = np.sort(first_indices[~is_seen[photo_ids]])
        is_seen[photo_ids] = True
        paths = [batch.paths[index] for index in indices.tolist()]
        yield FileBatch(paths, batch.photo_ids[indices])


def _flush_between_chunks(file: BinaryIO, chunks: Iterable[Vectors]) -> Iterator[Buffer]:
    """Yield `chunks`, and after each one ask the OS to start writing `file` to disk.

    The disk then works while later chunks are computed, instead of during the final fsync. The
    written pages are also released, so the export does not evict the catalog from the page cache.
    """
    for chunk in chunks:
        yield chunk.data
        if hasattr(os, "posix_fadvise"):
            with suppress(OSError):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _write_npy_member(
    archive: zipfile.ZipFile,
    name: str,
    dtype: DTypeLike,
    shape: tuple[int, ...],
    chunks: Iterable[Buffer],
) -> None:
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
        write_array_header_1_0(member, header)
        member.writelines(chunks)
