"""One indexing run: scan directories, ingest the pending files, and update the vector indexes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from nearshot.encoders.base import Encoder
from nearshot.errors import UsageError
from nearshot.indexer.changes import ChangeTracker
from nearshot.indexer.exclusion_updates import apply_exclusions
from nearshot.indexer.forget import complete_interrupted_forget
from nearshot.indexer.index_updates import PeriodicIndexUpdater, build_indexes, update_indexes
from nearshot.indexer.scan.roots import get_scan_roots, load_scan_rules, register_roots
from nearshot.indexer.scan.scanner import DirectoryScanner
from nearshot.indexer.stages import (
    MIN_TWO_STAGE_BACKLOG,
    Stages,
    StudentUnavailableError,
    create_student_embed_function,
    run_second_stage,
)
from nearshot.paths import is_within
from nearshot.progress import logger
from nearshot.registry.context import LibraryContext
from nearshot.registry.models import Model
from nearshot.store import file_queries, pending_files, provisional, roots
from nearshot.store.database import Store
from nearshot.store.file_queries import FileFilter, SkippedPath
from nearshot.store.pending_files import PendingFile
from nearshot.store.recovery import LOST_CATALOG_MARKER_FILENAME

if TYPE_CHECKING:
    from nearshot.indexer.pipeline import EmbedFunction
    from nearshot.media.decode_pool import ReadFailure


@dataclass(frozen=True)
class IndexReport:
    """The result of an indexing run. `embedded` counts photos, and the other counts are files."""

    added: int
    changed: int
    moved: int
    unchanged: int
    missing: int
    embedded: int
    skipped: list[SkippedPath]
    ignored: int
    """Files that an exclusion matches, or whose suffix is not that of an image format."""
    offline: list[str]
    """Directories on drives that are not mounted. Their photos stay in the library."""
    excluded: int = 0
    """The `missing` files that a new exclusion matches."""

    @property
    def has_changes(self) -> bool:
        """Whether the run added, changed, moved, lost or embedded any file."""
        return bool(self.added or self.changed or self.moved or self.missing or self.embedded)


def index_directories(
    context: LibraryContext,
    directories: Sequence[str],
    *,
    exclude: Sequence[str] = (),
    clear_excludes: bool = False,
    ray_address: str | None = None,
    stages: Stages = Stages.BOTH,
    wait: bool = True,
) -> IndexReport:
    """Register and index `directories`, under the library lock.

    Args:
        context: The open library.
        directories: Paths from `resolve_directories`. If empty, all root directories are indexed.
        exclude: Paths or gitignore patterns to add to the exclusions of `directories`.
        clear_excludes: Whether to delete their earlier exclusions first.
        ray_address: The Ray cluster to embed on, or None to embed on this machine.
        stages: The indexing stages to run.
        wait: Whether to wait for the lock, and to retry files whose decoder timed out.

    Raises:
        UsageError: If there is no directory to index, or an exclusion is invalid.
        LibraryBusyError: If `wait` is false and another run holds the lock.
    """
    store = context.store
    with store.acquire_lock("indexing", wait=wait):
        complete_interrupted_forget(context)
        directories = directories or roots.list_roots(store)
        if not directories:
            raise UsageError(
                "The library has no directories yet. Add one: nearshot index ~/Pictures"
            )
        excluded_file_counts = apply_exclusions(store, directories, exclude, clear_excludes)
        register_roots(store, directories)
        report = refresh_directories(
            context,
            directories,
            ray_address=ray_address,
            stages=stages,
            excluded_file_counts=excluded_file_counts,
            retry_interrupted=wait,
        )
        update_indexes(context)
        (store.directory / LOST_CATALOG_MARKER_FILENAME).unlink(missing_ok=True)
        # An excluded file whose photo appeared at a new path counts as moved, not as missing.
        return replace(report, excluded=min(excluded_file_counts.total(), report.missing))


def refresh_directories(
    context: LibraryContext,
    directories: Sequence[str],
    *,
    ray_address: str | None = None,
    stages: Stages = Stages.BOTH,
    extra_models: Sequence[Model] = (),
    excluded_file_counts: Counter[int] | None = None,
    retry_interrupted: bool = True,
) -> IndexReport:
    """Scan `directories` and ingest their pending files. The caller holds the library lock.

    Args:
        context: The open library.
        directories: Root directories, or directories that their scans reach.
        ray_address: The Ray cluster to embed on, or None to embed on this machine.
        stages: The indexing stages to run. Ray skips the first.
        extra_models: Models to embed with in addition to the active ones, during a switch. With
            any, provisional vectors are neither created nor replaced.
        excluded_file_counts: By photo id, the files that this run's exclusions have removed.
        retry_interrupted: Whether to retry files whose decoder timed out or was killed earlier.
    """
    store = context.store
    embed = _create_ray_embed_function(context, ray_address, extra_models) if ray_address else None
    scan_roots = get_scan_roots(store, directories)
    scanner = DirectoryScanner(store, load_scan_rules(store), roots.list_roots(store))
    with context.progress("Scanning", None, "files") as advance:
        for scan_root in scan_roots:
            scanner.scan_tree(scan_root, advance)

    lost_file_counts = scanner.lost_file_counts + (excluded_file_counts or Counter())
    tracker = ChangeTracker(store, scan_roots, lost_file_counts)
    has_second_stage = stages is not Stages.FIRST_ONLY and not extra_models
    earlier_provisional_ids = provisional.list_provisional_ids(store) if has_second_stage else {}
    embedded_count = 0

    def ingest_pending_files(student: Encoder | None) -> int:
        return _ingest_pending_files(
            context, scan_roots, retry_interrupted, extra_models, student, tracker, embed
        )

    pending_count = pending_files.count_pending_files(store, scan_roots, retry_interrupted)
    if pending_count:
        allows_student = stages is not Stages.SINGLE and not extra_models and not ray_address
        student = None
        if allows_student and pending_count >= MIN_TWO_STAGE_BACKLOG:
            student = context.registry.create_student_encoder()
        try:
            embedded_count = ingest_pending_files(student)
        except StudentUnavailableError as error:
            logger.warning(str(error))
            student = None
            embedded_count = ingest_pending_files(student)
        if student and has_second_stage:
            student = None  # Frees its weights.
            build_indexes(context, context.registry.get_active_models())
    if has_second_stage and scan_roots:
        refined_ids = run_second_stage(context, FileFilter(scan_roots), embed)
        # A photo that this run's first stage embedded has been counted already.
        for photo_ids in earlier_provisional_ids.values():
            embedded_count += len(np.intersect1d(photo_ids, refined_ids))

    offline_roots = _list_offline_roots(store, scan_roots)
    online_file_count = _count_files(store, scan_roots) - _count_files(store, offline_roots)
    updated_file_count = tracker.added_count + tracker.changed_count + tracker.moved_count
    return IndexReport(
        added=tracker.added_count,
        changed=tracker.changed_count,
        moved=tracker.moved_count,
        unchanged=max(0, online_file_count - updated_file_count),  # Stage 2 may skip new files.
        missing=tracker.missing_count,
        embedded=embedded_count,
        skipped=file_queries.list_skipped_paths(store, scan_roots),
        ignored=scanner.ignored_count,
        offline=offline_roots,
    )


def merge_reports(earlier: IndexReport, later: IndexReport) -> IndexReport:
    """Combine two consecutive runs. `later` must cover the directories of `earlier`."""
    return replace(
        later,
        added=earlier.added + later.added,
        changed=earlier.changed + later.changed,
        moved=earlier.moved + later.moved,
        unchanged=max(0, later.unchanged - earlier.added - earlier.changed - earlier.moved),
        missing=earlier.missing + later.missing,
        embedded=earlier.embedded + later.embedded,
        excluded=earlier.excluded + later.excluded,
    )


def _ingest_pending_files(
    context: LibraryContext,
    scan_roots: Sequence[str],
    retry_interrupted: bool,
    extra_models: Sequence[Model],
    student: Encoder | None,
    tracker: ChangeTracker,
    embed: EmbedFunction | None,
) -> int:
    """Ingest the pending files, with periodic index updates. Returns the embedded photo count.

    With a `student`, this is the first stage, and the new vectors are provisional.
    """
    from nearshot.indexer.ingest import Ingestor, ProvisionalPolicy
    from nearshot.indexer.pipeline import embed_files

    index_updater = PeriodicIndexUpdater(context)

    def on_commit(results: list[tuple[PendingFile, int | ReadFailure]]) -> None:
        tracker.commit_results(results)
        index_updater.update_if_due(ingestor.embedded_count)

    extra_encoders = {model.encoder_id: model.encoder for model in extra_models}
    encoders = context.registry.get_active_encoders() | extra_encoders
    title, policy = "Indexing", ProvisionalPolicy.KEEP
    if student:
        title, policy = "Indexing (stage 1)", ProvisionalPolicy.CREATE
        embed = create_student_embed_function(student)
    pending_count = pending_files.count_pending_files(context.store, scan_roots, retry_interrupted)
    files = pending_files.iter_pending_files(context.store, scan_roots, retry_interrupted)
    with context.progress(title, pending_count, "photos") as advance:
        ingestor = Ingestor(context.store, encoders, on_commit, advance, policy)
        ingestor.ingest_files(((file, file.path) for file in files), embed or embed_files)
    return ingestor.embedded_count


def _create_ray_embed_function(
    context: LibraryContext, ray_address: str, extra_models: Sequence[Model]
) -> EmbedFunction:
    from nearshot.indexer.ray_pipeline import create_embed_function

    models = [*context.registry.get_active_models(), *extra_models]
    checkpoints = {model.encoder_id: model.checkpoint for model in models}
    return create_embed_function(ray_address, checkpoints, context.registry.device)


def _list_offline_roots(store: Store, scan_roots: Sequence[str]) -> list[str]:
    """Return the outermost offline directories that are within `scan_roots`."""
    return [
        directory
        for directory in roots.select_outermost(roots.get_offline_directories(store))
        if any(is_within(directory, scan_root) for scan_root in scan_roots)
    ]


def _count_files(store: Store, directories: Sequence[str]) -> int:
    if not directories:  # An empty filter would match every file.
        return 0
    return file_queries.count_files(store, FileFilter(directories))
