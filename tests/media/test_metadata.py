"""Parsing of the capture time, camera, rating, keywords and location from EXIF, XMP and IPTC."""

import struct
from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from PIL.ExifTags import GPS
from PIL.ExifTags import Base as Tag
from PIL.PngImagePlugin import PngInfo

from nearshot.media import tag_values
from nearshot.media.metadata import Metadata
from nearshot.media.tags import Tags
from tests.media.samples import (
    decode_bytes,
    encode_exif,
    encode_image,
    make_gradient,
)

EXIF = encode_exif(
    {Tag.Make: "NIKON CORPORATION", Tag.Model: "NIKON D90", Tag.Software: "Ver.1.00 "},
    {Tag.DateTimeOriginal: "2024:06:01 12:30:05", Tag.SubsecTimeOriginal: "025"},
    {
        GPS.GPSLatitude: (33.0, 30.0, 0.0),
        GPS.GPSLatitudeRef: "S",
        GPS.GPSLongitude: (70.0, 45.0, 0.0),
        GPS.GPSLongitudeRef: "W",
    },
)
XMP_KEYWORDS = (
    "<dc:subject><rdf:Bag><rdf:li>trip</rdf:li><rdf:li>海</rdf:li></rdf:Bag></dc:subject>"
)


def encode_xmp(attributes="", children=""):
    return f"""<?xpacket begin="\ufeff"?><x:xmpmeta xmlns:x="adobe:ns:meta/">
        <rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
        <rdf:Description rdf:about="" xmlns:xmp="http://ns.adobe.com/xap/1.0/"
            xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:exif="http://ns.adobe.com/exif/1.0/"
            {attributes}>{children}</rdf:Description>
        </rdf:RDF></x:xmpmeta><?xpacket end="w"?>""".encode()


def read_jpeg_metadata(**options):
    return decode_bytes(encode_image(make_gradient(), "JPEG", **options)).metadata


@pytest.mark.parametrize(
    "format_name", ["JPEG", "PNG", "WEBP", "TIFF", "HEIC", "AVIF", "JXL", "cjxl"]
)
def test_every_format_yields_the_same_metadata(format_name, all_decoders):
    packet = encode_xmp('xmp:Rating="4"', XMP_KEYWORDS)
    options = {"exif": EXIF, "xmp": packet}
    if format_name == "cjxl":  # The reference encoder compresses the metadata boxes.
        format_name = "JXL"
        options["compress_metadata"] = True
    elif format_name == "PNG":
        options["pnginfo"] = PngInfo()
        options["pnginfo"].add_itxt("XML:com.adobe.xmp", packet.decode())
    elif format_name == "TIFF":
        options["exif"] = Image.Exif()
        options["exif"].load(EXIF)
        options["exif"][Tag.XMLPacket] = packet
    data = encode_image(make_gradient(), format_name, **options)
    assert decode_bytes(data, 224).metadata == Metadata(
        format_name,
        96,
        64,
        taken=datetime(2024, 6, 1, 12, 30, 5, 25_000),
        camera="NIKON D90",
        rating=4,
        keywords=("trip", "海"),
        place=(-33.5, -70.75),
        fields=11,
        software="Ver.1.00",
    )


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "TIFF"])
def test_file_without_tags_has_default_metadata(format_name):
    assert decode_bytes(encode_image(make_gradient(), format_name)).metadata == Metadata(
        format_name, 96, 64
    )


@pytest.mark.parametrize(
    "timestamp",
    [
        "0000:00:00 00:00:00",
        "    :  :     :  :  ",
        "",
        "2024:13:45 99:00:00",
        "1970:01:01 00:00:00",
    ],
)
def test_invalid_timestamp_falls_back_to_the_next_source(timestamp):
    original_time_tags = {Tag.DateTimeOriginal: timestamp}
    assert read_jpeg_metadata(exif=encode_exif(exif_ifd=original_time_tags)).taken is None
    edit_time_tags = {Tag.DateTime: "2020:02:29 08:00:00"}
    assert read_jpeg_metadata(
        exif=encode_exif(edit_time_tags, original_time_tags)
    ).taken == datetime(2020, 2, 29, 8)


def test_xmp_supplies_local_capture_time_and_location():
    packet = encode_xmp(
        'exif:GPSLatitude="35,39.0N" exif:GPSLongitude="139,45,0E"',
        "<exif:DateTimeOriginal>2019-05-04T18:01:02.5+09:00</exif:DateTimeOriginal>",
    )
    metadata = read_jpeg_metadata(
        xmp=packet, exif=encode_exif({Tag.DateTime: "2023:01:01 10:00:00"})
    )
    assert metadata.taken == datetime(2019, 5, 4, 18, 1, 2, 500_000)
    assert metadata.place == (35.65, 139.75)


def test_iptc_supplies_keywords_and_capture_time():
    fields = [(25, b"trip"), (25, "café".encode()), (55, b"19990102"), (60, b"030405+0100")]
    records = b"".join(struct.pack(">BBBH", 28, 2, key, len(text)) + text for key, text in fields)
    block = b"Photoshop 3.0\0" + b"8BIM\4\4\0\0" + struct.pack(">I", len(records)) + records
    metadata = read_jpeg_metadata(extra=b"\xff\xed" + struct.pack(">H", len(block) + 2) + block)
    assert (metadata.keywords, metadata.taken) == (("trip", "café"), datetime(1999, 1, 2, 3, 4, 5))


def test_windows_explorer_rating_and_keywords_are_parsed():
    metadata = read_jpeg_metadata(
        exif=encode_exif({Tag.Rating: 5, Tag.XPKeywords: "家族;dog\0".encode("utf-16-le")})
    )
    assert (metadata.rating, metadata.keywords) == (5, ("家族", "dog"))


@pytest.mark.parametrize(("text", "rating"), [("0", None), ("-1", -1), ("3.0", 3), ("many", None)])
def test_xmp_rating_is_parsed(text, rating):
    assert read_jpeg_metadata(xmp=encode_xmp(f'xmp:Rating="{text}"')).rating == rating


@pytest.mark.parametrize(
    ("make", "model", "camera"),
    [
        ("Apple", "iPhone XR", "Apple iPhone XR"),
        ("Canon", "Canon EOS R5\0junk", "Canon EOS R5"),
        ("  ", "", None),
        ("A\x1b[2J", "B\nC", "A [2J B C"),
    ],
)
def test_camera_is_sanitized_to_one_line(make, model, camera):
    assert read_jpeg_metadata(exif=encode_exif({Tag.Make: make, Tag.Model: model})).camera == camera


def test_zero_coordinates_mean_no_location():
    zeros = dict.fromkeys([GPS.GPSLatitude, GPS.GPSLongitude], (0.0, 0.0, 0.0))
    assert read_jpeg_metadata(exif=encode_exif(gps_ifd=zeros)).place is None


def test_malformed_block_loses_only_its_own_fields():
    assert (
        read_jpeg_metadata(exif=EXIF, xmp=encode_xmp('xmp:Rating="4"')[:-40]).camera == "NIKON D90"
    )
    assert read_jpeg_metadata(exif=b"Exif\0\0junk", xmp=encode_xmp('xmp:Rating="4"')).rating == 4


TAG_VALUES = st.recursive(
    st.text("20:1 a\0\ud800", max_size=12) | st.binary() | st.integers() | st.floats(),
    lambda values: st.tuples(values, values, values),
)
PARSED_TAGS = [Tag.Make, Tag.Model, Tag.DateTime, Tag.SubsecTime, Tag.Rating, Tag.XPKeywords]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.dictionaries(st.sampled_from(PARSED_TAGS), TAG_VALUES),
    st.dictionaries(st.integers(1, 4), TAG_VALUES),
)
def test_tag_values_of_any_type_parse_to_storable_values(exif_fields, gps_fields):
    tags = Tags(exif_fields, gps_fields)
    for text in tag_values.parse_camera(tags) or "", *tag_values.parse_keywords(tags):
        assert b"\0" not in text.encode()
    assert tag_values.parse_rating(tags) in (None, -1, 1, 2, 3, 4, 5)
    assert (tag_values.parse_capture_time(tags) or datetime(2000, 1, 1)).year >= 1800
    latitude, longitude = tag_values.parse_location(tags) or (0, 0)
    assert abs(latitude) <= 90
    assert abs(longitude) <= 180
