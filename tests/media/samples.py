"""Builds image files of every format in memory, and compares decoded images."""

import struct
from io import BytesIO

import numpy as np
import pillow_heif
import pillow_jxl  # noqa: F401  (registers Pillow's JPEG XL encoder)
import pyvips
import tifffile
from PIL import Image
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

from nearshot.media.reader import read_image

FORMAT_NAMES = ["JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "HEIC", "AVIF", "JXL"]
HIGH_QUALITY_OPTIONS = {
    "JPEG": {"quality": 95, "subsampling": 0},
    "WEBP": {"lossless": True},
    "AVIF": {"quality": 95, "speed": 10},
    "HEIC": {"quality": 95, "enc_params": {"preset": "ultrafast"}},
    "JXL": {"lossless": True, "effort": 1},
}
_INVERSE_ORIENTATIONS = {
    1: lambda pixels: pixels,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}


def make_gradient(size=(96, 64), seed=0):
    """Return a smooth RGB image that every rotation and reflection changes."""
    control_points = np.random.default_rng(seed).integers(30, 226, (3, 4, 3), np.uint8)
    return Image.fromarray(control_points).resize(size, Image.Resampling.BICUBIC)


def invert_orientation(upright_image, orientation):
    """Return the pixels that a camera stores for `upright_image` under an EXIF `orientation`."""
    return Image.fromarray(_INVERSE_ORIENTATIONS[orientation](np.asarray(upright_image)))


def encode_image(image, format_name, **options):
    """Return `image` as a high-quality file. `options` go to the format's encoder."""
    buffer = BytesIO()
    options = HIGH_QUALITY_OPTIONS.get(format_name, {}) | options
    if format_name == "HEIC":
        heif = pillow_heif.from_pillow(image)
        heif.info["thumbnails"] = options.pop("thumbnails", [])
        heif.save(buffer, **options)
    else:
        image.save(buffer, format_name, **options)
    return buffer.getvalue()


def encode_tiff(array, **options):
    """Encode `array` with tifffile, which supports more layouts than Pillow."""
    buffer = BytesIO()
    tifffile.imwrite(buffer, array, **options)
    return buffer.getvalue()


def encode_16_bit_png(array):
    """Encode `array` with libvips, since Pillow cannot write 16-bit color."""
    is_color = array.ndim == 3 and array.shape[2] > 2
    image = pyvips.Image.new_from_array(array, interpretation="rgb16" if is_color else "grey16")
    return image.pngsave_buffer(bitdepth=16)


def encode_exif(main_ifd=None, exif_ifd=None, gps_ifd=None):
    """Return an EXIF block. Each argument maps tag numbers to values."""
    exif = Image.Exif()
    exif.update(main_ifd or {})
    if exif_ifd:
        exif[IFD.Exif] = exif_ifd
    if gps_ifd:
        exif[IFD.GPSInfo] = gps_ifd
    return exif.tobytes()


def encode_dng(sensor, preview=None, orientation=1):
    """Return a DNG in a camera's layout: `preview`, with a Bayer mosaic of `sensor` as a SubIFD."""
    linear = (np.asarray(sensor) / 255) ** 2.2 * 65535
    rows, columns = np.indices(linear.shape[:2])
    mosaic = linear[rows, columns, rows % 2 + columns % 2].astype(np.uint16)  # RGGB

    color_matrix = []  # XYZ to sRGB, as numerators and denominators
    for numerator in (3241, -1537, -499, -969, 1876, 42, 56, -204, 1057):
        color_matrix += [numerator, 1000]
    camera_tags = [
        (Tag.Make, "s", 0, "Maker"),
        (Tag.Model, "s", 0, "Model 1"),
        (Tag.Orientation, "H", 1, orientation),
        (Tag.DateTime, "s", 0, "2021:03:26 21:14:52"),
        (Tag.DNGVersion, "B", 4, (1, 4, 0, 0)),
        (Tag.ColorMatrix1, "2i", 9, color_matrix),
        (Tag.AsShotNeutral, "2I", 3, (1, 1) * 3),
    ]
    mosaic_tags = [
        (Tag.CFARepeatPatternDim, "H", 2, (2, 2)),
        (33422, "B", 4, (0, 1, 1, 2)),  # TIFF/EP's CFAPattern, which differs from EXIF's
    ]
    buffer = BytesIO()
    with tifffile.TiffWriter(buffer) as writer:
        if preview:
            writer.write(np.asarray(preview), subfiletype=1, subifds=1, extratags=camera_tags)
        else:
            mosaic_tags += camera_tags
        writer.write(mosaic, photometric="cfa", extratags=mosaic_tags)
    return buffer.getvalue()


def build_adobe_rgb_profile():
    """Return an ICC matrix profile with the D50 primaries and the gamma of Adobe RGB (1998)."""

    def encode_xyz(*values):
        return b"XYZ " + bytes(4) + struct.pack(">3i", *(round(value * 65536) for value in values))

    entry_bytes = 20
    gamma_curve = b"curv" + struct.pack(">IIH6x", 0, 1, 563)
    white_point = encode_xyz(0.9642, 1, 0.8249)
    entries = {
        b"wtpt": white_point,
        b"rXYZ": encode_xyz(0.60974, 0.31111, 0.01947),
        b"gXYZ": encode_xyz(0.20528, 0.62567, 0.06087),
        b"bXYZ": encode_xyz(0.14919, 0.06322, 0.74457),
        b"rTRC": gamma_curve,
        b"gTRC": gamma_curve,
        b"bTRC": gamma_curve,
    }
    data_offset = 132 + 12 * len(entries)  # after the header and the tag table
    tag_table = b"".join(
        struct.pack(">4sII", signature, data_offset + entry_bytes * index, entry_bytes)
        for index, signature in enumerate(entries)
    )
    profile_bytes = data_offset + entry_bytes * len(entries)
    header = struct.pack(
        ">I4xI12s12x4s28x12s48xI",
        *(profile_bytes, 0x02100000, b"mntrRGB XYZ ", b"acsp", white_point[8:], len(entries)),
    )
    return header + tag_table + b"".join(entries.values())


def convert_color_space(image, color_space):
    """Convert an sRGB image to "p3" or "cmyk" with libvips.

    Returns:
        The converted image, its ICC profile, and libvips's conversion of it back to sRGB.
    """
    source = pyvips.Image.new_from_array(np.asarray(image), interpretation="srgb")
    converted = source.icc_transform(color_space, input_profile="srgb", intent="perceptual")
    mode = "CMYK" if color_space == "cmyk" else "RGB"
    converted_image = Image.frombytes(mode, image.size, converted.write_to_memory())
    round_trip = converted.icc_transform("srgb", embedded=True, intent="perceptual")
    return converted_image, converted.get("icc-profile-data"), Image.fromarray(round_trip.numpy())


def decode_bytes(data, min_short_side=None):
    """Call `read_image` on a file's content."""
    return read_image(BytesIO(data), min_short_side)


def compute_mean_error(image, expected):
    """Return the mean absolute difference in 8-bit levels, with `expected` resized to `image`."""
    expected = expected.convert("RGB").resize(image.size, Image.Resampling.BOX)
    return np.abs(np.asarray(image, int) - np.asarray(expected, int)).mean()
