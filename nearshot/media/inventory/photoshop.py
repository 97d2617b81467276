"""Record Photoshop image resources: IPTC, paths, guides, annotations and the rest."""

from nearshot.media.inventory.builder import InventoryBuilder
from nearshot.media.inventory.color import add_icc_profile
from nearshot.media.inventory.iptc import add_iptc
from nearshot.media.inventory.spans import ParseError, Span
from nearshot.media.inventory.technical import PHOTOSHOP_RESOURCE_IDS
from nearshot.media.inventory.xmp import add_xmp

PHOTOSHOP_HEADER = b"Photoshop 3.0\0"

_EMBEDDED_BLOCK_PARSERS = {0x0404: add_iptc, 0x040F: add_icc_profile, 0x0424: add_xmp}
_PATH_IDS = range(0x07D0, 0x0BB8)
_GUIDES_ID, _COPYRIGHT_FLAG_ID, _SLICES_ID, _URL_LIST_ID = 0x0408, 0x040A, 0x041A, 0x041E


def add_photoshop_resources(builder: InventoryBuilder, block: Span) -> None:
    """Record each "8BIM" resource of `block` that is neither technical nor empty."""
    with builder.fall_back_to_payload("Photoshop data", block):
        offset = 0
        while block.peek(offset, 4) == b"8BIM":
            resource_id, name_length = block.unpack(">4xHB", offset)
            name = block.read(offset + 7, name_length)
            offset += 6 + _round_up_to_even(1 + name_length)
            (size,) = block.unpack(">I", offset)
            _add_resource(builder, resource_id, name, block.slice(offset + 4, size))
            offset = min(offset + 4 + _round_up_to_even(size), block.size)
        if not block.slice(offset).is_zero_filled():
            raise ParseError(f"no Photoshop resource starts at offset {offset}")


def add_iptc_profile(builder: InventoryBuilder, block: Span) -> None:
    """Record a block that is labeled IPTC. Converters also store Photoshop resources under it."""
    prefix = block.peek(0, len(PHOTOSHOP_HEADER))
    if prefix == PHOTOSHOP_HEADER:
        add_photoshop_resources(builder, block.slice(len(PHOTOSHOP_HEADER)))
    elif prefix.startswith(b"8BIM"):
        add_photoshop_resources(builder, block)
    else:
        add_iptc(builder, block)


def _add_resource(builder: InventoryBuilder, resource_id: int, name: bytes, data: Span) -> None:
    if resource_id in _EMBEDDED_BLOCK_PARSERS:
        _EMBEDDED_BLOCK_PARSERS[resource_id](builder, data)
    elif resource_id in _PATH_IDS:
        builder.add_payload("a Photoshop path", data, f"path:{name.hex()}")
    elif resource_id not in PHOTOSHOP_RESOURCE_IDS and not _is_unset(resource_id, data):
        label = f"Photoshop resource 0x{resource_id:04X}"
        builder.add_payload(label, data, f"{label}:{name.hex()}")


def _is_unset(resource_id: int, data: Span) -> bool:
    """Photoshop writes these resources into every file, whether or not the owner used them."""
    if resource_id in (_COPYRIGHT_FLAG_ID, _URL_LIST_ID):
        return data.is_zero_filled()
    if resource_id == _GUIDES_ID:
        return data.size == 16  # the header, with no guides after it
    if resource_id == _SLICES_ID and data.unpack(">I") == (6,):
        (group_name_length,) = data.unpack(">I", 20)
        return data.unpack(">I", 24 + 2 * group_name_length) == (1,)  # the automatic slice
    return False


def _round_up_to_even(size: int) -> int:
    return size + size % 2
