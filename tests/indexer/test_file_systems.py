"""Journal modes by file system type, cloud mounts and Windows junctions."""

import os
import sqlite3
import sys
from contextlib import closing, contextmanager
from types import SimpleNamespace

import psutil
import pytest

from nearshot.indexer.scan import listing, scanner
from nearshot.media import files
from nearshot.media.cloud_files import clear_mount_cache
from tests.support.images import save_image
from tests.support.library_state import get_file_digests, get_nonzero_counts


@pytest.fixture
def set_mount(monkeypatch):
    """A function that adds one fake entry to the real mount table, replacing any earlier one."""
    real_partitions = psutil.disk_partitions(all=True)

    def set_fake_mount(path, fstype, options="rw", device="server:/export"):
        mount = SimpleNamespace(mountpoint=str(path), fstype=fstype, opts=options, device=device)
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: [*real_partitions, mount])

    yield set_fake_mount
    clear_mount_cache()


def lock_and_get_journal_mode(library):
    """Taking the library lock is what adapts the journal mode to the file system."""
    with library.store.acquire_lock("testing"), library.store.open_connection() as connection:
        return connection.exec_driver_sql("PRAGMA journal_mode").scalar()


def test_wal_is_used_only_on_known_local_file_systems(library, set_mount):
    for fstype in ("lustre", "gpfs", "fuse", "fuseblk", "fuse.sshfs", "nfs4", "virtiofs", "newfs"):
        set_mount(library.path, fstype)
        assert lock_and_get_journal_mode(library) == "delete", fstype
    set_mount(library.path, "NTFS", "rw,remote")
    assert lock_and_get_journal_mode(library) == "delete"
    for fstype in ("ext4", "apfs", "NTFS", "zfs"):
        set_mount(library.path, fstype)
        assert lock_and_get_journal_mode(library) == "wal", fstype


def test_open_reader_postpones_leaving_wal_mode(library, set_mount):
    set_mount(library.path, "ext4")
    assert lock_and_get_journal_mode(library) == "wal"
    set_mount(library.path, "lustre")
    with closing(sqlite3.connect(library.path / "catalog.sqlite")) as reader:
        reader.execute("SELECT * FROM folders").fetchall()
        assert lock_and_get_journal_mode(library) == "wal"
    assert lock_and_get_journal_mode(library) == "delete"


def test_network_share_is_read_but_cloud_mount_needs_opt_in(
    library, tmp_path, set_mount, monkeypatch
):
    root = save_image(tmp_path / "photos/a.jpg", 0).parent
    set_mount(root, "fuse.sshfs")
    assert get_nonzero_counts(library.index(root)) == {"added": 1, "embedded": 1}
    save_image(root / "b.jpg", 1)
    for fstype, device in [("fuse.rclone", "drive:"), ("fuse", "mountpoint-s3")]:
        set_mount(root, fstype, device=device)
        with monkeypatch.context() as patch:
            patch.setattr(files, "compute_digest", lambda path: pytest.fail(f"{path} was read"))
            report = library.index()
        assert [skipped.reason for skipped in report.skipped] == [listing.CLOUD_MOUNT_REASON] * 2
        assert list(get_file_digests(library)) == [str(root / "a.jpg")]
    monkeypatch.setenv("NEARSHOT_READ_CLOUD_MOUNTS", "1")
    assert get_nonzero_counts(library.index()) == {"added": 1, "unchanged": 1, "embedded": 1}


@pytest.fixture
def create_junction(monkeypatch):
    """A function that creates a junction. Outside Windows, symlinks are made to look like one."""
    if sys.platform == "win32":
        import _winapi

        return lambda path, target: _winapi.CreateJunction(str(target), str(path))

    def convert_entry(entry):
        return SimpleNamespace(
            name=entry.name,
            path=entry.path,
            stat=entry.stat,
            is_dir=lambda: entry.is_symlink() or entry.is_dir(),
            is_symlink=lambda: False,
            is_junction=entry.is_symlink,
        )

    @contextmanager
    def scan_with_junctions(path):
        with os.scandir(path) as entries:
            yield map(convert_entry, entries)

    simulated_os = SimpleNamespace(**vars(os))
    simulated_os.scandir = scan_with_junctions
    simulated_os.path = SimpleNamespace(**vars(os.path))
    simulated_os.path.isjunction = os.path.islink
    simulated_os.path.islink = lambda path: False
    for module in (listing, scanner):
        monkeypatch.setattr(module, "os", simulated_os)
    return lambda path, target: path.symlink_to(target)


def test_junctions_are_treated_as_links(library, tmp_path, create_junction):
    root = tmp_path / "photos"
    save_image(root / "trip/a.jpg", 0)
    save_image(tmp_path / "drive/b.jpg", 1)
    create_junction(root / "trip/loop", root)
    create_junction(root / "alias", root / "trip")
    create_junction(root / "library", library.path)
    create_junction(root / "external", tmp_path / "drive")
    report = library.index(root)
    assert [skipped.reason for skipped in report.skipped] == ["link loop"]
    expected_paths = {str(root / "trip/a.jpg"), str(root / "external/b.jpg")}
    assert set(get_file_digests(library)) == expected_paths
    (tmp_path / "drive").rename(tmp_path / "unmounted")
    assert library.index().offline == [str(root / "external")]
