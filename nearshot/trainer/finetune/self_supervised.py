"""SimCLR and MoCo: contrastive training in which two views of one photo are a positive pair.

Both add a projection `z = g(h)` to the encoder's embedding `h`. The loss sees z, and search uses h.
The tower "view" returns z for a random view, and the tower "photo" returns h for the original.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from nearshot.arrays import Ids
from nearshot.progress import Progress, ignore_progress
from nearshot.trainer import diagnostics, distributed, losses
from nearshot.trainer.engine.checkpoint import CheckpointConfig, History
from nearshot.trainer.engine.grad_cache import seed_torch
from nearshot.trainer.engine.loop import Schedule, run_training_loop
from nearshot.trainer.engine.module import Batch, Features, TrainingModule, embed_rows
from nearshot.trainer.engine.task import MinedTriplets, TrainingTask, get_shuffled_batch
from nearshot.trainer.finetune.module import EncoderModule

DEFAULT_TEMPERATURE = 0.1
PROJECTION_HIDDEN_DIMENSION = 256
PROJECTION_DIMENSION = 128
MOCO_MOMENTUM = 0.99  # As in MoCo v3. The original 0.999 suits runs of a million steps.
MAX_VALIDATION_PHOTOS = 256


class SimCLR(TrainingModule):
    """SimCLR (Chen et al. 2020), in which the batch's other views are the negatives."""

    def __init__(self, encoder: EncoderModule, temperature: float = DEFAULT_TEMPERATURE) -> None:
        super().__init__(
            device=encoder.device, micro_batch_size=encoder.micro_batch_size, use_prefetch=True
        )
        self.encoder = encoder
        self.temperature = temperature
        dimension = encoder.model.eval().compute_spec().dimension
        self.projection = nn.Sequential(
            nn.LayerNorm(dimension),
            nn.Linear(dimension, PROJECTION_HIDDEN_DIMENSION),
            nn.ReLU(),
            nn.Linear(PROJECTION_HIDDEN_DIMENSION, PROJECTION_DIMENSION),
        ).to(self.device)

    def create_batch(self, photo_rows: Ids) -> Batch:
        """Return a batch with two views of each of `photo_rows`."""

        def compute_loss(features: Features) -> Tensor:
            first_views, second_views = features["view"].chunk(2)
            return losses.ntxent(first_views, second_views, self.temperature)

        return Batch({"view": np.tile(photo_rows, 2)}, compute_loss)

    def load_inputs(self, tower: str, rows: Ids) -> Tensor:
        """Return the pixels of photo `rows`, which are the input of every tower."""
        return self.encoder.load_inputs("photo", rows)

    def forward(self, tower: str, inputs: Tensor) -> Tensor:
        """Embed plain images for the tower "photo". Otherwise project one random view of each."""
        if tower == "photo":
            return self.encoder.embed_inputs(inputs, augment=False)
        projections: Tensor = self.projection(self.encoder.embed_inputs(inputs, augment=True))
        return projections

    def get_running_state(self) -> list[Tensor]:
        """Return the encoder's running state."""
        return self.encoder.get_running_state()


class MoCo(SimCLR):
    """MoCo (He et al. 2020): a momentum encoder embeds the tower "key", and old keys are queued.

    The momentum encoder copies only the trainable weights, so with LoRA it is as small as the
    adapters.

    Attributes:
        queued_keys: `(queue_size, PROJECTION_DIMENSION)` keys, newest first.
        queued_rows: The photo row of each queued key, or -1 for an empty slot.
    """

    def __init__(
        self, encoder: EncoderModule, queue_size: int, temperature: float = DEFAULT_TEMPERATURE
    ) -> None:
        super().__init__(encoder, temperature)
        self._ema_weights = {
            name: parameter.detach().clone()
            for name, parameter in self.get_trainable_parameters().items()
        }
        self.queued_keys = torch.zeros(queue_size, PROJECTION_DIMENSION, device=self.device)
        self.queued_rows = torch.full((queue_size,), -1, device=self.device)

    def create_batch(self, photo_rows: Ids) -> Batch:
        """Return a batch with one query view and one key view of each of `photo_rows`."""

        def compute_loss(features: Features) -> Tensor:
            keys, key_rows = self._prepend_to_queue(features["key"], photo_rows)
            # In a small dataset, a photo recurs while its old key is queued. That is no negative.
            query_rows = key_rows[: len(photo_rows), None]
            negative_mask = (key_rows >= 0) & (key_rows != query_rows)
            return losses.infonce(features["view"], keys, self.temperature, negatives=negative_mask)

        return Batch({"view": photo_rows, "key": photo_rows}, compute_loss)

    def forward(self, tower: str, inputs: Tensor) -> Tensor:
        """Like `SimCLR.forward`, but the tower "key" uses the momentum weights, without grad."""
        if tower != "key":
            return super().forward(tower, inputs)
        # The buffers are cloned so that the key pass does not update the batch norm statistics.
        buffers = {name: buffer.clone() for name, buffer in self.named_buffers()}
        state = self._ema_weights | buffers
        with torch.no_grad():
            keys: Tensor = torch.func.functional_call(self, state, ("view", inputs))
        return keys

    @torch.no_grad()
    def update_running_state(self, batch: Batch, features: Features) -> None:
        """Update the momentum encoder, and enqueue the batch's keys."""
        for name, parameter in self.get_trainable_parameters().items():
            self._ema_weights[name].lerp_(parameter, 1 - MOCO_MOMENTUM)
        keys, key_rows = self._prepend_to_queue(features["key"], batch.rows_by_tower["key"])
        queue_size = len(self.queued_keys)
        self.queued_keys.copy_(keys[:queue_size])
        self.queued_rows.copy_(key_rows[:queue_size])

    def get_running_state(self) -> list[Tensor]:
        """Return the encoder's running state, the momentum weights and the queue."""
        encoder_state = super().get_running_state()
        return [*encoder_state, *self._ema_weights.values(), self.queued_keys, self.queued_rows]

    def _prepend_to_queue(self, keys: Tensor, photo_rows: Ids) -> tuple[Tensor, Tensor]:
        """Return `keys` followed by the queued keys, and their photo rows, as new tensors."""
        key_rows = torch.tensor(photo_rows, device=keys.device)
        return torch.cat([keys, self.queued_keys]), torch.cat([key_rows, self.queued_rows])


@dataclass(frozen=True, eq=False)
class SelfSupervisedTask(TrainingTask):
    """Shuffled epochs over `training_rows`, with diagnostics of z on `validation_rows`."""

    module: SimCLR
    training_rows: Ids
    validation_rows: Ids
    batch_size: int
    seed: int

    def sample_batch(
        self, step: int, rng: np.random.Generator, triplets: Sequence[MinedTriplets]
    ) -> Batch:
        """Return the shuffled batch of training photos for `step`. `triplets` is unused."""
        indices = get_shuffled_batch(len(self.training_rows), self.batch_size, step, self.seed)
        return self.module.create_batch(self.training_rows[indices])

    def compute_metrics(self) -> dict[str, float]:
        """Return the diagnostics of two fixed views of each validation photo."""
        seed_torch(distributed.get_rank())  # Every call sees the same two views of each photo.
        projections = embed_rows(self.module, "view", np.tile(self.validation_rows, 2))
        first_views, second_views = np.split(projections, 2)
        return diagnostics.compute_diagnostics(
            first_views, second_views, first_views, self.module.temperature
        )


def create_self_supervised_module(
    encoder: EncoderModule, queue_size: int | None, temperature: float = DEFAULT_TEMPERATURE
) -> SimCLR:
    """Return MoCo if `queue_size` is positive, and SimCLR otherwise."""
    return MoCo(encoder, queue_size, temperature) if queue_size else SimCLR(encoder, temperature)


def split_validation_rows(photo_rows: Ids) -> tuple[Ids, Ids]:
    """Return the training rows and the validation rows, which are the first 5% of `photo_rows`."""
    validation_count = min(MAX_VALIDATION_PHOTOS, max(2, math.ceil(len(photo_rows) / 20)))
    return photo_rows[validation_count:], photo_rows[:validation_count]


def train_self_supervised(
    module: SimCLR,
    training_rows: Ids,
    validation_rows: Ids,
    batch_size: int,
    schedule: Schedule,
    *,
    progress: Progress = ignore_progress,
    checkpoint: CheckpointConfig | None = None,
) -> History:
    """Train `module` in place on a `SelfSupervisedTask`, with `batch_size` photos per step."""
    task = SelfSupervisedTask(module, training_rows, validation_rows, batch_size, schedule.seed)
    history, _ = run_training_loop(module, task, schedule, progress=progress, checkpoint=checkpoint)
    return history
