"""Generators of photo directories whose duplicates are known.

A variant set is a directory with `photos/` and `truth.json`. That file maps each file name to its
`source` photo and its `edit`: a recipe name, "original" for the source itself, or "other" for a
distractor that has no variants.
"""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from PIL import ExifTags, Image, ImageCms, ImageOps

from benchmarks.data import edits
from benchmarks.data.edits import VariantRecipe

ORIGINAL, DISTRACTOR = "original", "other"

DEFAULT_RECIPES = edits.COPY_RECIPES | {
    name: VariantRecipe(transform, "jpg", range(70, 93))
    for name, transform in edits.VISIBLE_EDITS.items()
}
SUBTLE_RECIPES = {
    name: VariantRecipe(transform, "jpg", range(95, 96))
    for name, transform in edits.SUBTLE_EDITS.items()
}

_RESIZER_NAMES = (
    "ImageMagick 7.1.1",
    "libvips 8.16",
    "IrfanView 4.70",
    "XnConvert 1.100",
    "Picasa",
)
_XMP_TEMPLATE = """<x:xmpmeta xmlns:x="adobe:ns:meta/">
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"><rdf:Description rdf:about=""
xmlns:xmpMM="http://ns.adobe.com/xap/1.0/mm/"
xmpMM:DocumentID="xmp.did:{:032x}" xmpMM:InstanceID="xmp.iid:{:032x}"/></rdf:RDF></x:xmpmeta>"""


class VariantLabel(NamedTuple):
    """One entry of `truth.json`: a file's source photo, and the edit that produced the file."""

    source: str
    edit: str


def list_jpegs(directory: Path) -> list[Path]:
    """Return the `.jpg` files at any depth below `directory`, sorted by path."""
    return sorted(path for path in directory.rglob("*") if path.suffix.lower() == ".jpg")


def read_variant_labels(set_directory: Path) -> dict[str, VariantLabel]:
    """Return the labels in a variant set's `truth.json`, by file name."""
    entries = json.loads((set_directory / "truth.json").read_text())
    return {name: VariantLabel(entry["source"], entry["edit"]) for name, entry in entries.items()}


def write_variant_set(
    original_paths: Sequence[Path],
    distractor_paths: Sequence[Path],
    seed: int,
    set_directory: Path,
    recipes: Mapping[str, VariantRecipe] = DEFAULT_RECIPES,
) -> None:
    """Write each original, one variant of it per recipe, and the distractors.

    File names and the order of writing are random, so neither identifies an original.
    """
    rng = Random(seed)
    metadata_rng = Random(f"residue {seed}")  # Separate, so metadata does not affect the pixels.
    entries: dict[str, dict[str, str]] = {}

    def register_file(source_path: Path, edit_name: str, suffix: str = "jpg") -> Path:
        file_name = f"{rng.getrandbits(64):016x}.{suffix}"
        entries[file_name] = {"source": str(source_path), "edit": edit_name}
        return set_directory / "photos" / file_name

    (set_directory / "photos").mkdir(parents=True)
    for source_path in original_paths:
        image = ImageOps.exif_transpose(Image.open(source_path)).convert("RGB")
        for edit_name in rng.sample([*recipes, ORIGINAL], len(recipes) + 1):
            if edit_name == ORIGINAL:
                shutil.copyfile(source_path, register_file(source_path, ORIGINAL))
                continue
            recipe = recipes[edit_name]
            variant = recipe.transform(image, rng)
            path = register_file(source_path, edit_name, recipe.suffix)
            quality = rng.choice(recipe.qualities)
            if edit_name in edits.COPY_RECIPES:
                save_with_tool_metadata(variant, path, quality, metadata_rng)
            else:
                variant.save(path, quality=quality)
    for source_path in distractor_paths:
        shutil.copyfile(source_path, register_file(source_path, DISTRACTOR))
    (set_directory / "truth.json").write_text(json.dumps(entries))


def save_with_tool_metadata(image: Image.Image, path: Path, quality: int, rng: Random) -> None:
    """Save `image` with the metadata that resizers and browsers add.

    A Software tag, a ModifyDate, xmpMM IDs, an sRGB profile and a download attribute are each
    added with probability 0.5.
    """
    exif = Image.Exif()
    options: dict[str, Any] = {}
    if rng.random() < 0.5:
        exif[ExifTags.Base.Software] = rng.choice(_RESIZER_NAMES)
    if rng.random() < 0.5:
        day, minute = rng.randint(1, 28), rng.randrange(60)
        exif[ExifTags.Base.DateTime] = f"2025:03:{day:02} 12:{minute:02}:07"
    if exif:
        options["exif"] = exif
    if rng.random() < 0.5:
        options["xmp"] = _XMP_TEMPLATE.format(rng.getrandbits(128), rng.getrandbits(128)).encode()
    if rng.random() < 0.5:
        options["icc_profile"] = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    image.save(path, quality=quality, **options)
    if rng.random() < 0.5 and hasattr(os, "setxattr"):
        with suppress(OSError):  # The file system may lack extended attributes.
            os.setxattr(path, "user.xdg.origin.url", f"https://example.com/{path.name}".encode())


def write_page_pairs(pair_count: int, output_directory: Path) -> None:
    """Write pairs of text pages that differ in one digit. The second may be smaller, or a JPEG."""
    output_directory.mkdir()
    for seed in range(pair_count):
        rng = Random(seed)
        balance, font_size = rng.randrange(1000, 9000), rng.randint(10, 20)
        edits.render_text_page(seed, balance, font_size).save(output_directory / f"{seed}a.png")
        # Flipping the lowest bit changes only the last decimal digit.
        second_page = edits.render_text_page(seed, balance ^ 1, font_size)
        if seed % 2 == 1:
            second_page = edits.make_random_resize(0.3, 0.8)(second_page, rng)
        suffix = rng.choice(["png", "jpg"])
        second_page.save(output_directory / f"{seed}b.{suffix}", quality=rng.randint(40, 90))


def write_numbered_copies(source_paths: Sequence[Path], output_directory: Path) -> None:
    """Copy `source_paths` into one flat directory, as `0.jpg`, `1.jpg` and so on."""
    output_directory.mkdir()
    for index, source_path in enumerate(source_paths):
        shutil.copyfile(source_path, output_directory / f"{index}.jpg")


def write_collages(file_count: int, tile_paths: Sequence[Path], output_directory: Path) -> None:
    """Write distinct 3×2 collages of the square photos in `tile_paths`.

    Every tenth collage is followed by a downscaled copy and a mirrored crop of itself.
    """
    output_directory.mkdir()
    rng = Random(0)
    tiles = [Image.open(path).convert("RGB").reduce(2) for path in tile_paths]
    tile_size = tiles[0].width
    variant_transforms = {  # By position within each run of 12 files.
        10: edits.make_random_resize(0.5, 0.9),
        11: edits.VISIBLE_EDITS["mirrored_crop"],
    }
    for file_index in range(file_count):
        transform = variant_transforms.get(file_index % 12)
        if transform is None:
            image = collage = Image.new("RGB", (3 * tile_size, 2 * tile_size))
            for tile_index, tile in enumerate(rng.sample(tiles, 6)):
                row, column = divmod(tile_index, 3)
                collage.paste(tile, (column * tile_size, row * tile_size))
        else:
            image = transform(collage, rng)
        image.save(output_directory / f"{file_index}.jpg", quality=85)
