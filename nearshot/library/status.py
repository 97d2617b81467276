"""Summaries of a library and of one photo, and the library's integrity check."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from nearshot.encoders.factory import select_device
from nearshot.errors import NearshotError, NotFound
from nearshot.media.metadata import Metadata
from nearshot.registry.context import LibraryContext
from nearshot.registry.models import Model, ModelSummary
from nearshot.store import file_queries, pending_files, recovery
from nearshot.store.database import Store
from nearshot.store.file_queries import FileRecord, SkippedPath
from nearshot.store.models import list_role_history
from nearshot.store.photos import get_photos_by_id
from nearshot.store.roots import RootDirectory, describe_roots, list_roots
from nearshot.vector_index.knn import choose_search_device


@dataclass(frozen=True)
class Status:
    """A library's contents, models and devices."""

    library: Path
    """The library directory."""
    photos: int
    """The number of distinct photos, including offline ones."""
    files: int
    """The number of photo files, including offline ones."""
    pending: int
    """The number of files that were scanned and not yet read."""
    folders: list[RootDirectory]
    models: list[ModelSummary]
    can_roll_back: bool
    """Whether `Library.rollback` has a model switch to undo."""
    device: str
    """The device that runs the encoder."""
    device_reason: str
    search_device: str
    """The device for the batched k-NN searches of mining and duplicate detection."""
    search_device_reason: str
    skipped: list[SkippedPath]
    damaged: list[str]
    """The paths of files that were indexed although they decode only in part."""
    problems: list[str] | None
    """The integrity check's findings, each with its remedy. None if the check was not run."""


@dataclass(frozen=True)
class PhotoDetails:
    """A photo's files and metadata. `offline`, `size` and `taken` describe its first file."""

    id: int
    paths: list[Path]
    offline: bool
    size: int
    """The file size in bytes."""
    taken: datetime
    """The capture time, else the file's modification time."""
    metadata: Metadata


def get_status(context: LibraryContext) -> Status:
    """Return the library's status, without an integrity check."""
    store = context.store
    device, device_reason = select_device(context.registry.device)
    search_device, search_device_reason = choose_search_device(context.registry.device)
    return Status(
        library=store.directory,
        photos=file_queries.count_photos(store),
        files=file_queries.count_files(store),
        pending=pending_files.count_unattempted_files(store),
        folders=describe_roots(store),
        models=context.registry.list_models(),
        can_roll_back=len(set(list_role_history(store))) > 1,
        device=device,
        device_reason=device_reason,
        search_device=search_device,
        search_device_reason=search_device_reason,
        skipped=file_queries.list_skipped_paths(store, list_roots(store)),
        damaged=file_queries.list_damaged_paths(store),
        problems=None,
    )


def get_photo_details(store: Store, photo_id: int) -> PhotoDetails:
    """Return a photo's files and metadata. Raises `NotFound` if it has no indexed file."""
    files = require_photo_files(store, photo_id)
    photo = get_photos_by_id(store, [photo_id])[photo_id]
    # `keywords` and `location` are JSON columns, which are read back as lists.
    location = (photo.location[0], photo.location[1]) if photo.location else None
    metadata = Metadata(
        format=photo.format,
        width=photo.width,
        height=photo.height,
        taken=photo.taken_at,
        camera=photo.camera,
        frames=photo.frame_count,
        damaged=photo.is_damaged,
        rating=photo.rating,
        keywords=tuple(photo.keywords),
        place=location,
        fields=photo.metadata_field_count,
        software=photo.software,
    )
    return PhotoDetails(
        id=photo_id,
        paths=[Path(file.path) for file in files],
        offline=files[0].is_offline,
        size=files[0].size,
        taken=files[0].taken_at,
        metadata=metadata,
    )


def require_photo_files(store: Store, photo_id: int) -> list[FileRecord]:
    """Return a photo's indexed files, or raise `NotFound` if it has none.

    The catalog also keeps the embeddings of deleted files and of training examples. Those photos
    have no file, and are not exposed.
    """
    files = file_queries.get_files_by_photo(store, [photo_id]).get(photo_id)
    if not files:
        raise NotFound(f"The library has no photo with id {photo_id}.")
    return files


def check_and_schedule_repairs(context: LibraryContext) -> list[str]:
    """Check the catalog, the embeddings and the vector indexes, and describe each problem.

    Faulty index segments are marked stale, so that the next indexing run rebuilds them.
    """
    store = context.store
    if not store.check_integrity():
        return ["The catalog is damaged. Restore the library from a backup, or create a new one."]
    if not file_queries.has_files(store):
        if (store.directory / recovery.LOST_CATALOG_MARKER_FILENAME).exists():
            return [recovery.describe_lost_catalog(store.directory)]
        return []
    try:
        active_models = context.registry.get_active_models()
    except NearshotError as error:
        return [str(error)]

    problems = _describe_missing_embeddings(store, active_models)
    for model in active_models:
        vector_index = context.registry.get_vector_index(model)
        segment_problems = vector_index.find_problems()
        vector_index.schedule_repairs(segment_problems)
        descriptions = dict.fromkeys(problem.description for problem in segment_problems)
        problems.extend(
            f"Vector index of {model.name}: {description}. Run `nearshot index` to rebuild it."
            for description in descriptions
        )
    return problems


def _describe_missing_embeddings(store: Store, models: list[Model]) -> list[str]:
    # A head shares its encoder with its base model, and follows it in `models`. The remedy must
    # name the head, because switching to the base model would deactivate the head.
    last_model_by_encoder = {model.encoder_id: model for model in models}
    problems = []
    for encoder_id, model in last_model_by_encoder.items():
        missing_count = pending_files.count_photos_without_vector(store, encoder_id)
        if missing_count:
            problems.append(
                f"{missing_count:,} photo(s) have no embedding from {model.name}. "
                f"Run `nearshot models use {model.name}` while their files are readable."
            )
    return problems
