"""The cache of serialized file inventories, which list a photo's metadata fields and payloads.

A row depends only on the photo's content and on the version of the inventory algorithm.
"""

from collections.abc import Mapping

from sqlalchemy import bindparam, insert, select

from nearshot.store.database import Store
from nearshot.store.photos import find_existing_ids
from nearshot.store.schema import inventories

_SELECT_CONTENT = select(inventories.c.content).where(
    inventories.c.photo_id == bindparam("photo_id"),
    inventories.c.algorithm_version == bindparam("algorithm_version"),
)


def load_inventory(store: Store, photo_id: int, algorithm_version: int) -> bytes | None:
    """Return a photo's serialized inventory, or None if there is none for `algorithm_version`."""
    parameters = {"photo_id": photo_id, "algorithm_version": algorithm_version}
    with store.open_connection() as connection:
        content: bytes | None = connection.scalar(_SELECT_CONTENT, parameters)
    return content


def save_inventories(store: Store, contents: Mapping[int, bytes], algorithm_version: int) -> None:
    """Save serialized inventories by photo id, except for photos that were deleted meanwhile."""
    with store.open_transaction() as connection:
        existing_ids = find_existing_ids(connection, contents)
        rows = [
            {"photo_id": photo_id, "algorithm_version": algorithm_version, "content": content}
            for photo_id, content in contents.items()
            if photo_id in existing_ids
        ]
        if rows:
            connection.execute(insert(inventories).prefix_with("OR REPLACE"), rows)
