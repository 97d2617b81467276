"""The result of comparing two photos, and the reasons for preferring one of them.

The catalog stores the reason strings. Changing one requires a new `ALGORITHM_VERSION` in
`store/duplicates.py`.
"""

from enum import StrEnum
from typing import NamedTuple

from nearshot.duplicates.types import Kind

_RANK_BY_KIND = {kind: rank for rank, kind in enumerate([*Kind, None])}


class Reason(StrEnum):
    """Direct evidence for a preference. Each value describes the preferred photo."""

    # From thumbnails.
    UNCROPPED = "the whole picture"
    NO_ADDED_FRAME = "no added frame"
    NOT_STRETCHED = "not stretched"
    """Also set without a preference, if it is unknown which photo is the stretched one."""
    IN_COLOR = "in colour"
    SHARPER = "sharper"

    # From the files at full resolution.
    MORE_DETAIL = "more detail"
    SOURCE = "the source of the other"
    NOT_AN_ENLARGEMENT = "not an enlargement"
    NOT_DAMAGED = "not damaged"
    MORE_CONTENT = "has transparency, more bits, HDR or a video"
    EQUAL_PIXELS = "the same pixels"
    NOT_A_CONVERSION = "not a conversion"
    """The pixels are equal, and the other file is a lossless conversion of this one."""


class EditTrace(StrEnum):
    """Heuristic evidence for a preference: a trace of editing that only the other photo has."""

    OVERLAY = "no added text or marks"
    VIGNETTE = "no added vignette"
    CLIPPING = "not clipped by toning"
    NOISE = "no added noise"
    BLUR = "not blurred"
    SHARPENING = "not sharpened"


class PairResult(NamedTuple):
    """How an ordered pair of photos is related, and which one the pixels favor as the keeper."""

    kind: Kind | None
    """None for unrelated photos."""
    preference: int = 0
    """1 for the first photo, -1 for the second, 0 for neither."""
    reason: str = ""
    """A `Reason` or `EditTrace` value, or empty."""

    @property
    def is_heuristic(self) -> bool:
        """Whether `preference` rests on an `EditTrace`, and so ranks below camera metadata.

        The inverse edit (denoising, lens correction, object removal) leaves the same difference.
        """
        return self.reason in EditTrace

    @property
    def has_equal_pixels(self) -> bool:
        """Whether the two files decode to the same pixels."""
        equal_pixel_reasons = (Reason.EQUAL_PIXELS, Reason.NOT_A_CONVERSION)
        return self.kind is Kind.COPY and self.reason in equal_pixel_reasons

    def swap_order(self) -> PairResult:
        """Return the result for the same photos in the opposite order."""
        return PairResult(self.kind, -self.preference, self.reason)

    def with_kind(self, kind: Kind) -> PairResult:
        """Return a result of `kind` with the same preference and reason."""
        return PairResult(kind, self.preference, self.reason)


def is_at_most(kind: Kind | None, loosest_kind: Kind) -> bool:
    """Return whether `kind` is `loosest_kind` or a closer relation. None (unrelated) never is."""
    return _RANK_BY_KIND[kind] <= _RANK_BY_KIND[loosest_kind]


def get_preference(favors_first: bool, favors_second: bool) -> int:
    """Return 1 if only `favors_first` is true, -1 if only `favors_second` is, and 0 otherwise."""
    if favors_first == favors_second:
        return 0
    return 1 if favors_first else -1
