"""User feedback: photos marked right or wrong for a text, and pairs marked same or different."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sqlalchemy import delete, insert, select

from nearshot.store.database import Store
from nearshot.store.schema import in_ids, marks, pair_marks


class TextMarkRecord(NamedTuple):
    """Whether a photo is a correct result for a normalized query text."""

    text: str
    photo_id: int
    is_right: bool


class PairMarkRecord(NamedTuple):
    """Whether two photos were marked as the same, with `photo_id_a < photo_id_b`."""

    photo_id_a: int
    photo_id_b: int
    is_same: bool


def save_text_marks(store: Store, text: str, is_right_by_photo: Mapping[int, bool]) -> None:
    """Mark photos, by id, as right or wrong for the normalized `text`, replacing earlier marks."""
    with store.open_transaction() as connection:
        for photo_id, is_right in is_right_by_photo.items():
            statement = insert(marks).values(text=text, photo_id=photo_id, is_right=is_right)
            connection.execute(statement.prefix_with("OR REPLACE"))


def list_text_marks(store: Store, text: str | None = None) -> list[TextMarkRecord]:
    """Return the marks of `text`, or of all texts, ordered by text and photo id."""
    query = select(marks).order_by(marks.c.text, marks.c.photo_id)
    if text is not None:
        query = query.where(marks.c.text == text)
    with store.open_connection() as connection:
        return [
            TextMarkRecord(text=row.text, photo_id=row.photo_id, is_right=row.is_right)
            for row in connection.execute(query)
        ]


def delete_text_marks(store: Store, text: str, photo_ids: Iterable[int] | None = None) -> int:
    """Delete the marks of `text` on `photo_ids`, or on all photos, and return their number."""
    statement = delete(marks).where(marks.c.text == text)
    if photo_ids is not None:
        statement = statement.where(in_ids(marks.c.photo_id, photo_ids))
    with store.open_transaction() as connection:
        return connection.execute(statement).rowcount


def save_pair_mark(store: Store, photo_id_a: int, photo_id_b: int, is_same: bool) -> None:
    """Mark two photos, in either order, as same or different, replacing any earlier mark."""
    statement = insert(pair_marks).values(**build_pair_key(photo_id_a, photo_id_b), is_same=is_same)
    with store.open_transaction() as connection:
        connection.execute(statement.prefix_with("OR REPLACE"))


def list_pair_marks(store: Store) -> list[PairMarkRecord]:
    """Return all pair marks."""
    with store.open_connection() as connection:
        return [
            PairMarkRecord(
                photo_id_a=row.photo_id_a, photo_id_b=row.photo_id_b, is_same=row.is_same
            )
            for row in connection.execute(select(pair_marks))
        ]


def delete_pair_mark(store: Store, photo_id_a: int, photo_id_b: int) -> int:
    """Delete the mark of two photos, in either order. Return 1 if it existed, else 0."""
    statement = delete(pair_marks).filter_by(**build_pair_key(photo_id_a, photo_id_b))
    with store.open_transaction() as connection:
        return connection.execute(statement).rowcount


def build_pair_key(photo_id_a: int, photo_id_b: int) -> dict[str, object]:
    """Return the primary key of a `pair_marks` row, which has the smaller id first."""
    return {"photo_id_a": min(photo_id_a, photo_id_b), "photo_id_b": max(photo_id_a, photo_id_b)}
