"""The fields that never protect a file, because software writes them without the owner's input.

docs/protection.md documents this list. Increase `model.ALGORITHM_VERSION` when it changes.
"""

import re

from PIL.ExifTags import Base as Tag

_STORAGE_TAGS = {
    Tag.NewSubfileType,
    Tag.SubfileType,
    Tag.ImageWidth,
    Tag.ImageLength,
    Tag.BitsPerSample,
    Tag.Compression,
    Tag.PhotometricInterpretation,
    Tag.FillOrder,
    Tag.StripOffsets,
    Tag.SamplesPerPixel,
    Tag.RowsPerStrip,
    Tag.StripByteCounts,
    Tag.MinSampleValue,
    Tag.MaxSampleValue,
    Tag.PlanarConfiguration,
    Tag.T4Options,
    Tag.T6Options,
    Tag.PageNumber,
    Tag.Predictor,
    Tag.ColorMap,
    Tag.TileWidth,
    Tag.TileLength,
    Tag.TileOffsets,
    Tag.TileByteCounts,
    Tag.ExtraSamples,
    Tag.SampleFormat,
    Tag.JPEGTables,
    Tag.JpegIFOffset,
    Tag.JpegIFByteCount,
    Tag.YCbCrCoefficients,
    Tag.YCbCrSubSampling,
    Tag.YCbCrPositioning,
    Tag.ReferenceBlackWhite,
    Tag.ComponentsConfiguration,
    Tag.CompressedBitsPerPixel,
}
_GEOMETRY_TAGS = {
    Tag.Orientation,
    Tag.XResolution,
    Tag.YResolution,
    Tag.ResolutionUnit,
    Tag.ExifImageWidth,
    Tag.ExifImageHeight,
    Tag.RelatedImageWidth,
    Tag.RelatedImageLength,
}
_WRITER_TAGS = {
    Tag.Software,
    Tag.ProcessingSoftware,
    Tag.DateTime,
    Tag.OffsetTime,
    Tag.SubsecTime,
    Tag.ExifVersion,
    Tag.FlashPixVersion,
}

# Keys are those of `fields.get_canonical_key`, so an EXIF key also covers its XMP mirror.
_KEYS = frozenset(
    {f"exif:{tag.name}" for tag in _STORAGE_TAGS | _GEOMETRY_TAGS | _WRITER_TAGS}
    | {"exif:GPSVersionID", "exif:InteropVersion", "exif:Padding", "exif:OffsetSchema"}
    | {"exif:NativeDigest", "exif:PixelUnits", "exif:PixelsPerUnitX", "exif:PixelsPerUnitY"}
    | {"exif:ExifOffset", "exif:GPSInfo", "exif:InteroperabilityOffset"}
    | {"exif:JPEGInterchangeFormat", "exif:JPEGInterchangeFormatLength"}
    | {"xmp:MetadataDate", "xmp:Thumbnails", "xmpNote:HasExtendedXMP", "dc:format"}
    | {"xmpMM:DocumentID", "xmpMM:InstanceID", "xmpMM:OriginalDocumentID"}
    | {"xmpMM:DerivedFrom", "xmpMM:History"}
    | {"photoshop:ColorMode", "photoshop:ICCProfile", "photoshop:LegacyIPTCDigest"}
    | {"GIMP:API", "GIMP:Platform", "GIMP:TimeStamp", "GIMP:Version"}
    | {"iptc:EnvelopeRecordVersion", "iptc:CodedCharacterSet", "iptc:ApplicationRecordVersion"}
    | {"iptc:ProgramVersion"}
    | {"png:date:create", "png:date:modify", "png:date:timestamp"}
    | {"png:create-date", "png:modify-date", "png:jpeg:colorspace", "png:jpeg:sampling-factor"}
    | {"png:exif:MakerNote"}  # ImageMagick's truncated dump of the EXIF block's tag
    | {"png:icc:copyright", "png:icc:description", "png:icc:manufacturer", "png:icc:model"}
)

WRITER_KEYS = frozenset({"exif:Software", "exif:ProcessingSoftware"})
"""Technical fields whose values are still read, since they show whether an editor saved a file."""

# The members of an xmpMM:History event that only record a save or a format conversion.
_SAVE_EVENT_MEMBERS = frozenset({"action", "changed", "instanceID", "softwareAgent", "when"})
_CONVERSION_PARAMETERS = re.compile(
    r"((converted )?from [\w.+-]+/[\w.+-]+ to [\w.+-]+/[\w.+-]+(, )?)?(saved to new location)?"
)

# Values that mean "not set", or sRGB.
_DEFAULT_VALUES = {
    "exif:ColorSpace": {"1", "65535"},
    "exif:InteropIndex": {"R98", "THM"},
    "exif:Rating": {"0"},
    "exif:RatingPercent": {"0"},
}

_MAX_COMMENT_LENGTH = 100
_ENCODER_COMMENT = re.compile(
    r"CREATOR: gd-jpeg v[\d.]+ \(using IJG JPEG v\d+\)(, (quality = \d+|default quality))?"
    r"|Lav[cf][\d.]+"
    r"|Created with (The )?GIMP( on a Mac)?"
    r"|File written by Adobe Photoshop\W{0,2} [\d.]+"
    r"|Optimized by JPEGmini [\d.]+\w* 0x[0-9a-f]+"
    r"|Compressed by jpeg-recompress"
    r"|Intel\(R\) (IPP JPEG encoder|JPEG Library, version) [\[\]\d.,]+( - \w{3} +\d+ \d{4})?"
    r"|LEAD Technologies Inc\. V[\d.]+"
    r"|ACD Systems Digital Imaging"
    r"|AppleMark"
)

PNG_CHUNK_TYPES = frozenset({b"pHYs", b"tIME", b"sRGB", b"sBIT", b"bKGD", b"orNT", b"iDOT"})

PHOTOSHOP_RESOURCE_IDS = frozenset(
    {0x03ED, 0x0428}  # resolution, pixel aspect ratio
    | {0x0409, 0x040C}  # thumbnail
    | {0x0406, 0x0411, 0x0414, 0x0421, 0x0425}  # quality, ICC flag, ID seed, version, IPTC digest
    | {0x03F3, 0x03F4, 0x03F5, 0x03F7, 0x03F8, 0x0426, 0x043A, 0x043B, 0x2710}  # print settings
    | {0x0400, 0x0402, 0x040D, 0x0419, 0x042D, 0x0430}  # state of the layer panel
)

_ATTRIBUTE_NAME = re.compile(
    # Samba and rsync store the attributes of other systems under "user.".
    r"(user\.)?(DosStream\.)?("
    r"xdg\.(origin|referrer)\.url|mime_type|Zone\.Identifier|SmartScreen"
    r"|com\.apple\.(quarantine|provenance|macl|lastuseddate#PS)"
    r"|com\.apple\.metadata:kMDItem(WhereFroms|DownloadedDate)"
    r"|com\.dropbox\.(attrs|attributes)|DOSATTRIB"
    r")(:\$DATA)?"
    r"|(security|system|btrfs)\..*"
)


def is_technical_field(key: str, value: str | None = None) -> bool:
    """Return whether a field is technical: by its `key` alone, or with its normalized `value`."""
    if key in _KEYS:
        return True
    if value is None:
        return False
    if key == "comment":
        return len(value) <= _MAX_COMMENT_LENGTH and bool(_ENCODER_COMMENT.fullmatch(value))
    return value in _DEFAULT_VALUES.get(key, ())


def is_technical_event_member(name: str, text: str) -> bool:
    """Return whether the member `name` of an xmpMM:History event only records a save."""
    if name == "parameters":
        return _CONVERSION_PARAMETERS.fullmatch(text) is not None
    return name in _SAVE_EVENT_MEMBERS


def is_technical_attribute(name: str) -> bool:
    """Return whether an extended attribute is written by a browser, a sync client or the OS."""
    return _ATTRIBUTE_NAME.fullmatch(name) is not None
