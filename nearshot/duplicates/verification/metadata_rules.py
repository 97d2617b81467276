"""Limits that capture times, formats, sizes and file names put on the relation of two photos."""

from collections.abc import Iterable
from datetime import datetime, timedelta

from nearshot.duplicates.copy_detection.classifier import could_be_copies
from nearshot.duplicates.pair_result import PairResult
from nearshot.duplicates.protection.edit_markers import has_edit_name
from nearshot.duplicates.types import Kind
from nearshot.store.photos import PhotoRecord

MAX_BURST_INTERVAL = timedelta(minutes=1)
TIME_ZONE_UNIT = timedelta(minutes=15)  # Every UTC offset is a multiple of it.


def get_closest_possible_kind(photo_a: PhotoRecord, photo_b: PhotoRecord) -> Kind:
    """Return the closest relation that the catalog's metadata allows, without reading a file."""
    date_kind = classify_dates(photo_a, photo_b)
    dates_allow_copy = (
        date_kind is Kind.COPY
        or may_be_clock_correction(photo_a, photo_b)
        or _may_be_save_time(photo_a, photo_b)
    )
    if dates_allow_copy and could_be_copies(photo_a, photo_b):
        return Kind.COPY
    return Kind.EDIT if date_kind is Kind.COPY else date_kind


def classify_dates(photo_a: PhotoRecord, photo_b: PhotoRecord) -> Kind:
    """Return the closest kind that the capture times allow for photos with different pixels."""
    time_a, time_b = photo_a.taken_at, photo_b.taken_at
    if time_a is None or time_b is None or _are_times_equal(time_a, time_b):
        return Kind.COPY
    # Without a camera tag, a much later date may only be the time at which the file was saved.
    have_cameras = bool(photo_a.camera and photo_b.camera)
    is_other_exposure = have_cameras or abs(time_a - time_b) < MAX_BURST_INTERVAL
    return Kind.SIMILAR if is_other_exposure else Kind.EDIT


def may_be_clock_correction(photo_a: PhotoRecord, photo_b: PhotoRecord) -> bool:
    """Return whether same-size photos have times that differ as a time zone correction does."""
    if photo_a.taken_at is None or photo_b.taken_at is None or not have_same_size(photo_a, photo_b):
        return False
    return (photo_a.taken_at - photo_b.taken_at) % TIME_ZONE_UNIT == timedelta(0)


def apply_edit_name_rule(
    result: PairResult, photo_a: PhotoRecord, photo_b: PhotoRecord, paths: Iterable[str]
) -> PairResult:
    """Reclassify a same-size re-encoding as an EDIT if one of the photos' `paths` marks an edit.

    Results are cached by content, so this rule must be applied after the cache lookup.
    """
    if is_same_size_reencoding(result, photo_a, photo_b) and any(map(has_edit_name, paths)):
        return result.with_kind(Kind.EDIT)
    return result


def is_same_size_reencoding(result: PairResult, photo_a: PhotoRecord, photo_b: PhotoRecord) -> bool:
    """Return whether a COPY has equal size but different pixels, so it may hide a subtle edit."""
    is_reencoded = result.kind is Kind.COPY and not result.has_equal_pixels
    return is_reencoded and have_same_size(photo_a, photo_b)


def have_same_size(photo_a: PhotoRecord, photo_b: PhotoRecord) -> bool:
    """Return whether two photos have the same width and height."""
    return (photo_a.width, photo_a.height) == (photo_b.width, photo_b.height)


def _may_be_save_time(photo_a: PhotoRecord, photo_b: PhotoRecord) -> bool:
    """Return whether one `taken_at` may be the ModifyDate that a resizer or converter wrote."""
    if photo_a.taken_at is None or photo_b.taken_at is None:
        return False
    if abs(photo_a.taken_at - photo_b.taken_at) < MAX_BURST_INTERVAL:
        return False
    return not photo_a.camera or get_writer_key(photo_a) != get_writer_key(photo_b)


def get_writer_key(photo: PhotoRecord) -> tuple[str | None, str | None, str, int, int]:
    """Return a key that is equal for photos that one camera wrote with the same settings."""
    return photo.camera, photo.software, photo.format, photo.width, photo.height


def _are_times_equal(time_a: datetime, time_b: datetime) -> bool:
    if time_a.microsecond and time_b.microsecond:
        return abs(time_a - time_b) < timedelta(milliseconds=10)  # XMP may keep only hundredths.
    return time_a.replace(microsecond=0) == time_b.replace(microsecond=0)
