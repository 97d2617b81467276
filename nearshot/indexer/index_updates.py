"""Synchronization of the saved vector indexes with the catalog."""

from collections.abc import Sequence

from nearshot.encoders.preload import write_preload_hint
from nearshot.registry.context import LibraryContext
from nearshot.registry.models import Model
from nearshot.store import file_queries


def update_indexes(context: LibraryContext) -> None:
    """Update the active models' indexes, and delete all others. The caller holds the library lock.

    It also records the active text encoder, which the CLI preloads for the next search.
    """
    from nearshot.vector_index.index import delete_unused_segments

    store, registry = context.store, context.registry
    registry.unload_unused_models()
    active_models = registry.get_active_models()
    build_indexes(context, active_models)
    delete_unused_segments(store, [model.id for model in active_models])
    write_preload_hint(store.directory, registry.get_text_model().checkpoint)


def build_indexes(context: LibraryContext, models: Sequence[Model]) -> None:
    """Build or update the vector index of each of `models`. The caller holds the library lock."""
    if file_queries.has_files(context.store):  # An empty library must not download a model.
        for model in models:
            context.registry.get_vector_index(model).update_segments()
