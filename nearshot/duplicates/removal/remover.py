"""Execute a removal plan: check each file again, write its log entry, and then move it."""

import os
import stat
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from itertools import count
from pathlib import Path

from nearshot.duplicates.removal import file_moves, rules, trash
from nearshot.duplicates.removal.preflight import PreflightChecker, describe_failure
from nearshot.duplicates.removal.restore import FileRestorer, RestoreError
from nearshot.duplicates.removal.results import MovedFile, Outcome, Plan, Removal, SkippedFile
from nearshot.errors import NearshotError, UsageError
from nearshot.paths import is_within
from nearshot.progress import Progress, ignore_progress, logger
from nearshot.store import mark_transfers, removal_log
from nearshot.store.database import Store
from nearshot.store.files import delete_files
from nearshot.store.photos import get_photos_by_id
from nearshot.store.removal_log import TRASH, RemovalLogEntry
from nearshot.store.roots import list_roots

SIDECAR_KIND = "sidecar"


class _RemovalRefusedError(Exception):
    """One file must be skipped. The message is the `SkippedFile.reason`."""


def execute_plan(
    store: Store, plan: Plan, move_to: Path | None = None, progress: Progress = ignore_progress
) -> Outcome:
    """Move the files of `plan` to the system trash, or below the directory `move_to`.

    Raises:
        UsageError: `move_to` is a file, or files moved there would be indexed again.
        NearshotError: A file had to be moved back, and that failed.
    """
    store.check_writable()
    if move_to is not None:
        _validate_destination(store, move_to)
    moved_files, skipped_files = [], []
    # Without the lock, two runs could each remove the other's keeper.
    with (
        removal_log.acquire_log_lock(store),
        progress("Removing", len(plan.removals), "files") as advance,
    ):
        remover = _FileRemover(store, plan, move_to)
        for removal in plan.removals:
            try:
                moved_files.append(remover.remove_file(removal))
            except _RemovalRefusedError as error:
                skipped_files.append(SkippedFile(removal.file, str(error)))
            except KeyboardInterrupt, OSError:
                if moved_files:
                    logger.info("To undo the moves so far: nearshot restore %s", remover.run_id)
                raise
            advance(1)
    return Outcome(
        moved=tuple(moved_files),
        held=tuple(skipped_files),
        log=removal_log.get_log_path(store),
        run_id=remover.run_id if moved_files else None,
    )


def _validate_destination(store: Store, move_to: Path) -> None:
    if move_to.exists() and not move_to.is_dir():
        raise UsageError(f"The destination {move_to} is a file. Specify a directory.")
    roots = list_roots(store)
    # A moved file's path starts with the name of its root directory, which may lead back into it.
    targets = [move_to, *(move_to / Path(root).name for root in roots)]
    real_targets = [os.path.realpath(target) for target in targets]
    for directory in (*roots, str(store.directory)):
        real_directory = os.path.realpath(directory)
        if any(is_within(target, real_directory) for target in real_targets):
            raise UsageError(
                f"Files moved to {move_to} would be inside {directory}, which nearshot uses. "
                "Specify another destination directory."
            )


class _FileRemover:
    """One removal run. The caller holds the log's lock."""

    def __init__(self, store: Store, plan: Plan, move_to: Path | None) -> None:
        self.run_id = removal_log.generate_run_id()
        self._store = store
        self._move_to = move_to
        self._roots = list_roots(store)
        photo_ids: set[int] = set()
        for removal in plan.removals:
            photo_ids.update(member.photo_id for member in (removal.file, *removal.required_files))
        self._photos_by_id = get_photos_by_id(store, photo_ids)
        self._checker = PreflightChecker(store, self._photos_by_id)

    def remove_file(self, removal: Removal) -> MovedFile:
        """Move a photo and its sidecars, or raise `_RemovalRefusedError` and move none of them."""
        reason = self._checker.check_removal(removal)
        if reason:
            raise _RemovalRefusedError(reason)
        try:
            entries = self._prepare_entries(removal)
        except OSError as error:
            raise _RemovalRefusedError(f"it cannot be moved: {describe_failure(error)}") from error
        photo_entry = entries[0]

        log_offsets = [removal_log.append_entry(self._store, entry) for entry in entries]
        mark_transfers.add_keeper_marks(self._store, photo_entry)
        moved_entries = []
        try:
            for entry in entries:
                _move_logged_file(entry)
                moved_entries.append(entry)
            _verify_required_files(removal)
        except _RemovalRefusedError:
            self._roll_back_moves(moved_entries)
            mark_transfers.revert_transfers(self._store, [photo_entry])
            removal_log.truncate_log(self._store, log_offsets[0])
            raise

        mark_transfers.delete_source_marks(self._store, photo_entry)
        delete_files(self._store, [photo_entry.path])
        target = None if photo_entry.destination == TRASH else Path(photo_entry.destination)
        return MovedFile(removal.file.path, target, removal.file.size, removal.sidecars)

    def _prepare_entries(self, removal: Removal) -> list[RemovalLogEntry]:
        """Return the log entries of the photo, then of its sidecars. Creates a missing trash."""
        photo_path = removal.file.path
        paths = [photo_path, *removal.sidecars]
        if self._move_to is None:
            directory = trash.prepare_trash_directory(photo_path)
            destinations = [TRASH] * len(paths)
        else:
            directory = self._move_to
            preferred_targets = [directory / self._get_relative_path(path) for path in paths]
            destinations = [str(target) for target in _choose_unused_targets(preferred_targets)]

        entries = []
        for path, destination in zip(paths, destinations, strict=True):
            file_stat = path.stat()
            entry = RemovalLogEntry(
                timestamp=datetime.now().astimezone().isoformat(timespec="seconds"),
                path=str(path),
                destination=destination,
                keeper_path=str(removal.keeper.path),
                run_id=self.run_id,
                size=file_stat.st_size,
                atime_ns=file_stat.st_atime_ns,
                mtime_ns=file_stat.st_mtime_ns,
                mode=stat.S_IMODE(file_stat.st_mode),
                xattrs=file_moves.read_xattrs(path),
                mount_point=str(file_moves.find_mount_point(path.parent)),
                destination_directory=None if directory is None else str(directory),
            )
            if path == photo_path:
                entry = self._add_photo_fields(entry, removal)
            else:
                digest = file_moves.compute_hex_digest(path)
                entry = replace(entry, kind=SIDECAR_KIND, digest=digest, sidecar_of=str(photo_path))
            entries.append(entry)
        return entries

    def _add_photo_fields(self, entry: RemovalLogEntry, removal: Removal) -> RemovalLogEntry:
        photo = self._photos_by_id[removal.file.photo_id]
        keeper = self._photos_by_id[removal.keeper.photo_id]
        marks = mark_transfers.plan_transfers(self._store, photo.id, keeper.id)
        return replace(
            entry,
            kind=removal.file.kind,
            digest=photo.digest.hex(),
            keeper_digest=keeper.digest.hex() if marks else None,
            marks=marks,
        )

    def _get_relative_path(self, path: Path) -> Path:
        """Return `path` relative to the parent of its root directory."""
        for root in self._roots:
            if is_within(str(path), root):
                return path.relative_to(Path(root).parent)
        return path.relative_to(path.anchor)

    def _roll_back_moves(self, entries: Sequence[RemovalLogEntry]) -> None:
        restorer = FileRestorer(self._store)
        for entry in entries:
            try:
                restorer.restore_file(entry)
            except RestoreError as error:
                raise NearshotError(
                    f"The removal stopped, because {entry.path} must stay but was already moved: "
                    f"{error}. Undo the removal with `nearshot restore {self.run_id}`."
                ) from error


def _move_logged_file(entry: RemovalLogEntry) -> None:
    try:
        if entry.destination == TRASH:
            directory = entry.destination_directory
            trash.move_to_trash(Path(entry.path), None if directory is None else Path(directory))
        else:
            file_moves.move_file(Path(entry.path), Path(entry.destination))
    except OSError as error:
        subject = "it" if entry.sidecar_of is None else "its sidecar"
        reason = f"{subject} cannot be moved: {describe_failure(error)}"
        raise _RemovalRefusedError(reason) from error


def _verify_required_files(removal: Removal) -> None:
    """Detect a keeper that vanished with the file, such as a link that a mount shows as a file."""
    for member in removal.required_files:
        try:
            with open(member.path, "rb") as file:  # stat() could be answered from a cache.
                file.read(1)
        except OSError as error:
            is_alias = member.photo_id == removal.file.photo_id
            reason = rules.SAME_FILE if is_alias else rules.KEEPER_UNAVAILABLE
            raise _RemovalRefusedError(reason) from error


def _choose_unused_targets(preferred_targets: Sequence[Path]) -> list[Path]:
    """Return targets for a photo and its sidecars, all with the same number if any is in use."""
    photo_stem = preferred_targets[0].stem
    targets = list(preferred_targets)
    for number in count(2):
        if not any(os.path.lexists(target) for target in targets):
            break
        targets = []
        for path in preferred_targets:
            prefix = photo_stem if path.name.startswith(photo_stem) else path.stem
            targets.append(path.with_name(f"{prefix} ({number}){path.name.removeprefix(prefix)}"))
    return targets
