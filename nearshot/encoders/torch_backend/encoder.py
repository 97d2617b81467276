"""The CUDA encoder, which runs a checkpoint on torch in half precision, with large batches."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nearshot.arrays import Ids, Pixels, Vectors, l2_normalize
from nearshot.encoders.base import EncoderSpec, Tower, compute_match_threshold
from nearshot.encoders.checkpoints import Checkpoint, fetch_checkpoint, get_adapter_path
from nearshot.encoders.tokenizer import Tokenizer
from nearshot.encoders.torch_backend.fused_siglip import build_photo_tower
from nearshot.encoders.torch_backend.model import EncoderModel
from nearshot.encoders.torch_backend.student import StudentAdapter, apply_adapter
from nearshot.errors import NearshotError

_OUT_OF_MEMORY_MESSAGE = (
    "The GPU is out of memory. Stop other processes that use it, or pass --device cpu."
)


class _LoadedCheckpoint(NamedTuple):
    towers: nn.ModuleDict  # by `Tower`
    spec: EncoderSpec


class TorchEncoder:
    """Implements `Encoder` on a torch device. It halves `batch_size` when memory runs out."""

    stream_count = 2  # One thread stacks and pins a batch while the other's is on the device.

    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        self.batch_size = 256
        self._checkpoint = checkpoint
        self._device = torch.device(device)
        self._lock = threading.Lock()

    @property
    def spec(self) -> EncoderSpec:
        """The input and output format. First use may download the checkpoint."""
        with self._lock:
            return self._loaded.spec

    def embed_pixels(self, pixels: Pixels) -> Vectors:
        """Map `(N, H, W, 3)` outputs of `spec.transform` to `(N, D)` unit vectors."""
        return self._run_tower("photo", pixels)

    def embed_texts(self, texts: Sequence[str]) -> Vectors:
        """Return `(len(texts), D)` unit vectors. Raises `UsageError` without a text tower."""
        return self._run_tower("text", self._tokenizer(texts))

    def is_truncated(self, text: str) -> bool:
        """Return whether `text` has more tokens than `spec.context_length`."""
        return self._tokenizer.is_truncated(text)

    def load_tower(self, tower: Tower) -> None:
        """Load `tower` now, instead of on first use."""
        with self._lock:
            _ = self._loaded  # Both towers load together.

    @cached_property
    def _loaded(self) -> _LoadedCheckpoint:
        model = EncoderModel.load(fetch_checkpoint(self._checkpoint))
        adapter_path = get_adapter_path(self._checkpoint)
        if adapter_path is not None:
            model = apply_adapter(model, StudentAdapter.load(adapter_path))
        spec = model.compute_spec()
        threshold = compute_match_threshold(self._checkpoint, spec.logit_scale, spec.logit_bias)

        photo_tower = build_photo_tower(model, self._checkpoint.variant)
        towers = nn.ModuleDict({"photo": photo_tower, "text": model})
        dtype = torch.float16 if self._device.type == "cuda" else torch.float32
        try:
            towers.to(self._device, dtype)
        except torch.OutOfMemoryError as error:
            raise NearshotError(_OUT_OF_MEMORY_MESSAGE) from error
        return _LoadedCheckpoint(towers, replace(spec, match_threshold=threshold))

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        self.spec.require_text_tower()
        return Tokenizer(fetch_checkpoint(self._checkpoint), self.spec.context_length)

    @torch.inference_mode()
    def _run_tower(self, tower: Tower, inputs: Pixels | Ids) -> Vectors:
        embeddings = np.empty((len(inputs), self.spec.dimension), np.float32)
        start = 0
        while start < len(inputs):
            batch = self._copy_to_host_tensor(inputs[start : start + self.batch_size])
            try:
                with self._lock:
                    output = self._loaded.towers[tower](batch.to(self._device, non_blocking=True))
            except torch.OutOfMemoryError as error:
                if len(batch) == 1:
                    raise NearshotError(_OUT_OF_MEMORY_MESSAGE) from error
                self.batch_size = len(batch) // 2
                continue
            embeddings[start : start + len(batch)] = output.cpu().numpy()
            start += len(batch)

        if not np.isfinite(embeddings).all():
            raise NearshotError("This model overflows in half precision. Pass --device cpu.")
        return l2_normalize(embeddings)

    def _copy_to_host_tensor(self, inputs: Pixels | Ids) -> Tensor:
        """Copy `inputs` to a tensor, which is pinned if it is to be transferred to a GPU."""
        tensor = torch.empty(
            inputs.shape,
            dtype=torch.uint8 if inputs.dtype == np.uint8 else torch.int64,
            pin_memory=self._device.type == "cuda",
        )
        tensor.numpy()[:] = inputs
        return tensor
