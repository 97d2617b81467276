"""Indexing of directories: changes, moves, links, offline drives, exclusions and `forget`."""

import errno
import os
import shutil
import sys
import unicodedata
from contextlib import nullcontext

import pytest

from nearshot import NearshotError, UsageError
from nearshot.indexer import forget
from nearshot.indexer.scan import scanner
from nearshot.media.managed_libraries import is_managed_by_photo_app
from nearshot.store.pending_files import count_pending_files
from tests.support.images import save_image
from tests.support.library_state import get_file_digests, get_hit_names, get_nonzero_counts

requires_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="needs Linux file names, FIFOs and block counts"
)


@pytest.fixture
def root(tmp_path):
    """A directory with four distinct photos, not yet indexed."""
    for seed, relative_path in enumerate(["a.jpg", "trip/b.jpg", "trip/c.png", "trip2/d.jpg"]):
        save_image(tmp_path / "photos" / relative_path, seed)
    return tmp_path / "photos"


def get_indexed_paths(library, directory, offline=False):
    """Return the paths of the library's online or offline files, relative to `directory`."""
    return {os.path.relpath(path, directory) for path in get_file_digests(library, offline)}


def get_skip_reasons(report):
    return {os.path.basename(skipped.path): skipped.reason for skipped in report.skipped}


def simulate_mount_point(monkeypatch, directory_name):
    monkeypatch.setattr(
        scanner, "_get_device", lambda path: 1 if path.endswith(directory_name) else 0
    )


def test_second_run_embeds_only_new_content(library, root):
    assert get_nonzero_counts(library.index(root)) == {"added": 4, "embedded": 4}
    assert get_nonzero_counts(library.index()) == {"unchanged": 4}
    save_image(root / "new.jpg", 9)
    shutil.copy(root / "new.jpg", root / "new copy.jpg")
    shutil.copy(root / "a.jpg", root / "a copy.jpg")
    os.utime(root / "trip/b.jpg", (1e9, 1e9))
    assert get_nonzero_counts(library.index()) == {"added": 3, "unchanged": 4, "embedded": 1}


def test_newest_files_are_embedded_first(library, root):
    newest_first = [root / path for path in ("trip/c.png", "a.jpg", "trip2/d.jpg", "trip/b.jpg")]
    for age_seconds, path in enumerate(newest_first):
        os.utime(path, (1e9 - age_seconds, 1e9 - age_seconds))
    library.index(root)
    hits = sorted(library.search("a dog"), key=lambda hit: hit.id)
    assert [hit.path for hit in hits] == newest_first


def test_renamed_subdirectory_counts_as_moved_and_keeps_marks(library, root):
    library.index(root)
    library.mark("a dog", right=root / "trip/b.jpg")
    (root / "trip").rename(root / "holiday")
    assert get_nonzero_counts(library.index()) == {"moved": 2, "unchanged": 2}
    assert library.search("a dog")[0].path == library.marks()[0].path == root / "holiday/b.jpg"


@pytest.mark.parametrize("was_seen_offline", [False, True])
def test_renamed_root_replaces_the_old_root(library, root, tmp_path, was_seen_offline):
    library.index(root)
    root.rename(tmp_path / "renamed")
    if was_seen_offline:
        assert library.index().offline == [str(root)]
    assert get_nonzero_counts(library.index(tmp_path / "renamed")) == {"moved": 4}
    assert library.folders() == [str(tmp_path / "renamed")]
    assert library.status().files == 4


def test_move_does_not_delete_rows_of_offline_backup(library, root, tmp_path):
    backup_directory = shutil.copytree(root, tmp_path / "backup")
    library.index(root, backup_directory)
    backup_directory.rename(tmp_path / "unmounted")
    (root / "trip").rename(root / "holiday")
    assert get_nonzero_counts(library.index()) == {"moved": 2, "unchanged": 2}
    assert len(get_indexed_paths(library, backup_directory, offline=True)) == 4


def test_deleted_file_is_not_a_hit_and_is_not_embedded_again(library, root, tmp_path):
    library.index(root)
    (root / "a.jpg").rename(tmp_path / "a.jpg")
    assert get_nonzero_counts(library.index()) == {"unchanged": 3, "missing": 1}
    assert "a.jpg" not in get_hit_names(library.search("a dog"))
    (tmp_path / "a.jpg").rename(root / "a.jpg")
    assert get_nonzero_counts(library.index()) == {"added": 1, "unchanged": 3}


def test_replacement_with_equal_size_and_mtime_is_detected(library, tmp_path):
    path = save_image(tmp_path / "photos/a.bmp", 1)
    original_stat = path.stat()
    library.index(path.parent)
    save_image(path, 2)
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert path.stat().st_size == original_stat.st_size
    assert get_nonzero_counts(library.index()) == {"changed": 1, "embedded": 1}


@pytest.mark.parametrize("mount_point_exists", [False, True])
def test_unmounted_root_is_offline_not_deleted(library, root, tmp_path, mount_point_exists):
    library.index(root)
    root.rename(tmp_path / "unmounted")
    if mount_point_exists:
        root.mkdir()
    report = library.index()
    assert (get_nonzero_counts(report), report.offline) == ({}, [str(root)])
    assert [hit.offline for hit in library.search("a dog")] == [True] * 4
    [root_status] = library.status().folders
    assert (root_status.files, root_status.offline) == (4, True)

    (tmp_path / "unmounted").replace(root)
    assert get_nonzero_counts(library.index()) == {"unchanged": 4}
    assert not any(hit.offline for hit in library.search("a dog"))


@pytest.mark.parametrize("mount_point_exists", [False, True])
def test_unmounted_drive_inside_root_is_offline(library, root, monkeypatch, mount_point_exists):
    with monkeypatch.context() as patch:
        simulate_mount_point(patch, "trip")
        library.index(root)
    shutil.rmtree(root / "trip")
    if mount_point_exists:
        (root / "trip").mkdir()
    for _ in range(2):
        assert library.index().offline == [str(root / "trip")]
        assert get_indexed_paths(library, root, offline=True) == {"trip/b.jpg", "trip/c.png"}


def test_drives_that_share_a_mount_point_are_embedded_once_each(library, tmp_path):
    mount_point = tmp_path / "mount"
    for seed, drive_name in enumerate("AB"):
        save_image(tmp_path / drive_name / "DCIM/IMG_1.jpg", seed)
    embedded_counts = []
    for drive_name in "ABAB":
        (tmp_path / drive_name).rename(mount_point)
        embedded_counts.append(library.index(mount_point).embedded)
        assert library.search(like=mount_point / "DCIM/IMG_1.jpg")[0].score > 0.999
        mount_point.rename(tmp_path / drive_name)
    assert embedded_counts == [1, 1, 0, 0]


def test_nested_and_repeated_directories_index_each_file_once(library, root):
    library.index(root / "trip")
    report = library.index(root, root / "trip", f"{root}/", root / "trip2/..", root / "trip2")
    assert get_nonzero_counts(report) == {"added": 2, "unchanged": 2, "embedded": 2}
    assert library.folders() == [str(root)]


def test_directory_filter_resolves_every_path_form(library, root, tmp_path, monkeypatch):
    library.index(root)
    (tmp_path / "link").symlink_to(root / "trip")
    monkeypatch.setenv("HOME", str(root))
    monkeypatch.setenv("USERPROFILE", str(root))
    monkeypatch.chdir(root)
    for directory in (root / "trip", "trip/", "~/trip", tmp_path / "link"):
        hits = library.search("a dog", folders=directory)
        assert sorted(get_hit_names(hits)) == ["b.jpg", "c.png"]
    assert library.folders() == [str(root)]


def test_directory_filter_refreshes_the_directory(library, root):
    library.index(root)
    save_image(root / "trip/new.jpg", 9)
    assert len(library.search("a dog", folders=root / "trip", refresh=False)) == 2
    assert len(library.search("a dog", folders=root / "trip")) == 3
    shutil.rmtree(root / "trip")
    with pytest.raises(NearshotError, match="no photos from"):
        library.search("a dog", folders=root / "trip")
    assert get_indexed_paths(library, root) == {"a.jpg", "trip2/d.jpg"}


@requires_linux
def test_names_with_special_characters_are_indexed_and_filtered(library, tmp_path):
    root = tmp_path / "photos"
    names = ["a b", 'it\'s "x"', "line\nbreak", "100%", "a_b", "🐈", "写真", "\x1b[31m", "-n"]
    names += [unicodedata.normalize("NFD", "café"), os.fsdecode(b"caf\xe9")]
    paths = [save_image(root / name / f"{name}.jpg", seed) for seed, name in enumerate(names)]
    save_image(root / "axb/other.jpg", 99)  # SQL's `LIKE 'a_b'` would match this directory.
    library.index(root)
    for path in paths:
        assert [hit.path for hit in library.search("a dog", folders=path.parent)] == [path]


@requires_linux
def test_link_loops_dangling_links_and_fifos_are_reported_once(library, root):
    (root / "trip/loop").symlink_to(root)
    (root / "up").symlink_to(root.parent)
    (root / "dangling.jpg").symlink_to(root / "nonexistent")
    (root / "self.jpg").symlink_to(root / "self.jpg")
    (root / "alias").symlink_to(root / "trip")
    os.mkfifo(root / "pipe.jpg")
    for _ in range(2):
        report = library.index(root)
        assert len(report.skipped) == 5
        assert get_skip_reasons(report) == {
            "loop": "link loop",
            "up": "link loop",
            "dangling.jpg": "link that leads nowhere",
            "self.jpg": "link that leads nowhere",
            "pipe.jpg": "not a regular file",
        }
        assert len(get_indexed_paths(library, root)) == 4


def test_link_to_external_directory_is_followed_and_can_be_offline(library, root, tmp_path):
    save_image(tmp_path / "drive/e.jpg", 5)
    (root / "external").symlink_to(tmp_path / "drive")
    library.index(root)
    assert get_hit_names(library.search("a dog", folders=root / "external")) == ["e.jpg"]
    (tmp_path / "drive").rename(tmp_path / "unmounted")
    assert library.index().offline == [str(root / "external")]
    assert get_indexed_paths(library, root, offline=True) == {"external/e.jpg"}
    (root / "external").unlink()
    assert get_nonzero_counts(library.index()) == {"unchanged": 4, "missing": 1}


def test_rows_below_unreadable_directory_are_preserved(library, root, monkeypatch):
    save_image(root / "trip/nested/e.jpg", 5)
    library.index(root)
    original_scandir = os.scandir

    def deny_one_directory(path):  # File modes do not restrict the root user, which CI may be.
        if os.fspath(path) == str(root / "trip"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return original_scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", deny_one_directory)
        assert get_skip_reasons(library.index()) == {"trip": "permission denied"}
    assert len(get_indexed_paths(library, root)) == 5
    report = library.index()
    assert (get_nonzero_counts(report), report.skipped) == ({"unchanged": 5}, [])


def test_system_files_previews_and_the_library_are_not_indexed(library, tmp_path):
    ignored_paths = [
        "._a.jpg",
        "@eaDir/a.jpg",
        ".thumbnails/a.png",
        ".Trash-1000/files/a.jpg",
        "$RECYCLE.BIN/a.jpg",
        "#recycle/a.jpg",
        "P.photoslibrary/resources/derivatives/a.jpg",
        "L/Catalog Previews.lrdata/0/a.jpg",
        "C.cocatalog/Cache/Previews/a.jpg",
        "Session/CaptureOne/Cache/Thumbnails/a.jpg",
        "CC.lrlibrary/123/previews/a.jpg",
    ]
    managed_paths = [
        "P.photoslibrary/originals/0/a.jpg",
        "C.cocatalog/Originals/2020/a.jpg",
        "CC.lrlibrary/123/originals/2020/a.jpg",
        "L/2020/a.jpg",
    ]
    for seed, relative_path in enumerate([*ignored_paths, *managed_paths, "plain/a.jpg"]):
        save_image(tmp_path / relative_path, seed)
    (tmp_path / "L/Catalog.lrcat").touch()
    for _ in range(2):  # On the second run the library, which is inside `tmp_path`, has thumbnails.
        library.index(tmp_path)
        assert get_indexed_paths(library, tmp_path) == {*managed_paths, "plain/a.jpg"}
    assert all(is_managed_by_photo_app(tmp_path / path) for path in managed_paths)
    assert not is_managed_by_photo_app(tmp_path / "plain/a.jpg")
    with pytest.raises(UsageError, match="own directory"):
        library.index(library.path)


@requires_linux
def test_online_only_files_are_skipped_and_keep_their_photos(library, root):
    library.index(root)
    if not root.stat().st_blocks:
        pytest.skip("this file system reports no block counts")
    (root / "a.jpg").rename(root / ".a.jpg.icloud")
    for relative_path in ("trip/b.jpg", "new.jpg"):
        with (root / relative_path).open("wb") as file:
            file.truncate(10**6)  # A sparse file has no blocks, like a cloud placeholder.
    skip_reasons = get_skip_reasons(library.index())
    assert set(skip_reasons) == {"a.jpg", "b.jpg", "new.jpg"}
    assert all("online-only" in reason for reason in skip_reasons.values())
    assert len(get_indexed_paths(library, root)) == 4

    save_image(root / "trip/b.jpg", 1)
    report = library.index()
    assert report.embedded == 0
    assert "b.jpg" not in get_skip_reasons(report)


def test_invalid_files_are_skipped_until_they_change(library, root):
    (root / "empty.jpg").touch()
    (root / "text.jpg").write_text("hello")
    (root / "clip.mp4").write_text("a video")
    save_image(root / "no suffix", 7, format="PNG")
    report = library.index(root)
    assert get_skip_reasons(report) == {
        "empty.jpg": "empty file",
        "text.jpg": "not a picture in a known format",
    }
    assert (report.added, report.ignored) == (5, 1)
    assert count_pending_files(library.store, [str(root)]) == 0
    assert library.status().skipped == library.index().skipped == report.skipped
    save_image(root / "text.jpg", 8)
    assert get_nonzero_counts(library.index()) == {"added": 1, "unchanged": 5, "embedded": 1}


def test_truncated_file_is_embedded_again_once_complete(library, tmp_path):
    path = save_image(tmp_path / "photos/a.jpg", 1, size=(400, 300))
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2])
    library.index(path.parent)
    assert library.status().damaged == [str(path)]
    path.write_bytes(content)
    assert get_nonzero_counts(library.index()) == {"changed": 1, "embedded": 1}
    assert library.status().damaged == []


@pytest.mark.parametrize(
    ("name", "message"), [("nonexistent", "does not exist"), ("a.jpg", "is a file")]
)
def test_invalid_directory_is_rejected_and_nothing_is_registered(library, root, name, message):
    with pytest.raises(UsageError, match=message):
        library.index(root, root / name)
    assert library.folders() == []


def test_more_than_1000_directories_can_be_indexed_and_filtered(library, tmp_path):
    directories = [tmp_path / "days" / str(day) for day in range(1100)]
    for directory in directories:
        directory.mkdir(parents=True)
    save_image(directories[7] / "a.jpg", 1)
    assert library.index(*directories).added == 1
    assert library.status().photos == 1
    assert get_hit_names(library.search("a dog", folders=directories, refresh=False)) == ["a.jpg"]


@pytest.mark.parametrize(
    ("pattern", "expected_paths"),
    [
        ("*.PNG", {"a.jpg", "trip/b.jpg", "trip2/d.jpg"}),
        ("trip", {"a.jpg", "trip2/d.jpg"}),
        ("*/trip/*", {"a.jpg", "trip2/d.jpg"}),
        ("./trip/", {"a.jpg", "trip2/d.jpg"}),
        ("{root}/trip", {"a.jpg", "trip2/d.jpg"}),
        ("trip*/**", {"a.jpg"}),
    ],
)
def test_exclusions_persist_until_cleared(library, root, pattern, expected_paths):
    library.index(root, exclude=pattern.format(root=root))
    library.index()
    library.search("a dog", folders=root)
    assert get_indexed_paths(library, root) == expected_paths
    library.index(clear_excludes=True)
    assert len(get_indexed_paths(library, root)) == 4


def test_exclusion_overrides_earlier_root_directory(library, root):
    library.index(root / "trip")
    library.index(root, exclude="trip")
    assert get_indexed_paths(library, root) == {"a.jpg", "trip2/d.jpg"}


@pytest.mark.parametrize("argument", ["{root}/[2020] private", "photos/[2020] private/"])
@pytest.mark.parametrize("layout", ["plain", "link", "mount"])
def test_excluded_path_is_matched_literally(library, root, monkeypatch, layout, argument):
    monkeypatch.chdir(root.parent)
    private_directory = root / "[2020] private"
    if layout == "link":
        save_image(root.parent / "target/e.jpg", 5)
        private_directory.symlink_to(root.parent / "target")
    else:
        save_image(private_directory / "e.jpg", 5)
    if layout != "plain":
        simulate_mount_point(monkeypatch, "private")
    assert library.index(root).added == 5
    report = library.index(root, exclude=argument.format(root=root))
    assert (get_nonzero_counts(report), report.offline) == ({"unchanged": 4, "missing": 1}, [])


def test_excluded_path_outside_the_directories_is_rejected(library, root):
    with pytest.raises(UsageError, match="outside the directories"):
        library.index(root / "trip", exclude=str(root / "trip2"))


def test_forgotten_subdirectory_is_excluded_until_indexed_explicitly(library, root):
    subdirectory = (root / "trip").rename(root / "[trip] *1 ")  # Its pattern needs escaping.
    library.index(root)
    library.mark("a dog", right=subdirectory / "b.jpg")
    assert library.forget(subdirectory) == 2
    assert library.marks() == []
    assert len(list(library.path.glob("cache/thumbnails/*/*"))) == 2
    assert get_nonzero_counts(library.index()) == {"unchanged": 2}
    assert get_nonzero_counts(library.index(subdirectory)) == {"added": 2, "embedded": 2}
    assert get_nonzero_counts(library.index(root)) == {"unchanged": 4}
    assert library.status(check=True).problems == []


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_no_library_file_contains_a_forgotten_path(library, root, tmp_path, is_interrupted):
    def count_secret_occurrences():
        paths = [path for path in library.path.rglob("*") if path.is_file()]
        return sum(path.read_bytes().count(b"secret") for path in paths)

    other_root = tmp_path / "other"
    for index in range(300):
        save_image(other_root / f"secret-{index}.jpg", 100 + index)
    library.index(root)
    shutil.copy(root / "a.jpg", other_root / "secret-copy.jpg")
    library.index(other_root)
    assert count_secret_occurrences() >= 300
    original_segments = set(library.path.glob("cache/index/*"))

    if is_interrupted:
        forget._write_marker(library.store, str(other_root))
        forget._delete_catalog_rows(library.store, str(other_root))
    # The call first completes the interrupted one, and then finds nothing left to forget.
    with pytest.raises(UsageError) if is_interrupted else nullcontext():
        library.forget(other_root)

    assert count_secret_occurrences() == 0
    assert not original_segments <= set(library.path.glob("cache/index/*"))


def test_forget_keeps_photo_with_a_file_in_another_root(library, root, tmp_path):
    save_image(tmp_path / "other/a.jpg", 0)
    library.index(root, tmp_path / "other")
    library.forget(root)
    assert [hit.path for hit in library.search("a dog")] == [tmp_path / "other/a.jpg"]
    with pytest.raises(UsageError, match="nothing from"):
        library.forget(root)


def test_forget_deletes_missing_photo_by_its_last_path(library, root):
    library.index(root)
    (root / "a.jpg").rename(root / "trip2/a.jpg")
    library.index()
    (root / "trip2/a.jpg").rename(root.parent / "a.jpg")
    library.index()
    library.forget(root / "trip2")
    (root.parent / "a.jpg").rename(root / "a.jpg")
    assert library.index().embedded == 1
