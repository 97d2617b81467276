"""Embedding and training throughput from JPEG files, for nearshot and a transformers baseline.

This module must import without FAISS, OpenVINO and SQLAlchemy, which a rented GPU machine may lack.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoImageProcessor, AutoModel

from benchmarks.support.reporting import ResultTable
from nearshot.encoders.base import Tower
from nearshot.encoders.checkpoints import resolve_checkpoint
from nearshot.encoders.tokenizer import Tokenizer
from nearshot.encoders.torch_backend.encoder import TorchEncoder
from nearshot.encoders.torch_backend.model import EncoderModel
from nearshot.indexer.pipeline import EmbeddingRequest, embed_files
from nearshot.media.decode_pool import DECODER_COUNT, ReadFailure
from nearshot.media.files import get_file_signature
from nearshot.trainer import losses
from nearshot.trainer.config import TrainingOptions
from nearshot.trainer.data.images import ImageLoader
from nearshot.trainer.engine.loop import Schedule, run_training_loop
from nearshot.trainer.engine.module import Batch, Features
from nearshot.trainer.engine.task import MinedTriplets, TrainingTask
from nearshot.trainer.finetune.module import EncoderModule
from nearshot.trainer.finetune.networks import prepare_for_tuning
from nearshot.trainer.finetune.presets import get_preset

BOTH_TOWERS: tuple[Tower, ...] = ("photo", "text")
LEARNING_RATE = 1e-5
BASELINE_NAME = "transformers baseline"


@dataclass(frozen=True)
class ThroughputBenchmark:
    """One workload for both implementations, which decode with the same number of processes.

    Attributes:
        checkpoint_directory: A SigLIP checkpoint.
        photo_paths: The files to process, in order.
        device: "cpu" or "cuda".
        batch_size: Photos per training step, and per forward pass of the baseline.
        warmup_photo_count: The number of leading photos that are not timed.
    """

    checkpoint_directory: Path
    photo_paths: Sequence[Path]
    device: str
    batch_size: int
    warmup_photo_count: int

    def compare_embedding(self) -> ResultTable:
        """Return the photos per second of the baseline and of nearshot's indexing pipeline."""
        baseline_rate = self._measure_baseline_embedding()
        return _tabulate_speedups(baseline_rate, {"nearshot": self._measure_embedding()})

    def compare_training(self) -> ResultTable:
        """Return the photos per second of the baseline and of `--tune full` and `--tune lora`."""
        rates = {
            "--tune full": self._measure_training(TrainingOptions(tune="full")),
            "--tune lora": self._measure_training(TrainingOptions(tune="lora")),
        }
        return _tabulate_speedups(self._measure_baseline_training(), rates)

    def _measure_embedding(self) -> float:
        encoder_id = 0
        encoder = TorchEncoder(resolve_checkpoint(str(self.checkpoint_directory)), self.device)
        requests = (
            EmbeddingRequest(
                str(path), get_file_signature(path), digest=b"", encoder_ids=(encoder_id,)
            )
            for path in self.photo_paths
        )
        finish_times = []
        for request, result in embed_files(requests, {encoder_id: encoder}):
            if isinstance(result, ReadFailure):
                raise RuntimeError(f"Cannot embed {request.path}: {result.reason}")
            finish_times.append(time.perf_counter())
        return self._compute_rate(finish_times, photos_per_step=1)

    @torch.inference_mode()
    def _measure_baseline_embedding(self) -> float:
        dtype = torch.float16 if self.device == "cuda" else torch.float32
        model = self._load_baseline_model(dtype)
        finish_times = []
        for pixels in self._iter_baseline_batches():
            # The copy to the host waits for the GPU.
            model.get_image_features(pixel_values=pixels.to(dtype)).pooler_output.cpu()
            finish_times.append(time.perf_counter())
        return self._compute_rate(finish_times, self.batch_size)

    def _measure_training(self, options: TrainingOptions) -> float:
        """Train both towers, with the augmentation and micro-batch size of `nearshot train`."""
        preset = get_preset(options, self.device, has_text_tower=True)
        model = EncoderModel.load(self.checkpoint_directory)
        prepare_for_tuning(model, options.method, BOTH_TOWERS)
        step_count = len(self.photo_paths) // self.batch_size
        schedule = Schedule(step_count, LEARNING_RATE, max_gradient_norm=1.0)
        finish_times = []

        @contextmanager
        def record_step_times(*_description: object) -> Iterator[Callable[[int], None]]:
            yield lambda _step_count: finish_times.append(time.perf_counter())

        paths_by_row = dict(enumerate(self.photo_paths))
        with closing(ImageLoader(paths_by_row, model.transform)) as image_loader:
            module = EncoderModule(
                model,
                image_loader.load_pixels,
                self._make_captions(),
                preset.augmentation,
                self.device,
                micro_batch_size=preset.micro_batch_size,
            )
            task = _SequentialSiglipTask(model, self.batch_size)
            run_training_loop(module, task, schedule, progress=record_step_times)
        return self._compute_rate(finish_times, self.batch_size)

    def _measure_baseline_training(self) -> float:
        """Train in fp32 on a CPU and in mixed fp16 on a GPU, with frozen token embeddings."""
        use_fp16 = self.device == "cuda"
        model = self._load_baseline_model(torch.float32).train()
        model.text_model.get_input_embeddings().requires_grad_(False)  # As in nearshot.
        context_length = model.config.text_config.max_position_embeddings
        tokenizer = Tokenizer(self.checkpoint_directory, context_length)
        all_token_ids = torch.from_numpy(tokenizer(self._make_captions())).to(self.device)
        token_batches = all_token_ids.split(self.batch_size)
        optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
        scaler = torch.GradScaler(self.device, enabled=use_fp16)
        finish_times = []
        for pixels, token_ids in zip(self._iter_baseline_batches(), token_batches, strict=False):
            with torch.autocast(self.device, torch.float16, enabled=use_fp16):
                loss = model(input_ids=token_ids, pixel_values=pixels, return_loss=True).loss
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            loss.item()  # Waits for the GPU.
            finish_times.append(time.perf_counter())
        return self._compute_rate(finish_times, self.batch_size)

    def _make_captions(self) -> list[str]:
        return [f"photo number {index}" for index in range(len(self.photo_paths))]

    def _load_baseline_model(self, dtype: torch.dtype) -> Any:
        model = AutoModel.from_pretrained(self.checkpoint_directory, dtype=dtype, use_kernels=False)
        return model.to(self.device)

    def _iter_baseline_batches(self) -> Iterator[Tensor]:
        dataset: Any = self.photo_paths  # Any sequence works as a map-style dataset.
        loader = DataLoader(
            dataset,
            self.batch_size,
            num_workers=DECODER_COUNT,
            collate_fn=_ImageCollator(self.checkpoint_directory),
            pin_memory=self.device == "cuda",
            drop_last=True,
        )
        return (pixels.to(self.device, non_blocking=True) for pixels in loader)

    def _compute_rate(self, finish_times: list[float], photos_per_step: int) -> float:
        """Return the photos per second from the end of the last warm-up step onwards."""
        warmup_step_count = self.warmup_photo_count // photos_per_step
        timestamps = finish_times[warmup_step_count - 1 :]
        return (len(timestamps) - 1) * photos_per_step / (timestamps[-1] - timestamps[0])


class _SequentialSiglipTask(TrainingTask):
    """Batches of consecutive (photo, caption) rows, under the SigLIP loss."""

    def __init__(self, model: EncoderModel, batch_size: int) -> None:
        self._siglip_model = model.model
        self._batch_size = batch_size

    def sample_batch(
        self, step: int, rng: np.random.Generator, triplets: Sequence[MinedTriplets]
    ) -> Batch:
        rows = np.arange(self._batch_size) + step * self._batch_size
        return Batch(dict.fromkeys(BOTH_TOWERS, rows), self._compute_loss)

    def _compute_loss(self, features: Features) -> Tensor:
        scale, bias = self._siglip_model.logit_scale.exp(), self._siglip_model.logit_bias
        return losses.siglip(features["photo"], features["text"], scale, bias)


class _ImageCollator:
    """Decodes paths into a pixel batch. It is a class so that worker processes can unpickle it."""

    def __init__(self, checkpoint_directory: Path) -> None:
        self._processor = AutoImageProcessor.from_pretrained(checkpoint_directory)

    def __call__(self, paths: Iterable[Path]) -> Tensor:
        images = [Image.open(path).convert("RGB") for path in paths]
        pixels: Tensor = self._processor(images=images, return_tensors="pt")["pixel_values"]
        return pixels


def _tabulate_speedups(baseline_rate: float, nearshot_rates: dict[str, float]) -> ResultTable:
    rates = {BASELINE_NAME: baseline_rate} | nearshot_rates
    return {
        name: {"photos/s": rate, "speedup": rate / baseline_rate} for name, rate in rates.items()
    }
