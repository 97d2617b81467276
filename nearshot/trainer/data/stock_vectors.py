"""The default model's embeddings of the stock queries, which ship with the package.

Embedding them would take most of a library's first training run.
`python -m benchmarks stock_vectors` regenerates the file.
"""

from pathlib import Path

import numpy as np

from nearshot.arrays import Vectors, l2_normalize

STOCK_VECTORS_PATH = Path(__file__).with_name("stock_vectors.npz")


def load_stock_vectors(revision: str) -> dict[str, Vectors]:
    """Return the shipped embeddings by text, or none if they are not from checkpoint `revision`."""
    with np.load(STOCK_VECTORS_PATH) as arrays:
        if arrays["revision"].item() != revision:
            return {}
        return dict(zip(arrays["texts"].tolist(), l2_normalize(arrays["vectors"]), strict=True))


def save_stock_vectors(revision: str, texts: list[str], vectors: Vectors) -> None:
    """Replace the file with the `(len(texts), D)` embeddings from checkpoint `revision`."""
    np.savez_compressed(
        STOCK_VECTORS_PATH, revision=revision, texts=texts, vectors=vectors.astype(np.float16)
    )
