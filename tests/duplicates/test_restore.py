"""Removal runs are undone exactly: files, times, catalog rows and marks."""

import errno
import itertools
import json
import os
import random
import shutil
import signal
import sys
from dataclasses import replace
from datetime import datetime, timedelta
from urllib.parse import quote

import pytest

from nearshot import NotFound
from nearshot.duplicates.removal import file_moves, preflight, remover, restore, rules
from nearshot.duplicates.removal.preflight import PreflightChecker
from nearshot.duplicates.removal.results import Plan, Removal
from nearshot.duplicates.types import Kind, Member
from nearshot.store import file_queries, marks, photos, removal_log
from nearshot.store.database import Store
from tests.duplicates.helpers import (
    write_file,
)
from tests.support.scenes import (
    make_scene,
    save_photo,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="would use the real trash")


@pytest.fixture(autouse=True)
def trash_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    return tmp_path / "data/Trash"


@pytest.fixture(scope="module")
def photo_bytes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scenes")
    return [
        save_photo(directory / f"{seed}.jpg", make_scene(seed)).read_bytes() for seed in range(4)
    ]


@pytest.fixture
def paths(library, root, photo_bytes):
    """Indexed files by name: `keeper`, its copy `identical`, and three other photos."""
    contents = dict(zip(["keeper", "a", "b", "c"], photo_bytes, strict=True))
    contents["identical"] = contents["keeper"]
    paths = {}
    for name, content in contents.items():
        directory = root / ("album" if name == "keeper" else os.fsdecode(b"caf\xe9 100%\n"))
        paths[name] = write_file(directory / f"{name}.jpg", content)
        os.utime(paths[name], ns=(10**18, 10**18 + 123))
    library.index(root)
    return paths


def get_member(store, path):
    digest = bytes.fromhex(file_moves.compute_hex_digest(path))
    photo_id = photos.get_ids_by_digest(store, [digest])[digest]
    files = file_queries.get_files_by_photo(store, [photo_id])[photo_id]
    [file] = [file for file in files if file.path == str(path)]
    return Member(file.id, photo_id, path, path.stat().st_size, 1, 1, False, Kind.EDIT)


def create_plan(library, paths, *names, keeper="keeper"):
    """Return the plan for a manual selection of `names`."""
    required_files = (get_member(library.store, paths[keeper]),)
    members = [get_member(library.store, paths[name]) for name in names]
    return Plan(tuple(Removal(member, required_files, is_bulk=False) for member in members), ())


def add_sidecar(plan, monkeypatch):
    """Attach a sidecar to the first removal. Whether one may be removed is tested elsewhere."""
    monkeypatch.setattr(PreflightChecker, "check_protection_rules", lambda *_: None)
    first, *rest = plan.removals
    sidecar = write_file(first.file.path.with_suffix(".jpg.json"), b"{}")
    return Plan((replace(first, sidecars=(sidecar,)), *rest), ()), sidecar


def snapshot_files(directory):
    files = [path for path in directory.rglob("*") if path.is_file()]
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns, path.stat().st_mode) for path in files
    }


def snapshot_marks(store):
    return set(marks.list_text_marks(store)), set(marks.list_pair_marks(store))


def list_marks(library):
    return {(mark.text, mark.path.stem, mark.right) for mark in library.marks()}


@pytest.mark.parametrize("destination", ["trash", "directory", "other device"])
def test_restore_returns_files_and_catalog_rows(
    destination, library, root, paths, tmp_path, trash_directory, request
):
    output_directory = trash_directory if destination == "trash" else tmp_path / "out"
    if destination == "other device":
        output_directory = request.getfixturevalue("other_device")
    expected_files, last_vector_id = snapshot_files(root), photos.get_last_vector_id(library.store)
    plan = create_plan(library, paths, "identical", "a", "b", "c")
    outcome = library.remove(plan, move_to=None if destination == "trash" else output_directory)
    paths["a"].parent.rmdir()
    library.index()
    assert library.status().files == 1

    report = library.restore_files()
    assert (report.run_id, len(report.restored), report.failed) == (outcome.run_id, 4, ())
    assert snapshot_files(root) == expected_files
    assert snapshot_files(output_directory) == {}
    assert {paths[name] for name in "abc"} <= {hit.path for hit in library.search("a photo")}
    assert (library.status().files, library.index().has_changes) == (5, False)
    assert photos.get_last_vector_id(library.store) == last_vector_id


def test_restore_sets_metadata_that_the_destination_dropped(library, paths, tmp_path):
    try:
        os.setxattr(paths["a"], "user.xdg.tags", b"\xfffamily")
    except OSError:
        pytest.skip("the file system has no extended attributes")
    paths["a"].chmod(0o440)
    [moved] = library.remove(create_plan(library, paths, "a"), move_to=tmp_path / "fat").moved
    content = moved.to.read_bytes()
    moved.to.unlink()
    moved.to.write_bytes(content)

    library.restore_files()
    file_stat = paths["a"].stat()
    assert (file_stat.st_mtime_ns, file_stat.st_mode & 0o777) == (10**18 + 123, 0o440)
    assert os.getxattr(paths["a"], "user.xdg.tags") == b"\xfffamily"


def test_command_lists_runs_and_restores_the_newest_first(run_cli, library, paths, tmp_path):
    assert run_cli("restore").exit_code == 1
    removed = run_cli("duplicates", "--trash", "--yes")
    second = library.remove(create_plan(library, paths, "a"), move_to=tmp_path / "out")
    third = library.remove(create_plan(library, paths, "b"))
    runs = [json.loads(line) for line in run_cli("restore", "--list", "--json").stdout.splitlines()]
    assert [run["run_id"] for run in runs[:2]] == [third.run_id, second.run_id]
    assert [run["to"] for run in runs] == [None, str(tmp_path / "out"), None]
    assert f"nearshot restore {runs[2]['run_id']}" in removed.stderr

    report = json.loads(run_cli("restore", second.run_id, "--json").stdout)
    assert report == {"run_id": second.run_id, "restored": [str(paths["a"])], "failed": []}
    assert run_cli("restore").exit_code == 0
    assert (paths["b"].exists(), paths["identical"].exists()) == (True, False)
    assert run_cli("restore", "--list").stdout.count("(restored)") == 2
    assert run_cli("restore").exit_code == 0
    assert [len(group.others) for group in library.duplicates()] == [1]
    assert "already restored" in run_cli("restore", second.run_id).stderr
    assert "no removal to undo" in run_cli("restore").stderr
    assert "--list" in run_cli("restore", "unknown").stderr
    assert run_cli("restore", second.run_id, "--list").exit_code == 2


def test_restore_never_overwrites_and_can_be_retried(run_cli, library, paths, monkeypatch):
    plan, sidecar = add_sidecar(create_plan(library, paths, "a", "b", "c"), monkeypatch)
    library.remove(plan)
    paths["a"].write_text("a new file")
    paths["b"].symlink_to("missing")
    result = run_cli("restore")
    assert (result.exit_code, result.stderr.count("another file has its path")) == (1, 2)
    assert (paths["a"].read_text(), paths["b"].is_symlink()) == ("a new file", True)
    assert (sidecar.exists(), paths["c"].exists()) == (False, True)

    paths["a"].unlink()
    paths["b"].unlink()
    assert library.restore_files().restored == (paths["a"], sidecar, paths["b"])


def test_restore_takes_only_the_file_with_the_logged_digest(library, paths, trash_directory):
    content = paths["a"].read_bytes()
    library.remove(create_plan(library, paths, "a", "b"))
    shutil.copy(trash_directory / "info/a.jpg.trashinfo", trash_directory / "info/0.jpg.trashinfo")
    decoy = write_file(trash_directory / "files/0.jpg", content[::-1])
    os.utime(decoy, ns=(10**18, 10**18 + 123))
    write_file(trash_directory / "files/b.jpg", b"replaced")

    [failure] = library.restore_files().failed
    assert (paths["a"].read_bytes(), decoy.exists()) == (content, True)
    assert (failure.path, paths["b"].exists()) == (paths["b"], False)
    assert "not found in the trash" in failure.reason


@pytest.mark.parametrize("is_path_reused", [False, True])
def test_default_run_skips_files_of_an_emptied_trash(
    is_path_reused, library, paths, trash_directory, monkeypatch
):
    library.remove(create_plan(library, paths, "a"), move_to=trash_directory.parent / "out")
    plan, sidecar = add_sidecar(create_plan(library, paths, "b"), monkeypatch)
    run_id = library.remove(plan).run_id
    (trash_directory / "files/b.jpg").unlink()
    if is_path_reused:
        paths["b"].write_text("a new file")

    assert [failure.path for failure in library.restore_files().failed] == [paths["b"], sidecar]
    assert library.restore_files().restored == (paths["a"],)
    with pytest.raises(NotFound):
        library.restore_files()
    assert len(library.restore_files(run_id).failed) == 2


@pytest.mark.parametrize("is_moved_back_by_user", [False, True])
def test_default_run_includes_missing_files_that_reappeared(
    is_moved_back_by_user, library, paths, tmp_path
):
    library.remove(create_plan(library, paths, "a"))
    [moved] = library.remove(create_plan(library, paths, "b"), move_to=tmp_path / "out").moved
    moved.to.rename(tmp_path / "elsewhere")
    assert len(library.restore_files().failed) == 1
    (tmp_path / "elsewhere").rename(paths["b"] if is_moved_back_by_user else moved.to)
    assert library.restore_files().restored == (paths["b"],)


def test_nothing_is_restored_into_an_empty_mount_point(library, root, paths, tmp_path, monkeypatch):
    monkeypatch.setattr(file_moves, "find_mount_point", lambda _: root)
    library.remove(create_plan(library, paths, "a"), move_to=tmp_path / "out")
    root.rename(tmp_path / "unplugged")
    root.mkdir()
    [failure] = library.restore_files().failed
    assert ("not mounted" in failure.reason, os.listdir(root)) == (True, [])


def test_sidecar_keeps_the_number_of_its_photo(library, root, paths, tmp_path, monkeypatch):
    plan, sidecar = add_sidecar(create_plan(library, paths, "a"), monkeypatch)
    target = write_file(tmp_path / "out" / sidecar.relative_to(root.parent), b"other")
    [moved] = library.remove(plan, move_to=tmp_path / "out").moved
    assert moved.sidecars == (sidecar,)
    assert set(os.listdir(target.parent)) == {"a.jpg.json", "a (2).jpg", "a (2).jpg.json"}
    assert library.restore_files().restored == (paths["a"], sidecar)
    assert (sidecar.read_bytes(), library.status().files) == (b"{}", 5)


@pytest.mark.parametrize("failing_suffix", [".jpg", ".json"])
def test_failed_move_leaves_files_marks_and_log_unchanged(
    failing_suffix, library, root, paths, trash_directory, monkeypatch
):
    plan, _ = add_sidecar(create_plan(library, paths, "a"), monkeypatch)
    library.mark("rex", right=[paths["a"]])
    expected_files, move_file = snapshot_files(root), file_moves.move_file

    def move_or_fail(source, target):
        if source.suffix == failing_suffix:
            raise OSError(errno.ENOSPC, "No space left on device")
        move_file(source, target)

    monkeypatch.setattr(file_moves, "move_file", move_or_fail)
    outcome = library.remove(plan)
    assert outcome.held[0].reason.endswith("cannot be moved: no space left on device")
    assert (outcome.run_id, library.list_removals()) == (None, [])
    assert (snapshot_files(root), snapshot_files(trash_directory)) == (expected_files, {})
    assert list_marks(library) == {("rex", "a", True)}


def test_file_returns_if_its_keeper_was_a_hidden_link_to_it(library, paths, monkeypatch):
    """Some mounts show a symbolic link as a regular file with its own inode number."""
    plan = create_plan(library, paths, "identical")
    paths["keeper"].unlink()
    paths["keeper"].symlink_to(paths["identical"])
    monkeypatch.setattr(PreflightChecker, "check_protection_rules", lambda *_: None)
    monkeypatch.setattr(preflight, "is_same_file", lambda *_: False)
    assert [skipped.reason for skipped in library.remove(plan).held] == [rules.SAME_FILE]
    assert paths["identical"].exists()


def test_marks_pass_to_the_keeper_and_later_changes_survive_restore(library, paths):
    for text in "passed", "conflict", "agreed", "flipped", "deleted":
        library.mark(text, right=[paths["a"]])
    library.mark("conflict", wrong=[paths["keeper"]])
    library.mark("agreed", right=[paths["keeper"]])
    library.mark_pair(paths["a"], paths["b"], same=False)
    library.mark_pair(paths["a"], paths["c"], same=False)
    library.mark_pair(paths["keeper"], paths["c"], same=True)
    expected_marks, expected_pairs = list_marks(library), set(library.pair_marks())

    library.remove(create_plan(library, paths, "a"))
    passed = {(text, "keeper", True) for text in ("passed", "agreed", "flipped", "deleted")}
    assert list_marks(library) == passed | {("conflict", "keeper", False)}
    pairs = {(*sorted([pair.a.stem, pair.b.stem]), pair.same) for pair in library.pair_marks()}
    assert pairs == {("b", "keeper", False), ("c", "keeper", True)}

    library.mark("flipped", wrong=[paths["keeper"]])
    library.unmark("deleted", [paths["keeper"]])
    library.restore_files()
    assert list_marks(library) == expected_marks | {("flipped", "keeper", False)}
    assert set(library.pair_marks()) == expected_pairs


@pytest.mark.parametrize("second_value", [True, False])
def test_keeper_retains_a_mark_of_a_file_that_is_still_removed(second_value, library, paths):
    for name, value in ("a", True), ("b", second_value):
        library.mark("rex", **{"right" if value else "wrong": [paths[name]]})
        library.mark_pair(paths[name], paths["c"], same=value)
    expected = snapshot_marks(library.store)
    first, _ = [library.remove(create_plan(library, paths, name)) for name in "ab"]

    library.restore_files(first.run_id)
    assert list_marks(library) == {("rex", "a", True), ("rex", "keeper", second_value)}
    assert sorted(pair.same for pair in library.pair_marks()) == [second_value, True]
    library.restore_files()
    assert snapshot_marks(library.store) == expected


def test_restoring_random_removals_restores_all_marks(library, paths, monkeypatch):
    monkeypatch.setattr(PreflightChecker, "check_protection_rules", lambda *_: None)
    rng = random.Random(0)
    photo_ids = sorted({get_member(library.store, path).photo_id for path in paths.values()})
    for _ in range(8):
        for text in "x", "y":
            marks.delete_text_marks(library.store, text)
            marked_ids = rng.sample(photo_ids, 2)
            marks.save_text_marks(
                library.store, text, {photo_id: rng.random() < 0.5 for photo_id in marked_ids}
            )
        marks.save_pair_mark(library.store, *rng.sample(photo_ids, 2), rng.random() < 0.5)
        expected = snapshot_marks(library.store)

        first, second, third, fourth, _ = rng.sample(sorted(paths), 5)
        library.remove(create_plan(library, paths, first, second, keeper=third))
        library.remove(create_plan(library, paths, third, keeper=fourth))
        assert {mark.text for mark in library.marks()} == {"x", "y"}
        assert [len(library.restore_files().restored) for _ in range(2)] == [1, 2]
        assert snapshot_marks(library.store) == expected


def run_until_killed(library_path, operation, kill_index):
    """Run `operation(store)` in a child, and kill it after write number `kill_index`.

    Returns whether it was killed before it finished.
    """
    process_id = os.fork()
    if process_id == 0:
        write_indices = itertools.count()
        write_names = {"fsync", "unlink", "replace", "commit", "sendfile", "copy_file_range"}

        def kill_after_write(_frame, event, function):
            is_write = event == "c_return" and function.__name__ in write_names
            if is_write and next(write_indices) == kill_index:
                os.kill(os.getpid(), signal.SIGKILL)

        exit_code = 1
        try:
            store = Store(library_path)
            sys.setprofile(kill_after_write)
            operation(store)
            exit_code = 0
        finally:
            os._exit(exit_code)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
    assert exit_code in (0, -signal.SIGKILL)
    return exit_code != 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("killed_operation", ["remove", "restore"])
def test_kill_after_any_write_is_undone(
    killed_operation, library, root, paths, monkeypatch, request
):
    """The trash is on another device, which takes the most steps."""
    data_home = request.getfixturevalue("other_device")
    monkeypatch.setenv("XDG_DATA_HOME", str(data_home))
    plan = create_plan(library, paths, "a")
    if killed_operation == "remove":
        plan, _ = add_sidecar(plan, monkeypatch)
    library.mark("rex", right=[paths["a"]])
    expected_files, expected_marks = snapshot_files(root), snapshot_marks(library.store)
    operations = {
        "remove": lambda store: remover.execute_plan(store, plan),
        "restore": restore.restore_run,
    }

    for kill_index in itertools.count():
        if killed_operation == "restore":
            library.remove(plan)
        library.close()  # SQLite connections must not cross a fork
        was_killed = run_until_killed(library.path, operations[killed_operation], kill_index)
        if any(run.restored_count < run.file_count for run in library.list_removals()):
            assert library.restore_files().failed == ()
        assert (snapshot_files(root), snapshot_files(data_home)) == (expected_files, {})
        assert snapshot_marks(library.store) == expected_marks
        assert get_member(library.store, paths["a"]).path == paths["a"]
        if not was_killed:
            break
    assert kill_index > 10


def test_torn_last_line_loses_no_other_entry(library, paths):
    log_path = library.remove(create_plan(library, paths, "a")).log
    line = log_path.read_bytes()
    log_path.write_bytes(b"[]\n\xff\0\n7\n" + line + line[:50])
    library.remove(create_plan(library, paths, "b"))
    assert [library.restore_files().restored for _ in range(2)] == [(paths["b"],), (paths["a"],)]


def test_log_without_run_ids_or_digests_is_restored(
    library, root, paths, tmp_path, trash_directory
):
    expected_files = snapshot_files(root)
    start = datetime(2024, 6, 30, 12).astimezone()
    lines = []
    for name, seconds in ("identical", 0), ("a", 2), ("b", 3600), ("c", 3601):
        time, path = start + timedelta(seconds=seconds), paths[name]
        target = trash_directory / "files" / path.name if seconds < 60 else tmp_path / "out" / name
        file_moves.move_file(path, target)
        record = f"[Trash Info]\nPath={quote(bytes(path))}\nDeletionDate={time:%Y-%m-%dT%H:%M:%S}\n"
        if seconds < 60:
            write_file(trash_directory / f"info/{path.name}.trashinfo", record.encode())
            # An unrelated file was trashed from the same path in the same second.
            write_file(trash_directory / f"info/0{path.name}.trashinfo", record.encode())
            write_file(trash_directory / f"files/0{path.name}", b"unrelated")
        entry = {"time": time.isoformat(), "path": path, "to": "trash" if seconds < 60 else target}
        lines.append(json.dumps(entry | {"kind": "copy", "kept": paths["keeper"]}, default=str))
    removal_log.get_log_path(library.store).write_text("\n".join(lines) + "\n")
    library.index()

    runs = [(run.run_id, run.to, run.file_count) for run in library.list_removals()]
    assert runs == [("20240630-130000", tmp_path / "out", 2), ("20240630-120000", None, 2)]
    assert library.restore_files().restored == (paths["b"], paths["c"])
    assert library.restore_files("20240630-120000").restored == (paths["identical"], paths["a"])
    assert (snapshot_files(root), library.status().files) == (expected_files, 5)


def test_forget_removes_a_directory_from_the_log(library, root, photo_bytes, tmp_path, caplog):
    directories = {"keeper": "private", "a": "private", "b": "private2", "c": "private"}
    paths = {}
    for (name, directory), content in zip(directories.items(), photo_bytes, strict=True):
        paths[name] = write_file(root / directory / f"{name}.jpg", content)
    digests = [file_moves.compute_hex_digest(paths[name]) for name in ("keeper", "a", "c")]
    library.index(root)
    library.mark("secret", right=[paths["a"]])
    library.mark("rex", right=[paths["b"]])
    library.mark_pair(paths["b"], paths["c"], same=False)
    log_path = library.remove(create_plan(library, paths, "a", "b"), move_to=tmp_path / "out").log

    library.forget(root / "private")
    assert "can no longer restore 1 removed" in caplog.text
    text = log_path.read_text()
    assert [trace for trace in ("private/", "secret", *digests) if trace in text] == []
    assert library.restore_files().restored == (paths["b"],)
    assert list_marks(library) == {("rex", "b", True)}
    with pytest.raises(NotFound):
        library.restore_files()
