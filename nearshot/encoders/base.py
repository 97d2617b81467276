"""The interface that the OpenVINO and torch encoders implement."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from nearshot.arrays import Pixels, Vectors
from nearshot.encoders.checkpoints import DEFAULT_CHECKPOINT, Checkpoint
from nearshot.errors import UsageError
from nearshot.media.transforms import ResizeTransform

Tower = Literal["photo", "text"]

# By checkpoint revision: the minimum logit of a text-to-photo match.
# Set by `python -m benchmarks encoders`.
_MATCH_LOGITS = {DEFAULT_CHECKPOINT.revision: -6.5}


@dataclass(frozen=True)
class EncoderSpec:
    """An encoder's input and output format.

    Attributes:
        dimension: The size of an embedding.
        transform: Resizes an image to the photo tower's input.
        context_length: The number of tokens that the text tower reads, or 0 without a text tower.
        logit_scale: A text and a photo have the logit `logit_scale * cosine + logit_bias`.
        logit_bias: See `logit_scale`.
        match_threshold: The minimum cosine similarity of a text-to-photo match, or None for a
            checkpoint whose threshold has not been measured.
    """

    dimension: int
    transform: ResizeTransform
    context_length: int = 0
    logit_scale: float = 1.0
    logit_bias: float = 0.0
    match_threshold: float | None = None

    @property
    def has_text_tower(self) -> bool:
        """Whether the model can embed texts. Image-only models have `context_length` 0."""
        return self.context_length > 0

    def require_text_tower(self) -> None:
        """Raise UsageError if the encoder is image-only."""
        if not self.has_text_tower:
            raise UsageError("This model has no text tower. Search by photo, or use another model.")


def compute_match_threshold(
    checkpoint: Checkpoint, logit_scale: float, logit_bias: float
) -> float | None:
    """Convert the measured match logit of `checkpoint`, if it has one, to a cosine similarity."""
    match_logit = _MATCH_LOGITS.get(checkpoint.revision)
    if match_logit is None:
        return None
    return (match_logit - logit_bias) / logit_scale


class Encoder(Protocol):
    """Embeds images and texts. It is thread-safe, and loads its weights on first use."""

    @property
    def spec(self) -> EncoderSpec:
        """The input and output format. First use may download and convert the checkpoint."""

    @property
    def stream_count(self) -> int:
        """The number of concurrent `embed_pixels` calls that saturate the device."""

    @property
    def batch_size(self) -> int:
        """The preferred number of images in each `embed_pixels` call."""

    def embed_pixels(self, pixels: Pixels) -> Vectors:
        """Map `(n, height, width, 3)` outputs of `spec.transform` to `(n, dimension)` vectors."""

    def embed_texts(self, texts: Sequence[str]) -> Vectors:
        """Return `(len(texts), dimension)` vectors. Raises UsageError without a text tower."""

    def is_truncated(self, text: str) -> bool:
        """Return whether `text` has more tokens than `spec.context_length`."""

    def load_tower(self, tower: Tower) -> None:
        """Load `tower` now, instead of on first use."""
