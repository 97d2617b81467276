"""Access to one encoder's embeddings of a run's photos and texts, through the catalog."""

import numpy as np

from nearshot.arrays import Ids, VectorLoader, Vectors, iter_batches
from nearshot.indexer.ingest import embed_photos
from nearshot.registry.context import LibraryContext
from nearshot.registry.models import Model
from nearshot.retrieval.texts import iter_text_embeddings
from nearshot.store.photos import load_vectors
from nearshot.store.text_vectors import find_missing_texts, load_text_vectors, save_text_vectors

MAX_PRELOADED_ROWS = 32_768
"""Per tower: 100 MB at 768 dimensions. A larger table is read from the catalog for each batch."""


class EmbeddingLoader:
    """Loads the embeddings of `model`'s encoder, without its head.

    The `embed_` methods first compute and store the embeddings that the catalog lacks. The `load_`
    methods only read.

    Args:
        context: The library.
        model: Selects the encoder.
        photo_ids: The catalog id of each photo row.
    """

    def __init__(self, context: LibraryContext, model: Model, photo_ids: Ids) -> None:
        self._context = context
        self._model = model
        self._photo_ids = photo_ids

    def embed_photos(self, photo_rows: Ids) -> Vectors:
        """Return `(len(photo_rows), D)` embeddings."""
        _, vectors = embed_photos(self._context, self._model, self._photo_ids[photo_rows].tolist())
        return vectors

    def embed_texts(self, texts: list[str]) -> Vectors:
        """Return `(len(texts), D)` embeddings."""
        self._store_missing_texts(texts)
        return self._load_texts(texts)

    def load_photos(self, photo_rows: Ids) -> Vectors:
        """Return `(len(photo_rows), D)` embeddings, all of which must be in the catalog."""
        batches = []
        for photo_ids in iter_batches(self._photo_ids[photo_rows]):
            _, vectors = load_vectors(self._context.store, self._model.encoder_id, photo_ids)
            batches.append(vectors)
        return self._concatenate(batches)

    def load_photo_table(self) -> VectorLoader:
        """Return fast random access to the photo rows, all of which must be in the catalog."""
        return _preload_if_small(self.load_photos, len(self._photo_ids))

    def embed_text_table(self, texts: list[str]) -> VectorLoader:
        """Return fast random access to the embeddings of `texts`, by index."""
        self._store_missing_texts(texts)
        return _preload_if_small(
            lambda rows: self._load_texts([texts[row] for row in rows]), len(texts)
        )

    def _load_texts(self, texts: list[str]) -> Vectors:
        store, encoder_id = self._context.store, self._model.encoder_id
        batches = [load_text_vectors(store, encoder_id, batch) for batch in iter_batches(texts)]
        return self._concatenate(batches)

    def _concatenate(self, batches: list[Vectors]) -> Vectors:
        if not batches:
            return np.empty((0, self._model.encoder.spec.dimension), np.float32)
        return np.concatenate(batches)

    def _store_missing_texts(self, texts: list[str]) -> None:
        store, encoder_id = self._context.store, self._model.encoder_id
        missing_texts: list[str] = []
        for batch in iter_batches(texts):
            missing_texts += find_missing_texts(store, encoder_id, batch)
        if not missing_texts:
            return
        # Each batch is committed separately, so an interrupted run loses at most one.
        progress = self._context.progress
        for batch, vectors in iter_text_embeddings(self._model, missing_texts, progress):
            save_text_vectors(store, encoder_id, batch, vectors)


def _preload_if_small(load_rows: VectorLoader, row_count: int) -> VectorLoader:
    if row_count > MAX_PRELOADED_ROWS:
        return load_rows
    table = load_rows(np.arange(row_count))
    return lambda rows: table[rows]
