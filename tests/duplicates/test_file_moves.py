"""Moves that never overwrite or lose a file, and the trash of each platform."""

import errno
import os
import shutil
import struct
import sys
import types
from datetime import datetime
from pathlib import Path

import pytest

from nearshot.duplicates.removal import file_moves, trash
from tests.duplicates.helpers import (
    write_file,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/shm and XDG trash")


def create_failing_function(code):
    def raise_error(*_args, **_kwargs):
        raise OSError(code, os.strerror(code))

    return raise_error


@pytest.mark.parametrize("method", ["renameat2", "link", "rename", "copy"])
def test_move_never_overwrites_and_keeps_times(method, tmp_path, monkeypatch, request):
    directory = request.getfixturevalue("other_device") if method == "copy" else tmp_path / "out"
    if method in ("link", "rename"):
        monkeypatch.setattr(file_moves, "_try_rename_noreplace", lambda *_: False)
    if method == "rename":
        # fusepy reports an unsupported call as EROFS.
        monkeypatch.setattr(os, "link", create_failing_function(errno.EROFS))
    source, existing = write_file(tmp_path / "a"), write_file(directory / "a", b"other")
    source.chmod(0o440)
    os.utime(source, ns=(10**18, 10**18 + 1))

    with pytest.raises(FileExistsError):
        file_moves.move_file(source, existing)
    assert (os.listdir(directory), existing.read_bytes()) == (["a"], b"other")

    target = directory / "new/nested/a"
    file_moves.move_file(source, target)
    assert (source.exists(), target.read_bytes()) == (False, b"content")
    assert (target.stat().st_mtime_ns, target.stat().st_mode & 0o777) == (10**18 + 1, 0o440)


def test_cross_device_move_syncs_before_it_renames_and_unlinks(tmp_path, other_device, monkeypatch):
    source, target = write_file(tmp_path / "a"), other_device / "a"
    states = []
    monkeypatch.setattr(os, "fsync", lambda _: states.append((target.exists(), source.exists())))
    file_moves.move_file(source, target)
    assert states == [(False, True), (True, True)]  # the temporary file, then the directory


@pytest.mark.parametrize("fault", ["disk full", "corrupt copy", "read-only source"])
def test_failed_cross_device_move_changes_nothing(fault, tmp_path, other_device, monkeypatch):
    source = write_file(tmp_path / "a")
    unlink = Path.unlink
    if fault == "disk full":
        monkeypatch.setattr(os, "fsync", create_failing_function(errno.ENOSPC))
    elif fault == "corrupt copy":
        monkeypatch.setattr(shutil, "copyfile", lambda _, target: target.write_bytes(b"con"))
    else:
        raise_error = create_failing_function(errno.EROFS)
        monkeypatch.setattr(
            Path, "unlink", lambda path: raise_error() if path == source else unlink(path)
        )
    with pytest.raises(OSError, match=r"No space|copy differs|Read-only"):
        file_moves.move_file(source, other_device / "a")
    assert (source.read_bytes(), os.listdir(other_device)) == (b"content", [])


def test_probe_finds_one_file_with_two_inode_numbers_in_one_mount(tmp_path, monkeypatch):
    original = write_file(tmp_path / "share/a.jpg")
    upper_case = write_file(tmp_path / "share/A.jpg")
    (tmp_path / "alias").symlink_to(tmp_path / "share")
    os.utime(original.parent, ns=(10**18, 10**18))
    monkeypatch.setattr(Path, "samefile", lambda *_: False)
    assert file_moves.is_same_file(tmp_path / "alias/a.jpg", original)
    assert not file_moves.is_same_file(upper_case, original)
    assert not file_moves.is_same_file(write_file(tmp_path / "backup/a.jpg"), original)
    assert original.parent.stat().st_mtime_ns == 10**18
    assert sorted(os.listdir(original.parent)) == ["A.jpg", "a.jpg"]


@pytest.mark.parametrize("has_shared_trash", [False, True])
def test_another_volume_uses_its_own_trash(has_shared_trash, tmp_path, other_device, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    monkeypatch.setattr(file_moves, "find_mount_point", lambda _: other_device)
    (other_device / ".Trash").mkdir()
    (other_device / ".Trash").chmod(0o1777 if has_shared_trash else 0o777)
    path = write_file(other_device / "my trip" / ("é" * 125 + ".jpg"))

    trash_directory = trash.prepare_trash_directory(path)
    trash.move_to_trash(path, trash_directory)
    expected_name = f".Trash/{os.getuid()}" if has_shared_trash else f".Trash-{os.getuid()}"
    assert trash_directory == other_device / expected_name
    assert trash_directory.stat().st_mode & 0o777 == 0o700
    [item] = trash.TrashIndex().find_items(path, None)
    assert (path.exists(), item.path.read_bytes()) == (False, b"content")
    assert "\nPath=my%20trip/%C3%A9" in item.record_path.read_text()


def test_macos_trash_lists_renamed_candidates_or_is_reported_unreadable(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    expected_names = {"my cat.jpg", "my cat 10.15.02.jpg", "my cat.jpg 10-15-02-123.jpg"}
    for name in expected_names | {"my cats.jpg", "dog.jpg"}:
        write_file(tmp_path / ".Trash" / name)
    path = tmp_path / "Pictures/my cat.jpg"
    monkeypatch.setattr(trash, "sys", types.SimpleNamespace(platform="darwin"))
    assert {item.path.name for item in trash.TrashIndex().find_items(path, None)} == expected_names

    monkeypatch.setattr(Path, "iterdir", create_failing_function(errno.EPERM))
    index = trash.TrashIndex()
    assert (index.find_items(path, None), index.is_readable(path, None)) == ([], False)
    assert "Put Back" in trash.get_manual_instructions()


@pytest.mark.parametrize("version", [1, 2])
def test_recycle_bin_records_are_parsed(version, tmp_path, monkeypatch):
    monkeypatch.setattr(trash, "sys", types.SimpleNamespace(platform="win32"))
    monkeypatch.setattr(file_moves, "find_mount_point", lambda _: tmp_path)
    path, directory = tmp_path / "写真.jpg", tmp_path / "$Recycle.Bin/S-1-5-21"
    name = f"{path}\0".encode("utf-16-le")
    header = struct.pack("<qqq", version, 7, 133_444_736_000_000_000)
    body = name.ljust(520, b"\0") if version == 1 else struct.pack("<i", len(name) // 2) + name
    record_path = write_file(directory / "$IAB12CD.jpg", header + body)
    write_file(directory / "$ITORN.jpg", b"\2")
    deletion_time = datetime.fromtimestamp(1_700_000_000)
    expected = trash.TrashItem(directory / "$RAB12CD.jpg", record_path, deletion_time)
    assert trash.TrashIndex().find_items(path, None) == [expected]


@pytest.mark.parametrize("has_pywin32", [False, True])
def test_windows_never_falls_back_to_permanent_deletion(has_pywin32, tmp_path, monkeypatch):
    import send2trash

    def abort_deletion(path):
        raise send2trash.TrashPermissionError(path)

    backend = types.SimpleNamespace(send2trash=abort_deletion) if has_pywin32 else None
    monkeypatch.setitem(sys.modules, "send2trash.win.modern", backend)
    monkeypatch.setattr(send2trash, "send2trash", os.unlink)
    monkeypatch.setattr(trash, "sys", types.SimpleNamespace(platform="win32"))
    path = write_file(tmp_path / "a.jpg")
    with pytest.raises(OSError, match="no Recycle Bin" if has_pywin32 else "pywin32"):
        trash.move_to_trash(path, trash.prepare_trash_directory(path))
    assert path.exists()
