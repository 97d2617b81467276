"""Loads the text tower on a background thread while the CLI is still importing the store.

Only the catalog records which encoder is in use, so a hint file in the library's cache names the
one that was last in use. A stale hint wastes the load, but changes no result.
"""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nearshot.encoders.base import Encoder
from nearshot.encoders.checkpoints import Checkpoint
from nearshot.encoders.factory import create_encoder

_HINT_PATH = "cache/encoder.json"
"""Relative to the library directory. It holds the JSON array `[source, revision, variant]`."""


@dataclass(frozen=True)
class PreloadedEncoder:
    """An encoder whose text tower may still be loading, and the arguments that created it."""

    checkpoint: Checkpoint
    device: str
    encoder: Encoder


def preload_text_encoder(library_directory: Path, device: str) -> PreloadedEncoder | None:
    """Start loading the text tower of the hinted checkpoint, and return without waiting.

    Returns:
        The encoder to pass to `Library`. None if there is no valid hint, or if the checkpoint has
        not been converted: a hint that may be stale must not start a download or a conversion.
    """
    from nearshot.encoders.openvino_backend.cache import is_converted

    try:
        source, revision, variant = json.loads((library_directory / _HINT_PATH).read_bytes())
        checkpoint = Checkpoint(source, revision, variant)
        if not is_converted(checkpoint):
            return None
        encoder = create_encoder(checkpoint, device)
    except (OSError, ValueError, TypeError):
        return None
    threading.Thread(target=_load_text_tower, args=[encoder], daemon=True).start()
    return PreloadedEncoder(checkpoint, device, encoder)


def write_preload_hint(library_directory: Path, checkpoint: Checkpoint) -> None:
    """Record `checkpoint` as the one that `preload_text_encoder` loads for this library."""
    hint_path = library_directory / _HINT_PATH
    hint_path.parent.mkdir(exist_ok=True)
    hint_path.write_text(json.dumps([checkpoint.source, checkpoint.revision, checkpoint.variant]))


def _load_text_tower(encoder: Encoder) -> None:
    with suppress(Exception):  # The first real use raises the same error, and reports it.
        encoder.load_tower("text")
