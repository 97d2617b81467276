"""A copy differs from its source by no more than its own encoding explains.

`compare_paths` returns (kind, preference, reason). The preference is 1 for the first file, -1 for
the second and 0 for neither. `FIRST_IS_SOURCE` and `SECOND_IS_SOURCE` are (COPY, 1) and (COPY, -1).
"""

from io import BytesIO
from pathlib import Path
from random import Random
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import pyvips
import simplejpeg
import tifffile
from PIL import Image, ImageCms, ImageOps
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

from benchmarks.data.copy_sets import save_with_tool_metadata
from benchmarks.data.edits import SUBTLE_EDITS, crop_randomly
from nearshot.duplicates.copy_detection import vp8
from nearshot.duplicates.pair_result import PairResult, Reason
from nearshot.duplicates.protection.edit_markers import has_edit_name, is_editor_software
from nearshot.duplicates.types import Kind
from nearshot.duplicates.verification.metadata_rules import apply_edit_name_rule
from tests.duplicates.helpers import (
    FIRST_IS_SOURCE,
    SECOND_IS_SOURCE,
    compare_paths,
)
from tests.support.scenes import (
    load_sample_photo,
    make_scene,
    resize_image,
    save_photo,
    summarize_groups,
)


def build_exif(software=None, modified=None, captured=None, orientation=None):
    exif = Image.Exif()
    tags = {Tag.Software: software, Tag.DateTime: modified, Tag.Orientation: orientation}
    exif.update({tag: value for tag, value in tags.items() if value})
    if captured:
        exif[Tag.Model] = "Camera 1"
        exif.get_ifd(IFD.Exif)[Tag.DateTimeOriginal] = captured
    return exif


@pytest.fixture
def image():
    """A real photo whose sides are not multiples of the block size."""
    return load_sample_photo("astronaut").crop((99, 21, 400, 250))


@pytest.fixture
def original(tmp_path, image):
    return save_photo(tmp_path / "original.jpg", image, 92)


@pytest.mark.parametrize(("original_quality", "edit_quality"), [(95, 95), (75, 95), (98, 92)])
@pytest.mark.parametrize("edit", SUBTLE_EDITS)
def test_subtle_edit_is_not_a_copy(tmp_path, image, edit, original_quality, edit_quality):
    original = save_photo(tmp_path / "a.jpg", image, original_quality)
    edited = SUBTLE_EDITS[edit](Image.open(original), Random(0))
    result = compare_paths(original, save_photo(tmp_path / "b.jpg", edited, edit_quality))
    assert result.kind is Kind.EDIT
    assert result.preference >= 0


@pytest.mark.parametrize("seed", range(12))
def test_recompression_with_random_settings_is_a_copy(tmp_path, seed):
    rng = Random(seed)
    source = crop_randomly(
        load_sample_photo(rng.choice(["astronaut", "coffee", "rocket"])), rng, 0.3, 0.5
    )
    original = save_photo(tmp_path / "a.jpg", source, 95, subsampling=0)
    options = {"subsampling": rng.randrange(3), "progressive": rng.random() < 0.5}
    copy = save_photo(tmp_path / "b.jpg", Image.open(original), rng.randint(20, 90), **options)
    assert compare_paths(original, copy)[:2] == FIRST_IS_SOURCE
    assert compare_paths(copy, original)[:2] == SECOND_IS_SOURCE


def test_clipped_highlights_do_not_prevent_a_copy(tmp_path, image):
    original = save_photo(tmp_path / "a.jpg", image.point(lambda level: 2 * level - 100), 95)
    copy = save_photo(tmp_path / "b.jpg", Image.open(original), 70)
    assert compare_paths(original, copy)[:2] == FIRST_IS_SOURCE


@pytest.mark.parametrize("orientation", range(2, 9))
def test_orientation_may_be_applied_or_tagged(tmp_path, image, orientation):
    exif = build_exif(orientation=orientation)
    original = save_photo(tmp_path / "a.jpg", image, 95, exif=exif)
    tagged = save_photo(tmp_path / "b.jpg", Image.open(original), 80, exif=exif)
    applied = save_photo(tmp_path / "c.jpg", ImageOps.exif_transpose(Image.open(original)), 80)
    assert compare_paths(original, tagged)[:2] == FIRST_IS_SOURCE
    assert compare_paths(original, applied)[:2] == FIRST_IS_SOURCE


def create_pillow_resizer(resampling):
    return lambda source, target: Image.open(source).resize((131, 100), resampling).save(target)


def resize_with_scaled_dct(source, target):
    thumbnail = Image.open(source)
    thumbnail.thumbnail((70, 70))
    thumbnail.save(target, quality=90)


WRITERS = {
    "lanczos": create_pillow_resizer(Image.Resampling.LANCZOS),
    "bilinear": create_pillow_resizer(Image.Resampling.BILINEAR),
    "hamming": create_pillow_resizer(Image.Resampling.HAMMING),
    "scaled DCT": resize_with_scaled_dct,
    "libvips": lambda source, target: pyvips.Image.thumbnail(source, 111).jpegsave(target, Q=90),
    "OpenCV": lambda source, target: cv2.imwrite(
        target, cv2.resize(cv2.imread(source), (150, 114))
    ),
    "trellis": lambda source, target: pyvips.Image.new_from_file(source).jpegsave(
        target, trellis_quant=True, quant_table=3, optimize_coding=True
    ),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_common_resizers_and_encoders_write_copies(tmp_path, original, writer):
    WRITERS[writer](str(original), str(tmp_path / "copy.jpg"))
    assert compare_paths(original, tmp_path / "copy.jpg")[:2] == FIRST_IS_SOURCE


@pytest.mark.parametrize("edit", ["saturation +5%", "contrast +3%", "faint watermark"])
def test_downscaled_edit_is_not_a_copy(tmp_path, original, edit):
    edited = SUBTLE_EDITS[edit](Image.open(original), Random(0))
    downscaled = save_photo(tmp_path / "b.jpg", resize_image(edited, 0.6), 95)
    assert compare_paths(original, downscaled).kind is Kind.EDIT


def test_crop_by_one_pixel_is_not_a_downscaled_copy(tmp_path, original):
    cropped = save_photo(tmp_path / "b.jpg", Image.open(original).crop((0, 0, 300, 228)), 80)
    assert compare_paths(original, cropped).kind is Kind.EDIT


def test_soft_original_is_preferred_over_unexplained_thumbnail(tmp_path, image):
    original = save_photo(tmp_path / "a.jpg", resize_image(resize_image(image, 0.25), 4), 95)
    brighter = resize_image(Image.open(original), 0.2).point(lambda level: level + 3)
    assert compare_paths(original, save_photo(tmp_path / "b.jpg", brighter))[:2] == (Kind.EDIT, 1)


def test_wide_gamut_pair_is_compared_in_its_own_color_space(tmp_path, image):
    profile = pyvips.Image.black(1, 1, bands=3).copy(interpretation="srgb").icc_transform("p3")
    profile = profile.get("icc-profile-data")
    original = save_photo(tmp_path / "a.jpg", image, 95, icc_profile=profile)
    srgb = ImageCms.profileToProfile(
        Image.open(original), BytesIO(profile), ImageCms.createProfile("sRGB")
    )
    tagged = save_photo(tmp_path / "b.jpg", Image.open(original), 85, icc_profile=profile)
    stripped = save_photo(tmp_path / "c.jpg", Image.open(original), 85)
    assert compare_paths(original, tagged)[:2] == FIRST_IS_SOURCE
    assert compare_paths(original, save_photo(tmp_path / "d.jpg", srgb, 85))[:2] == FIRST_IS_SOURCE
    assert compare_paths(original, stripped).kind is Kind.EDIT


@pytest.mark.parametrize("suffix", ["avif", "gif"])
def test_encoding_without_a_bound_is_never_the_copy(tmp_path, original, suffix):
    converted = save_photo(tmp_path / f"b.{suffix}", resize_image(Image.open(original), 0.5), 60)
    assert compare_paths(original, converted).kind is Kind.EDIT


def test_local_smoothing_in_a_fine_webp_is_not_a_copy(tmp_path, image):
    pixels = np.array(image)
    pixels[40:120, 40:120] = cv2.bilateralFilter(pixels, 7, 20, 5)[40:120, 40:120]
    image.save(tmp_path / "source.png")
    image.save(tmp_path / "plain.webp", quality=90)
    Image.fromarray(pixels).save(tmp_path / "smoothed.webp", quality=90)
    assert compare_paths(tmp_path / "source.png", tmp_path / "plain.webp").kind is Kind.COPY
    assert compare_paths(tmp_path / "source.png", tmp_path / "smoothed.webp").kind is Kind.EDIT


def test_fast_dct_writes_a_copy(tmp_path, image):
    pixels = np.array(image)
    rng = np.random.default_rng(0)
    pixels[:96, :96] = rng.choice([20, 235], (24, 24, 1)).repeat(4, 0).repeat(4, 1)
    Image.fromarray(pixels).save(tmp_path / "source.png")
    encoded = simplejpeg.encode_jpeg(pixels, quality=90, colorsubsampling="420", fastdct=True)
    (tmp_path / "fast.jpg").write_bytes(encoded)
    assert compare_paths(tmp_path / "source.png", tmp_path / "fast.jpg").kind is Kind.COPY


def test_vp8_step_follows_the_quality():
    def read_step(**options):
        content = BytesIO()
        make_scene(1, (64, 48)).save(content, "WEBP", **options)
        return vp8.read_ac_step(content.getvalue())

    assert read_step(lossless=True) is None
    assert read_step(quality=100) == 4
    assert read_step(quality=0) == 284
    assert 4 < read_step(quality=90) < read_step(quality=50) < 284


def test_lossless_files_must_be_equal(tmp_path, image):
    pixels = np.array(image)
    pixels[50, 50, 1] ^= 1
    paths = (
        save_photo(tmp_path / "a.png", image),
        save_photo(tmp_path / "b.png", Image.fromarray(pixels)),
    )
    assert compare_paths(*paths).kind is Kind.EDIT


def test_lossless_master_is_preferred_over_quality_100_export(tmp_path, image):
    gray = image.convert("L")
    master, export = save_photo(tmp_path / "a.png", gray), save_photo(tmp_path / "b.jpg", gray, 100)
    assert compare_paths(master, export)[:2] == FIRST_IS_SOURCE


def test_differences_at_16_bits_prevent_a_copy(tmp_path, image):
    samples = np.asarray(image).astype(np.uint16) * 256 + 100
    tifffile.imwrite(tmp_path / "a.tif", samples)
    tifffile.imwrite(tmp_path / "equal.tif", samples, compression="zlib")
    samples[50, 50, 1] += 1
    tifffile.imwrite(tmp_path / "changed.tif", samples)
    assert compare_paths(tmp_path / "a.tif", tmp_path / "equal.tif").kind is Kind.COPY
    assert compare_paths(tmp_path / "a.tif", tmp_path / "changed.tif").kind is Kind.EDIT
    assert (
        compare_paths(tmp_path / "a.tif", save_photo(tmp_path / "b.png", image))[:2]
        == FIRST_IS_SOURCE
    )


def test_differences_in_alpha_prevent_a_copy(tmp_path, image):
    paths = []
    for alpha in 0, 128:  # both are white on the white background
        cutout = image.convert("RGBA")
        cutout.paste((255, 255, 255, alpha), (0, 0, 20, 20))
        paths.append(save_photo(tmp_path / f"{alpha}.png", cutout))
    assert compare_paths(*paths).kind is Kind.EDIT


def test_editor_tag_makes_an_edit_only_of_different_pixels(tmp_path, original, image):
    exif = build_exif(software="GIMP 3.0")
    tagged = save_photo(tmp_path / "b.jpg", image, 92, exif=exif)
    exported = save_photo(tmp_path / "c.jpg", Image.open(original), 80, exif=exif)
    assert compare_paths(original, tagged).kind is Kind.COPY
    assert compare_paths(original, exported).kind is Kind.EDIT


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((name, True) for name in ["a-edited", "IMG_E0001", "a-bearbeitet(1)", "写真-編集済み"]),
        *((name, True) for name in ["a-modifie\u0301", "DSC_1-Edit-2"]),
        *((name, False) for name in ["credit", "Edith", "IMG_0001", "edited/a", "a copy"]),
    ],
)
def test_edit_name_is_detected(name, expected):
    assert has_edit_name(f"{name}.jpg") is expected


def test_resizers_and_taggers_are_not_editors():
    assert all(map(is_editor_software, ["Adobe Photoshop 26.0", "Snapseed 2.0", "GIMP 3"]))
    assert not any(map(is_editor_software, [None, "ImageMagick", "Picasa", "digiKam-8.4"]))


def test_edit_name_makes_an_edit_only_of_different_pixels_at_one_size():
    large, small = SimpleNamespace(width=8, height=6), SimpleNamespace(width=4, height=3)
    recompressed = PairResult(Kind.COPY, 1, Reason.MORE_DETAIL)
    equal = PairResult(Kind.COPY, 0, Reason.EQUAL_PIXELS)
    paths = ["a.jpg", "a-edited.jpg"]
    assert apply_edit_name_rule(recompressed, large, large, paths).kind is Kind.EDIT
    assert apply_edit_name_rule(recompressed, large, small, paths) == recompressed
    assert apply_edit_name_rule(equal, large, large, paths) == equal


def test_file_with_corrupt_scan_is_not_preferred(tmp_path, original):
    copy = save_photo(tmp_path / "copy.jpg", Image.open(original), 70)
    content = bytearray(original.read_bytes())
    content[-2000:-1800] = bytes(200)
    original.write_bytes(content)
    assert compare_paths(original, copy) == (Kind.EDIT, -1, Reason.NOT_DAMAGED)


def test_flipped_scan_bit_never_makes_the_intact_file_a_copy(tmp_path):
    intact, corrupt = (
        save_photo(tmp_path / "a.jpg", make_scene(1, (64, 48)), 97),
        tmp_path / "b.jpg",
    )
    rng = Random(0)
    for _ in range(40):
        content = bytearray(intact.read_bytes())
        content[-rng.randint(3, 600)] ^= 1 << rng.randrange(8)
        corrupt.write_bytes(content)
        result = compare_paths(intact, corrupt)
        assert result.kind is Kind.EDIT or result.preference > 0 or result.has_equal_pixels


def test_time_zone_correction_and_save_time_do_not_prevent_a_copy(library, tmp_path):
    directory = tmp_path / "photos"
    noon, two_hours_later = "2023:07:01 12:00:00", "2023:07:01 14:00:00"
    for name, captured in ("original", noon), ("corrected", two_hours_later):
        save_photo(directory / f"{name}.jpg", make_scene(1), exif=build_exif(captured=captured))
    for name, quality, captured in ("frame1", 95, noon), ("frame2", 70, two_hours_later):
        save_photo(
            directory / f"{name}.jpg", make_scene(2), quality, exif=build_exif(captured=captured)
        )
    large = save_photo(directory / "large.jpg", make_scene(3), exif=build_exif(captured=noon))
    exif = build_exif(software="libvips", modified="2025:01:02 03:04:05")
    save_photo(directory / "small.jpg", resize_image(Image.open(large), 0.5), 80, exif=exif)
    library.index(directory)

    groups = library.duplicates()
    kinds = {}
    for keeper_name, kinds_by_name in summarize_groups(groups).items():
        kinds[frozenset([keeper_name, *kinds_by_name])] = list(kinds_by_name.values())
    assert kinds == {
        frozenset(["original.jpg", "corrected.jpg"]): ["copy"],
        frozenset(["large.jpg", "small.jpg"]): ["copy"],
    }
    assert [removal.file.path.name for removal in library.plan_removal(groups).removals] == [
        "small.jpg"
    ]


def test_copies_with_a_resizers_metadata_are_removed(library, tmp_path):
    original = save_photo(tmp_path / "photos/0.jpg", make_scene(1), 95, taken="2023:07:01 12:00:00")
    for seed in range(1, 7):
        downscaled = resize_image(Image.open(original), 1.1 - seed / 10)
        path = Path(original.parent, f"{seed}.{'jpg' if seed % 3 else 'webp'}")
        save_with_tool_metadata(downscaled, path, 80, Random(seed))
    library.index(original.parent)
    plan = library.plan_removal(library.duplicates())
    assert sorted(removal.file.path.stem for removal in plan.removals) == list("123456")
