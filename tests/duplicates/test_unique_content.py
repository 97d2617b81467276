"""The inventory cache, extended attributes, and protection from end to end."""

import os
import random

import pytest
from PIL import Image
from PIL.ExifTags import Base as Tag
from sqlalchemy import update

from nearshot.duplicates.protection.unique_content import InventoryCache, find_unique_attribute
from nearshot.store import schema
from nearshot.store.photos import get_photos_by_id
from tests.duplicates.helpers import (
    set_attribute,
    set_old_mtime,
)
from tests.media.inventory.samples import (
    encode_file,
    encode_with_addition,
    list_addition_kinds,
    make_exif,
    make_xmp,
)
from tests.support.scenes import (
    make_scene,
    save_photo,
)

CAPTURE_TIME = "2020:01:02 03:04:05"
COPY_OPTIONS = {"JPEG": {"quality": 80}, "WEBP": {"quality": 85}, "PNG": {}, "TIFF": {}}


@pytest.fixture
def indexed_photo(library, root):
    path = save_photo(root / "a.jpg", make_scene(1), keyword="sea")
    library.index(root)
    (photo,) = get_photos_by_id(library.store, [1]).values()
    return photo, str(path)


def test_a_saved_inventory_is_not_read_again(library, indexed_photo):
    photo, path = indexed_photo
    cache = InventoryCache(library.store)
    inventory = cache.get_or_read(photo, path)
    assert [entry.label for entry in inventory.entries] == ["XMP dc:subject"]
    os.remove(path)
    assert cache.get_or_read(photo, path) == inventory
    assert InventoryCache(library.store).get_or_read(photo, path) is None
    cache.save()
    assert InventoryCache(library.store).get_or_read(photo, path) == inventory


@pytest.mark.parametrize("change", [{"algorithm_version": 0}, {"content": b"corrupt"}])
def test_an_outdated_or_corrupt_row_is_recomputed(library, indexed_photo, change):
    photo, path = indexed_photo
    cache = InventoryCache(library.store)
    inventory = cache.get_or_read(photo, path)
    cache.save()
    with library.store.open_transaction() as connection:
        connection.execute(update(schema.inventories).values(change))
    assert InventoryCache(library.store).get_or_read(photo, f"{path}.missing") is None
    assert InventoryCache(library.store).get_or_read(photo, path) == inventory


def test_a_changed_file_has_no_inventory(library, indexed_photo):
    photo, path = indexed_photo
    with open(path, "r+b") as file:
        content = file.read().replace(b"sea", b"sky")
        file.seek(0)
        file.write(content)
    assert InventoryCache(library.store).get_or_read(photo, path) is None


def test_extended_attributes_protect_unless_they_are_technical(root):
    candidate, keeper = (
        save_photo(root / "a.jpg", make_scene(1)),
        save_photo(root / "b.jpg", make_scene(1)),
    )
    set_attribute(candidate, "user.xdg.origin.url", b"https://example.org/a.jpg")
    set_attribute(candidate, "user.com.apple.quarantine", b"0081;")
    assert find_unique_attribute(candidate, keeper) is None
    set_attribute(candidate, "user.xdg.comment", b"Ann")
    label = "it has the extended attribute user.xdg.comment"
    assert find_unique_attribute(candidate, keeper) == f"{label}, which its keeper lacks"
    set_attribute(keeper, "user.xdg.comment", b"Bob")
    assert find_unique_attribute(candidate, keeper) == f"{label} with a value that its keeper lacks"
    set_attribute(keeper, "user.xdg.comment", b"Ann")
    assert find_unique_attribute(candidate, keeper) is None


def test_unreadable_attributes_protect(root):
    keeper = save_photo(root / "a.jpg", make_scene(1))
    assert "cannot be compared" in find_unique_attribute(root / "missing.jpg", keeper)


@pytest.mark.parametrize("image_format", COPY_OPTIONS)
def test_a_copy_with_a_random_unknown_field_or_trailer_stays(library, root, image_format):
    rng = random.Random(image_format)
    suffix, options = image_format.lower(), COPY_OPTIONS[image_format]
    original = save_photo(root / "IMG_0001.jpg", make_scene(2), quality=95, taken=CAPTURE_TIME)
    set_old_mtime(original)
    image = Image.open(original).resize((240, 180), Image.Resampling.LANCZOS)
    image.info.clear()
    tool_metadata = {
        "exif": make_exif(
            {Tag.Software: "Resizer 2", Tag.DateTime: "2025:01:02 03:04:05"},
            {Tag.DateTimeOriginal: CAPTURE_TIME},
        ),
        "xmp": make_xmp(attributes='xmpMM:InstanceID="xmp.iid:1"'),
    }
    plain_copy = root / f"IMG_0002.{suffix}"
    plain_copy.write_bytes(encode_file(image_format, image, **options, **tool_metadata))
    extended_copies = set()
    for index, kind in enumerate(2 * list_addition_kinds(image_format)):
        path = root / f"IMG_1{index:03}.{suffix}"
        path.write_bytes(encode_with_addition(rng, kind, image_format, image, **options))
        extended_copies.add(path)

    library.index(root)
    plan = library.plan_removal(library.duplicates())

    assert [removal.file.path for removal in plan.removals] == [plain_copy]
    assert {skipped.file.path for skipped in plan.held} == extended_copies
    assert all(skipped.reason.startswith("it has ") for skipped in plan.held)
