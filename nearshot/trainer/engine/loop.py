"""The training loop, shared by heads on stored embeddings and by whole encoders."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from torch import Tensor, nn

from nearshot.errors import NearshotError
from nearshot.progress import Progress, ignore_progress
from nearshot.trainer import diagnostics, distributed
from nearshot.trainer.config import Hyperparameters
from nearshot.trainer.engine.checkpoint import CheckpointConfig, CheckpointSaver, History
from nearshot.trainer.engine.grad_cache import accumulate_gradients, seed_torch
from nearshot.trainer.engine.module import Batch, Features, TrainingModule
from nearshot.trainer.engine.optimizer import AdamW
from nearshot.trainer.engine.task import MinedTriplets, TrainingTask

COLLAPSE_CHECK_INTERVAL_STEPS = 10
COLLAPSE_VARIANCE_THRESHOLD = 1e-3
MIN_ROWS_FOR_COLLAPSE_CHECK = 4  # Fewer distinct rows may be similar by chance.


class DivergenceError(NearshotError):
    """The loss or the weights are not finite, or the embeddings collapsed to one point."""


@dataclass(frozen=True)
class Schedule:
    """The length of a run, its learning rate schedule and its optimizer settings.

    The steps are divided into rounds. A round starts with mining and ends with metrics.
    """

    step_count: int
    learning_rate: float
    round_count: int = 1
    warmup_fraction: float = 0.1
    weight_decay: float = 0.0
    max_gradient_norm: float | None = None
    seed: int = 0

    @classmethod
    def from_hyperparameters(
        cls, hyperparameters: Hyperparameters, *, step_count: int, round_count: int, seed: int
    ) -> Self:
        """Take the optimizer settings from `hyperparameters`."""
        return cls(
            step_count,
            hyperparameters.learning_rate,
            round_count,
            weight_decay=hyperparameters.weight_decay,
            max_gradient_norm=hyperparameters.max_gradient_norm,
            seed=seed,
        )

    def get_learning_rate(self, step: int) -> float:
        """Return the rate at `step`: linear warmup to `learning_rate`, then cosine decay to 0."""
        warmup_steps = int(self.warmup_fraction * self.step_count)
        if step < warmup_steps:
            return self.learning_rate * (step + 1) / warmup_steps
        angle = math.pi * (step - warmup_steps) / (self.step_count - warmup_steps)
        return self.learning_rate * (1 + math.cos(angle)) / 2

    def split_into_rounds(self) -> list[range]:
        """Return the steps of each round. No round is empty."""
        round_count = min(self.round_count, self.step_count)
        bounds = [self.step_count * index // round_count for index in range(round_count + 1)]
        return [range(bounds[index], bounds[index + 1]) for index in range(round_count)]

    def format_for_checkpoint(self) -> str:
        """Return the string that a checkpoint stores, to detect a changed schedule on resuming."""
        return (
            f"steps={self.step_count} lr={self.learning_rate} rounds={self.round_count} "
            f"warmup={self.warmup_fraction} weight_decay={self.weight_decay} "
            f"max_gradient_norm={self.max_gradient_norm} seed={self.seed}"
        )


@dataclass(frozen=True)
class TrainingRun:
    """The curves of a finished run, its last round's triplets, and its settings for the report."""

    history: History
    triplets: list[MinedTriplets]
    settings: dict[str, object]


def run_training_loop(
    module: TrainingModule,
    task: TrainingTask,
    schedule: Schedule,
    *,
    progress: Progress = ignore_progress,
    checkpoint: CheckpointConfig | None = None,
) -> tuple[History, list[MinedTriplets]]:
    """Train `module` in place with AdamW, and leave it in eval mode.

    Every step is seeded by its index, so a resumed run ends with the same weights as an
    uninterrupted one.

    Args:
        module: The network to train.
        task: The source of batches, mined triplets and metrics.
        schedule: The number of steps and rounds, and the optimizer settings.
        progress: Receives one stage that counts steps.
        checkpoint: Where to save periodically, and whether to resume. None disables checkpoints.

    Returns:
        The history of the run, and the triplets of its last round.

    Raises:
        DivergenceError: The loss or the weights are not finite, or the embeddings collapsed.
    """
    loss_parameters = task.get_loss_parameters()
    parameters = [*module.get_trainable_parameters().values(), *loss_parameters]
    optimizer = AdamW(parameters, schedule.weight_decay)
    saved_tensors = [*parameters, *module.get_running_state()]
    saver = CheckpointSaver(checkpoint, schedule.format_for_checkpoint(), saved_tensors, optimizer)
    if checkpoint and checkpoint.resume:
        history, triplets = saver.restore()
    else:
        saver.postpone_overwrite()
        history, triplets = History(metrics=[(0, task.compute_metrics())]), []

    with progress("Training", schedule.step_count - history.step_count, "steps") as advance:
        for round_index, round_steps in enumerate(schedule.split_into_rounds()):
            if history.step_count == round_steps.start:
                triplets = task.mine_triplets(round_index)
            module.train()
            remaining_steps = range(history.step_count, round_steps.stop)
            load_step = partial(_load_step, module, task, triplets, schedule.seed)

            for step, batch, inputs in module.prefetch(load_step, remaining_steps):
                seed_torch(hash((schedule.seed, step, distributed.get_rank())))
                learning_rate = schedule.get_learning_rate(step)
                loss, features = accumulate_gradients(module, batch, inputs, loss_parameters)
                if schedule.max_gradient_norm:
                    nn.utils.clip_grad_norm_(parameters, schedule.max_gradient_norm)
                optimizer.apply_gradients(learning_rate)
                module.update_running_state(batch, features)

                history.losses.append(loss.item())
                history.learning_rates.append(learning_rate)
                _check_loss_is_finite(history, features)
                is_end_of_round = step + 1 == round_steps.stop
                if is_end_of_round or step % COLLAPSE_CHECK_INTERVAL_STEPS == 0:
                    variances = _compute_variances(batch, features)
                    history.record_variances(variances)
                    _check_not_collapsed(history, variances)
                if is_end_of_round:
                    _check_parameters_are_finite(parameters, history.step_count)
                    distributed.broadcast_tensors(module.get_running_state())
                    history.metrics.append((history.step_count, task.compute_metrics()))
                saver.save_if_due(history, triplets)
                advance(1)
    module.eval()
    return history, triplets


def _load_step(
    module: TrainingModule,
    task: TrainingTask,
    triplets: Sequence[MinedTriplets],
    seed: int,
    step: int,
) -> tuple[int, Batch, dict[str, Tensor]]:
    """Return `step`, its batch, and this rank's inputs by tower."""
    batch = task.sample_batch(step, np.random.default_rng([seed, step]), triplets)
    inputs = {
        tower: module.load_shard_inputs(tower, rows)
        for tower, rows in batch.rows_by_tower.items()
        if len(rows)
    }
    return step, batch, inputs


def _check_loss_is_finite(history: History, features: Features) -> None:
    if math.isfinite(history.losses[-1]):
        return
    summary = f"The loss is not finite at step {history.step_count}"
    for tower, embeddings in features.items():
        if not embeddings.isfinite().all():
            raise DivergenceError(f"{summary}: the {tower} embeddings overflowed. Lower --lr.")
    raise DivergenceError(
        f"{summary}: the similarities overflowed. Raise --temperature or lower --lr."
    )


def _check_parameters_are_finite(parameters: Sequence[nn.Parameter], step_count: int) -> None:
    """A finite loss can have a non-finite gradient. After the last step, no loss would show it."""
    if not all(parameter.isfinite().all() for parameter in parameters):
        raise DivergenceError(f"The gradient overflowed at step {step_count}. Lower --lr.")


def _compute_variances(batch: Batch, features: Features) -> dict[str, float]:
    """Return the total variance of the embeddings, for each tower that has enough rows."""
    return {
        tower: diagnostics.compute_total_variance(embeddings.cpu().numpy())
        for tower, embeddings in features.items()
        if len(np.unique(batch.rows_by_tower[tower])) >= MIN_ROWS_FOR_COLLAPSE_CHECK
    }


def _check_not_collapsed(history: History, variances: Mapping[str, float]) -> None:
    for tower, variance in variances.items():
        # A randomly initialized network also has a low variance, so it must have dropped as well.
        if variance < min(COLLAPSE_VARIANCE_THRESHOLD, history.max_variances[tower] / 100):
            raise DivergenceError(
                f"The {tower} embeddings collapsed to one point at step {history.step_count} "
                f"(total variance {variance:.1e}). Add negatives, raise --margin or lower --lr."
            )
