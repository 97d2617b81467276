"""Decodes PNG and TIFF with libvips, which downscales while it holds only a few rows in memory."""

from typing import BinaryIO

import pyvips
from PIL import Image

from nearshot.media import formats
from nearshot.media.decoders.output import DecoderOutput
from nearshot.media.normalize import compute_reduction_factor
from nearshot.media.tags import Tags

_MODES_BY_BAND_COUNT = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
# `_downscale_image` converts these to sRGB, after which their ICC profiles no longer apply.
_CONVERTED_INTERPRETATIONS = ("scrgb", "lab", "labq", "labs")
_READ_CHUNK_BYTES = 1 << 20


def decode_streaming(
    file: BinaryIO, format_name: str, min_short_side: int | None, tags: Tags
) -> DecoderOutput:
    """Decode a "PNG" or "TIFF" whose `tags` have been read. A damaged one is decoded in part."""
    try:
        return _decode_with_vips(file, format_name, min_short_side, tags, is_damaged=False)
    except pyvips.Error:
        file.seek(0)
        while file.read(_READ_CHUNK_BYTES):  # libvips swallows I/O errors, so reproduce any here.
            pass
        return _decode_with_vips(file, format_name, min_short_side, tags, is_damaged=True)


def _decode_with_vips(
    file: BinaryIO, format_name: str, min_short_side: int | None, tags: Tags, *, is_damaged: bool
) -> DecoderOutput:
    file.seek(0)
    source = pyvips.SourceCustom()  # libvips aborts if this is collected before the last row.
    source.on_read(file.read)
    source.on_seek(file.seek)
    load = pyvips.Image.pngload_source if format_name == "PNG" else pyvips.Image.tiffload_source
    fail_on = "none" if is_damaged else "error"
    vips_image = load(source, access="sequential", fail_on=fail_on, unlimited=True)

    width, height = vips_image.width, vips_image.height
    reduction_factor = compute_reduction_factor((width, height), min_short_side)
    formats.check_image_size(width, height)
    formats.check_decoded_size(width // reduction_factor, height // reduction_factor)
    image = _downscale_image(vips_image, reduction_factor)

    field_names = vips_image.get_fields()
    is_converted = vips_image.interpretation in _CONVERTED_INTERPRETATIONS
    if "icc-profile-data" in field_names and not is_converted:
        image.info["icc_profile"] = vips_image.get("icc-profile-data")
    return DecoderOutput(
        image,
        (width, height),
        tags,
        tags.orientation,
        frame_count=vips_image.get("n-pages") if "n-pages" in field_names else 1,
        is_damaged=is_damaged,
        has_high_bit_depth=vips_image.format != "uchar",
    )


def _downscale_image(image: pyvips.Image, factor: int) -> Image.Image:
    """Convert `image` to 8 bits, box-filter it by `factor`, and return it as a Pillow image."""
    if image.interpretation.startswith("lab"):
        image = image.icc_export(output_profile="srgb")  # `colourspace` would assume a D65 white.
    elif image.interpretation == "b-w" and image.format == "float":
        image = (image * 255).rint().cast("uchar")

    if image.interpretation == "cmyk":
        image = image[:4].cast("uchar", shift=True)
        mode = "CMYK"
    else:
        image = image.colourspace("b-w" if image.bands < 3 else "srgb")[:4]
        mode = _MODES_BY_BAND_COUNT[image.bands]

    if image.hasalpha():
        image = image.premultiply().shrink(factor, factor).unpremultiply().rint().cast("uchar")
    else:
        image = image.shrink(factor, factor)
    return Image.frombytes(mode, (image.width, image.height), image.write_to_memory())
