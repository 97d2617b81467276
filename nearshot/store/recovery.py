"""Recover from a lost catalog, using a small backup of the rows that indexing cannot recompute."""

import json
import shutil
from datetime import datetime
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, insert, select, text

from nearshot.atomic_writes import write_atomically
from nearshot.progress import logger
from nearshot.store import reports, schema

BACKUP_FILENAME = "catalog-settings.json"
"""A JSON object with each backed-up table's rows, keyed by SQL table and column names."""

LOST_CATALOG_MARKER_FILENAME = "catalog-lost"
"""Exists from the detection of a lost catalog until the next complete `index` run."""

_BACKUP_FORMAT_VERSION = 1
_BACKUP_TABLES = (
    schema.root_directories,
    schema.exclusions,
    schema.encoders,
    schema.models,
    schema.roles,
)

# Only nearshot creates these. A bare `cache` or `models` directory may belong to anything.
_LIBRARY_FILE_PATTERNS = (
    BACKUP_FILENAME,
    LOST_CATALOG_MARKER_FILENAME,
    "lock-holder",
    "removed.jsonl",
    "cache/encoder.json",
    "cache/thumbnails/??/" + "[0-9a-f]" * 30 + ".jpg",
    "models/" + "[0-9a-f]" * 32,
)


def describe_lost_catalog(library_directory: Path) -> str:
    """Return the warning that a library's catalog was lost, with the remedy."""
    return (
        f"The catalog in {library_directory} was missing or empty, and has been recreated without "
        "its photos, marks and training examples. Restore catalog.sqlite from a backup, or run "
        "`nearshot index`."
    )


def has_library_files(directory: Path) -> bool:
    """Return whether `directory` contains files of a library that has been used."""
    return any(any(directory.glob(pattern)) for pattern in _LIBRARY_FILE_PATTERNS)


def prepare_rebuild(catalog_path: Path) -> None:
    """Record the loss of the catalog, and delete the files that are only valid with it."""
    library_directory = catalog_path.parent
    (library_directory / LOST_CATALOG_MARKER_FILENAME).touch()
    # A running process may still map the old `-shm` file, so the new catalog must not share it.
    for suffix in ("-wal", "-shm", "-journal"):
        Path(f"{catalog_path}{suffix}").unlink(missing_ok=True)
    shutil.rmtree(library_directory / "cache" / "index", ignore_errors=True)


def save_backup(connection: Connection, library_directory: Path) -> None:
    """Atomically replace the backup. `connection` must be in a write transaction."""
    backup: dict[str, Any] = {"format": _BACKUP_FORMAT_VERSION}
    for table in _BACKUP_TABLES:
        rows = connection.execute(select(table)).mappings()
        backup[table.name] = [{column.name: row[column] for column in table.c} for row in rows]
    with write_atomically(library_directory / BACKUP_FILENAME) as file:
        file.write(json.dumps(backup, indent=1, default=datetime.isoformat).encode("ascii"))


def restore_backup(connection: Connection, library_directory: Path) -> None:
    """Fill a recreated catalog from the backup. It is idempotent."""
    if connection.scalar(text("SELECT count(*) FROM sqlite_sequence WHERE name = 'photos'")):
        return
    # Training reports refer to photos by id, so `forget` relies on those ids never being reused.
    last_photo_id = 0
    for report_path in reports.list_reports(library_directory / "models"):
        last_photo_id = max([last_photo_id, *reports.read_photo_ids(report_path)])
    connection.execute(
        text("INSERT INTO sqlite_sequence VALUES ('photos', :last_id)"), {"last_id": last_photo_id}
    )
    backup = _read_backup(library_directory / BACKUP_FILENAME)
    for table in _BACKUP_TABLES:
        for row in backup.get(table.name) or ():
            values = {column: row[column.name] for column in table.c if column.name in row}
            connection.execute(insert(table).values(values).prefix_with("OR IGNORE"))


def _read_backup(path: Path) -> dict[str, Any]:
    """Return the parsed backup, or warn and return an empty one if it is missing or invalid."""
    try:
        backup: dict[str, Any] = json.loads(path.read_bytes())
        if backup["format"] != _BACKUP_FORMAT_VERSION:
            raise ValueError(f"unsupported format {backup['format']!r}")
        for model_row in backup["models"]:
            model_row["created"] = datetime.fromisoformat(model_row["created"])
    except FileNotFoundError, ValueError, KeyError, TypeError:
        logger.warning(
            f"{path} is missing or invalid, so directories and exclusions are not restored. "
            "Add them again: `nearshot index DIRECTORY --exclude PATTERN`."
        )
        return {}
    return backup
