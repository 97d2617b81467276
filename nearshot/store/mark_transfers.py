"""Transfer the marks of a removed photo to its keeper, and revert that transfer on restore."""

from collections.abc import Container, Sequence
from dataclasses import replace
from typing import NamedTuple

from sqlalchemy import Column, Connection, Table, delete, func, insert, select

from nearshot.store.database import Store
from nearshot.store.marks import build_pair_key
from nearshot.store.removal_log import MarkTransfer, RemovalLogEntry
from nearshot.store.schema import files, marks, pair_marks, photos

type _HashableKey = tuple[tuple[str, object], ...]


class _MarkRow(NamedTuple):
    """A row of `marks` or `pair_marks`, which may or may not be stored."""

    table: Table
    primary_key: dict[str, object]
    value_column: Column[bool]
    value: bool

    @property
    def hashable_key(self) -> _HashableKey:
        return tuple(self.primary_key.items())


def plan_transfers(store: Store, photo_id: int, keeper_id: int) -> tuple[MarkTransfer, ...]:
    """Return the mark changes that follow from removing one file of `photo_id`.

    The keeper's own mark wins a conflict. The pair mark between the two photos is not transferred.
    """
    if photo_id == keeper_id:
        return ()
    transfers = []
    with store.open_connection() as connection:
        file_count = connection.scalar(select(func.count()).where(files.c.photo_id == photo_id))
        is_last_file = (file_count or 0) <= 1

        keeper_text_marks = _read_text_marks(connection, keeper_id)
        for text, is_right in _read_text_marks(connection, photo_id).items():
            transfer = MarkTransfer(
                value=is_right,
                is_added_to_keeper=text not in keeper_text_marks,
                is_deleted=is_last_file,
                text=text,
            )
            transfers.append(transfer)

        keeper_pair_marks = _read_pair_marks(connection, keeper_id)
        for other_id, is_same in _read_pair_marks(connection, photo_id).items():
            if other_id == keeper_id:
                continue
            digest_query = select(photos.c.digest).where(photos.c.id == other_id)
            transfer = MarkTransfer(
                value=is_same,
                is_added_to_keeper=other_id not in keeper_pair_marks,
                is_deleted=is_last_file,
                other_digest=connection.execute(digest_query).scalar_one().hex(),
            )
            transfers.append(transfer)
    return tuple(mark for mark in transfers if mark.is_added_to_keeper or mark.is_deleted)


def add_keeper_marks(store: Store, entry: RemovalLogEntry) -> None:
    """Copy the entry's marks to the keeper. Call it before the move, so no crash can lose them."""
    if not entry.marks:
        return
    with store.open_transaction() as connection:
        for mark in entry.marks:
            row = _resolve_row(connection, entry.keeper_digest, mark)
            if row is not None and mark.is_added_to_keeper:
                _insert_row(connection, row)


def delete_source_marks(store: Store, entry: RemovalLogEntry) -> None:
    """Delete the entry's marks from the removed photo. Call it after the move."""
    if not entry.marks:
        return
    with store.open_transaction() as connection:
        for mark in entry.marks:
            row = _resolve_row(connection, entry.digest, mark)
            if row is not None and mark.is_deleted:
                _delete_row(connection, row)


def revert_transfers(
    store: Store, entries: Sequence[RemovalLogEntry], log_entries: Sequence[RemovalLogEntry] = ()
) -> list[RemovalLogEntry]:
    """Revert the mark transfers of `entries`. It is idempotent.

    A mark that was changed since the removal, on either photo, is left as it is.

    Args:
        store: The library.
        entries: The entries whose files are back at their paths, oldest first.
        log_entries: The whole log. A mark that a keeper loses here is transferred again from the
            oldest unrestored entry that had it.

    Returns:
        `log_entries`, with those repeated transfers recorded.
    """
    deleted_keeper_keys = set()
    with store.open_transaction() as connection:
        for entry in reversed(entries):  # A pair mark may have been transferred twice.
            for mark in entry.marks:
                source_row = _resolve_row(connection, entry.digest, mark)
                if source_row is None:
                    continue
                keeper_row = _resolve_row(connection, entry.keeper_digest, mark)
                was_deleted_from_keeper = False
                if keeper_row is not None and mark.is_added_to_keeper:
                    was_deleted_from_keeper = _delete_row(connection, keeper_row)
                    if was_deleted_from_keeper:
                        deleted_keeper_keys.add(keeper_row.hashable_key)
                if mark.is_deleted or was_deleted_from_keeper:
                    _insert_row(connection, source_row)
        return [_repeat_transfers(connection, entry, deleted_keeper_keys) for entry in log_entries]


def _repeat_transfers(
    connection: Connection, entry: RemovalLogEntry, deleted_keeper_keys: Container[_HashableKey]
) -> RemovalLogEntry:
    """Transfer the marks of `entry` that had lost a conflict to a mark that is now deleted."""
    if entry.is_restored or not entry.marks:
        return entry
    transfers = []
    for mark in entry.marks:
        row = _resolve_row(connection, entry.keeper_digest, mark)
        was_inserted = False
        if row is not None and row.hashable_key in deleted_keeper_keys:
            was_inserted = _insert_row(connection, row)
        transfers.append(replace(mark, is_added_to_keeper=True) if was_inserted else mark)
    return replace(entry, marks=tuple(transfers))


def _read_text_marks(connection: Connection, photo_id: int) -> dict[str, bool]:
    """Return `is_right` by text."""
    query = select(marks.c.text, marks.c.is_right).where(marks.c.photo_id == photo_id)
    return dict(connection.execute(query).all())


def _read_pair_marks(connection: Connection, photo_id: int) -> dict[int, bool]:
    """Return `is_same` by the id of the other photo."""
    has_photo = (pair_marks.c.photo_id_a == photo_id) | (pair_marks.c.photo_id_b == photo_id)
    is_same_by_photo = {}
    for row in connection.execute(select(pair_marks).where(has_photo)):
        other_id = row.photo_id_b if row.photo_id_a == photo_id else row.photo_id_a
        is_same_by_photo[other_id] = row.is_same
    return is_same_by_photo


def _find_photo_id(connection: Connection, hex_digest: str | None) -> int | None:
    if hex_digest is None:
        return None
    query = select(photos.c.id).where(photos.c.digest == bytes.fromhex(hex_digest))
    return connection.execute(query).scalar()


def _resolve_row(
    connection: Connection, hex_digest: str | None, mark: MarkTransfer
) -> _MarkRow | None:
    """Return `mark` as a row for the photo with `hex_digest`, or None if a photo is unknown."""
    photo_id = _find_photo_id(connection, hex_digest)
    if photo_id is None:
        return None
    if mark.text is not None:
        primary_key: dict[str, object] = {"text": mark.text, "photo_id": photo_id}
        return _MarkRow(marks, primary_key, marks.c.is_right, mark.value)
    other_id = _find_photo_id(connection, mark.other_digest)
    if other_id is None:
        return None
    return _MarkRow(
        pair_marks, build_pair_key(photo_id, other_id), pair_marks.c.is_same, mark.value
    )


def _insert_row(connection: Connection, row: _MarkRow) -> bool:
    """Insert `row` unless a mark with its key exists, and return whether it was inserted."""
    values = row.primary_key | {row.value_column.key: row.value}
    statement = insert(row.table).values(values).prefix_with("OR IGNORE")
    return connection.execute(statement).rowcount > 0


def _delete_row(connection: Connection, row: _MarkRow) -> bool:
    """Delete `row` if it is stored with this value, and return whether it was deleted."""
    statement = delete(row.table).filter_by(**row.primary_key).where(row.value_column == row.value)
    return connection.execute(statement).rowcount > 0
