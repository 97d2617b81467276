"""Sidecars, training sets, names and tags: which file is the keeper, and which may be removed."""

import errno
import os

import pytest
from PIL import Image, ImageEnhance
from PIL.ExifTags import Base as Tag

from nearshot.duplicates.protection.unique_content import InventoryCache
from nearshot.duplicates.removal import rules
from nearshot.duplicates.removal.preflight import PreflightChecker
from nearshot.store.training_sets import ExampleRecord, add_example_set, delete_example_set
from tests.duplicates.helpers import (
    copy_file,
    get_removed_paths,
    get_skip_reasons,
    index_and_plan,
    set_attribute,
    set_old_mtime,
)
from tests.media.inventory.samples import make_xmp
from tests.support.scenes import (
    make_scene,
    resize_image,
    save_photo,
)


def build_exif(software=None):
    exif = Image.Exif()
    exif.update({Tag.Make: "Acme", Tag.Model: "One"})
    if software:
        exif[Tag.Software] = software
    return exif


@pytest.fixture
def album(root):
    """An album directory that repeats a photo of `year/` with an identical sidecar."""
    original = set_old_mtime(save_photo(root / "year/a.jpg", make_scene(1)))
    copy_file(original, root / "album/a.jpg")
    for directory in "year", "album":
        (root / directory / "a.jpg.json").write_text('{"description": "harbor"}')
    return root / "album"


def test_identical_photo_is_removed_with_identical_sidecar(library, root, album, tmp_path):
    plan = index_and_plan(library, root)
    assert [removal.sidecars for removal in plan.removals] == [(album / "a.jpg.json",)]
    library.remove(plan, move_to=tmp_path / "out")
    assert os.listdir(album) == []
    assert sorted(os.listdir(root / "year")) == ["a.jpg", "a.jpg.json"]


def change_sidecar(album):
    (album / "a.jpg.json").write_text('{"description": "HARBOR"}')


def change_keeper_sidecar(album):
    change_sidecar(album.parent / "year")


def link_keeper_sidecar(album):
    (album.parent / "year/a.jpg.json").unlink()
    (album.parent / "year/a.jpg.json").symlink_to(album / "a.jpg.json")


def add_sidecar_owner(album):
    save_photo(album / "a-edited.jpg", make_scene(2))


def add_companion(album):
    (album / "a.caption").write_text("harbor")


def add_identical_videos(album):
    for directory in album, album.parent / "year":
        (directory / "a.MOV").write_text("video")


def add_attribute(album):
    set_attribute(album / "a.jpg", "user.xdg.tags", b"harbor")


def add_sidecar_attribute(album):
    set_attribute(album / "a.jpg.json", "user.xdg.tags", b"harbor")


@pytest.mark.parametrize(
    ("change", "expected_reason"),
    [
        (change_sidecar, "a .json file"),
        (change_keeper_sidecar, "a .json file"),
        (link_keeper_sidecar, "a .json file"),
        (add_sidecar_attribute, "a .json file"),
        (add_sidecar_owner, "shares a sidecar with a-edited.jpg"),
        (add_companion, "a .caption file"),
        (add_identical_videos, "a .mov file"),
        (add_attribute, "user.xdg.tags"),
    ],
)
def test_change_on_disk_stops_planning_and_removal(library, root, album, change, expected_reason):
    library.index(root)
    groups = library.duplicates()
    [removal] = library.plan_removal(groups).removals
    checker = PreflightChecker(library.store, photos_by_id={})
    assert checker.check_protection_rules(removal) is None
    change(album)
    assert expected_reason in checker.check_protection_rules(removal)
    assert expected_reason in get_skip_reasons(library.plan_removal(groups))[album / "a.jpg"]


def test_sidecar_of_two_removed_photos_moves_with_the_last(library, root, album, tmp_path):
    edit = set_old_mtime(save_photo(root / "year/a-edited.jpg", make_scene(2)))
    copy_file(edit, album / "a-edited.jpg")
    plan = index_and_plan(library, root)
    assert [removal.sidecars for removal in plan.removals] == [(), (album / "a.jpg.json",)]
    checker = PreflightChecker(library.store, photos_by_id={})
    assert "shares a sidecar" in checker.check_protection_rules(plan.removals[1])
    library.remove(plan, move_to=tmp_path / "out")
    assert os.listdir(album) == []


def test_recompressed_copy_stays_with_identical_sidecar(library, root, album):
    save_photo(album / "a.jpg", resize_image(Image.open(root / "year/a.jpg"), 0.6))
    expected = {album / "a.jpg": "it belongs with a .json file of its name"}
    assert get_skip_reasons(index_and_plan(library, root)) == expected


def test_tagged_identical_file_is_keeper_but_can_be_selected_manually(library, root, tmp_path):
    plain = set_old_mtime(save_photo(root / "a.jpg", make_scene(1)))
    tagged = copy_file(plain, root / "family/a.jpg")
    set_attribute(tagged, "user.xdg.tags", b"harbor")
    assert get_removed_paths(index_and_plan(library, root)) == {plain}
    [group] = library.duplicates()
    plan = library.plan_removal([group], chosen=[group.keep.file_id])
    assert [file.path for file in library.remove(plan, move_to=tmp_path / "out").moved] == [tagged]


@pytest.mark.parametrize("source", ["folders", "captions", "pairs"])
def test_training_files_are_protected(library, root, source):
    outside = set_old_mtime(save_photo(root / "a.jpg", make_scene(1)))
    first, second = (copy_file(outside, root / f"set/{label}/a.jpg") for label in "xy")
    save_photo(root / "b.jpg", make_scene(2))
    library.index(root)
    photo_id = library.duplicates()[0].keep.photo_id
    other_id = library.search(like=[root / "b.jpg"], limit=5)[0].id
    example = ExampleRecord(text="harbor", other_photo_id=None, photo_id=photo_id, is_positive=True)
    if source == "pairs":
        example = ExampleRecord(
            text=None, other_photo_id=photo_id, photo_id=other_id, is_positive=False
        )
    add_example_set(library.store, str(root / "set"), source, "checksum", [example])

    plan = index_and_plan(library, root)
    assert get_removed_paths(plan) == ({outside} if source == "folders" else set())
    assert set(get_skip_reasons(plan).values()) == {f"it is in the training set {root / 'set'}"}
    delete_example_set(library.store, root / "set")
    assert get_removed_paths(index_and_plan(library, root)) == {first, second}


def test_descriptive_name_is_kept(library, root):
    camera_file = set_old_mtime(save_photo(root / "DSC_0042.jpg", make_scene(1)))
    descriptive = copy_file(camera_file, root / "京都の桜.jpg")
    numbered = set_old_mtime(copy_file(camera_file, root / "京都の桜 (1).jpg"))
    renamed = save_photo(root / "Marta in Porto.jpg", resize_image(Image.open(camera_file), 0.6))
    plan = index_and_plan(library, root)
    assert get_removed_paths(plan) == {camera_file, numbered}
    assert {removal.keeper.path for removal in plan.removals} == {descriptive}
    assert get_skip_reasons(plan) == {renamed: "it has a descriptive name that its keeper lacks"}


def test_word_added_to_camera_name_is_preferred_or_protected(library, root):
    original = set_old_mtime(save_photo(root / "IMG_0001.jpg", make_scene(1)))
    small = resize_image(Image.open(original), 0.6)
    described_copy = save_photo(root / "IMG_0001_grandma.jpg", small)
    generated_copy = save_photo(root / "IMG_0001_small.jpg", small, 80)
    identical = set_old_mtime(save_photo(root / "IMG_0002.jpg", make_scene(2)))
    copy_file(identical, root / "IMG_0002_grandpa.jpg")

    plan = index_and_plan(library, root)

    assert get_removed_paths(plan) == {generated_copy, identical}
    expected = {described_copy: "it has a descriptive name that its keeper lacks"}
    assert get_skip_reasons(plan) == expected


@pytest.mark.parametrize("software", ["Picasa", "Adobe Photoshop Lightroom Classic 14", None])
def test_tagged_file_with_same_pixels_is_keeper(library, root, software):
    plain = set_old_mtime(save_photo(root / "card/a.jpg", make_scene(1), exif=build_exif()))
    save_photo(
        root / "family/a.jpg", make_scene(1), exif=build_exif(software), comment="Marta, 2019"
    )
    assert get_removed_paths(index_and_plan(library, root)) == {plain}


@pytest.mark.parametrize(
    ("edit_name", "software"), [("a-bearbeitet.jpg", None), ("b.jpg", "GIMP 3.2")]
)
def test_original_is_keeper_over_older_toned_version(library, root, edit_name, software):
    original = save_photo(root / "originals/a.jpg", make_scene(1))
    toned = ImageEnhance.Color(Image.open(original)).enhance(0.5)
    set_old_mtime(
        save_photo(root / edit_name, toned, exif=build_exif(software) if software else b"")
    )
    if software:
        save_photo(original, make_scene(1), exif=build_exif("Picasa"))
    library.index(root)
    assert [group.keep.path for group in library.duplicates()] == [original]


def test_unreadable_inventory_protects_copy(library, root, monkeypatch):
    original = save_photo(root / "a.jpg", make_scene(1))
    small = save_photo(root / "b.jpg", resize_image(Image.open(original), 0.6))
    monkeypatch.setattr(InventoryCache, "get_or_read", lambda self, photo, path: None)
    expected = {small: "its metadata cannot be read completely"}
    assert get_skip_reasons(index_and_plan(library, root)) == expected


def test_keeper_that_became_a_link_to_the_file_stops_removal(library, root):
    keeper = set_old_mtime(save_photo(root / "a.jpg", make_scene(1)))
    duplicate = copy_file(keeper, root / "b.jpg")
    [removal] = index_and_plan(library, root).removals
    keeper.unlink()
    keeper.symlink_to(duplicate)
    checker = PreflightChecker(library.store, photos_by_id={})
    assert checker.check_protection_rules(removal) == rules.SAME_FILE


def test_sidecar_in_linked_subdirectory_is_not_moved(library, root, album, tmp_path):
    for directory in root / "year/captions", tmp_path / "outside":
        directory.mkdir()
        (directory / "a.txt").write_text("harbor")
    (album / "captions").symlink_to(tmp_path / "outside")
    expected = {album / "a.jpg": "it belongs with a .txt file of its name"}
    assert get_skip_reasons(index_and_plan(library, root)) == expected


def test_unlistable_directory_protects_its_files(library, root, album, monkeypatch):
    def raise_io_error(path):
        raise OSError(errno.EIO, "Input/output error")

    library.index(root)
    groups = library.duplicates()
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", raise_io_error)
        plan = library.plan_removal(groups)
    assert "cannot be listed" in get_skip_reasons(plan)[album / "a.jpg"]


def test_technical_fields_do_not_make_a_copy_the_keeper(library, root):
    set_old_mtime(save_photo(root / "a.jpg", make_scene(1)))
    exif = Image.Exif()
    exif.update({Tag.Software: "ImageMagick 7.1", Tag.DateTime: "2025:02:03 04:05:06"})
    resaved = save_photo(root / "b.jpg", make_scene(1), exif=exif)
    assert get_removed_paths(index_and_plan(library, root)) == {resaved}


@pytest.mark.parametrize(
    ("options", "expected_kind"),
    [
        ({"comment": "Created with GIMP"}, "edit"),
        ({"xmp": make_xmp(attributes='xmp:CreatorTool="Affinity Photo 2"')}, "edit"),
        ({"xmp": make_xmp(attributes='xmp:CreatorTool="Resizer 2"')}, "copy"),
    ],
)
def test_editor_outside_the_software_tag_makes_an_edit(library, root, options, expected_kind):
    exif = build_exif("Firmware 1.0")
    make_scene(1).save(root / "a.jpg", quality=95, exif=exif)
    with Image.open(root / "a.jpg") as original:
        original.save(root / "b.jpg", quality=80, exif=exif, **options)
    library.index(root)
    (group,) = library.duplicates()
    assert [member.kind for member in group.others] == [expected_kind]
