"""Adds encoders and heads to a library's catalog, under unique names. It loads no model."""

from nearshot.encoders.checkpoints import Checkpoint
from nearshot.registry.artifacts import save_encoder
from nearshot.store import models as model_records
from nearshot.store.database import Store
from nearshot.store.models import EncoderRecord


def register_encoder(
    store: Store, checkpoint: Checkpoint, name: str, *, is_trained: bool = False, note: str = ""
) -> int:
    """Register `checkpoint` and its base model unless they are registered. Return the encoder id.

    A local checkpoint is copied into the library first.
    """
    store.check_writable()
    source = checkpoint.source
    if checkpoint.is_local:
        source = save_encoder(store.models_directory, checkpoint)
    record = EncoderRecord(
        source=source,
        is_local=checkpoint.is_local,
        revision=checkpoint.revision,
        variant=checkpoint.variant,
    )
    return model_records.add_encoder(store, record, name, is_trained, note)


def choose_unique_name(store: Store, preferred_name: str) -> str:
    """Return `preferred_name`, with a numeric suffix if a model already has that name."""
    name = preferred_name.encode(errors="replace").decode()  # A path can contain lone surrogates.
    if name in _get_model_names(store):
        return choose_numbered_name(store, name)
    return name


def choose_numbered_name(store: Store, stem: str) -> str:
    """Return an unused name such as "head-2", numbered after the models that share `stem`."""
    model_names = _get_model_names(store)
    similar_names = [name for name in model_names if name == stem or name.startswith(f"{stem}-")]
    number = len(similar_names) + 1
    while f"{stem}-{number}" in model_names:
        number += 1
    return f"{stem}-{number}"


def _get_model_names(store: Store) -> set[str]:
    return {record.name for record in model_records.list_models(store)}
