"""The training loop on a free embedding table: schedule, checkpoints and divergence checks."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from nearshot.errors import NearshotError, UsageError
from nearshot.trainer import losses
from nearshot.trainer.engine.checkpoint import CheckpointConfig
from nearshot.trainer.engine.loop import DivergenceError, Schedule, run_training_loop
from nearshot.trainer.engine.module import Batch, TrainingModule, embed_rows
from nearshot.trainer.engine.task import MinedTriplets, TrainingTask, get_shuffled_batch
from tests.support.interrupted_training import (
    create_interrupting_progress,
    enable_checkpoint_every_step,
)

SCHEDULE = Schedule(step_count=12, learning_rate=0.01, round_count=3)
ROWS = np.arange(8)


class EmbeddingTable(TrainingModule):
    """One trainable vector per row."""

    def __init__(self, dropout=0.0):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.vectors = nn.Parameter(torch.randn(len(ROWS), 4, generator=generator))
        self.dropout = nn.Dropout(dropout)

    def forward(self, tower, rows):
        return self.dropout(self.vectors[rows])


class FullBatchTask(TrainingTask):
    """Applies `compute_loss` to the embeddings of all rows at every step."""

    def __init__(self, compute_loss):
        self._compute_loss = compute_loss

    def sample_batch(self, step, rng, triplets):
        return Batch({"photo": ROWS}, lambda features: self._compute_loss(features["photo"]))


class StatefulTask(TrainingTask):
    """Depends on the weights, the triplets, the step's generator and a parameter of the loss."""

    def __init__(self, module):
        self._module = module
        self._temperature = nn.Parameter(torch.tensor(0.5))

    def mine_triplets(self, round_index):
        rows = embed_rows(self._module, "photo", ROWS)[:, round_index].argsort()
        # A set's name is a path, which need not be valid Unicode.
        return [MinedTriplets("/set\udcff", "photo", ROWS, rows, rows[:, None], ROWS[:, None])]

    def sample_batch(self, step, rng, triplets):
        def compute_loss(features):
            return losses.ntxent(*features["photo"].chunk(2), self._temperature)

        return Batch({"photo": rng.permutation(triplets[0].anchor_rows)}, compute_loss)

    def compute_metrics(self):
        return {"sum": self._module.vectors.sum().item()}

    def get_loss_parameters(self):
        return [self._temperature]


def run_stateful_task(module, schedule=SCHEDULE, **loop_options):
    return run_training_loop(module, StatefulTask(module), schedule, **loop_options)


def run_full_batch_task(compute_loss, schedule):
    history, _ = run_training_loop(EmbeddingTable(), FullBatchTask(compute_loss), schedule)
    return history


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    enable_checkpoint_every_step(monkeypatch)
    return CheckpointConfig(tmp_path / "training.pt")


@pytest.fixture
def resumed_checkpoint(checkpoint):
    return replace(checkpoint, resume=True)


def test_learning_rate_warms_up_then_decays():
    schedule = Schedule(step_count=100, learning_rate=2.0)
    rates = np.array([schedule.get_learning_rate(step) for step in range(100)])
    np.testing.assert_allclose(rates[[0, 4, 9, 10, 55]], [0.2, 1, 2, 2, 1])
    assert (np.diff(rates[10:]) < 0).all()
    assert 0 < rates[-1] < 0.001


@pytest.mark.parametrize(("step_count", "round_count"), [(1, 1), (2, 5), (10, 3), (12, 4)])
def test_rounds_partition_steps(step_count, round_count):
    rounds = Schedule(step_count, 1.0, round_count).split_into_rounds()
    assert all(rounds)
    assert np.concatenate(rounds).tolist() == list(range(step_count))


def test_each_epoch_is_new_permutation():
    batches = [get_shuffled_batch(12, 4, batch_index, seed=0) for batch_index in range(6)]
    first_epoch, second_epoch = np.concatenate(batches[:3]), np.concatenate(batches[3:])
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(12))
    assert list(first_epoch) != list(second_epoch)


def test_seed_determines_losses():
    losses_by_run = []
    for seed in (1, 1, 2):
        history, _ = run_stateful_task(EmbeddingTable(0.2), replace(SCHEDULE, seed=seed))
        losses_by_run.append(history.losses)
    assert losses_by_run[0] == losses_by_run[1] != losses_by_run[2]


@pytest.mark.parametrize("interrupted_step", [1, 4, 6, 12])
def test_resumed_run_matches_uninterrupted_run(checkpoint, resumed_checkpoint, interrupted_step):
    expected_module, resumed_module = EmbeddingTable(0.2), EmbeddingTable(0.2)
    expected_history, [expected_triplets] = run_stateful_task(expected_module)
    progress = create_interrupting_progress(interrupted_step)
    with pytest.raises(KeyboardInterrupt):
        run_stateful_task(EmbeddingTable(0.2), checkpoint=checkpoint, progress=progress)

    history, [triplets] = run_stateful_task(resumed_module, checkpoint=resumed_checkpoint)
    assert history == expected_history
    assert torch.equal(resumed_module.vectors, expected_module.vectors)
    np.testing.assert_equal(vars(triplets), vars(expected_triplets))


def test_resume_rejects_missing_mismatched_or_damaged_checkpoint(checkpoint, resumed_checkpoint):
    with pytest.raises(UsageError, match="no interrupted run"):
        run_stateful_task(EmbeddingTable(), checkpoint=resumed_checkpoint)
    run_stateful_task(EmbeddingTable(), checkpoint=checkpoint)

    other_schedule = replace(SCHEDULE, learning_rate=1)
    with pytest.raises(UsageError, match="different options"):
        run_stateful_task(EmbeddingTable(), other_schedule, checkpoint=resumed_checkpoint)
    other_config = replace(resumed_checkpoint, config_hash="other data")
    with pytest.raises(UsageError, match="different options"):
        run_stateful_task(EmbeddingTable(), checkpoint=other_config)

    checkpoint.path.write_bytes(checkpoint.path.read_bytes()[:200])
    with pytest.raises(NearshotError, match="damaged"):
        run_stateful_task(EmbeddingTable(), checkpoint=resumed_checkpoint)


def test_resume_rejects_unversioned_checkpoint_and_keeps_it(resumed_checkpoint):
    version_1_state = {"run": "", "weights": [], "optimizer": {}, "history": {}, "mined": {}}
    torch.save(version_1_state, resumed_checkpoint.path)
    with pytest.raises(UsageError, match=r"checkpoint format 1.*without --resume"):
        run_stateful_task(EmbeddingTable(), checkpoint=resumed_checkpoint)
    assert torch.load(resumed_checkpoint.path) == version_1_state


def test_new_run_postpones_overwriting_existing_checkpoint(checkpoint, caplog):
    checkpoint.path.write_bytes(b"earlier run")
    with caplog.at_level(logging.WARNING):
        run_stateful_task(EmbeddingTable(), checkpoint=checkpoint)
    assert "add --resume" in caplog.text
    assert checkpoint.path.read_bytes() == b"earlier run"


def test_failed_save_keeps_previous_checkpoint(checkpoint, resumed_checkpoint, monkeypatch):
    progress = create_interrupting_progress(2)
    with pytest.raises(KeyboardInterrupt):
        run_stateful_task(EmbeddingTable(), checkpoint=checkpoint, progress=progress)
    previous_content = checkpoint.path.read_bytes()

    def save_to_full_disk(state, file):
        file.write(b"truncated")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", save_to_full_disk)
    with pytest.raises(NearshotError, match="disk space"):
        run_stateful_task(EmbeddingTable(), checkpoint=resumed_checkpoint)
    assert [path.read_bytes() for path in checkpoint.path.parent.iterdir()] == [previous_content]


def test_non_finite_loss_stops_run_and_names_cause():
    with pytest.raises(
        DivergenceError, match=r"step 1: the similarities overflowed.*--temperature"
    ):
        run_full_batch_task(lambda vectors: losses.ntxent(*vectors.chunk(2), 1e-45), SCHEDULE)
    with pytest.raises(DivergenceError, match=r"the photo embeddings overflowed.*--lr"):
        run_full_batch_task(torch.mean, Schedule(50, learning_rate=1e30, weight_decay=1.0))


def test_non_finite_gradient_in_last_step_stops_run():
    def compute_zero_loss_with_infinite_gradient(vectors):
        return (vectors - vectors.detach()).sqrt().sum()

    with pytest.raises(DivergenceError, match="gradient overflowed"):
        run_full_batch_task(compute_zero_loss_with_infinite_gradient, Schedule(1, 0.1))


def test_positives_alone_collapse_and_margin_prevents_collapse():
    rows_a, rows_b = torch.combinations(torch.from_numpy(ROWS)).T

    def train_on_pairs(is_same):
        def compute_loss(vectors):
            vectors = nn.functional.normalize(vectors)
            return losses.pair(vectors[rows_a], vectors[rows_b], is_same)

        return run_full_batch_task(compute_loss, Schedule(150, learning_rate=0.1))

    with pytest.raises(DivergenceError, match="photo embeddings collapsed to one point"):
        train_on_pairs(torch.ones(len(rows_a), dtype=torch.bool))
    assert train_on_pairs(rows_a % 2 == rows_b % 2).step_count == 150
