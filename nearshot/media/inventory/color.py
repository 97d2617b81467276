"""Identify a color space from an ICC profile, CICP codes or chromaticities, across formats."""

from collections.abc import Mapping, Sequence

from nearshot.media.inventory.builder import InventoryBuilder
from nearshot.media.inventory.spans import ParseError, Span

_SRGB = "sRGB"
# XYZ of the red, green and blue colorants, adapted to D50 as in an ICC profile.
_COLORANTS = {
    _SRGB: (0.4361, 0.2225, 0.0139, 0.3851, 0.7169, 0.0971, 0.1431, 0.0606, 0.7141),
    "Display P3": (0.5151, 0.2412, -0.0011, 0.2920, 0.6922, 0.0419, 0.1571, 0.0666, 0.7841),
    "Adobe RGB": (0.6097, 0.3111, 0.0195, 0.2053, 0.6257, 0.0609, 0.1492, 0.0632, 0.7446),
    "BT.2020": (0.6734, 0.2790, -0.0019, 0.1656, 0.6753, 0.0300, 0.1251, 0.0456, 0.7969),
    "ProPhoto RGB": (0.7977, 0.2880, 0.0, 0.1352, 0.7119, 0.0, 0.0313, 0.0001, 0.8249),
}
# CIE xy of the red, green and blue primaries.
_CHROMATICITIES = {
    _SRGB: (0.64, 0.33, 0.30, 0.60, 0.15, 0.06),
    "Display P3": (0.68, 0.32, 0.265, 0.69, 0.15, 0.06),
    "Adobe RGB": (0.64, 0.33, 0.21, 0.71, 0.15, 0.06),
    "BT.2020": (0.708, 0.292, 0.170, 0.797, 0.131, 0.046),
}
_GAMUT_TOLERANCE = 0.004
# Codes of ITU-T H.273. Primaries 2 are unspecified, which decoders treat as sRGB.
_CICP_PRIMARIES = {1: _SRGB, 2: _SRGB, 9: "BT.2020", 12: "Display P3"}
_CICP_HDR_TRANSFERS = {16: "PQ", 18: "HLG"}


def add_icc_profile(builder: InventoryBuilder, profile: Span) -> None:
    """Record the gamut of a matrix profile, or else the whole profile. sRGB is not recorded."""
    with builder.fall_back_to_payload("ICC profile data", profile):
        declared_size, color_space, signature = profile.unpack(">I12x4s16x4s")
        if signature != b"acsp":
            raise ParseError("the ICC signature is missing")
        builder.add_gaps("data after its ICC profile", [profile.slice(declared_size)])
        tags = _read_icc_tags(profile)
        if b"cicp" in tags:
            add_cicp(builder, *tags[b"cicp"].unpack("8xBB"))
        if color_space == b"GRAY":  # only a tone curve, which the pixel comparison applies
            return
        gamut = _find_gamut(_read_colorants(tags), _COLORANTS)
        if gamut:
            _add_gamut(builder, gamut)
        else:
            builder.add_payload("an ICC profile other than sRGB", profile)


def add_cicp(builder: InventoryBuilder, primaries: int, transfer: int) -> None:
    """Record the gamut and the HDR transfer function that two ITU-T H.273 codes name."""
    _add_gamut(builder, _CICP_PRIMARIES.get(primaries, f"H.273 code {primaries}"))
    if transfer in _CICP_HDR_TRANSFERS:
        name = _CICP_HDR_TRANSFERS[transfer]
        builder.add_field(f"HDR ({name})", f"transfer:{name}", "")


def add_chromaticities(builder: InventoryBuilder, primaries: Sequence[float]) -> None:
    """Record the gamut whose red, green and blue xy coordinates are `primaries`."""
    gamut = _find_gamut(primaries, _CHROMATICITIES)
    if gamut:
        _add_gamut(builder, gamut)
    else:
        builder.add_field("a color gamut other than sRGB", "gamut", repr(tuple(primaries)))


def _add_gamut(builder: InventoryBuilder, gamut: str) -> None:
    if gamut != _SRGB:
        builder.add_field(f"the {gamut} color gamut", f"gamut:{gamut}", "")


def _find_gamut(values: Sequence[float], gamuts: Mapping[str, Sequence[float]]) -> str | None:
    for name, reference in gamuts.items():
        if len(values) != len(reference):
            continue
        if all(abs(a - b) <= _GAMUT_TOLERANCE for a, b in zip(values, reference, strict=True)):
            return name
    return None


def _read_icc_tags(profile: Span) -> dict[bytes, Span]:
    (tag_count,) = profile.unpack(">I", 128)
    tags = {}
    for index in range(tag_count):
        signature, offset, size = profile.unpack(">4sII", 132 + 12 * index)
        tags[signature] = profile.slice(offset, size)
    return tags


def _read_colorants(tags: Mapping[bytes, Span]) -> list[float]:
    colorants = []
    for signature in (b"rXYZ", b"gXYZ", b"bXYZ"):
        if signature in tags:
            colorants += [value / 65536 for value in tags[signature].unpack(">8x3i")]
    return colorants
