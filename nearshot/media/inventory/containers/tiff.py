"""TIFF and BigTIFF: the first directory is the primary image, and any other is a payload."""

from math import prod

from PIL.ExifTags import Base as Tag

from nearshot.media.inventory.builder import InventoryBuilder
from nearshot.media.inventory.exif import add_ifd, claim_image_data
from nearshot.media.inventory.ifd import Ifd, open_tiff_block
from nearshot.media.inventory.model import ImageEncoding
from nearshot.media.inventory.spans import Span

_YCBCR = 6
_JPEG_COMPRESSION = 7
# The color mode and its channel count, by PhotometricInterpretation.
_COLOR_MODES = {
    **dict.fromkeys((0, 1), ("grayscale", 1)),
    **dict.fromkeys((2, _YCBCR), ("RGB", 3)),
    3: ("RGB", 1),  # palette
    5: ("CMYK", 4),
    **dict.fromkeys((8, 9, 10), ("Lab", 3)),
}
_ALPHA_SAMPLES = ([1], [2])  # ExtraSamples: premultiplied or straight


def scan_tiff(builder: InventoryBuilder, file: Span) -> None:
    """Record the contents of a TIFF file."""
    reader, ifd = open_tiff_block(file)
    builder.encoding = _parse_encoding(ifd)
    claim_image_data(reader, ifd)
    # These are not split into tags and strips, so only an identical file makes them redundant.
    has_other_images = bool(ifd.next_offset or ifd.get_integers(Tag.SubIFDs))
    if has_other_images:
        builder.add_payload("further pages or layers", file)
    if _has_extra_channels(ifd):
        builder.add_payload("extra channels", file)
    add_ifd(builder, reader, ifd)
    if not has_other_images:
        builder.add_gaps_and_trailer("unreferenced bytes in its TIFF structure", reader.coverage)


def _get_first_value(ifd: Ifd, tag: int, default: int) -> int:
    return (ifd.get_integers(tag) or [default])[0]


def _get_color_mode(ifd: Ifd) -> tuple[str, int]:
    photometric = _get_first_value(ifd, Tag.PhotometricInterpretation, 1)
    return _COLOR_MODES.get(photometric, (f"TIFF type {photometric}", 1))


def _count_extra_samples(ifd: Ifd) -> int:
    _, channel_count = _get_color_mode(ifd)
    return _get_first_value(ifd, Tag.SamplesPerPixel, 1) - channel_count


def _has_extra_channels(ifd: Ifd) -> bool:
    """Return whether it has channels that no decoder shows, such as selections or spot colors."""
    extra_count = _count_extra_samples(ifd)
    is_alpha = extra_count == 1 and ifd.get_integers(Tag.ExtraSamples) in _ALPHA_SAMPLES
    return extra_count > 0 and not is_alpha


def _parse_encoding(ifd: Ifd) -> ImageEncoding:
    chroma_factor = None
    if _get_first_value(ifd, Tag.PhotometricInterpretation, 1) == _YCBCR:
        chroma_factor = max(1, prod(ifd.get_integers(Tag.YCbCrSubSampling)[:2] or [2, 2]))
    elif _get_first_value(ifd, Tag.Compression, 1) == _JPEG_COMPRESSION:
        chroma_factor = 1
    return ImageEncoding(
        width=_get_first_value(ifd, Tag.ImageWidth, 0),
        height=_get_first_value(ifd, Tag.ImageLength, 0),
        color_mode=_get_color_mode(ifd)[0],
        bit_depth=max(ifd.get_integers(Tag.BitsPerSample), default=1),
        has_alpha=_count_extra_samples(ifd) > 0,
        pixels_per_chroma_sample=chroma_factor,
    )
