"""Creating, opening and migrating a library directory and its catalog."""

import os
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from nearshot import Library, NearshotError, migrations, mounts
from nearshot.store import schema

EXIT_DURING_MIGRATION_PROGRAM = """
import os, sys
from alembic import op
from nearshot import Library
op.create_index = lambda *arguments, **options: os._exit(9)
Library(sys.argv[1])
"""


def test_migrations_produce_the_declared_schema(library):
    with library.store.open_connection() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []
    assert ScriptDirectory(migrations.__path__[0]).get_current_head() == migrations.HEAD_REVISION


def test_library_from_newer_release_is_refused_and_unchanged(library):
    library.close()
    catalog_path = library.path / "catalog.sqlite"
    with closing(sqlite3.connect(catalog_path)) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    original_content = catalog_path.read_bytes()
    with pytest.raises(NearshotError, match="newer nearshot"):
        Library(library.path)
    assert catalog_path.read_bytes() == original_content


def test_interrupted_migration_runs_again(tmp_path):
    library_path = tmp_path / "library"
    process = subprocess.run([sys.executable, "-c", EXIT_DURING_MIGRATION_PROGRAM, library_path])
    assert process.returncode == 9
    with Library(library_path) as library:
        assert library.status(check=True).problems == []


def test_concurrent_threads_can_create_the_same_library(tmp_path):
    def open_and_count_photos(_thread_index):
        with Library(tmp_path / "library") as library:
            return library.status().photos

    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(open_and_count_photos, range(4))) == [0] * 4


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX file modes")
def test_library_from_environment_variable_is_owner_only(tmp_path, monkeypatch):
    library_path = tmp_path / "a?b#c%20"  # These characters are special in a database URL.
    monkeypatch.setenv("NEARSHOT_LIBRARY", str(library_path))
    with Library() as library:
        assert (library_path / "catalog.sqlite").exists()
        assert library.path.stat().st_mode & 0o077 == 0


def test_directory_with_unrelated_files_is_refused(tmp_path):
    (tmp_path / "photo.jpg").touch()
    with pytest.raises(NearshotError, match="contains unrelated files"):
        Library(tmp_path)
    assert os.listdir(tmp_path) == ["photo.jpg"]


def test_corrupt_catalog_error_suggests_a_backup(tmp_path):
    (tmp_path / "catalog.sqlite").write_text("not a database, though long enough " * 20)
    with pytest.raises(NearshotError, match="backup"):
        Library(tmp_path)


@pytest.mark.parametrize(("is_local", "expected_mode"), [(True, "wal"), (False, "delete")])
def test_wal_is_used_only_on_local_file_systems(tmp_path, monkeypatch, is_local, expected_mode):
    monkeypatch.setattr(mounts, "is_local", lambda path: is_local)
    with Library(tmp_path / "library") as library, library.store.open_connection() as connection:
        assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == expected_mode
