"""Detects files that the catalog of Apple Photos, Lightroom or Capture One may refer to."""

import os
import re
from functools import lru_cache
from pathlib import PurePath
from typing import NamedTuple

from nearshot.paths import AnyPath

APPLE_LIBRARY_SUFFIX_PATTERN = (
    "photoslibrary|photolibrary|migratedphotolibrary|aplibrary|migratedaplibrary"
)
"""Regex alternatives for the suffixes of Photos, iPhoto and Aperture bundles, without the dot."""

_BUNDLE_NAME = re.compile(
    rf"\.({APPLE_LIBRARY_SUFFIX_PATTERN}|cocatalog|lrlibrary)$", re.IGNORECASE
)
_CATALOG_NAME = re.compile(r"\.(lrcat|cocatalogdb|cosessiondb)$", re.IGNORECASE)
_LIGHTROOM_DIRECTORY_NAME = re.compile("(adobe )?lightroom", re.IGNORECASE)


class _CatalogListing(NamedTuple):
    """The entries of one directory that matter for finding a catalog."""

    has_catalog: bool
    subdirectory_names: tuple[str, ...]
    lightroom_names: tuple[str, ...]
    """The subdirectories that are named like Lightroom's default catalog directory."""


def is_managed_by_photo_app(path: AnyPath) -> bool:
    """Return whether the file at `path` is in a photo app's bundle, or covered by its catalog.

    A catalog covers everything below its directory. A Lightroom catalog in its default location,
    `Pictures/Lightroom`, covers everything below `Pictures`, where Lightroom imports photos to.
    """
    ancestors = {*PurePath(path).parents, *PurePath(os.path.realpath(path)).parents}
    return any(
        _BUNDLE_NAME.search(ancestor.name) or _has_catalog(ancestor) for ancestor in ancestors
    )


def is_directory(entry: os.DirEntry[str]) -> bool:
    """Return whether `entry` is a directory or a link to one, without raising OSError."""
    try:
        return entry.is_dir()
    except OSError:  # a link loop, or a link into an unreadable directory
        return False


def _has_catalog(directory: PurePath) -> bool:
    listing = _get_catalog_listing(directory)
    if listing.has_catalog:
        return True
    for lightroom_name in listing.lightroom_names:
        lightroom_directory = directory / lightroom_name
        lightroom_listing = _get_catalog_listing(lightroom_directory)
        if lightroom_listing.has_catalog:
            return True
        # Lightroom's "New Catalog" command creates a subdirectory for each catalog.
        for subdirectory_name in lightroom_listing.subdirectory_names:
            if _get_catalog_listing(lightroom_directory / subdirectory_name).has_catalog:
                return True
    return False


def _get_catalog_listing(directory: PurePath) -> _CatalogListing:
    try:
        return _read_catalog_listing(directory, os.stat(directory).st_mtime_ns)
    except OSError:
        return _CatalogListing(has_catalog=False, subdirectory_names=(), lightroom_names=())


@lru_cache(maxsize=4096)
def _read_catalog_listing(directory: PurePath, mtime_ns: int) -> _CatalogListing:
    """`mtime_ns` only invalidates the cache entry."""
    with os.scandir(directory) as iterator:
        entries = list(iterator)
    has_catalog = any(_CATALOG_NAME.search(entry.name) for entry in entries)
    subdirectory_names = tuple(entry.name for entry in entries if is_directory(entry))
    lightroom_names = tuple(filter(_LIGHTROOM_DIRECTORY_NAME.match, subdirectory_names))
    return _CatalogListing(has_catalog, subdirectory_names, lightroom_names)
