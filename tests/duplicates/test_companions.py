"""Which files belong to a photo by name, and the cost of finding them."""

import os
import random
import unicodedata

import pytest

from nearshot.duplicates.protection import companion_finder, companion_index
from nearshot.duplicates.protection.companion_finder import CompanionFinder
from nearshot.duplicates.protection.companion_index import CompanionIndex
from nearshot.media.managed_libraries import is_managed_by_photo_app

LONG_STEM = "Screenshot_2023-11-02-08-15-44-907_org.example.reader"


def list_companions(photo_name, *other_names):
    return list(CompanionIndex([photo_name, *other_names]).iter_companions(photo_name))


def create_files(directory, *relative_paths):
    for relative_path in relative_paths:
        (directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (directory / relative_path).touch()


@pytest.mark.parametrize(
    ("photo_name", "companion_name"),
    [
        ("map.jpg", "map.jgw"),
        ("map.tif", "map.tif.aux.xml"),
        ("map.tif", "MAP.en.txt"),
        ("IMG_0001.jpg", "IMG_0001.en.xmp"),
        ("IMG_0001.jpg", "IMG_0001.caption.txt"),
        ("map.tif", "map"),
        ("map.tif", "map_notes.md"),
        ("map.jpg", "map.jpg_original"),
        ("map.jpg", "._map.jpg"),
        ("map.jpg", "map_01.jpg.xmp"),
        ("map.jpg", "map.heic.xmp"),
        ("café.jpg", unicodedata.normalize("NFD", "CAFÉ.txt")),
        (os.fsdecode(b"caf\xe9.jpg"), os.fsdecode(b"caf\xe9.jpg.json")),
        ("2020.01.02 0007.jpg", "2020.01.02 0007.xml"),
        ("IMG_4821.HEIC", "IMG_O4821.AAE"),
        ("IMG_E4821.HEIC", "IMG_4821.AAE"),
        ("IMG_4821.HEIC", "IMG_4821O.aae"),
        ("IMG_4821.HEIC", "IMG_4821_HEVC.MOV"),
        ("IMG_4821-99120.HEIC", "IMG_4821_HEVC-99120.MOV"),
        ("PXL_77.MP.jpg", "PXL_77.MP"),
        ("PXL_77.MP.jpg", "PXL_77.mp4"),
        ("PXL_77.RAW-01.COVER.jpg", "PXL_77.RAW-02.ORIGINAL.dng"),
        ("a.CR2", "a.jpg"),
        ("a.CR2.jpg", "a.CR2"),
        ("a.jpg", "a.jpg.supplemental-me.json"),
        ("a.b(2).jpg", "a.b.jpg(2).json"),
        ("a(2).jpg", "a.jpg.suppl(2).json"),
        ("a(2).jpg", "a(2).json"),
        ("a-edited.jpg", "a.jpg.json"),
        ("a-edited.jpg", "a.MP4"),
        ("a-ha editado.jpg", "a.jpg.json"),
        ("a-編集済み(1).jpg", "a.jpg.supplemental-metadata(1).json"),
        ("a-edited.jpg", "a.HEIC.json"),
        (f"{LONG_STEM}.png", f"{LONG_STEM[:46]}.json"),
        (f"{LONG_STEM[:47]}(1).png", f"{LONG_STEM[:46]}(1).json"),
        (f"{LONG_STEM[:44]}(1).png", f"{LONG_STEM[:44]}.p(1).json"),
    ],
)
def test_companion_is_matched_by_name(photo_name, companion_name):
    assert list_companions(photo_name, companion_name) == [companion_name]


@pytest.mark.parametrize(
    "other_names",
    [
        ["IMG_48210.txt"],
        ["IMG_482.txt"],
        ["IMG.json"],
        ["metadata.json", "Thumbs.db", ".DS_Store"],
        ["IMG_4821.png"],
        ["IMG_4821.jpg:Zone.Identifier"],
        ["IMG_4821.png", "IMG_4821.png.xmp"],
        ["IMG_4821_2.jpg", "IMG_4821_2.txt"],
        ["IMG_4821(1).jpg", "IMG_4821.jpg(1).json"],
    ],
)
def test_unrelated_file_is_not_a_companion(other_names):
    assert list_companions("IMG_4821.jpg", *other_names) == []


@pytest.mark.parametrize("name", ["IMG_0001.en.xmp", "IMG_0001.en.jpg.xmp", "IMG_0001.en.txt"])
def test_file_with_dotted_infix_belongs_to_the_longest_matching_photo(name):
    index = CompanionIndex(["IMG_0001.jpg", "IMG_0001.en.jpg", name])
    assert list(index.iter_companions("IMG_0001.jpg")) == []
    assert list(index.iter_companions("IMG_0001.en.jpg")) == [name]


def test_takeout_sidecar_is_owned_by_original_and_edit():
    index = CompanionIndex(["a.jpg", "a-bearbeitet.jpg", "b.jpg", "a.jpg.json"])
    assert set(index.iter_owners("a.jpg.json")) == {"a.jpg", "a-bearbeitet.jpg"}


def test_random_extension_is_a_companion():
    rng = random.Random(0)
    for _ in range(300):
        stem = "x" + "".join(rng.choices("abE019 ._-()é写", k=rng.randint(0, 60))) + "1"
        extension = "." + "".join(rng.choices("qwzk019", k=rng.randint(1, 8)))
        for name in stem + extension, f"{stem}.jpg{extension}":
            assert list_companions(f"{stem}.jpg", name) == [name]


def test_sidecars_in_subdirectories_are_found(tmp_path):
    expected = [".comments/a.jpg.xml", "CaptureOne/Settings160/a.jpg.cos", "captions/a.txt"]
    create_files(tmp_path, "a.jpg", *expected, "album/a.jpg", "album/a.xmp", "docs/a letter.txt")
    paths = CompanionFinder().iter_companions(str(tmp_path / "a.jpg"))
    assert sorted(paths) == [str(tmp_path / path) for path in expected]


@pytest.mark.parametrize("catalog", ["Lightroom/Main.lrcat", "Lightroom/Work/Work.lrcat"])
def test_lightroom_catalog_in_sibling_directory_manages_photos(tmp_path, catalog):
    create_files(tmp_path, f"Pictures/{catalog}", "Downloads/Lightroom/presets.zip")
    assert is_managed_by_photo_app(tmp_path / "Pictures/2019/2019-03-04/a.jpg")
    assert not is_managed_by_photo_app(tmp_path / "Downloads/a.jpg")


def test_junction_counts_as_link(tmp_path, monkeypatch):
    assert not companion_finder.is_link(tmp_path)
    monkeypatch.setattr(os.path, "isjunction", lambda path: path == tmp_path)
    assert companion_finder.is_link(tmp_path)


def count_lookup_operations(directory, photo_count, monkeypatch):
    """Return the names folded and the entries listed while each photo is checked and removed."""
    stems = [f"2020.01.02 {index:06}" for index in range(photo_count)]
    create_files(directory, *(stem + suffix for stem in stems for suffix in (".jpg", ".txt")))
    operations = []
    fold, list_directory = companion_index.fold_name, companion_finder._list_directory

    def record_listing(path):
        listing = list_directory(path)
        operations.append(listing[2])
        return listing

    with monkeypatch.context() as patch:
        patch.setattr(companion_index, "fold_name", lambda name: operations.append(1) or fold(name))
        patch.setattr(companion_finder, "_list_directory", record_listing)
        patch.setattr(companion_finder, "ENTRIES_PER_REFRESH", 16)
        finder = CompanionFinder()
        for stem in stems:
            path = str(directory / f"{stem}.jpg")
            finder.refresh_listing(path)
            assert list(finder.iter_companions(path)) == [str(directory / f"{stem}.txt")]
            os.remove(path)
    return sum(operations)


def test_lookup_is_linear_for_names_with_a_shared_prefix(tmp_path, monkeypatch):
    small_count = count_lookup_operations(tmp_path / "small", 100, monkeypatch)
    large_count = count_lookup_operations(tmp_path / "large", 400, monkeypatch)
    assert large_count < 4.5 * small_count


def test_refresh_detects_new_sidecar_between_listings(tmp_path, monkeypatch):
    monkeypatch.setattr(companion_finder, "ENTRIES_PER_REFRESH", 1)
    create_files(tmp_path, *(f"{index}.jpg" for index in range(10)))
    finder, path = CompanionFinder(), str(tmp_path / "3.jpg")
    assert not list(finder.iter_companions(path))
    create_files(tmp_path, "3.XMP")
    finder.refresh_listing(path)
    assert list(map(os.path.basename, finder.iter_companions(path))) == ["3.XMP"]
