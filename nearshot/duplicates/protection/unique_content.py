"""Metadata inventories and extended attributes, which show content that a keeper lacks.

See docs/protection.md.
"""

import os
import threading
from functools import lru_cache

from nearshot.media.inventory.attributes import read_attribute_digests
from nearshot.media.inventory.builder import sanitize_name
from nearshot.media.inventory.comparison import describe_unique_field
from nearshot.media.inventory.model import (
    ALGORITHM_VERSION,
    Inventory,
    deserialize_inventory,
    serialize_inventory,
)
from nearshot.media.inventory.reading import read_inventory
from nearshot.paths import AnyPath
from nearshot.store import inventories
from nearshot.store.database import Store
from nearshot.store.photos import PhotoRecord


class InventoryCache:
    """The inventories of a library's photos, each read from its file once. Thread-safe."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._unsaved_contents: dict[int, bytes] = {}
        # A keeper is compared with each of its copies in turn.
        self._deserialize = lru_cache(maxsize=64)(deserialize_inventory)

    def get_or_read(self, photo: PhotoRecord, path: str) -> Inventory | None:
        """Return the inventory of `photo`, and read it from `path` unless it is cached.

        Returns None if it is not cached and `path` cannot be read or has other content.
        """
        with self._lock:
            content = self._unsaved_contents.get(photo.id)
        if content is None:
            content = inventories.load_inventory(self._store, photo.id, ALGORITHM_VERSION)
        inventory = self._deserialize(content) if content else None
        if inventory is None:
            inventory = read_inventory(path, photo.digest)
            if inventory is not None:
                content = serialize_inventory(inventory)
                with self._lock:
                    self._unsaved_contents[photo.id] = content
        return inventory

    def save(self) -> None:
        """Write the inventories that were read since the last call, in one transaction."""
        with self._lock:
            if self._unsaved_contents:
                inventories.save_inventories(self._store, self._unsaved_contents, ALGORITHM_VERSION)
                self._unsaved_contents.clear()


def find_unique_attribute(candidate_path: AnyPath, keeper_path: AnyPath) -> str | None:
    """Return a reason that names an extended attribute that only the candidate has, or None.

    Attributes are not part of a file's content, so this also applies to byte-identical files, and
    the result is never cached.
    """
    try:
        candidate_digests = read_attribute_digests(os.fspath(candidate_path))
        if not candidate_digests:
            return None
        keeper_digests = read_attribute_digests(os.fspath(keeper_path))
    except OSError as error:
        return f"its extended attributes cannot be compared with its keeper's: {error.strerror}"
    for name, digest in sorted(candidate_digests.items()):
        if keeper_digests.get(name) != digest:
            label = f"the extended attribute {sanitize_name(name)}"
            return describe_unique_field(label, name in keeper_digests)
    return None


def list_attribute_names(path: AnyPath) -> list[str]:
    """Return the names of the non-technical extended attributes of `path`: none if unreadable."""
    try:
        return sorted(read_attribute_digests(os.fspath(path)))
    except OSError:
        return []
