"""HEIC and AVIF: the primary image, its metadata, and every other item."""

from nearshot.media.inventory import color
from nearshot.media.inventory.builder import InventoryBuilder
from nearshot.media.inventory.containers.boxes import Box, add_unknown_box, split_boxes
from nearshot.media.inventory.containers.heif_items import HeifItem, ItemTable, parse_item_table
from nearshot.media.inventory.exif import add_offset_prefixed_exif
from nearshot.media.inventory.model import ImageEncoding
from nearshot.media.inventory.spans import Coverage, ParseError, Span, join_spans
from nearshot.media.inventory.xmp import add_xmp

_ALPHA_URNS = ("urn:mpeg:hevc:2015:auxid:1", "urn:mpeg:mpegB:cicp:systems:auxiliary:alpha")
_AUXILIARY_LABELS = {"auxid:2": "a depth map", "depth": "a depth map", "gainmap": "a gain map"}
_CODING_PROPERTIES = frozenset(
    {"ispe", "pixi", "hvcC", "av1C", "irot", "imir", "clap", "pasp", "auxC", "clli", "mdcv"}
)
_GENERATED_ITEM_NAMES = frozenset({"", "color", "alpha", "image", "hevc image", "exif", "xmp"})
_MAX_PADDING_PIXELS = 64  # Encoders pad to whole blocks, and hide the padding with "clap"
_HEVC_CHROMA_FACTORS = {0: None, 1: 4, 2: 2, 3: 1}  # by chroma_format_idc
# Flags in the third byte of "av1C".
_AV1_HIGH_BIT_DEPTH, _AV1_TWELVE_BIT = 0x40, 0x20
_AV1_MONOCHROME, _AV1_CHROMA_SUBSAMPLING = 0x10, 0x0C


def scan_heif(builder: InventoryBuilder, file: Span) -> None:
    """Record the contents of a HEIC or AVIF file."""
    boxes, trailer = split_boxes(file)
    coverage = Coverage(file)
    coverage.claim(trailer.start, trailer.size)
    table = None
    previous_end = 0
    for index, box in enumerate(boxes):
        body_end = box.body.start + box.body.size
        # The body of "mdat" is accounted for by the items that point into it.
        is_item_data = box.type == "mdat" and box.body.size > 0
        coverage.claim(previous_end, (box.body.start if is_item_data else body_end) - previous_end)
        previous_end = body_end
        if box.type == "meta" and table is None:
            table = parse_item_table(box.body)
        elif index > 0 and box.type != "mdat":  # the first box is "ftyp"
            add_unknown_box(builder, box)
    if table is None or table.primary_id not in table.items:
        raise ParseError("it has no primary image")
    _add_items(builder, table, coverage)
    builder.add_trailer(trailer)
    builder.add_gaps("data that belongs to no image", coverage.find_gaps())


def _add_items(builder: InventoryBuilder, table: ItemTable, file_coverage: Coverage) -> None:
    primary_ids = _find_image_ids(table, {table.primary_id})
    thumbnail_ids = _find_image_ids(table, _find_referrers(table, "thmb", primary_ids))
    alpha_ids = set()
    for item_id in _find_referrers(table, "auxl", primary_ids | thumbnail_ids):
        if _get_auxiliary_urn(table.items[item_id]) in _ALPHA_URNS:
            alpha_ids.add(item_id)
    builder.encoding = _parse_encoding(table, has_alpha=bool(alpha_ids))
    image_ids = primary_ids | thumbnail_ids | _find_image_ids(table, alpha_ids)

    idat_coverage = Coverage(table.idat or file_coverage.span.slice(0, 0))
    # Images with an "auxC" property come first, so that a reason names them and not their tiles.
    for item_id in sorted(table.items, key=lambda id_: not table.items[id_].get_property("auxC")):
        item = table.items[item_id]
        extents = _claim_extents(item, idat_coverage if item.is_in_idat else file_coverage)
        name = item.strings[0] if item.strings else ""
        if name.lower() not in _GENERATED_ITEM_NAMES:
            builder.add_field("an item name", "heif:item-name", name)
        if item_id in image_ids:
            _add_image_properties(builder, item, is_primary=item_id in primary_ids)
            if item_id in primary_ids and _has_pixels_outside_crop(item):
                builder.add_payload("pixels outside its crop", file_coverage.span)
        else:
            _add_other_item(builder, item, extents, table.primary_id)
    for box in table.unknown_boxes:
        if box.type not in _CODING_PROPERTIES:
            add_unknown_box(builder, box)
    builder.add_gaps("data that belongs to no image", idat_coverage.find_gaps())


def _find_referrers(table: ItemTable, reference_type: str, target_ids: set[int]) -> set[int]:
    referrer_ids = set()
    for item_id, item in table.items.items():
        if not target_ids.isdisjoint(item.references[reference_type]):
            referrer_ids.add(item_id)
    return referrer_ids


def _find_image_ids(table: ItemTable, root_ids: set[int]) -> set[int]:
    """Add the tiles of grids. The inputs of other derived images, such as layers, are payloads."""
    image_ids = set(root_ids)
    for root_id in root_ids:
        if table.items[root_id].type == "grid":
            image_ids.update(table.items[root_id].references["dimg"])
    return image_ids


def _claim_extents(item: HeifItem, coverage: Coverage) -> list[Span]:
    return [
        coverage.claim(start, size or coverage.span.size - start) for start, size in item.extents
    ]


def _get_auxiliary_urn(item: HeifItem) -> str:
    body = item.get_property("auxC")
    return body.peek(4, 200).partition(b"\0")[0].decode("latin-1") if body else ""


def _parse_encoding(table: ItemTable, *, has_alpha: bool) -> ImageEncoding:
    primary = table.items[table.primary_id]
    tile_ids = primary.references["dimg"]
    coded_item = table.items[tile_ids[0]] if tile_ids else primary
    size = primary.get_property("ispe")
    hevc_header, av1_header = coded_item.get_property("hvcC"), coded_item.get_property("av1C")
    if size and hevc_header:
        chroma_format, luma_depth = hevc_header.unpack("16xBB")
        chroma_factor = _HEVC_CHROMA_FACTORS[chroma_format & 3]
        bit_depth = 8 + (luma_depth & 7)
    elif size and av1_header:
        (flags,) = av1_header.unpack("2xB")
        bit_depth = _get_av1_bit_depth(flags)
        subsampled_axis_count = (flags & _AV1_CHROMA_SUBSAMPLING).bit_count()
        chroma_factor = None if flags & _AV1_MONOCHROME else 2**subsampled_axis_count
    else:
        raise ParseError("its primary image has no size, or is neither HEVC nor AV1")
    width, height = size.unpack(">4xII")
    color_mode = "RGB" if chroma_factor else "grayscale"
    return ImageEncoding(width, height, color_mode, bit_depth, has_alpha, chroma_factor)


def _get_av1_bit_depth(flags: int) -> int:
    if flags & _AV1_TWELVE_BIT:
        return 12
    return 10 if flags & _AV1_HIGH_BIT_DEPTH else 8


def _add_image_properties(builder: InventoryBuilder, item: HeifItem, *, is_primary: bool) -> None:
    for box in item.properties:
        if box.type == "colr":
            if is_primary:
                _add_color_property(builder, box)
        elif box.type not in _CODING_PROPERTIES:
            add_unknown_box(builder, box)


def _add_color_property(builder: InventoryBuilder, box: Box) -> None:
    color_type = box.body.read(0, 4)
    if color_type == b"nclx":
        color.add_cicp(builder, *box.body.unpack(">4xHH"))
    elif color_type in (b"prof", b"rICC"):
        color.add_icc_profile(builder, box.body.slice(4))
    else:
        add_unknown_box(builder, box)


def _has_pixels_outside_crop(item: HeifItem) -> bool:
    size, aperture = item.get_property("ispe"), item.get_property("clap")
    if size is None or aperture is None:
        return False
    width, height = size.unpack(">4xII")
    width_numerator, width_denominator, height_numerator, height_denominator = aperture.unpack(
        ">4I"
    )
    hidden_width = width - width_numerator / width_denominator
    hidden_height = height - height_numerator / height_denominator
    return bool(max(hidden_width, hidden_height) >= _MAX_PADDING_PIXELS)


def _add_other_item(
    builder: InventoryBuilder, item: HeifItem, extents: list[Span], primary_id: int
) -> None:
    described_ids = item.references["cdsc"]
    describes_primary = bool(extents) and (not described_ids or primary_id in described_ids)
    if describes_primary and item.type == "Exif":
        add_offset_prefixed_exif(builder, join_spans(extents))
    elif describes_primary and item.type == "mime" and item.strings[1:] == ["application/rdf+xml"]:
        add_xmp(builder, join_spans(extents))
    else:
        parts = [*extents, *(box.body for box in item.properties)]
        content = b"".join(part.compute_digest() for part in parts)
        builder.add_field(
            _describe_item(item), f"heif:{item.type}:{content.hex()}", repr(item.strings)
        )


def _describe_item(item: HeifItem) -> str:
    urn = _get_auxiliary_urn(item)
    for suffix, label in _AUXILIARY_LABELS.items():
        if urn.endswith(suffix):
            return label
    if urn:
        return f"an auxiliary image ({urn})"
    if item.type == "tmap":
        return "a gain map"
    if item.get_property("ispe"):
        return "another image or layer"
    return f'a HEIF item of type "{item.type.strip()}"'
