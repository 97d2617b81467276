"""Planning and executing a removal: which files move, and the checks before each move."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
from PIL import Image

from nearshot.duplicates.removal import planner, rules
from nearshot.duplicates.removal.file_moves import is_same_file
from nearshot.duplicates.types import Kind
from nearshot.errors import NotFound, UsageError
from tests.duplicates.helpers import (
    copy_file,
    get_removed_names,
    get_skip_reasons_by_name,
    index_and_plan,
)
from tests.media.samples import encode_dng
from tests.support.scenes import (
    make_scene,
    resize_image,
    save_photo,
    summarize_groups,
)


@pytest.fixture
def group_root(root):
    """A root with an original and a crop, an identical file of each, and a downscaled copy."""
    original = save_photo(root / "original.jpg", make_scene(1))
    copy_file(original, root / "trip/duplicate.jpg")
    save_photo(root / "trip/small.jpg", resize_image(Image.open(original), 0.6))
    crop = save_photo(root / "crop.jpg", make_scene(1).crop((20, 10, 280, 220)))
    copy_file(crop, root / "crop duplicate.jpg")
    return root


def test_only_identical_files_and_copies_move_without_overwriting(library, group_root, tmp_path):
    output_directory = tmp_path / "out"
    existing_file = output_directory / "photos/trip/duplicate.jpg"
    existing_file.parent.mkdir(parents=True)
    existing_file.write_text("unrelated")
    plan = index_and_plan(library, group_root)
    assert [(total.folder, total.files) for total in plan.by_folder()] == [
        (group_root, 1),
        (group_root / "trip", 2),
    ]

    outcome = library.remove(plan, move_to=output_directory)
    assert {path.name for path in group_root.rglob("*.jpg")} == {"original.jpg", "crop.jpg"}
    assert {file.to.relative_to(output_directory).as_posix() for file in outcome.moved} == {
        "photos/crop duplicate.jpg",
        "photos/trip/small.jpg",
        "photos/trip/duplicate (2).jpg",
    }
    assert existing_file.read_text() == "unrelated"
    assert sum(file.to.stat().st_size for file in outcome.moved) == outcome.size == plan.size
    entries = [json.loads(line) for line in outcome.log.read_text().splitlines()]
    assert [(entry["path"], entry["to"]) for entry in entries] == [
        (str(file.path), str(file.to)) for file in outcome.moved
    ]
    assert summarize_groups(library.duplicates()) == {"original.jpg": {"crop.jpg": "edit"}}
    for destination in group_root / "spare", group_root.parent:
        with pytest.raises(UsageError, match="inside"):
            library.remove(plan, move_to=destination)


def test_removal_does_not_follow_a_link_out_of_the_directory(library, root, tmp_path):
    copy_file(save_photo(root / "a.jpg", make_scene(1)), tmp_path / "archive/a longer name.jpg")
    (root / "album").symlink_to(tmp_path / "archive")
    plan = index_and_plan(library, root, folders=[root])
    assert get_skip_reasons_by_name(plan) == {
        "a longer name.jpg": "it is outside the specified directories"
    }


def test_nothing_is_removed_while_the_keeper_is_offline(library, root, tmp_path):
    drive = tmp_path / "drive"
    save_photo(
        root / "small.jpg",
        resize_image(Image.open(save_photo(drive / "a.jpg", make_scene(1))), 0.6),
    )
    assert get_removed_names(index_and_plan(library, root, drive)) == {"small.jpg"}
    drive.rename(tmp_path / "unplugged")
    assert not index_and_plan(library).removals


@pytest.mark.parametrize("sidecar", ["a.jpg(1).json", "a.jpg.supplemental-metadata(1).json"])
def test_a_numbered_takeout_file_stays_with_its_sidecar(library, root, sidecar):
    copy_file(save_photo(root / "a.jpg", make_scene(1)), root / "a(1).jpg")
    for name in "a.jpg.json", sidecar:
        (root / name).touch()
    assert get_skip_reasons_by_name(index_and_plan(library, root)).keys() == {"a(1).jpg"}


def test_changed_or_missing_keeper_blocks_its_whole_group(library, group_root, tmp_path):
    library.index(group_root)
    groups, keeper = library.duplicates(), group_root / "original.jpg"
    plan, stat = library.plan_removal(groups), keeper.stat()
    content = bytearray(keeper.read_bytes())
    content[len(content) // 2] ^= 1
    keeper.write_bytes(content)
    os.utime(keeper, ns=(stat.st_atime_ns, stat.st_mtime_ns))

    for _ in "changed", "vanished":
        outcome = library.remove(plan, move_to=tmp_path / "out")
        assert not outcome.moved
        assert [skipped.reason for skipped in outcome.held] == [rules.KEEPER_UNAVAILABLE] * 3
        keeper.unlink(missing_ok=True)
    assert not library.plan_removal(groups).removals


def test_each_file_is_verified_again_before_its_move(library, group_root, tmp_path):
    plan = index_and_plan(library, group_root)
    save_photo(group_root / "trip/duplicate.jpg", make_scene(2))
    (group_root / "crop duplicate.xmp").touch()
    outcome = library.remove(plan, move_to=tmp_path / "out")
    assert get_skip_reasons_by_name(outcome).keys() == {"duplicate.jpg", "crop duplicate.jpg"}

    (group_root / "crop duplicate.xmp").unlink()
    [group] = library.duplicates()
    [crop] = [member for member in group.others if member.path.name == "crop.jpg"]
    plan = library.plan_removal([replace(group, others=[replace(crop, kind=Kind.COPY)])])
    outcome = library.remove(plan, move_to=tmp_path / "out")
    assert get_skip_reasons_by_name(outcome) == {
        "crop.jpg": "it differs from its keeper at full size"
    }


def test_selected_files_are_removed_only_if_one_member_remains(library, group_root, tmp_path):
    library.index(group_root)
    groups = library.duplicates()
    file_ids = {member.path.name: member.file_id for member in groups[0].members}
    assert not library.plan_removal(groups, chosen=file_ids.values()).removals
    with pytest.raises(NotFound):
        library.plan_removal(groups, chosen=[999])

    all_but_one = [file_id for name, file_id in file_ids.items() if name != "crop.jpg"]
    library.remove(library.plan_removal(groups, chosen=all_but_one), move_to=tmp_path / "out")
    assert [path.name for path in group_root.rglob("*.jpg")] == ["crop.jpg"]
    assert not library.plan_removal(groups, chosen=[file_ids["crop.jpg"]]).removals


def test_later_pair_mark_protects_a_member_of_a_stale_group(library, group_root):
    library.index(group_root)
    groups = library.duplicates()
    library.mark_pair(group_root / "original.jpg", group_root / "trip/small.jpg", same=False)
    assert get_skip_reasons_by_name(library.plan_removal(groups)).keys() == {"small.jpg"}


def test_companions_and_photo_libraries_protect_files(library, root):
    original = save_photo(root / "a/IMG.jpg", make_scene(1))
    (root / "a/IMG.xmp").touch()
    companions = [
        "b.CR2",
        "c.MOV",
        "d.jpg.xmp",
        "E.XMP",
        "f.AAE",
        "g.jpg.metadata.json",
        "h.en.xmp",
    ]
    for name in companions:
        copy_file(original, root / f"{name[0].lower()}.jpg")
        (root / name).touch()
    copy_file(original, root / "Mine.photoslibrary/originals/managed.jpg")
    copy_file(original, root / "plain.jpg")
    save_photo(root / "plain.old.jpg", make_scene(2))
    (root / "plain.old.xmp").touch()
    plan = index_and_plan(library, root)
    assert get_removed_names(plan) == {"plain.jpg"}
    assert len(plan.held) == 1 + len(companions)


def test_raw_file_is_removed_only_if_identical(library, root):
    for name, seed, padding in ("original", 1, b""), ("second", 1, b"more"), ("pair", 2, b""):
        (root / f"{name}.dng").write_bytes(
            encode_dng(make_scene(seed), preview=make_scene(seed)) + padding
        )
    copy_file(root / "original.dng", root / "original duplicate.dng")
    save_photo(root / "pair.jpg", make_scene(2))
    assert get_removed_names(index_and_plan(library, root)) == {"original duplicate.dng"}
    expected = {"original.dng": {"original duplicate.dng": "identical", "second.dng": "edit"}}
    assert summarize_groups(library.duplicates()) == expected
    assert library.compare(root / "pair.dng", root / "pair.jpg").kind == "edit"


def test_metadata_that_the_keeper_lacks_protects_a_copy(library, root):
    save_photo(root / "original.jpg", make_scene(1), latitude=50)
    extras = {"rating": 4, "keyword": "Lisbon", "latitude": 38, "taken": "2024:06:30 12:00:00"}
    small = resize_image(Image.open(root / "original.jpg"), 0.6)
    for name, value in extras.items():
        save_photo(root / f"{name}.jpg", small, 80, **{name: value})
    save_photo(root / "same location.jpg", small, 80, latitude=50)
    plan = index_and_plan(library, root)
    assert get_removed_names(plan) == {"same location.jpg"}
    assert get_skip_reasons_by_name(plan) == {
        "rating.jpg": "it has EXIF Rating, which its keeper lacks",
        "keyword.jpg": "it has XMP dc:subject, which its keeper lacks",
        "latitude.jpg": "it has EXIF GPSLatitude with a value that its keeper lacks",
        "taken.jpg": "it has EXIF DateTimeOriginal, which its keeper lacks",
    }


def test_keep_in_never_removes_the_better_file(library, root):
    for seed, scale in (1, 0.6), (2, 1):
        original = save_photo(root / f"camera/{seed}.jpg", make_scene(seed))
        save_photo(root / f"keep/worse {seed}.jpg", resize_image(Image.open(original), scale), 50)
    plan = index_and_plan(library, root, keep_in=root / "keep")
    assert not plan.removals
    assert get_skip_reasons_by_name(plan).keys() == {"1.jpg", "2.jpg"}


def test_backup_is_removed_only_if_keep_in_selects_the_other_drive(library, root, monkeypatch):
    monkeypatch.setattr(planner, "get_device_id", lambda path: path.parent.name)
    copy_file(save_photo(root / "disk/a.jpg", make_scene(1)), root / "backup/b.jpg")
    assert "another drive" in get_skip_reasons_by_name(index_and_plan(library, root))["b.jpg"]
    assert get_removed_names(index_and_plan(library, keep_in=root / "disk")) == {"b.jpg"}
    assert get_removed_names(index_and_plan(library, keep_in=root / "backup")) == {"a.jpg"}
    assert not index_and_plan(library, keep_in=root).removals


def test_nothing_outside_the_specified_directories_is_removed(library, group_root):
    copy_file(group_root / "original.jpg", group_root / "trip2/duplicate2.jpg")
    library.index(group_root)
    plan = library.plan_removal(library.duplicates(), folders=[group_root / "trip"])
    assert get_removed_names(plan) == {"duplicate.jpg", "small.jpg"}
    plan = index_and_plan(library, folders=[group_root / "trip2"], keep_in=group_root / "trip")
    assert get_removed_names(plan) == {"duplicate2.jpg"}


def test_file_is_not_removed_in_favor_of_a_link_to_it(library, root):
    real = save_photo(root / "real.jpg", make_scene(1))
    (root / "links").mkdir()
    (root / "links/soft.jpg").symlink_to(real)
    os.link(real, root / "hard.jpg")
    save_photo(root / "other.jpg", make_scene(2))
    (root / "links/link to other.jpg").symlink_to(
        copy_file(root / "other.jpg", root / "other duplicate.jpg")
    )
    assert not index_and_plan(library, root).removals
    assert get_removed_names(index_and_plan(library, keep_in=root / "links")) == {"other.jpg"}


def test_share_that_is_mounted_twice_is_detected(root, monkeypatch):
    """Its two mounts have different device numbers."""
    original = save_photo(root / "share/a.jpg", make_scene(1))
    (root / "again").symlink_to(root / "share")
    monkeypatch.setattr(type(original), "samefile", lambda *_: False)
    monkeypatch.setattr(planner, "get_device_id", lambda path: path.parent.name)
    assert is_same_file(root / "again/a.jpg", original)
    assert not is_same_file(copy_file(original, root / "backup/a.jpg"), original)
    assert os.listdir(root / "share") == ["a.jpg"]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it would use the real trash")
def test_trash_prompts_on_a_terminal_and_handles_any_file_name(library, root, tmp_path):
    import pty

    duplicate = copy_file(
        save_photo(root / "a.jpg", make_scene(1)), root / os.fsdecode(b"caf\xe9 \x1b[31m.jpg")
    )
    library.index(root)
    command = [sys.executable, "-m", "nearshot", "--library", library.path, "duplicates", "--trash"]
    env = os.environ | {"HOME": str(tmp_path), "XDG_DATA_HOME": str(tmp_path / "data")}
    controller_fd, terminal_fd = pty.openpty()
    for answer, exit_code in (b"n\n", 1), (b"y\n", 0):
        assert duplicate.exists()
        os.write(controller_fd, answer)
        process = subprocess.run(
            command, stdin=terminal_fd, env=env, capture_output=True, timeout=300
        )
        assert process.returncode == exit_code, process.stderr
        assert b"\x1b" not in process.stdout + process.stderr
    os.close(controller_fd)
    os.close(terminal_fd)
    assert os.listdir(root) == ["a.jpg"]
    assert os.listdir(tmp_path / "data/Trash/files") == [duplicate.name]
