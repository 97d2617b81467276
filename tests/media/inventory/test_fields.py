"""Metadata fields protect a file unless they are technical or its keeper has them too."""

import struct
import zlib

import pytest
from PIL import ImageCms
from PIL.ExifTags import GPS
from PIL.ExifTags import Base as Tag

from nearshot.media.inventory.fields import has_capture_time
from nearshot.media.inventory.model import deserialize_inventory, serialize_inventory
from tests.media.inventory.samples import (
    EXIF_FORMATS,
    add_comment,
    encode_file,
    get_protection_reason,
    insert_jpeg_segment,
    insert_photoshop_resource,
    insert_png_chunk,
    make_exif,
    make_iptc,
    make_xmp,
    make_xmp_array,
    parse_file,
)

CAMERA_EXIF = make_exif(
    {Tag.Make: "Acme", Tag.ImageDescription: "Harbor", Tag.Artist: "Ann"},
    {
        Tag.DateTimeOriginal: "2022:03:04 05:06:07",
        Tag.SubsecTimeOriginal: "250",
        Tag.OffsetTimeOriginal: "+01:00",
        Tag.FNumber: 2.8,
        Tag.Flash: 25,
        Tag.ISOSpeedRatings: 200,
    },
    {GPS.GPSLatitudeRef: "N", GPS.GPSLatitude: (53.0, 30.0, 36.0)},
)
CAPTION_XMP = make_xmp(make_xmp_array("dc:description", "Alt", "At the pier"))


def encode_xmp(elements="", attributes=""):
    return encode_file(xmp=make_xmp(elements, attributes))


@pytest.mark.parametrize("image_format", EXIF_FORMATS)
def test_fields_compare_across_formats(image_format):
    jpeg = encode_file(exif=CAMERA_EXIF, xmp=CAPTION_XMP)
    converted = encode_file(image_format, exif=CAMERA_EXIF, xmp=CAPTION_XMP)
    assert get_protection_reason(converted, jpeg) is None
    assert get_protection_reason(jpeg, converted) is None
    expected = "it has XMP dc:description with a value that its keeper lacks"
    assert get_protection_reason(converted, encode_file(exif=CAMERA_EXIF)) == expected


@pytest.mark.parametrize("image_format", EXIF_FORMATS)
def test_fields_written_by_resizers_are_technical(image_format):
    exif = make_exif(
        {Tag.Software: "Resizer 2", Tag.DateTime: "2025:01:02 03:04:05", Tag.Orientation: 1},
        {Tag.ExifImageWidth: 64, Tag.ColorSpace: 1, Tag.UserComment: b"ASCII\0\0\0    "},
    )
    xmp = make_xmp(
        make_xmp_array("xmpMM:History", "Seq", "saved", "resized"),
        'xmpMM:InstanceID="xmp.iid:1" xmp:ModifyDate="2025-01-02" xmp:CreatorTool="Resizer" '
        'tiff:XResolution="72/1" exif:PixelXDimension="64" xmp:Rating="0"',
    )
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = {} if image_format == "JXL" else {"icc_profile": srgb}
    assert get_protection_reason(encode_file(image_format, exif=exif, xmp=xmp, **profile)) is None


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "GIF"])
def test_only_encoder_comments_are_technical(image_format):
    plain = encode_file(image_format)
    encoder_comment = b"CREATOR: gd-jpeg v1.0 (using IJG JPEG v80), quality = 82\n"
    assert get_protection_reason(add_comment(plain, image_format, encoder_comment)) is None
    extended = add_comment(plain, image_format, encoder_comment + b"Ann")
    assert "omment" in get_protection_reason(extended)
    assert (
        get_protection_reason(
            extended, add_comment(encode_file(), "JPEG", encoder_comment + b"Ann")
        )
        is None
    )


def test_different_value_protects():
    candidate = encode_file(exif=make_exif({Tag.Make: "Other"}))
    expected = "it has EXIF Make with a value that its keeper lacks"
    assert get_protection_reason(candidate, encode_file(exif=CAMERA_EXIF)) == expected


@pytest.mark.parametrize(
    ("template", "equal_value", "other_value"),
    [
        ("<tiff:Make>{}</tiff:Make>", "Acme", "Apex"),
        ("<exif:FNumber>{}</exif:FNumber>", "28/10", "29/10"),
        ("<exif:GPSLatitude>{}</exif:GPSLatitude>", "53,30.6001N", "53,30.6001S"),
        ("<exif:GPSLatitude>{}</exif:GPSLatitude>", "53,30,36N", "53,30,37N"),
        ("<exif:DateTimeOriginal>2022-03-{}</exif:DateTimeOriginal>", "04", "05"),
        ("<exif:DateTimeOriginal>2022-03-04T05:06:{}</exif:DateTimeOriginal>", "07.25", "07.26"),
        ("<exif:DateTimeOriginal>2022-03-04T05:06:07{}</exif:DateTimeOriginal>", "+01:00", "Z"),
        ('<exif:Flash exif:Fired="{}" exif:Mode="3"/>', "True", "False"),
        (make_xmp_array("exif:ISOSpeedRatings", "Seq", "{}"), "200", "400"),
        (make_xmp_array("dc:description", "Alt", "{}"), "Harbor", "Harbor at dawn"),
        (make_xmp_array("dc:creator", "Seq", "{}"), "Ann", "Bob"),
    ],
)
def test_xmp_mirrors_match_exif(template, equal_value, other_value):
    keeper = encode_file(exif=CAMERA_EXIF)
    assert get_protection_reason(encode_xmp(template.format(equal_value)), keeper) is None
    assert "XMP" in get_protection_reason(encode_xmp(template.format(other_value)), keeper)


def test_date_does_not_replace_a_timestamp():
    timestamp = encode_xmp(attributes='xmp:CreateDate="2022-03-04T05:06:07"')
    assert "CreateDate" in get_protection_reason(
        timestamp, encode_xmp(attributes='xmp:CreateDate="2022-03-04"')
    )


def test_modification_date_is_not_a_capture_time():
    assert has_capture_time(parse_file(encode_file(exif=CAMERA_EXIF)))
    assert not has_capture_time(
        parse_file(encode_file(exif=make_exif({Tag.DateTime: "2025:01:02 03:04:05"})))
    )


def test_display_rounding_of_exposure_values_is_redundant():
    def encode_exposure(aperture, shutter_speed, focal_length):
        tags = {Tag.ApertureValue: aperture, Tag.ShutterSpeedValue: shutter_speed}
        return encode_file(exif=make_exif(exif=tags | {Tag.FocalLength: focal_length}))

    exact, rounded = encode_exposure(5.0, 5.32, 4.28), encode_exposure(5.021924, 5.321928, 4.3)
    assert get_protection_reason(rounded, exact) is None
    assert get_protection_reason(exact, rounded) is not None


@pytest.mark.parametrize(("kind", "is_ordered"), [("Bag", False), ("Seq", True)])
def test_only_unordered_arrays_compare_as_sets(kind, is_ordered):
    keeper = encode_xmp(make_xmp_array("app:people", kind, "Ann", "Bob", "Cy"))
    subset = encode_xmp(make_xmp_array("app:people", kind, "Cy", "Ann"))
    assert (get_protection_reason(subset, keeper) is not None) == is_ordered
    assert "XMP app:people" in get_protection_reason(keeper, subset)


def test_structures_compare_by_content_and_keep_their_members_together():
    def encode_faces(item_template, faces):
        items = "".join(item_template.format(*face) for face in faces)
        return encode_xmp(f"<app:faces><rdf:Bag>{items}</rdf:Bag></app:faces>")

    as_attributes = '<rdf:li><rdf:Description app:name="{}" app:x="{}"/></rdf:li>'
    as_elements = (
        '<rdf:li rdf:parseType="Resource"><app:x>{1}</app:x><app:name>{0}</app:name></rdf:li>'
    )
    keeper = encode_faces(as_attributes, [("Ann", 1), ("Bob", 2)])
    assert (
        get_protection_reason(encode_faces(as_elements, [("Bob", 2), ("Ann", 1)]), keeper) is None
    )
    assert "app:faces" in get_protection_reason(
        encode_faces(as_elements, [("Ann", 2), ("Bob", 1)]), keeper
    )


def test_technical_prefix_on_another_namespace_protects():
    packet = make_xmp(attributes='xmpMM:History="x"').replace(b"xap/1.0/mm/", b"other/")
    assert "xmpMM:History" in get_protection_reason(encode_file(xmp=packet))


def test_extended_xmp_is_reassembled():
    header = b"http://ns.adobe.com/xmp/extension/\0" + b"A" * 32
    candidate = encode_file()
    for offset in (0, 300):  # inserted at the start, so the parts end up in reverse order
        part = CAPTION_XMP[offset : offset + 300] if offset == 0 else CAPTION_XMP[offset:]
        position = struct.pack(">II", len(CAPTION_XMP), offset)
        candidate = insert_jpeg_segment(candidate, 0xE1, header + position + part)
    assert "XMP dc:description" in get_protection_reason(candidate)
    assert get_protection_reason(candidate, encode_file(xmp=CAPTION_XMP)) is None


def test_iptc_matches_its_mirrors():
    iptc = make_iptc((0, b"\0\4"), (25, b"caf\xe9"), (55, b"20220304"), (60, b"050607+0100"))
    candidate = insert_photoshop_resource(encode_file(), 0x0404, iptc)
    keywords = make_xmp(make_xmp_array("dc:subject", "Bag", "sea", "café"))
    assert get_protection_reason(candidate, encode_file(exif=CAMERA_EXIF, xmp=keywords)) is None
    assert "IPTC Keywords" in get_protection_reason(candidate, encode_file(exif=CAMERA_EXIF))
    assert "IPTC DateCreated" in get_protection_reason(candidate, encode_file(xmp=keywords))


@pytest.mark.parametrize(
    ("name", "profile", "expected_label"),
    [
        (b"xmp", CAPTION_XMP, "XMP dc:description"),
        (b"APP1", CAMERA_EXIF, "EXIF ImageDescription"),
        (b"iptc", make_iptc((120, b"Harbor")), "IPTC Caption-Abstract"),
    ],
    ids=["xmp", "exif", "iptc"],
)
def test_imagemagick_raw_profiles_are_parsed(name, profile, expected_label):
    text = b"\n%s\n%8d\n%s\n" % (name, len(profile), profile.hex("\n", 36).encode())
    chunk = b"Raw profile type " + name + b"\0\0" + zlib.compress(text)
    candidate = insert_png_chunk(encode_file("PNG"), b"zTXt", chunk)
    assert expected_label in get_protection_reason(candidate)
    assert get_protection_reason(candidate, encode_file(exif=CAMERA_EXIF, xmp=CAPTION_XMP)) is None


def test_png_text_protects_unless_imagemagick_generated_it():
    candidate, keeper = encode_file("PNG"), encode_file(exif=CAMERA_EXIF)
    for text in (b"date:create\0002025-01-02", b"exif:FNumber\00014/5", b"exif:ExifOffset\00090"):
        candidate = insert_png_chunk(candidate, b"tEXt", text)
    assert get_protection_reason(candidate, keeper) is None
    candidate = insert_png_chunk(candidate, b"tEXt", b"prompt\0a lighthouse")
    assert (
        get_protection_reason(candidate, keeper)
        == 'it has PNG text "prompt", which its keeper lacks'
    )


def encode_maker_note(note_offset, value):
    """A Canon-style note, whose value offset counts from the start of the EXIF block."""
    note = struct.pack("<HHHIII", 1, 6, 2, len(value), note_offset + 18, 0) + value
    block = b"II*\0" + struct.pack("<IHHHIII", 8, 1, Tag.MakerNote, 7, len(note), note_offset, 0)
    return encode_file(exif=b"Exif\0\0" + block.ljust(note_offset, b"\0") + note)


def test_relocated_maker_note_matches():
    keeper = encode_maker_note(26, b"Lens 50mm\0")
    assert get_protection_reason(encode_maker_note(90, b"Lens 50mm\0"), keeper) is None
    assert "EXIF MakerNote" in get_protection_reason(encode_maker_note(90, b"Lens 85mm\0"), keeper)


def test_unreferenced_exif_bytes_protect():
    assert "unreferenced bytes" in get_protection_reason(
        encode_file(exif=make_exif({Tag.Orientation: 1}) + b"note")
    )


def test_names_from_a_file_are_bounded_and_printable():
    reason = get_protection_reason(
        insert_png_chunk(encode_file("PNG"), b"tEXt", b"\x1b[2J\n" * 500 + b"\0value")
    )
    assert reason.isprintable()
    assert len(reason) < 130


def test_serialized_form_round_trips_and_holds_no_values():
    inventory = parse_file(encode_file(exif=CAMERA_EXIF))
    content = serialize_inventory(inventory)
    assert deserialize_inventory(content) == inventory
    assert b"Harbor" not in zlib.decompress(content)
    assert deserialize_inventory(content[:-5]) is None


def encode_history_event(members):
    namespace = 'xmlns:stEvt="http://ns.adobe.com/xap/1.0/sType/ResourceEvent#"'
    event = f'<rdf:Description {namespace} stEvt:action="saved" {members}/>'
    return encode_xmp(make_xmp_array("xmpMM:History", "Seq", event))


def test_history_protects_only_when_it_describes_more_than_a_save():
    conversion = "converted from image/x-canon-cr2 to image/jpeg, saved to new location"
    assert get_protection_reason(encode_history_event(f'stEvt:parameters="{conversion}"')) is None
    for members in 'stEvt:parameters="Removed the lamp post"', 'stEvt:operator="Ann"':
        expected = "it has XMP xmpMM:History, which its keeper lacks"
        assert get_protection_reason(encode_history_event(members)) == expected


def test_writer_in_history_is_recorded_and_serialized():
    data = encode_history_event('stEvt:softwareAgent="Krita 5"')
    assert get_protection_reason(data) is None
    assert deserialize_inventory(serialize_inventory(parse_file(data))).writers == {"Krita 5"}
