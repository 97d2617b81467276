"""Match a library's photos by their thumbnails, with features extracted once per run."""

import os
import pickle
import tempfile
import threading
from contextlib import suppress
from functools import lru_cache
from typing import Self

import numpy as np

from nearshot.arrays import Pixels, Vectors
from nearshot.duplicates.matching.edit_traces import detect_source
from nearshot.duplicates.matching.features import (
    DEFAULT_MAX_KEYPOINTS,
    DESCRIPTOR_SIDE,
    ImageFeatures,
    create_gray_thumbnail,
    extract_features,
)
from nearshot.duplicates.matching.geometric import GeometricMatch, verify_geometry
from nearshot.duplicates.matching.planes import BytePlane, FloatArray
from nearshot.duplicates.pair_result import PairResult
from nearshot.duplicates.types import Kind
from nearshot.media.thumbnails import decode_thumbnail
from nearshot.photo_files import load_or_create_thumbnail
from nearshot.store.database import Store

RETRY_MAX_KEYPOINTS = 1000  # So that enough of them fall inside a small crop.
THUMBNAIL_CACHE_SIZE = 64  # photos
FEATURE_CACHE_SIZE = 1024  # photos, at about 100 kB each with the gray thumbnail
HISTOGRAM_CACHE_SIZE = 16_384  # photos, at 2 kB each


class PixelsUnavailableError(Exception):
    """A photo has no cached thumbnail, and none of its files is readable."""


class FeatureMatcher:
    """A thread-safe context manager that compares photos, given by id.

    A photo's neighbors lie anywhere in the library, so no bounded cache would hold the features
    that are needed next. All features are therefore also written to a temporary file. Methods that
    compare two photos raise `PixelsUnavailableError`.

    Args:
        store: The library that holds the thumbnails.
        max_keypoints: Per photo. With 0, matching is several times faster but misses crops.
    """

    def __init__(self, store: Store, max_keypoints: int = DEFAULT_MAX_KEYPOINTS) -> None:
        self._store = store
        self._max_keypoints = max_keypoints
        self._file_lock = threading.Lock()
        self._feature_file = tempfile.TemporaryFile(dir=store.directory)  # noqa: SIM115
        self._file_offsets: dict[int, int] = {}
        self._get_thumbnail = lru_cache(THUMBNAIL_CACHE_SIZE)(self._load_thumbnail)
        self._get_gray_thumbnail = lru_cache(FEATURE_CACHE_SIZE)(self._load_gray_thumbnail)
        self._get_features = lru_cache(FEATURE_CACHE_SIZE)(self._load_or_extract_features)
        self._get_histogram = lru_cache(HISTOGRAM_CACHE_SIZE)(self._load_histogram)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._feature_file.close()

    def have_close_colors(self, photo_id_a: int, photo_id_b: int) -> bool:
        """Return whether two photos' mean colors allow them to be copies. This is very cheap."""
        return self._get_features(photo_id_a).has_close_colors(self._get_features(photo_id_b))

    def compare_histograms(self, photo_id_a: int, photo_id_b: int) -> float:
        """Return the Bhattacharyya coefficient of two photos' colors, from 0 to 1 (equal)."""
        return float(self._get_histogram(photo_id_a) @ self._get_histogram(photo_id_b))

    def load_descriptors(self, photo_ids: list[int]) -> Vectors:
        """Return each photo's global descriptor, or zeros if its pixels are unavailable."""
        descriptors = np.zeros((len(photo_ids), DESCRIPTOR_SIDE**2), np.float32)
        for row, photo_id in enumerate(photo_ids):
            with suppress(PixelsUnavailableError):
                descriptors[row] = self._get_features(photo_id).global_descriptors[0]
        return descriptors

    def match_photos(self, photo_id_a: int, photo_id_b: int) -> PairResult:
        """Return EDIT for the same exposure (copies included), and SIMILAR for the same scene."""
        if photo_id_a > photo_id_b:  # A canonical order makes the result symmetric.
            return self.match_photos(photo_id_b, photo_id_a).swap_order()
        features = self._get_features(photo_id_a), self._get_features(photo_id_b)
        return self._verify_geometry(photo_id_a, photo_id_b, *features).result

    def match_photos_thoroughly(self, photo_id_a: int, photo_id_b: int) -> PairResult:
        """Like `match_photos`, but retry with more keypoints, and search for traces of editing."""
        if photo_id_a > photo_id_b:
            return self.match_photos_thoroughly(photo_id_b, photo_id_a).swap_order()
        features = self._get_features(photo_id_a), self._get_features(photo_id_b)
        match = self._verify_geometry(photo_id_a, photo_id_b, *features)
        if match.result.kind is not Kind.EDIT:
            features_a = self._extract_features(photo_id_a, RETRY_MAX_KEYPOINTS)
            features_b = self._extract_features(photo_id_b, RETRY_MAX_KEYPOINTS)
            retry = self._verify_geometry(photo_id_a, photo_id_b, features_a, features_b)
            if retry.result.kind is not None:
                match = retry

        result = match.result
        has_direct_evidence = result.preference != 0 and not result.is_heuristic
        if result.kind is not Kind.EDIT or has_direct_evidence:
            return result
        pixels_a, pixels_b = self._get_thumbnail(photo_id_a), self._get_thumbnail(photo_id_b)
        trace_result = detect_source(pixels_a, pixels_b, match.transform)
        return trace_result if trace_result.preference else result

    def _verify_geometry(
        self, photo_id_a: int, photo_id_b: int, features_a: ImageFeatures, features_b: ImageFeatures
    ) -> GeometricMatch:
        def load_gray_thumbnails() -> tuple[BytePlane, BytePlane]:
            return self._get_gray_thumbnail(photo_id_a), self._get_gray_thumbnail(photo_id_b)

        return verify_geometry(features_a, features_b, load_gray_thumbnails)

    def _load_thumbnail(self, photo_id: int) -> Pixels:
        jpeg = load_or_create_thumbnail(self._store, photo_id)
        if jpeg is None:
            raise PixelsUnavailableError(f"Photo {photo_id} has no readable file.")
        return np.asarray(decode_thumbnail(jpeg))

    def _load_gray_thumbnail(self, photo_id: int) -> BytePlane:
        return create_gray_thumbnail(self._get_thumbnail(photo_id))

    def _load_histogram(self, photo_id: int) -> FloatArray:
        return self._get_features(photo_id).histogram

    def _extract_features(self, photo_id: int, max_keypoints: int) -> ImageFeatures:
        pixels, gray = self._get_thumbnail(photo_id), self._get_gray_thumbnail(photo_id)
        return extract_features(pixels, gray, max_keypoints)

    def _load_or_extract_features(self, photo_id: int) -> ImageFeatures:
        with self._file_lock:
            if photo_id in self._file_offsets:
                self._feature_file.seek(self._file_offsets[photo_id])
                stored_features: ImageFeatures = pickle.load(self._feature_file)
                return stored_features
        features = self._extract_features(photo_id, self._max_keypoints)
        with self._file_lock:
            self._file_offsets[photo_id] = self._feature_file.seek(0, os.SEEK_END)
            pickle.dump(features, self._feature_file)
        return features
