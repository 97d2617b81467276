"""Crash-safe replacement of a file or directory: write a temporary one, fsync it, then rename."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_TEMPORARY_SUFFIX = ".partial"


@contextmanager
def write_atomically(path: Path, *, is_exclusive: bool = True) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` if the block succeeds, and is deleted if not.

    Args:
        path: The file to create or replace. Its directory must exist.
        is_exclusive: Whether a lock excludes other writers of `path`. If so, the temporary name is
            fixed, so the next write overwrites what a killed process left. Otherwise it is random.
    """
    temporary_path = get_temporary_path(path, is_exclusive=is_exclusive)
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    sync_directory(path.parent)


@contextmanager
def create_temporary_directory(path: Path, *, is_exclusive: bool = True) -> Iterator[Path]:
    """Yield an empty directory beside `path`, which is deleted unless it has been published.

    `is_exclusive` is as for `write_atomically`.
    """
    temporary_directory = get_temporary_path(path, is_exclusive=is_exclusive)
    shutil.rmtree(temporary_directory, ignore_errors=True)
    temporary_directory.mkdir(parents=True)
    try:
        yield temporary_directory
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def publish_directory(temporary_directory: Path, path: Path) -> None:
    """Fsync the files in `temporary_directory`, and rename it to `path`, which must not exist."""
    for file_path in temporary_directory.rglob("*"):
        if file_path.is_file():
            with file_path.open("rb+") as file:  # Windows needs write access to fsync.
                os.fsync(file)
    temporary_directory.rename(path)
    sync_directory(path.parent)


def get_temporary_path(path: Path, *, is_exclusive: bool = True) -> Path:
    """Return the hidden sibling of `path` that holds its content while it is being written."""
    stem = path.name if is_exclusive else os.urandom(8).hex()
    return path.with_name(f".{stem}{_TEMPORARY_SUFFIX}")


def sync_directory(directory: Path) -> None:
    """Make the renames in `directory` durable, where the platform can fsync a directory."""
    with suppress(OSError):  # Windows and some network file systems cannot.
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
