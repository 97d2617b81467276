"""Supervised contrastive training of any `TrainingModule` on one or more labeled sets."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor, nn

from nearshot.arrays import Ids
from nearshot.errors import NearshotError, summarize_items
from nearshot.progress import Progress, ignore_progress
from nearshot.trainer import diagnostics
from nearshot.trainer.config import Hyperparameters, TrainingOptions
from nearshot.trainer.data.dataset import TrainingDataset
from nearshot.trainer.engine.checkpoint import CheckpointConfig
from nearshot.trainer.engine.loop import Schedule, TrainingRun, run_training_loop
from nearshot.trainer.engine.module import Batch, TrainingModule, embed_rows
from nearshot.trainer.engine.objectives import LogitScaleBias
from nearshot.trainer.engine.sampler import TripletSampler
from nearshot.trainer.engine.task import MinedTriplets, TrainingTask


class NoPositivePairError(NearshotError):
    """No labeled set has a positive pair that the module's towers can embed."""


def train_supervised(
    module: TrainingModule,
    dataset: TrainingDataset,
    options: TrainingOptions,
    hyperparameters: Hyperparameters,
    logit_scale_bias: LogitScaleBias,
    *,
    compute_penalty: Callable[[], Tensor] | None = None,
    progress: Progress = ignore_progress,
    checkpoint: CheckpointConfig | None = None,
) -> TrainingRun:
    """Train `module` and `logit_scale_bias` in place on all labeled sets of `dataset`.

    Args:
        module: Embeds the rows of `dataset` with the towers "photo" and "text".
        dataset: The training samples.
        options: The loss, the mining strategy and the seed.
        hyperparameters: Used as they are. The caller applies `with_overrides`.
        logit_scale_bias: The parameters of text-photo logits, on the device of `module`.
        compute_penalty: A regularization term that is added to the loss at each step.
        progress: Receives one stage that counts steps.
        checkpoint: Where to save, and whether to resume.

    Raises:
        NoPositivePairError: No set has a usable positive pair.
        DivergenceError: See `run_training_loop`.
    """
    task = SupervisedTask(
        module, dataset, options, hyperparameters, logit_scale_bias, compute_penalty
    )
    history, triplets = run_training_loop(
        module, task, task.schedule, progress=progress, checkpoint=checkpoint
    )
    return TrainingRun(history, triplets, task.describe_settings())


class SupervisedTask(TrainingTask):
    """Interleaves the batches of several labeled sets. The arguments are `train_supervised`'s.

    Attributes:
        schedule: Enough steps and mining rounds for all of the sets.
    """

    def __init__(
        self,
        module: TrainingModule,
        dataset: TrainingDataset,
        options: TrainingOptions,
        hyperparameters: Hyperparameters,
        logit_scale_bias: LogitScaleBias,
        compute_penalty: Callable[[], Tensor] | None,
    ) -> None:
        self._module = module
        self._options = options
        self._hyperparameters = hyperparameters
        self._logit_scale_bias = logit_scale_bias
        self._compute_penalty = compute_penalty
        self._samplers = _create_samplers(dataset, options, hyperparameters)

        step_counts = []
        round_count = hyperparameters.round_count
        for sampler in self._samplers:
            sample_count = len(sampler.labeled_set)
            is_pair_set = not sampler.labeled_set.has_text_anchors
            step_count = hyperparameters.count_steps(sample_count, is_pair_set=is_pair_set)
            step_counts.append(step_count)
            # A set that exceeds the mining pool needs more rounds for its steps to see new samples.
            used_sample_count = min(sample_count, step_count * hyperparameters.batch_size)
            pool_count = math.floor(used_sample_count / hyperparameters.mining_pool_size)
            round_count = max(round_count, pool_count)
        self._sampler_index_by_step = _interleave_steps(step_counts)
        self.schedule = Schedule.from_hyperparameters(
            hyperparameters, step_count=sum(step_counts), round_count=round_count, seed=options.seed
        )

    def mine_triplets(self, round_index: int) -> list[MinedTriplets]:
        """Mine every labeled set's triplets for round `round_index`."""
        triplets = []
        for sampler in self._samplers:
            triplets += sampler.mine_triplets(self._module, round_index)
        return triplets

    def sample_batch(
        self, step: int, rng: np.random.Generator, triplets: Sequence[MinedTriplets]
    ) -> Batch:
        """Sample from the set that is scheduled for `step`. The loss includes any penalty."""
        sampler = self._samplers[int(self._sampler_index_by_step[step])]
        set_name = sampler.labeled_set.name
        set_triplets = [mined for mined in triplets if mined.set_name == set_name]
        batch = sampler.sample_batch(set_triplets, self._logit_scale_bias, rng)
        compute_penalty = self._compute_penalty
        if compute_penalty is None:
            return batch
        return Batch(
            batch.rows_by_tower, lambda features: batch.compute_loss(features) + compute_penalty()
        )

    def compute_metrics(self) -> dict[str, float]:
        """Return alignment and uniformity on one fixed training batch of the newest set."""
        sampler = self._samplers[-1]
        tower = sampler.anchor_towers[-1]
        rng = np.random.default_rng(0)
        sample_indices = rng.permutation(len(sampler.labeled_set))
        sample_indices = sample_indices[: self._hyperparameters.mining_pool_size]
        positive_rows = sampler.sample_positives(tower, sample_indices, 1, rng)[:, 0]
        selection = np.flatnonzero(positive_rows >= 0)[: self._hyperparameters.batch_size]
        if len(selection) < 2:
            return {}
        anchor_rows = sampler.get_anchor_rows(tower, sample_indices[selection])
        positives = embed_rows(self._module, "photo", positive_rows[selection])
        anchors = embed_rows(self._module, tower, anchor_rows)
        return {
            "alignment": diagnostics.compute_alignment(anchors, positives),
            "uniformity": diagnostics.compute_uniformity(positives),
        }

    def get_loss_parameters(self) -> list[nn.Parameter]:
        """Return the loss's learnable logit scale and bias."""
        return list(self._logit_scale_bias.parameters())

    def describe_settings(self) -> dict[str, object]:
        """Return the rows of the report's table of settings."""
        options, hyperparameters = self._options, self._hyperparameters
        loss_names = [name for sampler in self._samplers for name in sampler.loss_names.values()]
        settings: dict[str, object] = {
            "loss": ", ".join(dict.fromkeys(loss_names)),
            "negative mining": options.negatives,
            "negatives per anchor": hyperparameters.negatives_per_anchor,
            "mining rounds": len(self.schedule.split_into_rounds()),
            "steps": self.schedule.step_count,
            "batch size": hyperparameters.batch_size,
            "learning rate": hyperparameters.learning_rate,
            "seed": options.seed,
        }
        if options.temperature:
            settings["temperature"] = options.temperature
        if options.margin:
            settings["margin"] = options.margin
        return settings


def _create_samplers(
    dataset: TrainingDataset, options: TrainingOptions, hyperparameters: Hyperparameters
) -> list[TripletSampler]:
    """Return a sampler for each set that has a usable positive pair."""
    samplers = []
    for labeled_set in dataset.labeled_sets:
        sampler = TripletSampler(labeled_set, dataset, options, hyperparameters)
        if sampler.anchor_towers:
            samplers.append(sampler)
    if not samplers:
        raise NoPositivePairError(
            f"No positive pair in {summarize_items(dataset.set_names) or 'the training split'} "
            f"with --towers {options.towers}. Add a text with at least two photos, or a pair with "
            "same=true."
        )
    return samplers


def _interleave_steps(step_counts: list[int]) -> Ids:
    """Return the set index for each step, with every set's steps spread evenly over the run.

    If the sets were trained in sequence, the last one would dominate the final weights.
    """
    positions = np.concatenate([(np.arange(count) + 0.5) / count for count in step_counts])
    set_indices = np.repeat(np.arange(len(step_counts)), step_counts)
    return set_indices[positions.argsort(kind="stable")]
