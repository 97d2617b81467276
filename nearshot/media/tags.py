"""Reads a file's EXIF, XMP and IPTC fields. A malformed block is skipped without an error."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO
from xml.etree import ElementTree

from PIL import Image
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag
from PIL.ImageFile import ImageFile
from PIL.IptcImagePlugin import getiptcinfo

_RDF_NAMESPACE = "{http://www.w3.org/1999/02/22-rdf-syntax-ns#}"

# These describe the pixel encoding or point to other blocks, and say nothing about the photo.
_STRUCTURAL_TAGS = frozenset(
    {
        *range(Tag.NewSubfileType, Tag.FillOrder + 1),
        Tag.StripOffsets,
        *range(Tag.Orientation, Tag.PlanarConfiguration + 1),
        Tag.ResolutionUnit,
        *range(Tag.Predictor, Tag.ReferenceBlackWhite + 1),
        *(Tag.XMLPacket, Tag.IPTCNAA, Tag.InterColorProfile),
        *(IFD.Exif, IFD.GPSInfo, IFD.Interop),
    }
)


@dataclass(frozen=True)
class Tags:
    """A file's unvalidated metadata fields. An EXIF or GPS value may have any type."""

    exif: dict[int, Any] = field(default_factory=dict)
    """The main IFD and the EXIF IFD, by tag number."""
    gps: dict[int, Any] = field(default_factory=dict)
    xmp: dict[str, list[str]] = field(default_factory=dict)
    """By "{namespace}name"."""
    iptc: dict[tuple[int, int], list[bytes]] = field(default_factory=dict)
    """By record and dataset number."""

    @property
    def orientation(self) -> int:
        """The EXIF orientation from 1 to 8. A missing or invalid one counts as 1 (upright)."""
        orientation = self.exif.get(Tag.Orientation)
        return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1

    @property
    def field_count(self) -> int:
        """The number of descriptive fields, which excludes structural TIFF tags."""
        exif_count = len(self.exif.keys() - _STRUCTURAL_TAGS)
        return exif_count + len(self.gps) + len(self.xmp) + len(self.iptc)


def read_tags(image: Image.Image) -> Tags:
    """Return the fields of an image that Pillow has opened, without decoding its pixels."""
    tags = Tags()
    with suppress(Exception):
        _add_exif_fields(tags, Image.Image.getexif(image))  # PNG's override decodes the pixels.
    with suppress(Exception):
        _add_xmp_fields(tags, image.info.get("xmp"))
    with suppress(Exception):
        if isinstance(image, ImageFile):
            _add_iptc_fields(tags, image)
    return tags


def parse_metadata_blocks(metadata_blocks: dict[str, bytes]) -> Tags:
    """Return the fields of the "exif" and "xmp" blocks that were stripped from a file."""
    empty_image = Image.Image()
    for key, block in metadata_blocks.items():
        empty_image.info[key] = block
    return read_tags(empty_image)


def read_tiff_tags(file: BinaryIO) -> Tags:
    """Return the EXIF and XMP fields of a TIFF container, even if Pillow cannot decode it."""
    tags = Tags()
    file.seek(0)
    with suppress(Exception):
        exif = Image.Exif()
        exif.load_from_fp(file)
        _add_exif_fields(tags, exif)
        _add_xmp_fields(tags, tags.exif.get(Tag.XMLPacket))
    return tags


def _add_exif_fields(tags: Tags, exif: Image.Exif) -> None:
    """Add one IFD at a time, so that an error preserves the earlier ones. The main IFD wins."""
    if exif:
        tags.exif.update(exif)
        tags.exif.update(exif.get_ifd(IFD.Exif) | tags.exif)
        tags.gps.update(exif.get_ifd(IFD.GPSInfo))


def _add_xmp_fields(tags: Tags, packet: bytes | None) -> None:
    """A property is an attribute of an `rdf:Description`, or a child with text or a list."""
    if not packet:
        return
    root = ElementTree.fromstring(packet.rstrip(b"\0"))
    values_by_name = defaultdict(list)
    for description in root.iter(f"{_RDF_NAMESPACE}Description"):
        for name, value in description.items():
            values_by_name[name].append(value)
        for child in description:
            values_by_name[child.tag] += [text for text in child.itertext() if text.strip()]
    for name, values in values_by_name.items():
        if not name.startswith(_RDF_NAMESPACE):
            tags.xmp[name] = values


def _add_iptc_fields(tags: Tags, image: ImageFile) -> None:
    for key, content in (getiptcinfo(image) or {}).items():
        values = content if isinstance(content, list) else [content]
        tags.iptc[key] = [value for value in values if value]
