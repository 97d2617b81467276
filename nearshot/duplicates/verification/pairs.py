"""Classify a pair of photos by their thumbnails, their metadata and, if needed, their files."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from nearshot.duplicates.copy_detection.classifier import compare_files
from nearshot.duplicates.matching.matcher import FeatureMatcher, PixelsUnavailableError
from nearshot.duplicates.pair_result import PairResult, Reason, get_preference
from nearshot.duplicates.protection.edit_markers import is_editor_software
from nearshot.duplicates.types import Kind
from nearshot.duplicates.verification.metadata_rules import (
    classify_dates,
    get_closest_possible_kind,
    have_same_size,
    is_same_size_reencoding,
    may_be_clock_correction,
)
from nearshot.media.formats import UnreadableImageError
from nearshot.media.inventory.fields import has_capture_time
from nearshot.media.inventory.reading import read_inventory
from nearshot.media.reader import read_image
from nearshot.photo_files import find_local_path
from nearshot.store.database import Store
from nearshot.store.photos import PhotoRecord

MAX_DECODED_PIXELS = 100_000_000  # Summed over all threads: about 1 GB for any CPU count.
DAMAGE_CACHE_SIZE = 4096  # files

_CONCLUSIVE_REASONS = (Reason.NOT_DAMAGED, Reason.MORE_CONTENT)
"""The reasons from the full-size comparison that outrank any evidence from thumbnails."""


class IncompleteComparisonError(Exception):
    """A file is unavailable. `partial_result` is what could be determined without it."""

    def __init__(self, partial_result: PairResult) -> None:
        super().__init__(partial_result)
        self.partial_result = partial_result


class PairVerifier:
    """Classifies pairs within one memory budget. Thread-safe."""

    def __init__(self, store: Store, matcher: FeatureMatcher) -> None:
        self._store = store
        self._matcher = matcher
        self._pixel_semaphore = WeightedSemaphore(MAX_DECODED_PIXELS)
        self._is_damaged = lru_cache(DAMAGE_CACHE_SIZE)(_is_file_damaged)

    def verify_pair(self, photo_a: PhotoRecord, photo_b: PhotoRecord) -> PairResult:
        """Return how two photos are related. Only possible copies are decoded at full size.

        Raises:
            IncompleteComparisonError: A required thumbnail or file is unavailable.
        """
        try:
            result = self._matcher.match_photos_thoroughly(photo_a.id, photo_b.id)
            have_close_colors = self._matcher.have_close_colors(photo_a.id, photo_b.id)
        except PixelsUnavailableError:
            raise IncompleteComparisonError(PairResult(None)) from None
        if result.kind is None:
            return result
        may_be_copy = (
            result.kind is Kind.EDIT
            and have_close_colors
            and get_closest_possible_kind(photo_a, photo_b) is Kind.COPY
        )
        if classify_dates(photo_a, photo_b) is Kind.SIMILAR:
            result = result.with_kind(Kind.SIMILAR)
        # Corrupt scan data can change a thumbnail's colors, and the catalog may not flag it.
        may_hide_damage = (
            photo_a.format == photo_b.format == "JPEG"
            and photo_a.taken_at == photo_b.taken_at
            and have_same_size(photo_a, photo_b)
        )
        if not may_be_copy and not may_hide_damage:
            return result

        path_a = find_local_path(self._store, photo_a.id)
        path_b = find_local_path(self._store, photo_b.id)
        if path_a is None or path_b is None:
            raise IncompleteComparisonError(result)
        pixel_count = photo_a.width * photo_a.height + photo_b.width * photo_b.height
        try:
            with self._pixel_semaphore.acquire(pixel_count):
                if not may_be_copy:
                    return self._prefer_undamaged(result, path_a, path_b)
                file_result = compare_files(photo_a, path_a, photo_b, path_b)
        except UnreadableImageError:  # It is too large to decode at full size.
            return result
        except OSError:
            raise IncompleteComparisonError(result) from None
        return _combine_results(result, file_result, photo_a, path_a, photo_b, path_b)

    def _prefer_undamaged(self, result: PairResult, path_a: Path, path_b: Path) -> PairResult:
        preference = get_preference(self._is_damaged(path_b), self._is_damaged(path_a))
        return PairResult(result.kind, preference, Reason.NOT_DAMAGED) if preference else result


def _combine_results(
    thumbnail_result: PairResult,
    file_result: PairResult,
    photo_a: PhotoRecord,
    path_a: Path,
    photo_b: PhotoRecord,
    path_b: Path,
) -> PairResult:
    """Choose between the thumbnail and full-size results, given the metadata in both files."""
    if is_same_size_reencoding(file_result, photo_a, photo_b):
        has_editor = _has_editor_tag(photo_a, path_a) or _has_editor_tag(photo_b, path_b)
        if has_editor:
            file_result = file_result.with_kind(Kind.EDIT)

    if classify_dates(photo_a, photo_b) is not Kind.COPY:
        is_corrected = file_result.has_equal_pixels and may_be_clock_correction(photo_a, photo_b)
        is_resaved = file_result.kind is Kind.COPY and (
            _has_only_save_time(photo_a, path_a) or _has_only_save_time(photo_b, path_b)
        )
        if not is_corrected and not is_resaved:
            return thumbnail_result

    if file_result.kind is Kind.COPY or file_result.reason in _CONCLUSIVE_REASONS:
        return file_result
    return thumbnail_result if thumbnail_result.preference else file_result


def _has_only_save_time(photo: PhotoRecord, path: Path) -> bool:
    """Return whether the file provably has no date but that of its last save."""
    inventory = read_inventory(str(path), photo.digest)
    return inventory is not None and not has_capture_time(inventory)


def _has_editor_tag(photo: PhotoRecord, path: Path) -> bool:
    """Return whether any field names an editor. `PhotoRecord.software` is only one of them."""
    inventory = read_inventory(str(path), photo.digest)
    return inventory is not None and any(map(is_editor_software, inventory.writers))


def _is_file_damaged(path: Path) -> bool:
    """Decode the file at its smallest scale, and return whether the decoder reported damage."""
    return read_image(path, min_short_side=1).metadata.damaged


class WeightedSemaphore:
    """A semaphore whose holders each take a weight. A weight above `capacity` runs alone."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._available = capacity
        self._condition = threading.Condition()

    @contextmanager
    def acquire(self, weight: int) -> Iterator[None]:
        """Block until `weight` is available, and hold it for the duration of the block."""
        weight = min(weight, self._capacity)
        with self._condition:
            self._condition.wait_for(lambda: self._available >= weight)
            self._available -= weight
        try:
            yield
        finally:
            with self._condition:
                self._available += weight
                self._condition.notify_all()
