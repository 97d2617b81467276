"""`Library.duplicates`: group structure, keepers, pair marks and cached results."""

import os
import shutil

import pytest
from PIL import Image, ImageOps
from sqlalchemy import select

from nearshot.duplicates import candidates
from nearshot.duplicates.matching.matcher import FeatureMatcher
from nearshot.errors import UsageError
from nearshot.store import schema
from nearshot.store.duplicates import ALGORITHM_VERSION
from tests.duplicates.helpers import (
    set_old_mtime,
)
from tests.support.scenes import (
    add_grain,
    make_scene,
    resize_image,
    save_photo,
    summarize_groups,
)

NOON = "2024:06:30 12:00:00"


def index_and_summarize(library, *directories, **options):
    library.index(*directories)
    return summarize_groups(library.duplicates(**options))


def test_copies_are_grouped_before_edits_are_attached(library, root):
    original = save_photo(root / "original.jpg", make_scene(1))
    shutil.copy(original, root / "original copy.jpg")
    small = save_photo(root / "small.jpg", resize_image(Image.open(original), 0.6), 80)
    shutil.copy(small, root / "small copy.jpg")
    crop = save_photo(root / "crop.jpg", make_scene(1).crop((20, 10, 280, 220)))
    save_photo(root / "crop (1).jpg", Image.open(crop), 50)
    save_photo(root / "other.jpg", make_scene(2))
    library.index(root)

    [group] = library.duplicates()
    assert group.keep.path == original
    assert {member.path.name: (member.kind, member.of.name) for member in group.others} == {
        "original copy.jpg": ("identical", "original.jpg"),
        "small.jpg": ("copy", "original.jpg"),
        "small copy.jpg": ("copy", "original.jpg"),
        "crop.jpg": ("edit", "original.jpg"),
        "crop (1).jpg": ("copy", "crop.jpg"),
    }
    assert group.reason == "more detail, the whole picture"
    assert group.freeable == sum(member.size for member in group.others if member.path != crop)


def test_burst_frames_of_a_still_scene_are_similar(library, root):
    for name, fraction in ("a.jpg", 10), ("b.jpg", 35):
        save_photo(root / name, make_scene(1), taken=f"{NOON}.{fraction}")
    save_photo(root / "c.jpg", make_scene(2), taken=f"{NOON}.10")
    save_photo(root / "d.jpg", make_scene(2), 60, taken=NOON)  # It lacks only the subseconds.
    assert index_and_summarize(library, root) == {"c.jpg": {"d.jpg": "copy"}}
    assert summarize_groups(library.duplicates(similar=True))["a.jpg"] == {"b.jpg": "similar"}


def test_edit_with_later_date_and_no_camera_is_listed(library, root):
    save_photo(root / "a.jpg", make_scene(1), taken=NOON)
    save_photo(root / "b.jpg", make_scene(1).crop((20, 10, 280, 220)), taken="2025:01:01 09:00:00")
    assert index_and_summarize(library, root) == {"a.jpg": {"b.jpg": "edit"}}


def test_matches_are_not_transitive(library, root):
    panorama = make_scene(1, (640, 240))
    for name, left, right in ("a.jpg", 0, 330), ("b.jpg", 110, 430), ("c.jpg", 230, 550):
        save_photo(root / name, panorama.crop((left, 0, right, 240)))
    assert index_and_summarize(library, root) == {"a.jpg": {"b.jpg": "edit"}}
    assert library.compare(root / "b.jpg", root / "c.jpg").kind == "edit"


def test_animations_with_equal_first_frame_are_not_copies(library, root):
    for name, second_frame_seed in ("a.png", 2), ("b.png", 3):
        save_photo(
            root / name, make_scene(1), save_all=True, append_images=[make_scene(second_frame_seed)]
        )
    save_photo(root / "still.png", make_scene(1))
    assert index_and_summarize(library, root) == {"a.png": {"b.png": "edit", "still.png": "edit"}}


def test_intact_original_with_metadata_is_the_keeper(library, root):
    for seed, name in enumerate(["damaged", "upscaled", "stripped"]):
        original = save_photo(root / f"{name} source.jpg", make_scene(seed), 85, taken=NOON)
        if name == "damaged":
            large = save_photo(
                root / "damaged.jpg", resize_image(make_scene(seed), 2), 95, taken=NOON
            )
            os.truncate(large, large.stat().st_size * 2 // 3)
        elif name == "upscaled":
            save_photo(root / "upscaled.jpg", resize_image(Image.open(original), 2), 95, taken=NOON)
        else:
            save_photo(root / "stripped.jpg", make_scene(seed), 85)
        set_old_mtime(root / f"{name}.jpg")
    library.index(root)
    assert {group.keep.path.name: group.reason for group in library.duplicates()} == {
        "damaged source.jpg": "not damaged",
        "upscaled source.jpg": "not an enlargement",
        "stripped source.jpg": "has its date",
    }


def test_identical_files_are_grouped_without_comparison(library, root, monkeypatch):
    content = save_photo(root / "0.jpg", make_scene(1).resize((32, 24))).read_bytes()
    for number in range(1, 5000):
        (root / f"{number}.jpg").write_bytes(content)
    library.index(root)
    monkeypatch.delattr(FeatureMatcher, "match_photos")
    monkeypatch.delattr(FeatureMatcher, "match_photos_thoroughly")
    [group] = library.duplicates()
    assert [member.kind for member in group.others] == ["identical"] * 4999


def test_many_copies_form_one_group_at_linear_cost(library, root, verified_pairs, monkeypatch):
    """The files of one quality have equal embeddings, and so only each other as neighbors."""
    monkeypatch.setattr(candidates, "MAX_NEIGHBORS", 6)
    monkeypatch.setattr(candidates, "SEARCH_DEPTH", 8)
    for number in range(60):
        quality = 95 - 10 * (number % 5)
        source = make_scene(1, (160, 120)) if quality == 95 else Image.open(root / "0.jpg")
        save_photo(root / f"{number}.jpg", source, quality, comment=str(number))
    library.index(root)
    [group] = library.duplicates()
    assert [member.kind for member in group.others] == ["copy"] * 59
    assert len(verified_pairs) < 3 * 60


def record_matched_pairs(monkeypatch):
    """Return a list that receives the photo ids of every later thumbnail match."""
    pairs = []

    def add_recording(method):
        def record_pair(matcher, *photo_ids):
            pairs.append(photo_ids)
            return method(matcher, *photo_ids)

        return record_pair

    for name in "match_photos", "match_photos_thoroughly":
        monkeypatch.setattr(FeatureMatcher, name, add_recording(getattr(FeatureMatcher, name)))
    return pairs


def test_second_run_compares_only_new_photos(library, root, monkeypatch):
    # With so few photos, even a random model ranks the mirror image among the examined neighbors.
    for seed in (1, 2, 3, 5):
        save_photo(root / f"{seed}.jpg", make_scene(seed))
    save_photo(root / "mirror.jpg", ImageOps.mirror(make_scene(1)), 80)
    first_groups = index_and_summarize(library, root)
    pairs = record_matched_pairs(monkeypatch)
    assert (
        summarize_groups(library.duplicates()) == first_groups == {"1.jpg": {"mirror.jpg": "edit"}}
    )
    assert not pairs

    save_photo(root / "small.jpg", resize_image(make_scene(5), 0.6))
    assert index_and_summarize(library) == first_groups | {"5.jpg": {"small.jpg": "copy"}}
    new_id = library.search(like=[root / "small.jpg"], limit=1)[0].id
    assert pairs
    assert all(new_id in pair for pair in pairs)


def test_returning_photo_is_compared_with_photos_added_since(library, root, tmp_path):
    first = save_photo(root / "first.jpg", make_scene(1))
    save_photo(root / "other.jpg", make_scene(2))
    assert index_and_summarize(library, root) == {}
    first.rename(tmp_path / "away.jpg")
    save_photo(root / "small.jpg", resize_image(make_scene(1), 0.6))
    assert index_and_summarize(library) == {}
    (tmp_path / "away.jpg").rename(first)
    assert index_and_summarize(library) == {"first.jpg": {"small.jpg": "copy"}}


@pytest.mark.parametrize("has_thumbnails", [True, False])
def test_results_are_not_cached_while_a_drive_is_offline(library, root, tmp_path, has_thumbnails):
    drive = save_photo(tmp_path / "drive/first.jpg", make_scene(1)).parent
    save_photo(root / "small.jpg", resize_image(make_scene(1), 0.6))
    library.index(root, drive)
    drive.rename(tmp_path / "unplugged")
    if not has_thumbnails:
        shutil.rmtree(library.store.cache_directory / "thumbnails")
    assert index_and_summarize(library) == (
        {"first.jpg": {"small.jpg": "edit"}} if has_thumbnails else {}
    )
    (tmp_path / "unplugged").rename(drive)
    assert index_and_summarize(library) == {"first.jpg": {"small.jpg": "copy"}}


def test_copies_stay_grouped_after_original_is_forgotten(library, root, tmp_path):
    originals = save_photo(tmp_path / "originals/first.jpg", make_scene(1)).parent
    save_photo(root / "small.jpg", resize_image(make_scene(1), 0.8))
    save_photo(root / "smaller.jpg", resize_image(make_scene(1), 0.5))
    assert len(index_and_summarize(library, originals, root)["first.jpg"]) == 2
    library.forget(originals)
    assert summarize_groups(library.duplicates()) == {"small.jpg": {"smaller.jpg": "copy"}}


def test_pair_marks_split_and_merge_groups_and_survive_a_rename(library, root):
    path_a = save_photo(root / "a.jpg", make_scene(1))
    path_b = save_photo(root / "b.jpg", resize_image(make_scene(1), 0.8))
    path_c = save_photo(root / "c.jpg", resize_image(make_scene(1), 0.6))
    path_d = save_photo(root / "d.jpg", add_grain(make_scene(2), 0, 1).resize((160, 120)))
    assert index_and_summarize(library, root) == {"a.jpg": {"b.jpg": "copy", "c.jpg": "copy"}}

    library.mark_pair(path_b, path_c, same=False)  # neither is the keeper
    assert summarize_groups(library.duplicates()) == {"a.jpg": {"b.jpg": "copy"}}
    library.mark_pair(path_b, path_d, same=True)
    path_d.rename(root / "moved.jpg")
    assert index_and_summarize(library) == {"a.jpg": {"b.jpg": "copy", "moved.jpg": "edit"}}
    library.mark_pair(path_a, path_b, same=False)
    expected = {"a.jpg": {"c.jpg": "copy"}, "b.jpg": {"moved.jpg": "edit"}}
    assert summarize_groups(library.duplicates()) == expected
    assert library.compare(path_a, path_b).kind is None


def test_directories_limit_groups_and_keep_in_selects_the_keeper(library, root, tmp_path):
    first = save_photo(root / "trip/a.jpg", make_scene(1))
    shutil.copy(first, root / "trip/b.jpg")
    (root / "trip2").mkdir()
    shutil.copy(first, root / "trip2/c.jpg")
    assert index_and_summarize(library, root, folders=[root / "trip"]) == {
        "a.jpg": {"b.jpg": "identical"}
    }
    [group] = library.duplicates(folders=[root / "trip"], keep_in=root / "trip2")
    assert (group.keep.path.name, group.reason) == ("c.jpg", "in the folder to keep")
    (tmp_path / "elsewhere").mkdir()
    with pytest.raises(UsageError, match="no indexed photo"):
        library.duplicates(keep_in=tmp_path / "elsewhere")


def test_results_of_another_algorithm_version_are_recomputed(library, root):
    save_photo(root / "a.jpg", make_scene(1))
    save_photo(root / "crop.jpg", make_scene(1).crop((20, 10, 280, 220)))
    expected = {"a.jpg": {"crop.jpg": "edit"}}
    assert index_and_summarize(library, root) == expected

    with library.store.open_transaction() as connection:
        connection.execute(schema.verdicts.update().values(kind="similar"))
    # A result of the current version is reused.
    assert summarize_groups(library.duplicates()) == {}

    with library.store.open_transaction() as connection:
        connection.execute(schema.links.update().values(kind="similar"))
        for table in schema.examined, schema.links, schema.verdicts:
            connection.execute(table.update().values(algorithm_version=0))
    assert summarize_groups(library.duplicates()) == expected
    with library.store.open_connection() as connection:
        for table in schema.examined, schema.links, schema.verdicts:
            versions = set(connection.scalars(select(table.c.algorithm_version)))
            assert versions == {ALGORITHM_VERSION}
