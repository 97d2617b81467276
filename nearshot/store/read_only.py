"""Connections to a catalog that this process cannot write.

SQLite opens a WAL database read-only only if its `-wal` and `-shm` files exist. Without a log, the
main file is complete and is opened as immutable. Any other catalog is read from a temporary copy.
"""

import os
import shutil
import sqlite3
import sys
from contextlib import closing, suppress
from pathlib import Path

_LOG_SUFFIXES = ("-wal", "-journal")
_WRITE_ACCESS_ERRORS = (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_IOERR)

type _FileSignatures = tuple[tuple[int, int, int] | None, ...]
"""The inode, size and mtime of the catalog and of each auxiliary file, or None if it is absent."""


class ReadOnlyConnection(sqlite3.Connection):
    """A read-only connection that can detect when SQLite's `immutable` assumption has failed."""

    immutable_signatures: _FileSignatures | None = None
    """The files' signatures when it was opened, or None if it was not opened as immutable."""


class RecoveryNeededError(sqlite3.OperationalError):
    """The catalog has a log that SQLite cannot apply without write access."""

    sqlite_errorcode = sqlite3.SQLITE_CANTOPEN


def is_writable(catalog_path: Path) -> bool:
    """Return whether this process may write `catalog_path` and create files beside it."""
    if sys.platform == "win32":  # os.access ignores ACLs and read-only volumes there.
        try:
            os.close(os.open(catalog_path, os.O_RDWR))
        except PermissionError:
            return False
        except FileNotFoundError:
            pass
        return True
    # Closing a descriptor of the catalog would release the POSIX locks of other connections.
    is_protected = catalog_path.exists() and not os.access(catalog_path, os.W_OK)
    return not is_protected and os.access(catalog_path.parent, os.W_OK)


def open_catalog(catalog_path: Path, timeout_seconds: float) -> ReadOnlyConnection:
    """Open `catalog_path` for reading without creating a file.

    Raises:
        RecoveryNeededError: The catalog can only be read through `copy_catalog`.
    """
    signatures = _get_file_signatures(catalog_path)
    log_paths = [Path(f"{catalog_path}{suffix}") for suffix in _LOG_SUFFIXES]
    # In a writable directory, SQLite would create log files with the catalog's read-only mode.
    if any(path.exists() for path in log_paths) or not os.access(catalog_path.parent, os.W_OK):
        connection = _open_uri(catalog_path, "mode=ro", timeout_seconds)
        try:
            connection.execute("PRAGMA schema_version").fetchall()
        except sqlite3.Error as error:
            connection.close()
            if error.sqlite_errorcode & 0xFF not in _WRITE_ACCESS_ERRORS:
                raise
        else:
            return connection
        if any(path.exists() and path.stat().st_size for path in log_paths):
            raise RecoveryNeededError(f"{catalog_path} has a log that needs recovery")
    connection = _open_uri(catalog_path, "mode=ro&immutable=1", timeout_seconds)
    connection.immutable_signatures = signatures
    return connection


def is_stale(connection: ReadOnlyConnection, catalog_path: Path) -> bool:
    """Return whether `connection` is immutable and a writer has since touched `catalog_path`."""
    return connection.immutable_signatures not in (None, _get_file_signatures(catalog_path))


def needs_recovery(catalog_path: Path, timeout_seconds: float) -> bool:
    """Return whether `open_catalog` raises `RecoveryNeededError`."""
    try:
        open_catalog(catalog_path, timeout_seconds).close()
    except sqlite3.Error as error:  # The first query reports any other error.
        return isinstance(error, RecoveryNeededError)
    return False


def copy_catalog(catalog_path: Path, copy_path: Path, timeout_seconds: float) -> None:
    """Copy `catalog_path` to `copy_path`, including the transactions in its log."""
    with suppress(sqlite3.Error):
        source = open_catalog(catalog_path, timeout_seconds)
        with closing(source), closing(sqlite3.connect(copy_path)) as copy:
            source.backup(copy)
        return
    # No writer is active, or the `-shm` file would exist. Opening the copy applies the log.
    shutil.copyfile(catalog_path, copy_path)
    for suffix in _LOG_SUFFIXES:
        with suppress(FileNotFoundError):
            shutil.copyfile(f"{catalog_path}{suffix}", f"{copy_path}{suffix}")


def _open_uri(catalog_path: Path, parameters: str, timeout_seconds: float) -> ReadOnlyConnection:
    uri = catalog_path.as_uri()
    if not uri.startswith("file:///"):  # SQLite takes a UNC host as part of the path.
        uri = uri.replace("file://", "file:////", 1)
    return sqlite3.connect(
        f"{uri}?{parameters}",
        timeout=timeout_seconds,
        isolation_level=None,
        check_same_thread=False,
        factory=ReadOnlyConnection,
        uri=True,
    )


def _get_file_signatures(catalog_path: Path) -> _FileSignatures:
    signatures: list[tuple[int, int, int] | None] = []
    for suffix in ("", "-shm", *_LOG_SUFFIXES):
        try:
            stat = os.stat(f"{catalog_path}{suffix}")
            signatures.append((stat.st_ino, stat.st_size, stat.st_mtime_ns))
        except OSError:
            signatures.append(None)
    return tuple(signatures)
