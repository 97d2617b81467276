"""Stored sets of labeled training examples, and the models that were trained on each.

A set is named after the path of its source directory or file. Reading a changed source adds a
version. An old version is retained while a model that was trained on it exists, so that a model
rollback also returns to that model's examples.
"""

import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import batched
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection, delete, exists, func, insert, literal, select, union

from nearshot.arrays import ROWS_PER_BATCH
from nearshot.errors import UsageError
from nearshot.store.database import Store
from nearshot.store.schema import (
    example_sets,
    examples,
    in_ids,
    model_example_sets,
    roles,
    text_vectors,
)


class ExampleRecord(NamedTuple):
    """A photo, labeled as a positive or negative for either `text` or `other_photo_id`."""

    text: str | None
    other_photo_id: int | None
    photo_id: int
    is_positive: bool


class SetMembership(NamedTuple):
    """The occurrence of a photo in an example set."""

    set_name: str
    source: str
    photo_id: int


@dataclass(frozen=True)
class ExampleSet:
    """One version of a stored set of training examples."""

    id: int
    name: str
    """The real path of the directory or file that the set was read from."""
    source: str
    """The input format: "folders", "captions" or "pairs"."""
    added: datetime
    examples: int
    """The number of examples."""
    in_use: bool
    """Whether later runs train on it too: a model trained on it was used and not rolled back."""


def get_set_name(source: Path | str) -> str:
    """Return the name of the set that is read from the directory or file `source`."""
    return os.path.realpath(os.path.expanduser(source))


def add_example_set(
    store: Store, name: str, source: str, checksum: str, example_records: Iterable[ExampleRecord]
) -> int:
    """Store a version of a set, and delete its other versions that no model was trained on.

    If a version with `checksum` is already stored, nothing changes.

    Returns:
        The id of the version with `checksum`.
    """
    has_name = example_sets.c.name == name
    has_model = exists().where(model_example_sets.c.set_id == example_sets.c.id)
    with store.open_transaction() as connection:
        id_query = select(example_sets.c.id).where(has_name, example_sets.c.checksum == checksum)
        existing_id = connection.scalar(id_query)
        if existing_id is not None:
            return int(existing_id)
        connection.execute(delete(example_sets).where(has_name, ~has_model))
        insert_set = insert(example_sets).values(
            name=name, source=source, added_at=datetime.now(), checksum=checksum
        )
        set_id: int = connection.execute(insert_set.returning(example_sets.c.id)).scalar_one()
        for batch in batched(example_records, ROWS_PER_BATCH, strict=False):
            rows = [
                {
                    "set_id": set_id,
                    "text": example.text,
                    "other_photo_id": example.other_photo_id,
                    "photo_id": example.photo_id,
                    "is_positive": example.is_positive,
                }
                for example in batch
            ]
            connection.execute(insert(examples), rows)
    return set_id


def list_example_sets(store: Store) -> list[ExampleSet]:
    """Return one version of each set, oldest first: the version last in use, else the newest."""
    example_count = select(func.count()).where(examples.c.set_id == example_sets.c.id)
    search_roles = union(
        select(roles.c.id, roles.c.text_model_id.label("model_id")),
        select(roles.c.id, roles.c.photo_model_id),
    ).subquery()
    last_role_id = (
        select(func.max(search_roles.c.id))
        .where(
            model_example_sets.c.set_id == example_sets.c.id,
            model_example_sets.c.model_id == search_roles.c.model_id,
        )
        .scalar_subquery()
    )
    query = select(
        example_sets,
        example_count.scalar_subquery().label("example_count"),
        last_role_id.is_not(None).label("is_in_use"),
    )
    sets_by_name = {}
    with store.open_connection() as connection:
        # NULL sorts first, so the last row of each name is the version to return.
        for row in connection.execute(query.order_by(last_role_id, example_sets.c.id)):
            sets_by_name[row.name] = ExampleSet(
                id=row.id,
                name=row.name,
                source=row.source,
                added=row.added_at,
                examples=row.example_count,
                in_use=row.is_in_use,
            )
    return sorted(sets_by_name.values(), key=lambda example_set: example_set.id)


def iter_examples(store: Store, set_id: int) -> Iterator[ExampleRecord]:
    """Yield the examples of a set in insertion order."""
    query = select(
        examples.c.text, examples.c.other_photo_id, examples.c.photo_id, examples.c.is_positive
    )
    with store.open_connection() as connection:
        rows = connection.execute(query.where(examples.c.set_id == set_id).order_by(examples.c.id))
        for text, other_photo_id, photo_id, is_positive in rows:
            yield ExampleRecord(
                text=text, other_photo_id=other_photo_id, photo_id=photo_id, is_positive=is_positive
            )


def list_memberships(store: Store, photo_ids: Collection[int]) -> list[SetMembership]:
    """Return the sets that contain each of `photo_ids`, in any of their stored versions."""
    queries = [
        select(example_sets.c.name, example_sets.c.source, id_column)
        .join_from(example_sets, examples)
        .where(in_ids(id_column, photo_ids))
        for id_column in (examples.c.photo_id, examples.c.other_photo_id)
    ]
    with store.open_connection() as connection:
        return [
            SetMembership(set_name=name, source=source, photo_id=photo_id)
            for name, source, photo_id in connection.execute(union(*queries))
        ]


def link_model_to_sets(store: Store, model_id: int, set_ids: Iterable[int]) -> None:
    """Record that a model was trained on `set_ids`, except sets deleted during the training."""
    rows = select(literal(model_id), example_sets.c.id).where(example_sets.c.id.in_(list(set_ids)))
    statement = insert(model_example_sets).from_select(["model_id", "set_id"], rows)
    with store.open_transaction() as connection:
        connection.execute(statement.prefix_with("OR IGNORE"))


def delete_example_set(store: Store, name: Path | str) -> None:
    """Delete every version of a set. The models that were trained on it are unchanged.

    Raises:
        UsageError: No set has `name`, or the real path of `name`, as its name.
    """
    has_name = example_sets.c.name.in_([str(name), get_set_name(name)])
    with store.open_transaction() as connection:
        deleted_count = connection.execute(delete(example_sets).where(has_name)).rowcount
        if deleted_count == 0:
            raise UsageError(f"No example set is named {name}. `nearshot examples` lists the sets.")
        _delete_unused_text_vectors(connection)


def delete_empty_sets(store: Store) -> None:
    """Delete the sets and the cached text embeddings whose photos have all been forgotten."""
    has_examples = exists().where(examples.c.set_id == example_sets.c.id)
    with store.open_transaction() as connection:
        connection.execute(delete(example_sets).where(~has_examples))
        _delete_unused_text_vectors(connection)


def _delete_unused_text_vectors(connection: Connection) -> None:
    example_texts = select(examples.c.text).where(examples.c.text.is_not(None))
    connection.execute(delete(text_vectors).where(text_vectors.c.text.not_in(example_texts)))
