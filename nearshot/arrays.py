"""Array types that pass between layers, and two operations on them."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

Vectors = NDArray[np.float32]
"""Embeddings, L2-normalized along the last axis."""

Pixels = NDArray[np.uint8]
"""sRGB images, shaped (..., height, width, 3)."""

Ids = NDArray[np.int64]
"""Catalog ids, row indices or token ids."""

Scores = NDArray[np.float32]
"""Cosine similarities, or other per-item values."""

Mask = NDArray[np.bool_]

VectorLoader = Callable[[Ids], Vectors]
"""Maps `n` row indices to `(n, dimension)` embeddings, for a table that may not fit in memory."""

ROWS_PER_BATCH = 8192
"""25 MB of 768-dimensional float32 vectors, and well below SQLite's limit on bound parameters."""

_MIN_NORM = np.float32(1e-12)


def iter_batches[Items: (Ids, list[str])](
    items: Items, batch_size: int = ROWS_PER_BATCH
) -> Iterator[Items]:
    """Yield consecutive slices of `items`, each with at most `batch_size` elements."""
    for start in range(0, len(items), batch_size):
        yield items[start : start + batch_size]


def l2_normalize(vectors: ArrayLike) -> Vectors:
    """Return float32 `vectors` scaled to unit norm along the last axis. Zero vectors stay zero."""
    array = np.asarray(vectors, np.float32)
    # Unlike np.linalg.norm, einsum allocates no temporary array of squares.
    norms = np.sqrt(np.einsum("...d,...d->...", array, array))[..., None]
    return np.asarray(array / np.maximum(norms, _MIN_NORM), np.float32)
