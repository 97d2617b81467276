"""Reads an image file: detects its format, decodes it, and normalizes it to upright sRGB."""

import warnings
from contextlib import ExitStack
from dataclasses import dataclass, replace
from errno import ENOMEM
from io import SEEK_END, BytesIO
from pathlib import Path
from threading import Lock
from typing import BinaryIO

from PIL import Image

from nearshot.media import formats, stripping, tag_values
from nearshot.media.decoders import jpeg, pillow, tiff
from nearshot.media.decoders.output import DecoderOutput
from nearshot.media.files import get_file_signature
from nearshot.media.formats import UnreadableImageError
from nearshot.media.metadata import Metadata
from nearshot.media.normalize import normalize_image
from nearshot.media.tags import parse_metadata_blocks, read_tags

_AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)


@dataclass(frozen=True)
class LoadedImage:
    """A normalized image, and the properties of its file.

    Attributes:
        image: Upright, opaque, and in sRGB unless `icc_profile` is set. Its mode is "RGB".
        metadata: The file's metadata.
        has_transparency: The file has non-opaque pixels, which `image` shows on a background.
        has_high_bit_depth: The file has more than the 8 bits per channel that `image` has.
        icc_profile: The RGB profile that `convert_color=False` left unapplied.
    """

    image: Image.Image
    metadata: Metadata
    has_transparency: bool = False
    has_high_bit_depth: bool = False
    icc_profile: bytes | None = None


def read_image(
    source: Path | BinaryIO, min_short_side: int | None = None, *, convert_color: bool = True
) -> LoadedImage:
    """Read the first frame of an image file. This is thread-safe.

    Args:
        source: A path, or a seekable binary stream.
        min_short_side: Decode at the cheapest scale whose shorter side has at least this many
            pixels, or at full size if the image is smaller. None always decodes at full size.
        convert_color: If False, an RGB file's ICC profile is returned instead of applied.

    Raises:
        UnreadableImageError: The content is not a supported image, or exceeds a size limit.
        OSError: The storage device failed, or memory ran out. A retry may succeed.
    """
    if isinstance(source, Path):
        get_file_signature(source)  # Rejects a pipe, which `open` would block on.
        with source.open("rb") as file:
            return read_image(file, min_short_side, convert_color=convert_color)

    formats.check_file_size(source.seek(0, SEEK_END))
    source.seek(0)
    format_name = formats.detect_format(source.read(formats.SIGNATURE_BYTES))
    try:
        with _pillow_overrides:
            if format_name == "TIFF" and tiff.is_camera_raw(source):
                format_name = "RAW"
            return _read_with_fallback(source, format_name, min_short_side, convert_color)
    except (UnreadableImageError, ImportError):
        raise
    except Image.DecompressionBombError:
        raise UnreadableImageError(formats.describe_pixel_limit(formats.MAX_PIXELS)) from None
    except MemoryError:
        raise OSError(ENOMEM, "Too large for the free memory") from None
    except Exception as error:  # Decoders raise many types of error on corrupt data.
        if formats.is_io_error(error):
            raise
        reason = f"{format_name} file that is damaged or of an unsupported kind"
        raise UnreadableImageError(reason) from error


def normalize_pillow_image(image: Image.Image) -> Image.Image:
    """Return an upright, opaque sRGB copy of `image`, as `read_image` would for its file."""
    image.load()
    normalized_image, _ = normalize_image(image, read_tags(image).orientation)
    return normalized_image


def _read_with_fallback(
    file: BinaryIO, format_name: str, min_short_side: int | None, convert_color: bool
) -> LoadedImage:
    """Decode and normalize `file`. If that fails, try again with its metadata stripped."""
    try:
        return _build_loaded_image(
            _decode_file(file, format_name, min_short_side),
            format_name,
            min_short_side,
            convert_color,
        )
    except (UnreadableImageError, ImportError, MemoryError, Image.DecompressionBombError):
        raise
    except Exception as error:
        if formats.is_io_error(error) or format_name not in stripping.STRIPPERS:
            raise
    output = _decode_stripped_file(file, format_name, min_short_side)
    return _build_loaded_image(output, format_name, min_short_side, convert_color)


def _decode_file(file: BinaryIO, format_name: str, min_short_side: int | None) -> DecoderOutput:
    """Dispatch to the format's decoder. The HEIC, JPEG XL and RAW libraries load on demand."""
    file.seek(0)
    match format_name:
        case "JPEG":
            return jpeg.decode_jpeg(file, min_short_side)
        case "PNG":
            return pillow.decode_png(file, min_short_side)
        case "AVIF":
            return pillow.decode_avif(file)
        case "GIF":
            stripped_file = BytesIO(stripping.strip_gif_extensions(file.read()))
            return pillow.decode_full_size(stripped_file, format_name)
        case "TIFF":
            return tiff.decode_tiff(file, min_short_side)
        case "HEIC":
            from nearshot.media.decoders.heic import decode_heic

            return decode_heic(file, min_short_side)
        case "JXL":
            from nearshot.media.decoders.jxl import decode_jxl

            return decode_jxl(file)
        case "RAW":
            from nearshot.media.decoders.raw import decode_raw

            return decode_raw(file, min_short_side)
        case _:
            return pillow.decode_full_size(file, format_name)


def _decode_stripped_file(
    file: BinaryIO, format_name: str, min_short_side: int | None
) -> DecoderOutput:
    """Decode `file` without its metadata blocks, and then attach those that can be parsed."""
    file.seek(0)
    stripped_file = stripping.STRIPPERS[format_name](file.read())
    output = _decode_file(BytesIO(stripped_file.data), format_name, min_short_side)
    for key, block in stripped_file.metadata_blocks.items():
        output.image.info[key] = block
    recovered_tags = parse_metadata_blocks(stripped_file.metadata_blocks)
    return replace(
        output,
        tags=recovered_tags,
        orientation=recovered_tags.orientation if recovered_tags.exif else output.orientation,
        is_damaged=output.is_damaged or stripped_file.is_damaged,
    )


def _build_loaded_image(
    output: DecoderOutput, format_name: str, min_short_side: int | None, convert_color: bool
) -> LoadedImage:
    icc_profile = None if convert_color else _pop_rgb_profile(output.image)
    image, has_transparency = normalize_image(output.image, output.orientation, min_short_side)
    if output.is_damaged and image.getcolors(maxcolors=1):  # Only the fill color was decoded.
        raise UnreadableImageError(f"{format_name} file that is damaged from its start")
    metadata = _build_metadata(output, format_name)
    return LoadedImage(image, metadata, has_transparency, output.has_high_bit_depth, icc_profile)


def _pop_rgb_profile(image: Image.Image) -> bytes | None:
    """Remove and return an RGB image's ICC profile, so that no color conversion follows."""
    if image.mode != "RGB" or not image.info.get("icc_profile"):
        return None
    image.info.pop("cicp", None)
    icc_profile = image.info.pop("icc_profile")
    return icc_profile if isinstance(icc_profile, bytes) else None


def _build_metadata(output: DecoderOutput, format_name: str) -> Metadata:
    width, height = output.full_size
    if output.orientation in _AXIS_SWAPPING_ORIENTATIONS:
        width, height = height, width
    return Metadata(
        format=format_name,
        width=width,
        height=height,
        taken=tag_values.parse_capture_time(output.tags),
        camera=tag_values.parse_camera(output.tags),
        frames=output.frame_count,
        damaged=output.is_damaged,
        rating=tag_values.parse_rating(output.tags),
        keywords=tag_values.parse_keywords(output.tags),
        place=tag_values.parse_location(output.tags),
        fields=output.tags.field_count,
        software=tag_values.parse_software(output.tags),
    )


class _PillowOverrides:
    """A context in which Pillow uses nearshot's pixel limit, and its warnings are suppressed.

    Both settings are process-wide, so one instance counts the concurrent readers. The first to
    enter applies the overrides, and the last to exit restores the original settings.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self._reader_count = 0
        self._restore_stack = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._reader_count += 1
            if self._reader_count == 1:
                original_limit = Image.MAX_IMAGE_PIXELS
                self._restore_stack.callback(setattr, Image, "MAX_IMAGE_PIXELS", original_limit)
                Image.MAX_IMAGE_PIXELS = formats.MAX_PIXELS // 2  # Pillow raises at twice this.
                self._restore_stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", module="PIL")

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._reader_count -= 1
            if self._reader_count == 0:
                self._restore_stack.close()


_pillow_overrides = _PillowOverrides()
