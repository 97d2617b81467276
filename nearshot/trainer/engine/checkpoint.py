"""The history of a run, and the checkpoint file (`training.pt`) from which it resumes."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nearshot.atomic_writes import write_atomically
from nearshot.errors import NearshotError, UsageError
from nearshot.progress import logger
from nearshot.trainer import distributed
from nearshot.trainer.engine.task import MinedTriplets

FORMAT_VERSION = 2
"""Raise this when the keys or the order of the tensors change. Version 1 stored no number."""

INITIAL_SAVE_INTERVAL_SECONDS = 1.0  # It doubles after each save, so short runs can resume too.
MAX_SAVE_INTERVAL_SECONDS = 60.0
MAX_SAVE_TIME_FRACTION = 0.05  # A large model is saved less often, to stay within this fraction.


@dataclass(frozen=True)
class History:
    """The curves of a run. The loop appends to them.

    Attributes:
        losses: The loss at each step.
        learning_rates: The learning rate at each step.
        metrics: (step count, metrics by name), before training and after each round.
        max_variances: By tower, the largest total variance so far, for the collapse check.
    """

    losses: list[float] = field(default_factory=list)
    learning_rates: list[float] = field(default_factory=list)
    metrics: list[tuple[int, dict[str, float]]] = field(default_factory=list)
    max_variances: dict[str, float] = field(default_factory=dict)

    @property
    def step_count(self) -> int:
        """The number of completed steps."""
        return len(self.losses)

    def record_variances(self, variances: Mapping[str, float]) -> None:
        """Update `max_variances` with one batch's `variances`, by tower."""
        for tower, variance in variances.items():
            self.max_variances[tower] = max(variance, self.max_variances.get(tower, 0))


@dataclass(frozen=True)
class CheckpointConfig:
    """Where a run saves its checkpoint, and whether it resumes from it.

    `config_hash` identifies the run's options and data. Resuming with another hash is refused.
    """

    path: Path
    config_hash: str = ""
    resume: bool = False


def check_checkpoint_exists(path: Path) -> None:
    """Raise `UsageError` if there is no checkpoint at `path` to resume from."""
    if not path.exists():
        raise UsageError("There is no interrupted run to resume. Train without --resume.")


class CheckpointSaver:
    """Periodically and atomically saves all state that changes during a run, and restores it.

    Args:
        config: The file and the run's hash. If None, nothing is saved.
        schedule_description: Must be equal in a run and in its resumption.
        tensors: The trainable parameters and the running state, which are restored in place. Frozen
            weights are omitted, so a LoRA checkpoint is about 1% of the size of the model.
        optimizer: The optimizer whose state is saved.
    """

    def __init__(
        self,
        config: CheckpointConfig | None,
        schedule_description: str,
        tensors: Sequence[Tensor],
        optimizer: torch.optim.Optimizer,
    ) -> None:
        self._config = config
        self._schedule_description = schedule_description
        self._tensors = tensors
        self._optimizer = optimizer
        self._interval_seconds = INITIAL_SAVE_INTERVAL_SECONDS
        self._next_save_time = time.monotonic() + self._interval_seconds

    def postpone_overwrite(self) -> None:
        """If a checkpoint exists, warn and delay the first save, in case `--resume` was omitted."""
        if self._config and self._config.path.exists():
            self._next_save_time = time.monotonic() + MAX_SAVE_INTERVAL_SECONDS
            logger.warning(
                "This run will overwrite the checkpoint of an interrupted run. "
                "To continue that run instead, press Ctrl-C now and add --resume."
            )

    def save_if_due(self, history: History, triplets: Sequence[MinedTriplets]) -> None:
        """Save on rank 0, if the save interval has elapsed.

        Raises:
            NearshotError: The write failed. The previous checkpoint is intact.
        """
        start_time = time.monotonic()
        if not self._config or start_time < self._next_save_time:
            return
        if not distributed.is_main_process():
            return
        state = {
            "version": FORMAT_VERSION,
            "schedule": self._schedule_description,
            "config_hash": self._config.config_hash,
            "weights": [tensor.detach() for tensor in self._tensors],
            "optimizer": self._optimizer.state_dict(),
            "history": _serialize_history(history),
            "triplets": [_serialize_triplets(set_triplets) for set_triplets in triplets],
        }
        path = self._config.path
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with write_atomically(path) as file:
                torch.save(state, file)
        except (OSError, RuntimeError) as error:  # torch reports a failed write as either.
            raise NearshotError(
                f"Could not save the checkpoint {path}. Free some disk space, then continue from "
                "the previous checkpoint with --resume."
            ) from error

        end_time = time.monotonic()
        self._interval_seconds = min(2 * self._interval_seconds, MAX_SAVE_INTERVAL_SECONDS)
        min_interval_seconds = (end_time - start_time) / MAX_SAVE_TIME_FRACTION
        self._next_save_time = end_time + max(self._interval_seconds, min_interval_seconds)

    def restore(self) -> tuple[History, list[MinedTriplets]]:
        """Load the tensors and the optimizer state, and return the history and the triplets.

        Raises:
            UsageError: The checkpoint is missing, or is from another run or format version.
            NearshotError: The checkpoint is damaged.
        """
        assert self._config
        path = self._config.path
        check_checkpoint_exists(path)
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # A damaged archive raises errors of many types.
            raise NearshotError(f"{path} is damaged. Train without --resume.") from error
        version = state.get("version", 1)
        if version != FORMAT_VERSION:
            raise UsageError(
                f"{path} has checkpoint format {version}, and this version of nearshot reads "
                f"format {FORMAT_VERSION}. Finish the run with the version that started it, or "
                "train without --resume."
            )
        is_same_schedule = state["schedule"] == self._schedule_description
        if not is_same_schedule or state["config_hash"] != self._config.config_hash:
            raise UsageError(
                "The interrupted run had different options or data. "
                "Repeat its command with --resume, or start again without --resume."
            )

        with torch.no_grad():
            for tensor, saved_tensor in zip(self._tensors, state["weights"], strict=True):
                tensor.copy_(saved_tensor)
        self._optimizer.load_state_dict(state["optimizer"])
        history = _deserialize_history(state["history"])
        logger.info("Resuming after step %d.", history.step_count)
        return history, [_deserialize_triplets(entry) for entry in state["triplets"]]


def _serialize_history(history: History) -> dict[str, Any]:
    return {
        "losses": history.losses,
        "learning_rates": history.learning_rates,
        "metrics": history.metrics,
        "max_variances": history.max_variances,
    }


def _deserialize_history(entry: dict[str, Any]) -> History:
    return History(
        losses=entry["losses"],
        learning_rates=entry["learning_rates"],
        metrics=entry["metrics"],
        max_variances=entry["max_variances"],
    )


def _serialize_triplets(triplets: MinedTriplets) -> dict[str, Any]:
    """Convert the arrays to tensors, since `torch.load(weights_only=True)` rejects NumPy arrays."""
    return {
        "set_name": triplets.set_name,
        "anchor_tower": triplets.anchor_tower,
        "sample_indices": torch.tensor(triplets.sample_indices),
        "anchor_rows": torch.tensor(triplets.anchor_rows),
        "positive_rows": torch.tensor(triplets.positive_rows),
        "negative_rows": torch.tensor(triplets.negative_rows),
    }


def _deserialize_triplets(entry: dict[str, Any]) -> MinedTriplets:
    return MinedTriplets(
        set_name=entry["set_name"],
        anchor_tower=entry["anchor_tower"],
        sample_indices=entry["sample_indices"].numpy(),
        anchor_rows=entry["anchor_rows"].numpy(),
        positive_rows=entry["positive_rows"].numpy(),
        negative_rows=entry["negative_rows"].numpy(),
    )
