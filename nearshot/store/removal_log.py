"""The format of `removed.jsonl`, the write-ahead log of duplicate removal: one line per file."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from nearshot.atomic_writes import sync_directory, write_atomically
from nearshot.paths import is_within
from nearshot.store.database import Store
from nearshot.store.photos import get_ids_by_digest

TRASH = "trash"
"""The value of `RemovalLogEntry.destination` for the system trash."""

_LOG_FILENAME = "removed.jsonl"
_RUN_ID_TIME_FORMAT = "%Y%m%d-%H%M%S"
_MAX_GAP_WITHIN_RUN = timedelta(seconds=60)  # Splits entries that have no run id into runs.


@dataclass(frozen=True)
class MarkTransfer:
    """One mark of a removed photo: a text mark has `text`, and a pair mark `other_digest`."""

    value: bool
    """`is_right` of a text mark, or `is_same` of a pair mark."""
    is_added_to_keeper: bool
    """False if the keeper already had its own mark."""
    is_deleted: bool
    """Whether the removed photo lost the mark. It retains the mark while it has another file."""
    text: str | None = None
    other_digest: str | None = None


@dataclass(frozen=True)
class RemovalLogEntry:
    """One file's move. It is written before the move, so the file may still be at `path`.

    Entries of earlier releases have only the first five fields. Digests are hexadecimal SHA-256.
    """

    timestamp: str
    """The time of the move in ISO 8601 format."""
    path: str
    destination: str
    """The file's new path, or `TRASH`."""
    kind: str | None = None
    """The kind of duplicate."""
    keeper_path: str | None = None
    run_id: str = ""
    digest: str | None = None
    size: int | None = None
    atime_ns: int | None = None
    mtime_ns: int | None = None
    mode: int | None = None
    xattrs: dict[str, str] = field(default_factory=dict)
    """Extended attributes, with values in base64."""
    mount_point: str | None = None
    """The mount point of the drive that contained `path`."""
    destination_directory: str | None = None
    """The `--move-to` directory, or the freedesktop.org trash directory."""
    sidecar_of: str | None = None
    """For a sidecar file, the path of the photo that it was moved with."""
    keeper_digest: str | None = None
    marks: tuple[MarkTransfer, ...] = ()
    is_restored: bool = False
    is_missing: bool = False
    """Whether the last restore found the file neither at `destination` nor at `path`."""


def get_log_path(store: Store) -> Path:
    """Return the path of the library's removal log, which may not exist."""
    return store.directory / _LOG_FILENAME


@contextmanager
def acquire_log_lock(store: Store) -> Iterator[None]:
    """Exclude other writers of the log. Never acquire the library lock while holding this one."""
    from filelock import FileLock

    with FileLock(store.directory / "removal-lock"):
        yield


def generate_run_id() -> str:
    """Return a new run id: the local time and a random suffix."""
    return f"{datetime.now().strftime(_RUN_ID_TIME_FORMAT)}-{os.urandom(2).hex()}"


def read_entries(store: Store) -> list[RemovalLogEntry]:
    """Return the entries, oldest first, each with a run id. Invalid lines are skipped."""
    try:
        lines = get_log_path(store).read_bytes().splitlines()
    except FileNotFoundError:
        return []
    entries = []
    previous_entry = None  # The preceding entry, if its run id was derived here.
    for line in lines:
        entry = _parse_line(line)
        if entry is None:
            continue
        if entry.run_id:
            previous_entry = None
        else:
            entry = replace(entry, run_id=_derive_run_id(entry, previous_entry))
            previous_entry = entry
        entries.append(entry)
    return entries


def append_entry(store: Store, entry: RemovalLogEntry) -> int:
    """Append `entry` and fsync it. The caller holds the log lock.

    Returns:
        The previous size of the log in bytes, for `truncate_log`.
    """
    with open(get_log_path(store), "a+b") as file:
        previous_size = file.seek(0, os.SEEK_END)
        file.seek(max(0, previous_size - 1))
        has_torn_line = file.read(1) not in (b"", b"\n")
        if has_torn_line:
            file.write(b"\n")
        file.write(_format_line(entry))
        file.flush()
        os.fsync(file.fileno())
    if previous_size == 0:
        sync_directory(store.directory)
    return previous_size


def truncate_log(store: Store, size: int) -> None:
    """Drop the entries after byte offset `size`. The caller holds the log lock."""
    with open(get_log_path(store), "r+b") as file:
        file.truncate(size)
        os.fsync(file.fileno())


def replace_entries(store: Store, entries: Iterable[RemovalLogEntry]) -> None:
    """Atomically replace the whole log with `entries`. The caller holds the log lock."""
    with write_atomically(get_log_path(store)) as file:
        file.writelines(map(_format_line, entries))


def redact_directory(store: Store, directory: str) -> int:
    """Atomically remove every reference to `directory` and its photos from the log.

    Entries of files that were moved from or into it are dropped, so they cannot be restored.
    Call it after the directory's photos were deleted from the catalog: digests that the catalog
    no longer has are removed from the remaining entries.

    Returns:
        The number of dropped entries that were neither restored nor missing.
    """
    if not get_log_path(store).exists():
        return 0
    with acquire_log_lock(store):
        remaining_entries = []
        unrestored_count = 0
        for entry in read_entries(store):
            if is_within(entry.path, directory) or is_within(entry.destination, directory):
                if not entry.is_restored and not entry.is_missing:
                    unrestored_count += 1
                continue
            remaining_entries.append(_redact_entry(store, entry, directory))
        replace_entries(store, remaining_entries)
    return unrestored_count


def _redact_entry(store: Store, entry: RemovalLogEntry, directory: str) -> RemovalLogEntry:
    def redact_path(path: str | None) -> str | None:
        return None if path is None or is_within(path, directory) else path

    def is_forgotten(digest: str | None) -> bool:
        return digest is not None and not get_ids_by_digest(store, [bytes.fromhex(digest)])

    return replace(
        entry,
        keeper_path=redact_path(entry.keeper_path),
        mount_point=redact_path(entry.mount_point),
        destination_directory=redact_path(entry.destination_directory),
        keeper_digest=None if is_forgotten(entry.keeper_digest) else entry.keeper_digest,
        marks=tuple(mark for mark in entry.marks if not is_forgotten(mark.other_digest)),
    )


def _parse_line(line: bytes) -> RemovalLogEntry | None:
    """Return None for a line that is not a valid entry, such as one torn by a crash."""
    try:
        record = json.loads(line)
        entry = RemovalLogEntry(
            timestamp=record["time"],
            path=record["path"],
            destination=record["to"],
            kind=record.get("kind"),
            keeper_path=record.get("kept"),
            run_id=record.get("run_id", ""),
            digest=record.get("digest"),
            size=record.get("size"),
            atime_ns=record.get("atime_ns"),
            mtime_ns=record.get("mtime_ns"),
            mode=record.get("mode"),
            xattrs=record.get("xattrs", {}),
            mount_point=record.get("mount_point"),
            destination_directory=record.get("directory"),
            sidecar_of=record.get("sidecar_of"),
            keeper_digest=record.get("keeper_digest"),
            marks=tuple(_parse_mark(mark) for mark in record.get("marks", ())),
            is_restored=record.get("restored", False),
            is_missing=record.get("missing", False),
        )
        datetime.fromisoformat(entry.timestamp)  # Raises if the timestamp is invalid.
        has_valid_destination = entry.destination == TRASH or os.path.isabs(entry.destination)
        return entry if os.path.isabs(entry.path) and has_valid_destination else None
    except KeyError, TypeError, ValueError:
        return None


def _format_line(entry: RemovalLogEntry) -> bytes:
    record: dict[str, Any] = {
        "time": entry.timestamp,
        "path": entry.path,
        "to": entry.destination,
        "kind": entry.kind,
        "kept": entry.keeper_path,
    }
    optional_values = {  # Each is omitted if it has its default value.
        "run_id": entry.run_id or None,
        "digest": entry.digest,
        "size": entry.size,
        "atime_ns": entry.atime_ns,
        "mtime_ns": entry.mtime_ns,
        "mode": entry.mode,
        "xattrs": entry.xattrs or None,
        "mount_point": entry.mount_point,
        "directory": entry.destination_directory,
        "sidecar_of": entry.sidecar_of,
        "keeper_digest": entry.keeper_digest,
        "marks": [_format_mark(mark) for mark in entry.marks] or None,
        "restored": entry.is_restored or None,
        "missing": entry.is_missing or None,
    }
    record |= {key: value for key, value in optional_values.items() if value is not None}
    # ASCII escapes also round-trip the surrogates of file names that are not UTF-8.
    return json.dumps(record).encode("ascii") + b"\n"


def _parse_mark(record: dict[str, Any]) -> MarkTransfer:
    return MarkTransfer(
        value=record["value"],
        is_added_to_keeper=record["added_to_keeper"],
        is_deleted=record["deleted"],
        text=record.get("text"),
        other_digest=record.get("other_digest"),
    )


def _format_mark(mark: MarkTransfer) -> dict[str, Any]:
    return {
        "value": mark.value,
        "added_to_keeper": mark.is_added_to_keeper,
        "deleted": mark.is_deleted,
        "text": mark.text,
        "other_digest": mark.other_digest,
    }


def _derive_run_id(entry: RemovalLogEntry, previous_entry: RemovalLogEntry | None) -> str:
    """Return a run id for an entry of an earlier release, which recorded none."""
    moved_at = datetime.fromisoformat(entry.timestamp)
    if previous_entry is not None:
        previous_moved_at = datetime.fromisoformat(previous_entry.timestamp)
        gap = abs(moved_at.astimezone() - previous_moved_at.astimezone())
        has_same_method = (previous_entry.destination == TRASH) == (entry.destination == TRASH)
        if has_same_method and gap <= _MAX_GAP_WITHIN_RUN:
            return previous_entry.run_id
    return moved_at.strftime(_RUN_ID_TIME_FORMAT)
