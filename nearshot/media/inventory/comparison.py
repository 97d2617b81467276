"""Find what a candidate for removal contains that its keeper does not."""

from nearshot.media.inventory.model import ImageEncoding, Inventory

# Resizers round each side up or down, so a half-size copy can have slightly more samples.
_CHROMA_TOLERANCE = 1.03


def find_unique_content(candidate: Inventory, keeper: Inventory) -> str | None:
    """Return a reason that names what only `candidate` contains, or None if it is redundant."""
    if candidate.error or candidate.encoding is None:
        return f"its contents cannot be fully listed: {candidate.error}"
    reason = _find_unique_entry(candidate, keeper)
    if reason:
        return reason
    if keeper.encoding is None:
        return f"its keeper's contents cannot be listed: {keeper.error}"
    return _compare_encodings(candidate.encoding, keeper.encoding)


def _find_unique_entry(candidate: Inventory, keeper: Inventory) -> str | None:
    keeper_digests = set(keeper.implied_digests)
    for entry in keeper.entries:
        keeper_digests.update(entry.value_digests)
    keeper_keys = {entry.key_digest for entry in keeper.entries}
    for entry in candidate.entries:
        if keeper_digests.isdisjoint(entry.value_digests):
            return describe_unique_field(entry.label, entry.key_digest in keeper_keys)
    return None


def describe_unique_field(label: str, keeper_has_field: bool) -> str:
    """Return the reason for a field that the keeper lacks, or has with another value."""
    if keeper_has_field:
        return f"it has {label} with a value that its keeper lacks"
    return f"it has {label}, which its keeper lacks"


def _compare_encodings(candidate: ImageEncoding, keeper: ImageEncoding) -> str | None:
    if candidate.color_mode != keeper.color_mode:
        return f"its color mode is {candidate.color_mode}, and its keeper's is {keeper.color_mode}"
    if candidate.bit_depth > max(keeper.bit_depth, 8):
        return f"its bit depth is {candidate.bit_depth}, and its keeper's is {keeper.bit_depth}"
    if candidate.has_alpha and not keeper.has_alpha:
        return "it has an alpha channel, which its keeper lacks"
    if _has_more_chroma(candidate, keeper):
        return "it has less chroma subsampling than its keeper"
    return None


def _has_more_chroma(candidate: ImageEncoding, keeper: ImageEncoding) -> bool:
    """Lossless RGB has no chroma planes: the pixel comparison sees any extra color detail."""
    candidate_factor = candidate.pixels_per_chroma_sample
    keeper_factor = keeper.pixels_per_chroma_sample
    if candidate_factor is None or keeper_factor is None or candidate_factor >= keeper_factor:
        return False
    candidate_samples = candidate.width * candidate.height / candidate_factor
    keeper_samples = keeper.width * keeper.height / keeper_factor
    return candidate_samples > keeper_samples * _CHROMA_TOLERANCE
