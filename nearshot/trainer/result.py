"""The public result of a training run. The web server imports it, so it must not import torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class QueryComparison:
    """The top hits for one training text, as photo ids, with the previous and the new model.

    A photo from a training set outside the library has an id, but no file in the library.
    """

    text: str
    before: list[int]
    after: list[int]


@dataclass(frozen=True)
class Verdict:
    """The result of `Library.train`."""

    model: str
    """The name of the new model. It stays in the library whether or not it was promoted."""
    promoted: bool
    """Whether the new model is now active."""
    reason: str
    before: dict[str, Any]
    """The previous model's metrics on the held-out samples, in the format of `evaluate`."""
    after: dict[str, Any]
    """The new model's metrics on the same samples."""
    report: Path
    """A self-contained HTML report."""
    comparisons: list[QueryComparison] = field(default_factory=list)
    """The training texts whose top hits changed most."""
