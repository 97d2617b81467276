"""The library that `benchmarks heads` trains in, and offline evaluation of the trained heads."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.data.flickr import embed_texts_cached
from benchmarks.data.grocery import GroceryDataset
from benchmarks.data.photo_directories import get_flickr_directory, list_flickr_photos
from benchmarks.support import timing
from benchmarks.support.cache import copy_library
from nearshot import Library
from nearshot.arrays import Mask, Scores, Vectors
from nearshot.encoders.heads import Head
from nearshot.retrieval import evaluation, metrics


class HeadEvaluator:
    """An indexed library of grocery and flickr8k, and its photos' pretrained embeddings.

    Every method that takes a `head` evaluates the pretrained model if it is None.

    Attributes:
        grocery: The grocery photos and their classes.
        grocery_vectors: One embedding per row of `grocery`.
        flickr_vectors: One embedding per flickr8k photo, in name order.
        test_vectors: The embeddings of `grocery/test`.
        test_classes: The class index of each of `test_vectors`.
    """

    def __init__(self, data_directory: Path, work_directory: Path) -> None:
        """Index both datasets, unless an earlier run has, and export their embeddings."""
        self.data_directory = data_directory
        self.train_directory = data_directory / "grocery/train"
        self.test_directory = data_directory / "grocery/test"
        self.grocery = GroceryDataset.read(data_directory)
        self._work_directory = work_directory
        self._library_path = timing.index_directories(
            work_directory / "grocery.nearshot",
            get_flickr_directory(data_directory),
            self.train_directory,
            self.test_directory,
        )
        export_path = work_directory / "grocery.npz"
        with Library(self._library_path) as library:
            library.export(export_path)
            encoder = library.registry.get_text_model().encoder
            self._pretrained_threshold = encoder.spec.match_threshold
        with np.load(export_path) as arrays:
            vectors_by_path = dict(zip(map(Path, arrays["paths"]), arrays["vectors"], strict=True))
        flickr_paths = list_flickr_photos(data_directory)
        self.flickr_vectors = np.stack([vectors_by_path[path] for path in flickr_paths])
        self.grocery_vectors = np.stack([vectors_by_path[path] for path in self.grocery.paths])
        self.test_vectors = self.grocery_vectors[self.grocery.test_rows]
        self.test_classes = self.grocery.class_indices[self.grocery.test_rows]

    @contextmanager
    def open_untrained_library(self) -> Iterator[Library]:
        """Open a temporary copy of the library, which has no marks and no trained model."""
        with copy_library(self._library_path) as library_path, Library(library_path) as library:
            yield library

    def embed_texts(self, texts: Iterable[str]) -> Vectors:
        """Return the pretrained embeddings of `texts`."""
        return embed_texts_cached(texts, self._work_directory)

    def score_texts(
        self, head: Head | None, texts: Iterable[str], photo_vectors: Vectors
    ) -> Scores:
        """Return the `(texts, photos)` scores that a search with `head` would compute."""
        query_vectors, transform_photos = evaluation.apply_text_gate(head, self.embed_texts(texts))
        return query_vectors @ transform_photos(photo_vectors).T

    def find_matches(self, head: Head | None, texts: list[str], photo_vectors: Vectors) -> Mask:
        """Return a `(texts, photos)` mask of the scores that reach their text's match threshold."""
        thresholds = []
        for text_vector in self.embed_texts(texts):
            threshold = self._pretrained_threshold
            if head is not None and head.accepts_text(text_vector):
                threshold = head.get_match_threshold(text_vector)
            # Without a threshold, a search labels none of the text's hits as weak.
            thresholds.append(-np.inf if threshold is None else threshold)
        return self.score_texts(head, texts, photo_vectors) >= np.array(thresholds)[:, None]

    def compute_class_average_precisions(
        self, head: Head | None, template: str = "{}"
    ) -> NDArray[np.floating]:
        """Return each class's AP on the test photos, with its name in `template` as the query."""
        queries = [template.format(name) for name in self.grocery.class_names]
        scores = self.score_texts(head, queries, self.test_vectors)
        relevant_indices = [
            np.flatnonzero(self.test_classes == class_index) for class_index in range(len(queries))
        ]
        return metrics.rank(scores, relevant_indices).average_precision

    def compute_image_to_image_map(self, head: Head | None) -> float:
        """Return the mAP of each test photo as a query for the other test photos of its class."""
        relevance = evaluation.index_captions(enumerate(map(str, self.test_classes))).relevance
        vectors = head.adapt_image_embeddings(self.test_vectors) if head else self.test_vectors
        return evaluation.rank_image_to_image(relevance, vectors).figures()["map"]
