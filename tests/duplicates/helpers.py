"""File, plan and comparison helpers that the duplicate tests share."""

import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from nearshot.duplicates.copy_detection.classifier import compare_files
from nearshot.duplicates.matching.features import (
    DEFAULT_MAX_KEYPOINTS,
    create_gray_thumbnail,
    extract_features,
)
from nearshot.duplicates.matching.geometric import verify_geometry
from nearshot.duplicates.types import Kind
from nearshot.media.reader import read_image
from nearshot.media.thumbnails import decode_thumbnail, encode_thumbnail

OLD_MTIME = 1_000_000_000

# The kind and preference of a pair of copies.
FIRST_IS_SOURCE = (Kind.COPY, 1)
SECOND_IS_SOURCE = (Kind.COPY, -1)


def write_file(path, content=b"content"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def copy_file(source, destination):
    destination.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copy(source, destination)


def set_old_mtime(path, offset_seconds=0):
    os.utime(path, (OLD_MTIME + offset_seconds,) * 2)
    return path


def set_attribute(path, name, value):
    """Set an extended attribute, or skip the test where that is unsupported."""
    try:
        os.setxattr(path, name, value)
    except (AttributeError, OSError):
        pytest.skip("extended attributes cannot be set here")


def index_and_plan(library, *directories, **options):
    """Index `directories`, and return the bulk removal plan for `options`."""
    library.index(*directories)
    return library.plan_removal(library.duplicates(**options), **options)


def get_removed_paths(plan):
    return {removal.file.path for removal in plan.removals}


def get_removed_names(plan):
    return {path.name for path in get_removed_paths(plan)}


def get_skip_reasons(plan_or_outcome):
    return {skipped.file.path: skipped.reason for skipped in plan_or_outcome.held}


def get_skip_reasons_by_name(plan_or_outcome):
    return {path.name: reason for path, reason in get_skip_reasons(plan_or_outcome).items()}


def make_thumbnail(image):
    return np.asarray(decode_thumbnail(encode_thumbnail(image)))


def match_images(image_a, image_b, max_keypoints=DEFAULT_MAX_KEYPOINTS):
    """Return the `GeometricMatch` of two images' thumbnails."""
    pixels_a, pixels_b = make_thumbnail(image_a), make_thumbnail(image_b)
    gray_a, gray_b = create_gray_thumbnail(pixels_a), create_gray_thumbnail(pixels_b)
    features_a = extract_features(pixels_a, gray_a, max_keypoints)
    features_b = extract_features(pixels_b, gray_b, max_keypoints)
    return verify_geometry(features_a, features_b, lambda: (gray_a, gray_b))


def compare_paths(path_a, path_b):
    """Return the full-resolution `PairResult` of two files, without a library."""
    return compare_files(_read_photo_record(path_a), path_a, _read_photo_record(path_b), path_b)


def _read_photo_record(path):
    metadata = read_image(path).metadata
    return SimpleNamespace(
        format=metadata.format,
        width=metadata.width,
        height=metadata.height,
        frame_count=metadata.frames,
        software=metadata.software,
    )
