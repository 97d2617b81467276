"""A whole encoder as a `TrainingModule`: pixels and tokens in, under bf16 autocast if supported."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from nearshot.arrays import Ids, Pixels, Vectors
from nearshot.encoders.torch_backend.model import EncoderModel
from nearshot.trainer.augmentation import Augmentation
from nearshot.trainer.data.images import RowCache
from nearshot.trainer.engine.module import TrainingModule


class EncoderModule(TrainingModule):
    """Embeds photo rows and text rows with `model`. In training mode, photos are augmented.

    Args:
        model: The encoder, which is moved to `device` and trained in place.
        load_pixels: Maps photo rows to `(N, H, W, 3)` pixels.
        texts: The text of each text row.
        augmentation: Produces a random view of each training photo.
        device: "cpu" or "cuda".
        frozen_towers: The towers that are not trained. Their embeddings are cached.
        micro_batch_size: See `TrainingModule`.
        use_bf16: Whether to autocast to bf16. The default is to do so if the hardware supports it.
    """

    def __init__(
        self,
        model: EncoderModel,
        load_pixels: Callable[[Ids], Pixels],
        texts: Sequence[str],
        augmentation: Augmentation,
        device: str,
        *,
        frozen_towers: Sequence[str] = (),
        micro_batch_size: int | None = None,
        use_bf16: bool | None = None,
    ) -> None:
        super().__init__(device=device, micro_batch_size=micro_batch_size, use_prefetch=True)
        # Convolutions are fastest in channels_last, and it does not affect other layers.
        self.model: EncoderModel = model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._load_pixels = load_pixels
        self._texts = texts
        self._augmentation = augmentation
        self._tokenizer = model.create_tokenizer() if model.has_text_tower else None
        self._use_bf16 = has_native_bf16(self.device) if use_bf16 is None else use_bf16
        self._frozen_embeddings = {
            tower: RowCache(partial(self._embed_frozen_rows, tower)) for tower in frozen_towers
        }

    def load_inputs(self, tower: str, rows: Ids) -> Tensor:
        """Return token ids or pixels for `rows`, or `rows` itself if `tower` is frozen."""
        if tower in self._frozen_embeddings:
            return torch.tensor(rows)
        return self._load_tokens_or_pixels(tower, rows)

    def forward(self, tower: str, inputs: Tensor) -> Tensor:
        """Return `(N, D)` embeddings. A frozen tower's are looked up by row."""
        if tower in self._frozen_embeddings:
            embeddings = self._frozen_embeddings[tower].load_rows(inputs.numpy())
            return torch.from_numpy(embeddings).to(self.device)
        return self.embed_inputs(inputs, augment=self.training and tower == "photo")

    def embed_inputs(self, inputs: Tensor, *, augment: bool) -> Tensor:
        """Return L2-normalized float32 embeddings of token ids or `(N, H, W, 3)` uint8 pixels."""
        inputs = inputs.to(self.device, non_blocking=True)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._use_bf16):
            if augment:
                dtype = torch.bfloat16 if self._use_bf16 else torch.float32
                images = inputs.permute(0, 3, 1, 2).contiguous().to(dtype) / 255
                inputs = self._augmentation(images)
            embeddings: Tensor = self.model(inputs)
        return embeddings

    def get_running_state(self) -> list[Tensor]:
        """Return the running statistics of the batch normalization layers."""
        buffers: list[Tensor] = []
        for layer in self.modules():
            if isinstance(layer, nn.BatchNorm2d):
                buffers += layer.buffers()
        return buffers

    def _load_tokens_or_pixels(self, tower: str, rows: Ids) -> Tensor:
        if tower == "text":
            assert self._tokenizer is not None
            return torch.from_numpy(self._tokenizer([self._texts[row] for row in rows]))
        pixels = torch.from_numpy(self._load_pixels(rows))
        return pixels.pin_memory() if self.device.type == "cuda" else pixels

    @torch.no_grad()
    def _embed_frozen_rows(self, tower: str, rows: list[int]) -> list[Vectors]:
        self.model.eval()
        inputs = self._load_tokens_or_pixels(tower, np.array(rows))
        embeddings = self.embed_inputs(inputs, augment=False)
        self.model.train(self.training)
        return list(embeddings.cpu().numpy())


def has_native_bf16(device: torch.device) -> bool:
    """Return whether `device` has bf16 instructions. Emulated bf16 is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
