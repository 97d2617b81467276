"""Finds the file of a catalog photo, and renders it as a JPEG."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nearshot.media.cloud_files import is_online_only
from nearshot.media.files import FileSignature, get_file_signature, verify_local_file
from nearshot.media.formats import UnreadableImageError
from nearshot.store import thumbnails as thumbnail_cache
from nearshot.store.database import Store
from nearshot.store.file_queries import get_files_by_photo
from nearshot.store.photos import get_digest, get_photos_by_id


class LocalFile(NamedTuple):
    """A readable file, and the signature that it had while it contained the requested photo."""

    path: str
    signature: FileSignature


def get_known_paths(store: Store, photo_ids: Iterable[int]) -> dict[int, list[str]]:
    """Return each photo's cataloged paths, followed by its last known path, without repeats.

    No list is empty, so its first item is the current path, or else the last known one. The file
    system is not checked, and ids that are not in the catalog are omitted.
    """
    photos_by_id = get_photos_by_id(store, photo_ids)
    files_by_photo = get_files_by_photo(store, photos_by_id)
    paths_by_photo = {}
    for photo_id, photo in photos_by_id.items():
        paths = [file.path for file in files_by_photo.get(photo_id, [])]
        if photo.last_path not in paths:
            paths.append(photo.last_path)
        paths_by_photo[photo_id] = paths
    return paths_by_photo


def find_local_path(store: Store, photo_id: int) -> Path | None:
    """Return the path of `find_local_file`, or None."""
    file = find_local_file(store, photo_id)
    return Path(file.path) if file else None


def find_local_file(store: Store, photo_id: int) -> LocalFile | None:
    """Return a file that currently contains the photo and opens without a download, or None.

    Files are hashed only if none still has the signature that the catalog recorded.
    """
    for file in get_files_by_photo(store, [photo_id]).get(photo_id, []):
        recorded_signature = FileSignature(file.size, file.mtime, file.ctime)
        with suppress(OSError, UnreadableImageError):
            is_unchanged = get_file_signature(file.path) == recorded_signature
            # A sync client can evict a file's content without changing its signature.
            is_evicted = is_online_only(file.path, os.stat(file.path))
            if is_unchanged and not is_evicted and not file.is_pending:
                return LocalFile(file.path, recorded_signature)

    digest = get_digest(store, photo_id)
    if digest is None:
        return None
    for path in get_known_paths(store, [photo_id]).get(photo_id, []):
        signature = verify_local_file(path, digest)
        if signature is not None:
            return LocalFile(path, signature)
    return None


def load_or_create_thumbnail(store: Store, photo_id: int) -> bytes | None:
    """Return a photo's JPEG thumbnail. A missing or corrupt one is rendered and cached.

    The result is None if there is neither an intact thumbnail nor a readable file.
    """
    digest = get_digest(store, photo_id)
    if digest is None:
        return None
    thumbnail = thumbnail_cache.load_thumbnail(store, digest)
    if thumbnail:
        return thumbnail

    thumbnail = thumbnail_cache.load_unverified_thumbnail(store, digest)  # It has no checksum.
    if thumbnail:
        from nearshot.media.thumbnails import is_thumbnail_intact

        if is_thumbnail_intact(thumbnail):
            return thumbnail

    thumbnail = render_jpeg(store, photo_id)
    if thumbnail and not store.is_read_only:
        with suppress(OSError):  # A full or write-protected cache must not fail the request.
            thumbnail_cache.save_thumbnail(store, digest, thumbnail)
    return thumbnail


def render_jpeg(store: Store, photo_id: int, max_side: int | None = None) -> bytes | None:
    """Decode a photo in any format to an upright sRGB JPEG, or return None if no file is readable.

    `max_side` limits the width and the height. It defaults to the thumbnail size.
    """
    from nearshot.media.reader import read_image
    from nearshot.media.thumbnails import THUMBNAIL_SIDE, encode_thumbnail

    path = find_local_path(store, photo_id)
    if path is None:
        return None
    max_side = max_side or THUMBNAIL_SIDE
    photo = get_photos_by_id(store, [photo_id])[photo_id]
    short_side, long_side = sorted([photo.width, photo.height])
    min_short_side = max(1, max_side * short_side // long_side)
    try:
        return encode_thumbnail(read_image(path, min_short_side).image, max_side)
    except OSError, UnreadableImageError:
        return None
