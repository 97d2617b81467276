"""The state that every operation on an open library needs."""

from dataclasses import dataclass

from nearshot.progress import Progress, ignore_progress
from nearshot.registry.models import ModelRegistry
from nearshot.store.database import Store


@dataclass(frozen=True)
class LibraryContext:
    """An open library's catalog and models, and the callback that reports progress."""

    store: Store
    registry: ModelRegistry
    progress: Progress = ignore_progress
