"""The interface through which the training loop obtains batches, negatives and metrics."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from torch import nn

from nearshot.arrays import Ids
from nearshot.trainer.engine.module import Batch


@dataclass(frozen=True, eq=False)
class MinedTriplets:
    """One round's positives and negatives for N samples of one labeled set.

    Attributes:
        set_name: The `LabeledSet.name`.
        anchor_tower: The tower that embeds the anchors, "photo" or "text".
        sample_indices: `(N,)` indices of the samples in the labeled set.
        anchor_rows: `(N,)` rows of `anchor_tower`.
        positive_rows: `(N, P)` photo rows, hardest first, or -1 if the sample has no positive.
        negative_rows: `(N, K)` photo rows, padded with -1.
    """

    set_name: str
    anchor_tower: str
    sample_indices: Ids
    anchor_rows: Ids
    positive_rows: Ids
    negative_rows: Ids


class TrainingTask(ABC):
    """The data and the loss of a run. See `SupervisedTask` and `SelfSupervisedTask`."""

    @abstractmethod
    def sample_batch(
        self, step: int, rng: np.random.Generator, triplets: Sequence[MinedTriplets]
    ) -> Batch:
        """Return the batch for `step`, given the current round's result of `mine_triplets`.

        It must depend only on the arguments, so that a resumed run samples the same batches.
        """

    def mine_triplets(self, round_index: int) -> list[MinedTriplets]:
        """Mine with the current weights. The loop calls this at the start of each round."""
        return []

    def compute_metrics(self) -> dict[str, float]:
        """Return metrics to plot. The loop calls this before training and after each round."""
        return {}

    def get_loss_parameters(self) -> list[nn.Parameter]:
        """Return the loss's own trainable parameters, such as a logit scale."""
        return []


def get_shuffled_batch(sample_count: int, batch_size: int, batch_index: int, seed: int) -> Ids:
    """Return the sample indices of one batch of an endless, reshuffled sequence of epochs.

    Each epoch drops its last incomplete batch. `batch_size` is capped at `sample_count`.
    """
    batch_size = min(batch_size, sample_count)
    epoch, index_in_epoch = divmod(batch_index, sample_count // batch_size)
    start = index_in_epoch * batch_size
    return _get_epoch_permutation(sample_count, epoch, seed)[start : start + batch_size].copy()


@lru_cache(maxsize=4)
def _get_epoch_permutation(sample_count: int, epoch: int, seed: int) -> Ids:
    return np.random.default_rng([seed, epoch, sample_count]).permutation(sample_count)
