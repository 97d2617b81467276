"""A library on a read-only mount, or with read-only permissions."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from nearshot import Library, NearshotError
from nearshot.store import read_only
from tests.released.workspace import extract_workspace
from tests.support.images import save_image

PROJECT_ROOT = Path(__file__).parents[2]
BIND_READ_ONLY_SCRIPT = 'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0" && exec "$@"'


def copy_library_with_log(source_path, copy_path, log_suffixes):
    """Copy a library whose newest transaction, which deletes all marks, is only in its log."""
    shutil.copytree(source_path, copy_path)
    writable_copy_path = shutil.copy(
        source_path / "catalog.sqlite", copy_path.with_suffix(".sqlite")
    )
    with closing(sqlite3.connect(writable_copy_path)) as connection:
        connection.execute("PRAGMA journal_mode = wal")
        with connection:
            connection.execute("DELETE FROM marks")
        for suffix in ("", *log_suffixes):
            shutil.copy(f"{writable_copy_path}{suffix}", copy_path / f"catalog.sqlite{suffix}")
    os.remove(writable_copy_path)


def get_command_prefix(method, directory):
    """Return the wrapper under which a command cannot write `directory`, or skip the test."""
    if method == "mount":
        prefix = [
            "unshare",
            "--map-root-user",
            "--mount",
            "sh",
            "-c",
            BIND_READ_ONLY_SCRIPT,
            directory,
        ]
    else:
        for path in [*directory.rglob("*"), directory]:
            path.chmod(0o500 if path.is_dir() else 0o400)
        if os.geteuid() != 0:
            return []
        prefix = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all"]
    if not shutil.which(prefix[0]) or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip(f"{prefix[0]} is not usable here")
    return prefix


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX mounts or file modes")
@pytest.mark.parametrize("method", ["mount", "permissions"])
def test_search_works_and_writes_are_refused(method, tmp_path):
    workspace = extract_workspace(tmp_path)
    libraries_directory = tmp_path / "libraries"
    shutil.copytree(workspace.library_path, libraries_directory / "released")
    copy_library_with_log(workspace.library_path, libraries_directory / "released-wal", ["-wal"])
    with workspace.open_library() as library:
        expected_paths = [str(hit.path) for hit in library.search("a dog", limit=100)]
        mark_count = len(library.marks())
    shutil.copytree(workspace.library_path, libraries_directory / "current ?#%20")
    copy_library_with_log(workspace.library_path, libraries_directory / "wal", ["-wal"])
    copy_library_with_log(workspace.library_path, libraries_directory / "wal-shm", ["-wal", "-shm"])
    ignore_cache = shutil.ignore_patterns("cache")
    shutil.copytree(workspace.library_path, libraries_directory / "no-cache", ignore=ignore_cache)
    library_paths = sorted(libraries_directory.iterdir())
    files_before = read_files(libraries_directory)
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()

    command = [sys.executable, "-m", "tests.library.read_only_session", workspace.album]
    command += [save_image(tmp_path / "outside.jpg", 1), *library_paths]
    try:
        session = subprocess.run(
            [*get_command_prefix(method, libraries_directory), *command],
            cwd=PROJECT_ROOT,
            env=os.environ | {"TMPDIR": str(temporary_directory)},
            capture_output=True,
            text=True,
        )
    finally:
        for path in [libraries_directory, *libraries_directory.rglob("*")]:
            path.chmod(0o700)

    assert session.returncode == 0, session.stderr
    for library_path, observed in zip(library_paths, json.loads(session.stdout), strict=True):
        assert bool(observed.pop("problems")) == (library_path.name == "no-cache")
        assert observed == {
            "python": expected_paths,
            "marks": 0 if "wal" in library_path.name else mark_count,
            "http": len(expected_paths),
            "thumbnail": True,
            "--in": [0, True],
            "--like": [0, True],
            "write_errors": [[1, True]] * 4,
        }, library_path.name
    assert read_files(libraries_directory) == files_before
    assert list(temporary_directory.glob("nearshot-*")) == []


def test_reader_sees_later_writes_through_another_mount(library, tmp_path, monkeypatch):
    photo_directory = save_image(tmp_path / "photos/a.jpg", 0).parent
    library.index(photo_directory)
    library.close()
    with monkeypatch.context() as patch:
        patch.setattr(read_only, "is_writable", lambda catalog_path: False)
        reader = Library(library.path, device="cpu")
    with reader:
        assert len(reader.search("a dog")) == 1
        save_image(photo_directory / "b.jpg", 1)
        library.index()
        library.close()
        assert len(reader.search("a dog")) == 2
        library.mark("a dog", right=photo_directory / "a.jpg")  # The writer stays open.
        assert len(reader.marks()) == 1


def test_empty_read_only_catalog_is_reported(library, monkeypatch):
    library.close()
    (library.path / "catalog.sqlite").write_bytes(b"")
    monkeypatch.setattr(read_only, "is_writable", lambda catalog_path: False)
    with pytest.raises(NearshotError, match="missing or empty"):
        Library(library.path)
