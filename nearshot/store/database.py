"""Open a library directory, and provide its catalog connections, transactions and lock."""

import os
import sqlite3
import unicodedata
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from sqlalchemy import URL, Connection, Engine, create_engine, event
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import DisconnectionError

from nearshot import migrations, mounts
from nearshot.errors import NearshotError
from nearshot.progress import logger
from nearshot.store import read_only, recovery

CATALOG_FILENAME = "catalog.sqlite"

_BUSY_TIMEOUT_SECONDS = 120
_PAGE_SIZE_BYTES = 16384  # Fits ten 768-dimensional float16 vectors, with little padding.

_RESTORE_REMEDY = "Restore it from a backup, or start a new library."
_MESSAGES_BY_ERROR_CODE = {
    sqlite3.SQLITE_FULL: "The disk that contains {path} is full. Free some space and retry.",
    sqlite3.SQLITE_IOERR: "I/O error on {path}. Check that its disk is mounted and not full.",
    sqlite3.SQLITE_CANTOPEN: "Cannot open {path}. Check its permissions and its disk.",
    sqlite3.SQLITE_READONLY: "Cannot write to {path}. Check its permissions.",
    sqlite3.SQLITE_CORRUPT: "{path} is corrupt. " + _RESTORE_REMEDY,
    sqlite3.SQLITE_NOTADB: "{path} is not a SQLite database. " + _RESTORE_REMEDY,
    sqlite3.SQLITE_BUSY: "Another program has locked {path}. Close that program and retry.",
}


class LibraryBusyError(NearshotError):
    """Another run holds the library lock."""


class ReadOnlyError(NearshotError):
    """The operation writes to a library that is read-only."""


class Store:
    """An open library directory and its SQLite catalog. It is thread-safe.

    Opening a writable library creates, migrates or recovers the catalog as needed. Opening a
    read-only library changes none of its files.

    Raises:
        NearshotError: `directory` contains unrelated files, or the catalog cannot be opened.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.models_directory = directory / "models"
        self.cache_directory = directory / "cache"
        self._catalog_path = directory / CATALOG_FILENAME
        _initialize_directory(directory)
        self.is_read_only = not read_only.is_writable(self._catalog_path)
        self._exit_stack = ExitStack()
        try:
            if self.is_read_only:
                self._open_read_only()
            else:
                self._open_writable()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Close the pooled connections, and delete the temporary copy of the catalog, if any."""
        self._engine.dispose()
        self._exit_stack.close()

    def check_writable(self) -> None:
        """Raise `ReadOnlyError` if the library cannot be written."""
        if self.is_read_only:
            raise ReadOnlyError(
                f"The library at {self.directory} is read-only. "
                "To change it, mount it read-write or fix its permissions."
            )

    def open_connection(self) -> Connection:
        """Return an autocommit connection for reads. Each statement sees the latest commit."""
        return self._engine.connect()

    @contextmanager
    def open_transaction(self, *, save_backup: bool = False) -> Iterator[Connection]:
        """Run the block in a write transaction, which commits unless the block raises.

        The transaction takes SQLite's write lock when it begins, so it cannot deadlock.

        Args:
            save_backup: Rewrite the settings backup before the commit. Set it when the block
                changes root directories, exclusions, encoders, models or roles.

        Raises:
            ReadOnlyError: The library cannot be written.
        """
        self.check_writable()
        with self._engine.begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection
            if save_backup:
                recovery.save_backup(connection, self.directory)

    @contextmanager
    def acquire_lock(self, purpose: str, *, wait: bool = True) -> Iterator[None]:
        """Hold the library lock, which serializes scans, embedding runs and index updates.

        The lock works across processes and is not reentrant.

        Args:
            purpose: Completes "Another run is ..." in the messages of competing runs.
            wait: Whether to block while another run holds the lock.

        Raises:
            LibraryBusyError: `wait` is false and another run holds the lock.
            ReadOnlyError: The library cannot be written.
        """
        from filelock import FileLock, Timeout

        self.check_writable()
        lock = FileLock(self.directory / "lock")
        holder_path = self.directory / "lock-holder"
        holder_path.touch()
        try:
            lock.acquire(timeout=0)
        except Timeout:
            holder_purpose = holder_path.read_text("utf-8") or "busy"
            if not wait:
                raise LibraryBusyError(f"Another run is {holder_purpose}.") from None
            logger.info("Waiting for another run, which is %s.", holder_purpose)
            lock.acquire()
        try:
            holder_path.write_text(f"{purpose} (process {os.getpid()})", "utf-8")
            self._set_journal_mode()
            yield
        finally:
            lock.release()

    def vacuum(self) -> None:
        """Rewrite the catalog and truncate its log, since deleted rows stay readable in both.

        SQLite's `secure_delete` would be faster, but it misses the copies that page splits leave.

        Raises:
            NearshotError: The disk is full, or an open reader prevents the truncation.
        """
        with self.open_connection() as connection:
            connection.exec_driver_sql("VACUUM")
            is_blocked = connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar()
        if is_blocked:
            raise self._create_error(sqlite3.SQLITE_BUSY)

    def check_integrity(self) -> bool:
        """Return whether the catalog passes SQLite's `foreign_key_check` and `quick_check`."""
        with self.open_connection() as connection:
            if connection.exec_driver_sql("PRAGMA foreign_key_check").first():
                return False
            return connection.exec_driver_sql("PRAGMA quick_check").scalar() == "ok"

    def _open_writable(self) -> None:
        self._engine = self._create_engine(self._catalog_path)
        if not self._has_tables() and recovery.has_library_files(self.directory):
            self._recreate_lost_catalog()
        was_migrated = self._apply_migrations()
        if was_migrated:
            self._set_journal_mode()
        if (self.directory / recovery.LOST_CATALOG_MARKER_FILENAME).exists():
            with self.open_transaction() as connection:
                recovery.restore_backup(connection, self.directory)
        elif was_migrated:  # A library from an earlier release has no settings backup yet.
            with self.open_transaction() as connection:
                if connection.exec_driver_sql("SELECT count(*) FROM models").scalar():
                    recovery.save_backup(connection, self.directory)

    def _recreate_lost_catalog(self) -> None:
        from filelock import FileLock

        self._engine.dispose()
        with FileLock(self.directory / "recovery-lock"):
            if self._has_tables():  # Another process recreated it first.
                return
            self._engine.dispose()
            recovery.prepare_rebuild(self._catalog_path)
            self._apply_migrations()
            self._set_journal_mode()
        logger.warning(recovery.describe_lost_catalog(self.directory))

    def _open_read_only(self) -> None:
        self._engine = self._create_engine(self._catalog_path, is_read_only=True)
        if not read_only.needs_recovery(self._catalog_path, _BUSY_TIMEOUT_SECONDS):
            if not self._has_tables():
                raise ReadOnlyError(
                    f"{self._catalog_path} is missing or empty, and the library is read-only. "
                    "Restore it from a backup, or make the library writable and run "
                    "`nearshot index`."
                )
            with self.open_connection() as connection:
                if migrations.get_revision(connection) == migrations.HEAD_REVISION:
                    return
        self._open_temporary_copy()

    def _open_temporary_copy(self) -> None:
        """Apply the log and the migrations to a private copy, which `close` deletes."""
        import tempfile

        self._engine.dispose()
        directory = tempfile.TemporaryDirectory(prefix="nearshot-", ignore_cleanup_errors=True)
        copy_path = Path(self._exit_stack.enter_context(directory), CATALOG_FILENAME)
        read_only.copy_catalog(self._catalog_path, copy_path, _BUSY_TIMEOUT_SECONDS)
        self._engine = self._create_engine(copy_path)
        self._apply_migrations()
        logger.info(
            f"Reading a temporary copy of {self._catalog_path}, which is read-only and needs a "
            "migration or log recovery. To avoid the copy, run `nearshot status` once with write "
            "access."
        )

    def _create_engine(self, catalog_path: Path, *, is_read_only: bool = False) -> Engine:
        def reconnect_if_stale(connection: read_only.ReadOnlyConnection, *_: object) -> None:
            if read_only.is_stale(connection, catalog_path):
                raise DisconnectionError

        url = URL.create("sqlite", database=str(catalog_path))
        if is_read_only:
            creator = partial(read_only.open_catalog, catalog_path, _BUSY_TIMEOUT_SECONDS)
            engine = create_engine(url, creator=creator, max_overflow=-1)
            event.listen(engine, "checkout", reconnect_if_stale)
        else:
            # With no isolation level, the driver autocommits and `open_transaction` issues BEGIN.
            connect_args = {"timeout": _BUSY_TIMEOUT_SECONDS, "isolation_level": None}
            engine = create_engine(url, connect_args=connect_args, max_overflow=-1)
        event.listen(engine, "connect", _configure_connection)
        event.listen(engine, "handle_error", self._translate_error)
        return engine

    def _apply_migrations(self) -> bool:
        """Return whether any migration ran."""
        with self.open_connection() as connection:
            return migrations.upgrade_catalog(connection, self.directory)

    def _has_tables(self) -> bool:
        if not self._catalog_path.exists() or self._catalog_path.stat().st_size == 0:
            return False
        with self.open_connection() as connection:
            first_row = connection.exec_driver_sql("SELECT 1 FROM sqlite_master LIMIT 1").first()
        return first_row is not None

    def _set_journal_mode(self) -> None:
        """Use WAL, which lets reads run during a write, unless its shared memory may be unsafe."""
        journal_mode = "wal" if mounts.is_local(self.directory) else "delete"
        # Leaving WAL mode fails while another connection is open. The next run retries.
        with self.open_connection() as connection, suppress(NearshotError):
            connection.exec_driver_sql(f"PRAGMA journal_mode = {journal_mode}")

    def _translate_error(self, context: ExceptionContext) -> None:
        """Replace a SQLite error that the user can fix with a `NearshotError`."""
        extended_code = getattr(context.original_exception, "sqlite_errorcode", 0)
        primary_code = extended_code & 0xFF
        if primary_code in _MESSAGES_BY_ERROR_CODE:
            raise self._create_error(primary_code)

    def _create_error(self, error_code: int) -> NearshotError:
        return NearshotError(_MESSAGES_BY_ERROR_CODE[error_code].format(path=self._catalog_path))


def _initialize_directory(directory: Path) -> None:
    """Create a new library's directory with owner-only access. Refuse one with unrelated files."""
    if (directory / CATALOG_FILENAME).exists() or recovery.has_library_files(directory):
        return
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    names = {path.name for path in directory.iterdir() if not path.name.startswith(".")}
    unrelated_names = names - {"lost+found", f"{CATALOG_FILENAME}-wal", f"{CATALOG_FILENAME}-shm"}
    # A concurrent process may have created the catalog since the check above.
    if unrelated_names and CATALOG_FILENAME not in names:
        raise NearshotError(
            f"Cannot create a library in {directory}, because it contains unrelated files. "
            "Use a new or empty directory."
        )
    directory.chmod(0o700)


def _configure_connection(connection: sqlite3.Connection, _pool_entry: object) -> None:
    connection.execute(f"PRAGMA page_size = {_PAGE_SIZE_BYTES}")
    connection.execute("PRAGMA foreign_keys = ON")
    connection.create_function("fold_text", 1, _fold_text, deterministic=True)


def _fold_text(text: str | None) -> str | None:
    """Normalize `text` for caseless matching. SQLite's `lower` and `LIKE` handle only ASCII."""
    if text is None:
        return None
    folded = unicodedata.normalize("NFKC", text).casefold()
    return " ".join(unicodedata.normalize("NFKC", folded).split())
