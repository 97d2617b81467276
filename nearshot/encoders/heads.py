"""Trained heads: low-rank adapters and gates that are applied to frozen embeddings in NumPy.

The gates restrict a head to its training distribution. A photo far from the training photos keeps
its embedding, and a text far from the training texts is searched with the base model.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from nearshot.arrays import Ids, Mask, Scores, Vectors, l2_normalize

HEAD_FILENAME = "head.npz"
"""Its keys are a released format, which `Head.save` and `Head.load` map to the fields below."""

_BACKEND_TOLERANCE = 0.01  # The cosine distance between two backends' embeddings of one text.


@dataclass(frozen=True, eq=False)
class Adapter:
    """A low-rank residual projection: `l2_normalize(x + strength * x @ down @ up)`."""

    down: Vectors  # (dimension, rank)
    up: Vectors  # (rank, dimension)

    def __call__(self, vectors: Vectors, strength: Scores | float = 1.0) -> Vectors:
        """Adapt `(n, dimension)` vectors. `strength` is a scalar, or is shaped `(n, 1)`."""
        residual = vectors @ self.down @ self.up
        return l2_normalize(vectors + strength * residual)


@dataclass(frozen=True, eq=False)
class PhotoGate:
    """Scales the photo adapter by a photo's cosine similarity to prototypes of the training set.

    For each prototype, the strength rises linearly from 0 at `outer_similarity` to 1 at
    `inner_similarity`. A photo gets the maximum over all prototypes.
    """

    prototypes: Vectors  # (prototype_count, dimension)
    inner_similarity: Scores  # (prototype_count,)
    outer_similarity: Scores  # (prototype_count,)

    def __call__(self, image_embeddings: Vectors) -> Scores:
        """Return the `(n, 1)` adapter strengths, from 0 to 1, of `(n, dimension)` embeddings."""
        similarities = image_embeddings @ self.prototypes.T
        ramp_width = self.inner_similarity - self.outer_similarity
        strengths = (similarities - self.outer_similarity) / ramp_width
        return np.asarray(strengths.max(axis=-1, keepdims=True).clip(0, 1))


@dataclass(frozen=True, eq=False)
class TextGate:
    """A nearest-prototype classifier that rejects texts which the head was not trained on.

    A text is accepted if it is close to its nearest prototype, and clearly closer to it than to
    the second nearest (the ratio test of Lowe 2004). A text that lies between several prototypes
    is more general than each of them.

    Attributes:
        center: `(dimension,)`, the mean of generic queries. It is subtracted from each text,
            because any two short texts have a high cosine similarity otherwise.
        prototypes: `(prototype_count, dimension)` centered text embeddings, at least two.
        subject_indices: `(prototype_count,)`, the subject (class) of each prototype.
        min_similarity: `(subject_count,)`, the cosine similarity that the nearest prototype must
            reach. It is infinite for a subject whose texts must always be rejected.
        max_distance_ratio: `(subject_count,)`, the limit on the nearest cosine distance divided
            by the second nearest.
    """

    center: Vectors
    prototypes: Vectors
    subject_indices: Ids
    min_similarity: Scores
    max_distance_ratio: Scores

    def __call__(self, text_embeddings: Vectors) -> Ids:
        """Return the subject index of each text, or -1 for a rejected text."""
        distances = 1 - l2_normalize(text_embeddings - self.center) @ self.prototypes.T
        subjects = self.subject_indices[distances.argmin(axis=-1)]
        nearest_distance, second_distance = np.partition(distances, 1)[..., :2].T

        is_close = 1 - nearest_distance >= self.min_similarity[subjects]
        max_distance = self.max_distance_ratio[subjects] * second_distance + _BACKEND_TOLERANCE
        is_unambiguous = nearest_distance <= max_distance
        return np.where(is_close & is_unambiguous, subjects, -1)


@dataclass(frozen=True, eq=False)
class Head:
    """The adapters and gates of one trained model. An adapter without a gate always applies.

    Attributes:
        match_thresholds: For each subject of `text_gate`, the minimum cosine similarity of a
            match, or NaN if it is not calibrated.
        pair_threshold: The maximum distance at which two photos show the same subject.
    """

    photo_adapter: Adapter | None = None
    photo_gate: PhotoGate | None = None
    text_adapter: Adapter | None = None
    text_gate: TextGate | None = None
    match_thresholds: Scores | None = None
    pair_threshold: float | None = None

    @property
    def has_text_adapter(self) -> bool:
        """Whether the head changes text embeddings."""
        return self.text_adapter is not None

    def adapt_image_embeddings(self, image_embeddings: Vectors) -> Vectors:
        """Apply the gated photo adapter, if there is one, to `(n, dimension)` embeddings."""
        if self.photo_adapter is None:
            return image_embeddings
        strength = self.photo_gate(image_embeddings) if self.photo_gate else 1.0
        return self.photo_adapter(image_embeddings, strength)

    def adapt_text_embeddings(self, text_embeddings: Vectors) -> Vectors:
        """Apply the text adapter, if there is one, to texts for which `accepts_text` is true.

        The result is comparable only with the output of `adapt_image_embeddings`.
        """
        if self.text_adapter is None:
            return text_embeddings
        return self.text_adapter(text_embeddings)

    def accepts_text(self, text_embeddings: Vectors) -> Mask:
        """Return, for each of the encoder's text embeddings, whether this head applies to it."""
        if self.text_gate is None:
            return np.full(text_embeddings.shape[:-1], self.has_text_adapter)
        return self.text_gate(text_embeddings) >= 0

    def get_match_threshold(self, text_embedding: Vectors) -> float | None:
        """Return the minimum cosine similarity of a match for one accepted text, if calibrated."""
        if self.text_gate is None or self.match_thresholds is None:
            return None
        threshold = self.match_thresholds[self.text_gate(text_embedding)].item()
        return None if math.isnan(threshold) else float(threshold)

    def save(self, directory: Path) -> None:
        """Write `HEAD_FILENAME` in `directory`. The key order is part of a stored head's hash."""
        arrays: dict[str, Any] = {}
        if self.photo_adapter is not None:
            arrays["photo_adapter.down"] = self.photo_adapter.down
            arrays["photo_adapter.up"] = self.photo_adapter.up
        if self.photo_gate is not None:
            arrays["photo_gate.landmarks"] = self.photo_gate.prototypes
            arrays["photo_gate.near"] = self.photo_gate.inner_similarity
            arrays["photo_gate.far"] = self.photo_gate.outer_similarity
        if self.text_adapter is not None:
            arrays["text_adapter.down"] = self.text_adapter.down
            arrays["text_adapter.up"] = self.text_adapter.up
        if self.text_gate is not None:
            arrays["text_gate.centre"] = self.text_gate.center
            arrays["text_gate.landmarks"] = self.text_gate.prototypes
            arrays["text_gate.subjects"] = self.text_gate.subject_indices
            arrays["text_gate.least"] = self.text_gate.min_similarity
            arrays["text_gate.ratio"] = self.text_gate.max_distance_ratio
        if self.match_thresholds is not None:
            arrays["cuts"] = self.match_thresholds
        if self.pair_threshold is not None:
            arrays["threshold"] = self.pair_threshold
        np.savez(directory / HEAD_FILENAME, allow_pickle=False, **arrays)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read the head that `save` wrote. Raises KeyError if a component is incomplete."""
        with np.load(directory / HEAD_FILENAME) as arrays:
            return cls(
                photo_adapter=_read_adapter(arrays, "photo_adapter"),
                photo_gate=_read_photo_gate(arrays),
                text_adapter=_read_adapter(arrays, "text_adapter"),
                text_gate=_read_text_gate(arrays),
                match_thresholds=arrays.get("cuts"),
                pair_threshold=float(arrays["threshold"]) if "threshold" in arrays else None,
            )


def _read_adapter(arrays: Mapping[str, Any], prefix: str) -> Adapter | None:
    if not _has_key_prefix(arrays, prefix):
        return None
    return Adapter(down=arrays[f"{prefix}.down"], up=arrays[f"{prefix}.up"])


def _read_photo_gate(arrays: Mapping[str, Any]) -> PhotoGate | None:
    if not _has_key_prefix(arrays, "photo_gate"):
        return None
    return PhotoGate(
        prototypes=arrays["photo_gate.landmarks"],
        inner_similarity=arrays["photo_gate.near"],
        outer_similarity=arrays["photo_gate.far"],
    )


def _read_text_gate(arrays: Mapping[str, Any]) -> TextGate | None:
    if not _has_key_prefix(arrays, "text_gate"):
        return None
    return TextGate(
        center=arrays["text_gate.centre"],
        prototypes=arrays["text_gate.landmarks"],
        subject_indices=arrays["text_gate.subjects"],
        min_similarity=arrays["text_gate.least"],
        max_distance_ratio=arrays["text_gate.ratio"],
    )


def _has_key_prefix(arrays: Mapping[str, Any], prefix: str) -> bool:
    return any(key.startswith(prefix) for key in arrays)
