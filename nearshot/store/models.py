"""Catalog rows of encoders and models, and the history of which models were active."""

from datetime import datetime
from typing import NamedTuple

from sqlalchemy import Connection, Select, delete, exists, func, select
from sqlalchemy.dialects.sqlite import insert

from nearshot.store.database import Store
from nearshot.store.schema import encoders, models, roles


class EncoderRecord(NamedTuple):
    """The location of an encoder's weights. `revision` and `variant` identify its embeddings."""

    source: str
    """A hub name or, if `is_local`, a directory name under `models/`."""
    is_local: bool
    revision: str
    variant: str


class ModelRecord(NamedTuple):
    """A named model: an encoder and an optional head."""

    id: int
    name: str
    encoder_id: int
    head_directory: str | None
    """The name of the head's directory under `models/`."""
    is_trained: bool
    note: str
    created_at: datetime


class ModelRoles(NamedTuple):
    """The models for queries with text, for photo-only queries, and for duplicate detection."""

    text_model_id: int
    photo_model_id: int
    duplicates_model_id: int


def get_encoder(store: Store, encoder_id: int) -> EncoderRecord:
    """Return the encoder with `encoder_id`, which must exist."""
    with store.open_connection() as connection:
        row = connection.execute(select(encoders).where(encoders.c.id == encoder_id)).one()
    return EncoderRecord(
        source=row.source, is_local=row.is_local, revision=row.revision, variant=row.variant
    )


def find_encoder_id(store: Store, revision: str, variant: str) -> int | None:
    """Return the id of the encoder with `revision` and `variant`, if it is registered."""
    with store.open_connection() as connection:
        return connection.scalar(_select_encoder_id(revision, variant))


def add_encoder(
    store: Store, encoder: EncoderRecord, name: str, is_trained: bool, note: str
) -> int:
    """Register `encoder` and its headless model `name`, unless it is already registered.

    Returns:
        The encoder's id.
    """
    insert_encoder = insert(encoders).values(
        source=encoder.source,
        is_local=encoder.is_local,
        revision=encoder.revision,
        variant=encoder.variant,
    )
    with store.open_transaction(save_backup=True) as connection:
        new_id = connection.scalar(insert_encoder.on_conflict_do_nothing().returning(encoders.c.id))
        if new_id is not None:
            _insert_model(
                connection, new_id, name, note, head_directory=None, is_trained=is_trained
            )
        id_query = _select_encoder_id(encoder.revision, encoder.variant)
        return connection.execute(id_query).scalar_one()


def add_head(store: Store, encoder_id: int, head_directory: str, name: str, note: str) -> None:
    """Register the model `name`, which applies the trained head in `head_directory`."""
    with store.open_transaction(save_backup=True) as connection:
        _insert_model(
            connection, encoder_id, name, note, head_directory=head_directory, is_trained=True
        )


def list_models(store: Store) -> list[ModelRecord]:
    """Return all models, oldest first."""
    with store.open_connection() as connection:
        return [
            ModelRecord(
                id=row.id,
                name=row.name,
                encoder_id=row.encoder_id,
                head_directory=row.head_directory,
                is_trained=row.is_trained,
                note=row.note,
                created_at=row.created_at,
            )
            for row in connection.execute(select(models).order_by(models.c.id))
        ]


def delete_model(store: Store, model_id: int) -> set[str]:
    """Delete a model, and also its encoder and vectors if no other model uses that encoder.

    Returns:
        The names of the directories under `models/` that are no longer referenced.
    """
    with store.open_transaction(save_backup=True) as connection:
        previous_directories = _read_referenced_directories(connection)
        connection.execute(delete(models).where(models.c.id == model_id))
        has_model = exists().where(models.c.encoder_id == encoders.c.id)
        connection.execute(delete(encoders).where(~has_model))
        return previous_directories - _read_referenced_directories(connection)


def list_role_history(store: Store) -> list[ModelRoles]:
    """Return the role assignments, starting with the active one. It is empty in a new library."""
    with store.open_connection() as connection:
        return _read_role_history(connection)


def initialize_roles(store: Store, model_roles: ModelRoles) -> None:
    """Make `model_roles` active, unless the library already has an assignment."""
    with store.open_transaction(save_backup=True) as connection:
        if read_active_roles(connection) is None:
            _insert_roles(connection, model_roles)


def push_roles(store: Store, model_roles: ModelRoles) -> None:
    """Append `model_roles` to the history, unless that assignment is already active."""
    with store.open_transaction(save_backup=True) as connection:
        if read_active_roles(connection) != model_roles:
            _insert_roles(connection, model_roles)


def pop_roles(store: Store) -> None:
    """Delete the active assignment, which makes the previous one active."""
    active_id = select(func.max(roles.c.id)).scalar_subquery()
    with store.open_transaction(save_backup=True) as connection:
        connection.execute(delete(roles).where(roles.c.id == active_id))


def read_active_roles(connection: Connection) -> ModelRoles | None:
    """Return the active assignment in the caller's transaction, or None in a new library."""
    history = _read_role_history(connection)
    return history[0] if history else None


def _read_role_history(connection: Connection) -> list[ModelRoles]:
    return [
        ModelRoles(
            text_model_id=row.text_model_id,
            photo_model_id=row.photo_model_id,
            duplicates_model_id=row.duplicates_model_id,
        )
        for row in connection.execute(select(roles).order_by(roles.c.id.desc()))
    ]


def _insert_roles(connection: Connection, model_roles: ModelRoles) -> None:
    statement = insert(roles).values(
        text_model_id=model_roles.text_model_id,
        photo_model_id=model_roles.photo_model_id,
        duplicates_model_id=model_roles.duplicates_model_id,
    )
    connection.execute(statement)


def _select_encoder_id(revision: str, variant: str) -> Select[int]:
    return select(encoders.c.id).filter_by(revision=revision, variant=variant)


def _insert_model(
    connection: Connection,
    encoder_id: int,
    name: str,
    note: str,
    *,
    head_directory: str | None,
    is_trained: bool,
) -> None:
    statement = insert(models).values(
        name=name,
        encoder_id=encoder_id,
        head_directory=head_directory,
        is_trained=is_trained,
        note=note,
        created_at=datetime.now(),
    )
    connection.execute(statement)


def _read_referenced_directories(connection: Connection) -> set[str]:
    """Return the names of the directories under `models/` that heads and local encoders use."""
    head_query = select(models.c.head_directory).where(models.c.head_directory.is_not(None))
    encoder_query = select(encoders.c.source).where(encoders.c.is_local)
    return set(connection.scalars(head_query.union(encoder_query)))
