"""The cache of duplicate detection: examined photos, links between photos, and pair results.

Rows depend only on photo content and on `ALGORITHM_VERSION`. Rows of another version are never
read, and are replaced when they are computed again.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Table, delete, exists, insert, select

from nearshot.store.database import Store
from nearshot.store.photos import find_existing_ids
from nearshot.store.schema import examined, files, in_ids, links, verdicts

ALGORITHM_VERSION = 1
"""Increment it with every change that can alter a link or a pair result."""

_PAIR_ID_KEYS = ("photo_id_a", "photo_id_b")


class LinkRecord(NamedTuple):
    """Two photos whose thumbnails match, with `photo_id_a < photo_id_b`."""

    photo_id_a: int
    photo_id_b: int
    kind: str


class PairResultRecord(NamedTuple):
    """The result of comparing two photos, with `photo_id_a < photo_id_b`."""

    photo_id_a: int
    photo_id_b: int
    kind: str | None
    """The kind of duplicate, or None if the photos are unrelated."""
    preference: int
    """1 if the first photo is the better one to keep, -1 if the second is, else 0."""
    reason: str
    """The reason for `preference`."""


def delete_stale_examinations(store: Store) -> None:
    """Mark the photos that have no file as unexamined.

    Photos that are examined while a photo has no file do not see it. If its file returns, it must
    therefore search for neighbors again.
    """
    has_no_file = ~exists().where(files.c.photo_id == examined.c.photo_id)
    with store.open_connection() as connection:  # Avoids the write lock in the common case.
        stale_photo_id = connection.scalar(select(examined.c.photo_id).where(has_no_file).limit(1))
    if stale_photo_id is not None:
        with store.open_transaction() as connection:
            connection.execute(delete(examined).where(has_no_file))


def get_min_examined_similarities(store: Store, encoder_id: int) -> dict[int, float]:
    """Return, by photo id, the cosine down to which all of a photo's neighbors were examined.

    Call `delete_stale_examinations` first.
    """
    query = select(examined.c.photo_id, examined.c.min_similarity).where(
        _has_current_version(examined), examined.c.encoder_id == encoder_id
    )
    with store.open_connection() as connection:
        return dict(connection.execute(query).all())


def list_links(store: Store) -> list[LinkRecord]:
    """Return the links of the whole library."""
    query = select(links.c.photo_id_a, links.c.photo_id_b, links.c.kind)
    with store.open_connection() as connection:
        rows = connection.execute(query.where(_has_current_version(links)))
        return [LinkRecord(photo_id_a=a, photo_id_b=b, kind=kind) for a, b, kind in rows]


def save_links(
    store: Store,
    new_links: Iterable[LinkRecord],
    encoder_id: int,
    min_examined_similarities: Mapping[int, float],
) -> None:
    """Save links, and mark the photos that they were found for as examined, in one transaction."""
    link_rows = [
        {"photo_id_a": link.photo_id_a, "photo_id_b": link.photo_id_b, "kind": link.kind}
        for link in new_links
    ]
    examined_rows = [
        {"photo_id": photo_id, "encoder_id": encoder_id, "min_similarity": similarity}
        for photo_id, similarity in min_examined_similarities.items()
    ]
    with store.open_transaction() as connection:
        _replace_rows(connection, links, link_rows, _PAIR_ID_KEYS)
        _replace_rows(connection, examined, examined_rows, ["photo_id"])


def list_pair_results(store: Store, photo_ids: Iterable[int]) -> list[PairResultRecord]:
    """Return the cached results whose first photo is in `photo_ids`."""
    query = select(verdicts).where(
        in_ids(verdicts.c.photo_id_a, photo_ids), _has_current_version(verdicts)
    )
    with store.open_connection() as connection:
        return [
            PairResultRecord(
                photo_id_a=row.photo_id_a,
                photo_id_b=row.photo_id_b,
                kind=row.kind,
                preference=row.preference,
                reason=row.reason,
            )
            for row in connection.execute(query)
        ]


def save_pair_results(store: Store, results: Iterable[PairResultRecord]) -> None:
    """Save `results`, replacing any earlier result for the same pair."""
    rows = [
        {
            "photo_id_a": result.photo_id_a,
            "photo_id_b": result.photo_id_b,
            "kind": result.kind,
            "preference": result.preference,
            "reason": result.reason,
        }
        for result in results
    ]
    with store.open_transaction() as connection:
        _replace_rows(connection, verdicts, rows, _PAIR_ID_KEYS)


def _has_current_version(table: Table) -> ColumnElement[bool]:
    return table.c.algorithm_version == ALGORITHM_VERSION


def _replace_rows(
    connection: Connection, table: Table, rows: list[dict[str, Any]], photo_id_keys: Sequence[str]
) -> None:
    """Insert or replace `rows`, except those whose photo a concurrent `forget` has deleted."""
    referenced_ids = {row[key] for row in rows for key in photo_id_keys}
    existing_ids = find_existing_ids(connection, referenced_ids)
    valid_rows = [row for row in rows if all(row[key] in existing_ids for key in photo_id_keys)]
    if valid_rows:
        statement = insert(table).values(algorithm_version=ALGORITHM_VERSION)
        connection.execute(statement.prefix_with("OR REPLACE"), valid_rows)
