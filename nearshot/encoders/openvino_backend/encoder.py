"""The CPU encoder, which runs a converted checkpoint on OpenVINO."""

import threading
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from nearshot.arrays import Ids, Pixels, Vectors
from nearshot.concurrency import map_in_threads
from nearshot.encoders.base import EncoderSpec, Tower
from nearshot.encoders.checkpoints import Checkpoint
from nearshot.encoders.openvino_backend import cache
from nearshot.encoders.openvino_backend.compiled import CompiledTower, PerformanceHint
from nearshot.encoders.tokenizer import Tokenizer
from nearshot.errors import NearshotError

_MIN_CONCURRENT_TEXT_COUNT = 64  # Fewer texts do not amortize loading the tower a second time.


class OpenVinoEncoder:
    """Implements `Encoder` without importing torch or transformers. Each tower loads separately."""

    batch_size = 4

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._loaded_towers: dict[tuple[Tower, PerformanceHint], CompiledTower] = {}
        self._lock = threading.Lock()

    @cached_property
    def spec(self) -> EncoderSpec:
        """The input and output format. First use may download the checkpoint."""
        return cache.read_spec(self._entry_directory, self._checkpoint)

    @property
    def stream_count(self) -> int:
        """The number of concurrent `embed_pixels` calls that saturate the CPU."""
        return self._get_or_load_tower("photo", "THROUGHPUT").stream_count

    def embed_pixels(self, pixels: Pixels) -> Vectors:
        """Map `(N, H, W, 3)` outputs of `spec.transform` to `(N, D)` unit vectors."""
        return self._run_tower("photo", "THROUGHPUT", pixels)

    def embed_texts(self, texts: Sequence[str]) -> Vectors:
        """Return `(len(texts), D)` unit vectors. Raises `UsageError` without a text tower."""
        token_ids = self._tokenizer(texts)
        if len(texts) < _MIN_CONCURRENT_TEXT_COUNT:
            return self._run_tower("text", "LATENCY", token_ids)
        tower = self._get_or_load_tower("text", "THROUGHPUT")
        stream_count = min(tower.stream_count, len(texts))
        partitions = np.array_split(token_ids, stream_count)
        return np.concatenate(list(map_in_threads(tower, partitions, stream_count, stream_count)))

    def is_truncated(self, text: str) -> bool:
        """Return whether `text` has more tokens than `spec.context_length`."""
        return self._tokenizer.is_truncated(text)

    def load_tower(self, tower: Tower) -> None:
        """Load `tower` now, instead of on first use."""
        self._get_or_load_tower(tower, "LATENCY" if tower == "text" else "THROUGHPUT")

    @cached_property
    def _entry_directory(self) -> Path:
        return cache.ensure_converted(self._checkpoint)

    @cached_property
    def _text_directory(self) -> Path:
        if not self._checkpoint.variant:
            return self._entry_directory
        return cache.ensure_converted(self._checkpoint.without_variant)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        self.spec.require_text_tower()
        return Tokenizer(self._text_directory, self.spec.context_length)

    def _run_tower(self, tower: Tower, hint: PerformanceHint, inputs: Pixels | Ids) -> Vectors:
        if len(inputs) == 0:
            return np.empty((0, self.spec.dimension), np.float32)
        return self._get_or_load_tower(tower, hint)(inputs)

    def _get_or_load_tower(self, tower: Tower, hint: PerformanceHint) -> CompiledTower:
        with self._lock:
            if (tower, hint) not in self._loaded_towers:
                self._loaded_towers[tower, hint] = self._read_tower(tower, hint)
            return self._loaded_towers[tower, hint]

    def _read_tower(self, tower: Tower, hint: PerformanceHint) -> CompiledTower:
        entry_directory = self._text_directory if tower == "text" else self._entry_directory
        try:
            compiled_tower = CompiledTower.load(cache.get_blob_path(entry_directory, tower), hint)
        except (OSError, ValueError, RuntimeError) as error:
            raise NearshotError(
                f"The converted model in {entry_directory} is damaged. "
                "Delete that directory and run again."
            ) from error
        # A dynamic graph repacks its weights in the first inference, and a static one on loading.
        if hint == "LATENCY" and compiled_tower.has_dynamic_batch:
            compiled_tower(np.zeros((1, self.spec.context_length), np.int64))
        return compiled_tower
