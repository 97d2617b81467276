"""Parses the capture time, camera, rating, keywords and location from unvalidated `Tags`."""

import re
from contextlib import suppress
from datetime import datetime
from typing import Any

from PIL.ExifTags import GPS
from PIL.ExifTags import Base as Tag

from nearshot.media.tags import Tags

_MAX_TEXT_LENGTH = 200

_XMP_BASIC = "{http://ns.adobe.com/xap/1.0/}"
_XMP_EXIF = "{http://ns.adobe.com/exif/1.0/}"
_XMP_TIFF = "{http://ns.adobe.com/tiff/1.0/}"
_XMP_PHOTOSHOP = "{http://ns.adobe.com/photoshop/1.0/}"
_XMP_DUBLIN_CORE = "{http://purl.org/dc/elements/1.1/}"
_IPTC_KEYWORDS, _IPTC_DATE, _IPTC_TIME = (2, 25), (2, 55), (2, 60)

# EXIF writes 2024:06:01 12:30:05, XMP 2024-06-01T12:30:05.25+02:00 and IPTC 20240601 123005+0200.
_TIMESTAMP = re.compile(
    r"((?:18|19|20|21)\d\d)[-:/]?(\d\d)[-:/]?(\d\d)"
    r"(?:[ T](\d\d):?(\d\d)(?::?(\d\d)(?:\.(\d+))?)?)?",
    re.ASCII,
)
_UNSET_CLOCK_TIME = datetime(1970, 1, 1)
_VALID_RATINGS = (-1, 1, 2, 3, 4, 5)  # Cameras write 0 into every file, which means unrated.
_WHITESPACE_OR_UNPRINTABLE = re.compile(r"[\s\x00-\x1f\x7f-\x9f\ud800-\udfff]+")


def parse_capture_time(tags: Tags) -> datetime | None:
    """Return the first valid time of: capture, digitization, last edit. Time zones are ignored."""
    timestamps = [
        _get_exif_timestamp(tags, Tag.DateTimeOriginal, Tag.SubsecTimeOriginal),
        _get_xmp_text(tags, f"{_XMP_EXIF}DateTimeOriginal"),
        _get_xmp_text(tags, f"{_XMP_PHOTOSHOP}DateCreated"),
        " ".join(_get_iptc_texts(tags, _IPTC_DATE) + _get_iptc_texts(tags, _IPTC_TIME)),
        _get_exif_timestamp(tags, Tag.DateTimeDigitized, Tag.SubsecTimeDigitized),
        _get_xmp_text(tags, f"{_XMP_BASIC}CreateDate"),
        _get_exif_timestamp(tags, Tag.DateTime, Tag.SubsecTime),
    ]
    for timestamp in timestamps:
        capture_time = _parse_timestamp(timestamp)
        if capture_time not in (None, _UNSET_CLOCK_TIME):
            return capture_time
    return None


def parse_camera(tags: Tags) -> str | None:
    """Join the make and model, unless the model has a word of the make, as "NIKON D90" does."""
    make = _get_exif_text(tags, Tag.Make) or _get_xmp_text(tags, f"{_XMP_TIFF}Make")
    model = _get_exif_text(tags, Tag.Model) or _get_xmp_text(tags, f"{_XMP_TIFF}Model")
    if set(make.casefold().split()) & set(model.casefold().split()):
        return model
    return f"{make} {model}".strip() or None


def parse_software(tags: Tags) -> str | None:
    """Return the name of the program or firmware that wrote the file."""
    software = _get_exif_text(tags, Tag.Software) or _get_xmp_text(tags, f"{_XMP_BASIC}CreatorTool")
    return software or None


def parse_rating(tags: Tags) -> int | None:
    """Return 1 to 5 stars, -1 for rejected, or None for unrated. XMP takes precedence."""
    for value in (_get_xmp_text(tags, f"{_XMP_BASIC}Rating"), tags.exif.get(Tag.Rating, "")):
        with suppress(ArithmeticError, TypeError, ValueError):
            rating = round(float(value))
            if rating in _VALID_RATINGS:
                return rating
    return None


def parse_keywords(tags: Tags) -> tuple[str, ...]:
    """Return the distinct XMP, IPTC and Windows Explorer keywords, in that order."""
    keywords = [
        *tags.xmp.get(f"{_XMP_DUBLIN_CORE}subject", []),
        *_get_iptc_texts(tags, _IPTC_KEYWORDS),
    ]
    windows_keywords = tags.exif.get(Tag.XPKeywords)
    if isinstance(windows_keywords, bytes):
        keywords += windows_keywords.decode("utf-16-le", "replace").split(";")
    distinct_keywords = dict.fromkeys(_sanitize_text(keyword) for keyword in keywords)
    return tuple(keyword for keyword in distinct_keywords if keyword)


def parse_location(tags: Tags) -> tuple[float, float] | None:
    """Return the latitude and longitude in degrees, from EXIF or else from XMP."""
    for parse_coordinates in (_parse_exif_coordinates, _parse_xmp_coordinates):
        with suppress(ArithmeticError, TypeError, ValueError):
            latitude, longitude = parse_coordinates(tags)
            has_gps_fix = (latitude, longitude) != (0, 0)  # Cameras write zeros without one.
            if has_gps_fix and abs(latitude) <= 90 and abs(longitude) <= 180:
                return latitude, longitude
    return None


def _parse_timestamp(timestamp: str) -> datetime | None:
    match = _TIMESTAMP.match(timestamp)
    if match is None:
        return None
    *components, fraction = match.groups(default="0")
    year, month, day, hour, minute, second = map(int, components)
    microsecond = int(fraction[:6].ljust(6, "0"))
    try:
        return datetime(year, month, day, hour, minute, second, microsecond)
    except ValueError:
        return None


def _parse_exif_coordinates(tags: Tags) -> tuple[float, float]:
    latitude_hemisphere = _sanitize_text(tags.gps.get(GPS.GPSLatitudeRef))
    longitude_hemisphere = _sanitize_text(tags.gps.get(GPS.GPSLongitudeRef))
    return (
        _convert_to_degrees(tags.gps.get(GPS.GPSLatitude), latitude_hemisphere),
        _convert_to_degrees(tags.gps.get(GPS.GPSLongitude), longitude_hemisphere),
    )


def _parse_xmp_coordinates(tags: Tags) -> tuple[float, float]:
    """XMP writes an angle as "35,39.5N" or "35,39,30N"."""
    latitude = _get_xmp_text(tags, f"{_XMP_EXIF}GPSLatitude")
    longitude = _get_xmp_text(tags, f"{_XMP_EXIF}GPSLongitude")
    return (
        _convert_to_degrees(latitude[:-1].split(","), hemisphere=latitude[-1:]),
        _convert_to_degrees(longitude[:-1].split(","), hemisphere=longitude[-1:]),
    )


def _convert_to_degrees(components: Any, hemisphere: str) -> float:
    """Convert degrees, minutes and seconds to signed decimal degrees."""
    degrees = sum(float(component) / 60.0**power for power, component in enumerate(components))
    return -degrees if hemisphere.upper() in ("S", "W") else degrees


def _get_exif_text(tags: Tags, tag: Tag) -> str:
    return _sanitize_text(tags.exif.get(tag))


def _get_exif_timestamp(tags: Tags, time_tag: Tag, subsecond_tag: Tag) -> str:
    return f"{_get_exif_text(tags, time_tag)}.{_get_exif_text(tags, subsecond_tag)}"


def _get_xmp_text(tags: Tags, name: str) -> str:
    values = tags.xmp.get(name)
    return _sanitize_text(values[0]) if values else ""


def _get_iptc_texts(tags: Tags, key: tuple[int, int]) -> list[str]:
    return [value.decode("utf-8", "replace") for value in tags.iptc.get(key, ())]


def _sanitize_text(value: object) -> str:
    """Return `value` as one short, printable line, or "" if it is not a string."""
    if not isinstance(value, str):
        return ""
    text = value.partition("\0")[0]  # Cameras leave arbitrary bytes after the terminator.
    with suppress(UnicodeError):  # Pillow decodes EXIF text as Latin-1, but most of it is UTF-8.
        text = text.encode("latin-1").decode("utf-8")
    return _WHITESPACE_OR_UNPRINTABLE.sub(" ", text).strip()[:_MAX_TEXT_LENGTH]
