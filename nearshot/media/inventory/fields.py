"""Normalize field names and values, so that EXIF, XMP, IPTC and PNG text compare equal."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence

from nearshot.media.inventory.builder import InventoryBuilder, hash_key
from nearshot.media.inventory.model import Inventory
from nearshot.media.inventory.technical import WRITER_KEYS, is_technical_field

# Fields that mirror another standard's field, mostly after the Metadata Working Group's mapping.
_MIRRORS = {
    "exif:ImageDescription": ("dc:description", "iptc:Caption-Abstract", "png:Description"),
    "exif:Artist": ("dc:creator", "iptc:By-line", "png:Author"),
    "exif:Copyright": ("dc:rights", "iptc:CopyrightNotice", "png:Copyright"),
    "exif:Software": ("xmp:CreatorTool", "iptc:OriginatingProgram", "png:Software", "png:software"),
    "exif:DateTime": ("xmp:ModifyDate",),
    "exif:DateTimeOriginal": ("photoshop:DateCreated", "iptc:DateCreated"),
    "exif:DateTimeDigitized": ("xmp:CreateDate", "iptc:DigitalCreationDate"),
    "exif:Rating": ("xmp:Rating",),
    "exif:BodySerialNumber": ("aux:SerialNumber",),
    "exif:CameraOwnerName": ("aux:OwnerName",),
    "exif:LensModel": ("aux:Lens",),
    "exif:LensSerialNumber": ("aux:LensSerialNumber",),
    "exif:LensSpecification": ("aux:LensInfo",),
    "dc:subject": ("iptc:Keywords",),
    "dc:title": ("iptc:ObjectName", "png:Title"),
    "photoshop:City": ("iptc:City",),
    "photoshop:State": ("iptc:Province-State",),
    "photoshop:Country": ("iptc:Country-PrimaryLocationName",),
    "photoshop:Headline": ("iptc:Headline",),
    "photoshop:Credit": ("iptc:Credit",),
    "photoshop:Source": ("iptc:Source",),
    "comment": ("png:Comment", "png:comment"),
    # Pillow's tag names, where the EXIF standard, XMP or ImageMagick uses another.
    "exif:ExifImageWidth": ("exif:PixelXDimension",),
    "exif:ExifImageHeight": ("exif:PixelYDimension", "exif:ExifImageLength"),
    "exif:FlashPixVersion": ("exif:FlashpixVersion",),
    "exif:ISOSpeedRatings": ("exif:PhotographicSensitivity",),
    "exif:InteropIndex": ("exif:InteroperabilityIndex",),
    "exif:InteropVersion": ("exif:InteroperabilityVersion",),
    "exif:SubsecTime": ("exif:SubSecTime",),
    "exif:SubsecTimeOriginal": ("exif:SubSecTimeOriginal",),
    "exif:SubsecTimeDigitized": ("exif:SubSecTimeDigitized",),
}
_CANONICAL_KEYS = {mirror: key for key, mirrors in _MIRRORS.items() for mirror in mirrors}

_TIMESTAMP_SUFFIXES = {"exif:DateTimeOriginal": "Original", "exif:DateTimeDigitized": "Digitized"}
_TIMESTAMP = re.compile(
    r"(\d{4})[-:]?(\d\d)[-:]?(\d\d)"
    r"(?:[T ](\d\d):?(\d\d)(?::?(\d\d)(?:\.(\d+))?)?(Z|[-+]\d\d:?\d\d)?)?"
)
_NUMBER = re.compile(r"([-+]?\d{1,15}(?:\.\d{1,15})?)(?:/(-?\d{1,15}))?")
_XMP_COORDINATE = re.compile(r"(\d+(?:\.\d+)?(?:,\d+(?:\.\d+)?){0,2})([NSEW])")
_COORDINATE_KEYS = frozenset(
    {"exif:GPSLatitude", "exif:GPSLongitude", "exif:GPSDestLatitude", "exif:GPSDestLongitude"}
)
# Programs round degrees differently. Adjacent steps match: always within 5 m, never beyond 11 m.
_COORDINATE_STEP_DEGREES = 5e-5
# Writers approximate these by different fractions, so they compare to five significant digits.
_MEASUREMENT_KEYS = frozenset(
    {"exif:ApertureValue", "exif:MaxApertureValue", "exif:ShutterSpeedValue", "exif:FNumber"}
    | {"exif:ExposureTime", "exif:BrightnessValue", "exif:ExposureBiasValue", "exif:FocalLength"}
    | {"exif:FocalPlaneXResolution", "exif:FocalPlaneYResolution", "exif:DigitalZoomRatio"}
    | {"exif:GPSAltitude", "exif:GPSImgDirection", "exif:GPSDestBearing", "exif:GPSSpeed"}
    | {"exif:GPSHPositioningError"}
)
_MAX_APEX_VALUE = 100
_MAX_NUMBER_LIST_LENGTH = 4096


def get_canonical_key(name: str) -> str:
    """Return the key that the field `name`, such as "iptc:Keywords", shares with its mirrors."""
    prefix, _, local_name = name.partition(":")
    if prefix in ("tiff", "exifEX"):
        name = f"exif:{local_name}"
    return _CANONICAL_KEYS.get(name, name)


def has_capture_time(inventory: Inventory) -> bool:
    """Return whether a file records when it was shot or digitized, not only when it was saved."""
    key_digests = set(map(hash_key, _TIMESTAMP_SUFFIXES))
    return any(entry.key_digest in key_digests for entry in inventory.entries)


def decode_text(data: bytes) -> str:
    """Decode UTF-8, or else Latin-1, which maps every byte sequence to a distinct string."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("latin-1")


def normalize_text(text: str) -> str:
    """Strip padding, and unify line endings and Unicode composition."""
    text = text.strip("\0 \t\r\n").replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", text)


def divide_rational(numerator: float, denominator: float) -> float:
    """Return the value of an EXIF rational. A `denominator` of 0 means unknown, returned as 0."""
    return numerator / denominator if denominator else 0.0


def add_text(builder: InventoryBuilder, label: str, name: str, text: str) -> None:
    """Record the text field `name`, unless it is technical or blank."""
    key = get_canonical_key(name)
    text = normalize_text(text)
    if not text:
        return
    if is_technical_field(key, text):
        if key in WRITER_KEYS or key == "comment":
            builder.add_writer(text)
        return
    if key in _TIMESTAMP_SUFFIXES:
        _add_timestamp(builder, label, key, text)
    elif key.startswith("exif:SubsecTime"):
        _add_subseconds(builder, label, key, text)
    else:
        # Some cameras leave uninitialized bytes after the terminator, and writers drop them.
        builder.add_field(label, key, text, implied=[text.partition("\0")[0].rstrip()])


def add_numbers(builder: InventoryBuilder, label: str, name: str, numbers: Sequence[float]) -> None:
    """Record the numeric field `name`, unless it is technical."""
    key = get_canonical_key(name)
    value = _format_numbers(numbers)
    if is_technical_field(key, value):
        return
    if key in _COORDINATE_KEYS and 1 <= len(numbers) <= 3:
        degrees = sum(number / 60**index for index, number in enumerate(numbers))
        step = round(degrees / _COORDINATE_STEP_DEGREES)
        builder.add_field(label, key, str(step), implied=[str(step - 1), str(step + 1)])
    elif key in _MEASUREMENT_KEYS and len(numbers) == 1:
        rounded = _round_measurement(key, numbers[0])
        builder.add_field(label, key, f"{numbers[0]:.5g}", implied=[f"{rounded:.5g}"])
    else:
        builder.add_field(label, key, value)


def add_exif_mirror(builder: InventoryBuilder, label: str, name: str, text: str) -> None:
    """Record an EXIF value that was written as text, in XMP or in a PNG text chunk."""
    key = get_canonical_key(name)
    text = normalize_text(text)
    coordinate = _XMP_COORDINATE.fullmatch(text)
    if key in _COORDINATE_KEYS and coordinate:
        add_numbers(builder, label, key, [float(part) for part in coordinate[1].split(",")])
        add_text(builder, label, f"{key}Ref", coordinate[2])
        return
    numbers = _parse_numbers(text)
    # EXIF stores these as text although they consist of digits, so leading zeros count.
    is_text_tag = key.endswith(("SerialNumber", "UniqueID")) or key.startswith("exif:SubsecTime")
    if numbers and not is_text_tag:
        add_numbers(builder, label, key, numbers)
    else:
        add_text(builder, label, key, text)


def _round_measurement(key: str, value: float) -> float:
    """Round as for display (f/5.6, 1/250 s, 4.3 mm), which is the value that ExifTool copies."""
    if key.endswith("ApertureValue") and 0 <= value < _MAX_APEX_VALUE:
        return 2 * math.log2(round(2 ** (value / 2), 1))
    if key == "exif:ShutterSpeedValue" and abs(value) < _MAX_APEX_VALUE:
        if value >= 2:  # APEX 2 is 1/4 s. Shorter times are displayed as 1/n.
            return math.log2(round(2**value))
        return -math.log2(round(2**-value, 1))
    return round(value, 1) if key == "exif:FocalLength" else value


def _parse_numbers(text: str) -> list[float] | None:
    if len(text) > _MAX_NUMBER_LIST_LENGTH:
        return None
    numbers = []
    for word in re.split(r"[,;]? +", text):
        match = _NUMBER.fullmatch(word)
        if match is None:
            return None
        numbers.append(divide_rational(float(match[1]), float(match[2] or 1)))
    return numbers


def _format_numbers(numbers: Iterable[float]) -> str:
    return " ".join(repr(number).removesuffix(".0") for number in numbers)


def _add_timestamp(builder: InventoryBuilder, label: str, key: str, text: str) -> None:
    """Split a timestamp into the three tags that EXIF uses for it."""
    if not text.strip("0: "):  # a camera whose clock was never set
        return
    match = _TIMESTAMP.fullmatch(text)
    if match is None:
        builder.add_field(label, key, text)
        return
    year, month, day, hour, minute, second, subseconds, offset = match.groups()
    date = f"{year}-{month}-{day}"
    value = f"{date} {hour}:{minute}:{second or '00'}" if hour else date
    builder.add_field(label, key, value, implied=[date])
    suffix = _TIMESTAMP_SUFFIXES[key]
    if subseconds:
        _add_subseconds(builder, label, f"exif:SubsecTime{suffix}", subseconds)
    if offset:
        offset = "+00:00" if offset == "Z" else f"{offset[:3]}:{offset[-2:]}"
        builder.add_field(f"a time zone in {label}", f"exif:OffsetTime{suffix}", offset)


def _add_subseconds(builder: InventoryBuilder, label: str, key: str, digits: str) -> None:
    significant_digits = digits.rstrip("0")
    if significant_digits:
        builder.add_field(label, key, significant_digits)
