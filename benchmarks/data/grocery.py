"""The Grocery Store Dataset, and image-to-image retrieval metrics on its test split."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from benchmarks.support.reporting import ResultRow
from nearshot.arrays import Ids, Pixels, Vectors, l2_normalize
from nearshot.datasets.labels import read_class_directories
from nearshot.encoders.tokenizer import normalize_text
from nearshot.media.reader import read_image
from nearshot.media.transforms import ResizeTransform
from nearshot.retrieval import metrics


@dataclass(frozen=True, eq=False)
class GroceryDataset:
    """The photos of `grocery/train`, followed by those of `grocery/test`.

    Attributes:
        paths: Every photo. A row is an index into this list.
        class_names: The normalized class names, sorted.
        class_indices: For each row, an index into `class_names`.
        train_rows: The rows of the training split.
        test_rows: The rows of the test split.
    """

    paths: list[Path]
    class_names: list[str]
    class_indices: Ids
    train_rows: Ids
    test_rows: Ids

    @classmethod
    def read(cls, data_directory: Path) -> Self:
        """List the photos and classes of both splits. No image is decoded."""
        train_samples = read_class_directories(data_directory / "grocery/train")
        samples = train_samples + read_class_directories(data_directory / "grocery/test")
        labels = [normalize_text(sample.text) for sample in samples]
        class_names, class_indices = np.unique(labels, return_inverse=True)
        return cls(
            paths=[sample.path for sample in samples],
            class_names=class_names.tolist(),
            class_indices=class_indices,
            train_rows=np.arange(len(train_samples)),
            test_rows=np.arange(len(train_samples), len(samples)),
        )

    def load_pixels(self, transform: ResizeTransform) -> Pixels:
        """Decode and resize every photo, into one `(rows, height, width, 3)` array."""
        return np.stack(
            [transform(read_image(path, transform.min_short_side).image) for path in self.paths]
        )

    def evaluate_embeddings(self, vectors: Vectors) -> ResultRow:
        """Return "top-1" and "mAP", with test photos as queries and training photos as the gallery.

        `vectors` has one embedding per row, and need not be normalized. A gallery photo is
        relevant if it has the query's class.
        """
        similarity_rows = metrics.iter_similarity_rows(
            l2_normalize(vectors[self.test_rows]), l2_normalize(vectors[self.train_rows])
        )
        gallery_classes = self.class_indices[self.train_rows]
        relevant_indices = (
            np.flatnonzero(gallery_classes == query_class)
            for query_class in self.class_indices[self.test_rows]
        )
        ranking_metrics = metrics.rank(similarity_rows, relevant_indices).figures()
        return {"top-1": ranking_metrics["recall@1"], "mAP": ranking_metrics["map"]}
