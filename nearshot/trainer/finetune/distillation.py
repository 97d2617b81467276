"""A regularizer against catastrophic forgetting during fine-tuning.

A head is gated off outside its training data, but a fine-tuned encoder cannot be. Its embeddings of
other inputs are therefore distilled from the initial model (Li and Hoiem 2016, "Learning without
Forgetting").
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from nearshot.arrays import Ids
from nearshot.trainer.engine.module import embed_rows
from nearshot.trainer.finetune.module import EncoderModule

ROWS_PER_STEP = 4  # For each tower and rank.
DISTILLATION_WEIGHT = 20.0  # Set by `python -m benchmarks tuning`.


class FeatureDistillationLoss:
    """The cosine distance between `module`'s embeddings and those it had at construction.

    Args:
        module: The encoder, before training.
        rows_by_tower: Shuffled rows outside the training data.
        step_count: The length of the run. Only as many rows are used as it would sample twice.
    """

    def __init__(
        self, module: EncoderModule, rows_by_tower: Mapping[str, Ids], step_count: int
    ) -> None:
        self._module = module
        max_row_count = step_count * ROWS_PER_STEP // 2
        self._rows_by_tower = {tower: rows[:max_row_count] for tower, rows in rows_by_tower.items()}
        self._targets_by_tower = {
            tower: torch.from_numpy(embed_rows(module, tower, rows)).to(module.device)
            for tower, rows in self._rows_by_tower.items()
        }

    def __call__(self) -> Tensor:
        """Return the weighted mean of `1 − cosine` on a few random rows, summed over the towers."""
        total_loss = torch.zeros((), device=self._module.device)
        for tower, rows in self._rows_by_tower.items():
            indices = torch.randperm(len(rows))[:ROWS_PER_STEP]
            inputs = self._module.load_inputs(tower, rows[indices.numpy()])
            embeddings = self._module.embed_inputs(inputs, augment=False)
            cosines = (embeddings * self._targets_by_tower[tower][indices]).sum(dim=1)
            total_loss = total_loss + DISTILLATION_WEIGHT * (1 - cosines).mean()
        return total_loss
