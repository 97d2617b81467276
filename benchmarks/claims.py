"""Six claims from the contrastive learning literature, tested on the grocery dataset.

1. A pair loss collapses without negative pairs.
2. Hard negatives are better than random ones.
3. The temperature trades alignment against uniformity.
4. More negatives help, whether from a larger batch or from a queue.
5. Random crops and color jitter work best together.
6. The backbone output h is a better representation than the projection head's output z.

Claims 1 and 2 train a linear head on the default model's embeddings, with labels. Claims 3 to 6
train the small ResNet without labels, and every run processes the same number of photos. Top-1 and
mAP use the test photos as queries and the training photos as the gallery.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any, Literal

import click
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.data.grocery import GroceryDataset
from benchmarks.support.cache import get_or_create
from benchmarks.support.claims_plot import save_claims_plot
from benchmarks.support.options import data_option, json_option, work_option
from benchmarks.support.reporting import (
    BenchmarkResults,
    ResultRow,
    ResultTable,
    log_status,
    print_results,
)
from nearshot import Library
from nearshot.arrays import Pixels, Vectors
from nearshot.encoders.base import Tower
from nearshot.indexer.ingest import embed_photos
from nearshot.trainer import losses
from nearshot.trainer.config import Hyperparameters, TrainingOptions
from nearshot.trainer.data.dataset import LabeledSet, TrainingDataset
from nearshot.trainer.diagnostics import compute_total_variance
from nearshot.trainer.engine.loop import DivergenceError, Schedule, run_training_loop
from nearshot.trainer.engine.module import Batch, Features, TrainingModule, embed_rows
from nearshot.trainer.engine.objectives import LogitScaleBias
from nearshot.trainer.engine.supervised import train_supervised
from nearshot.trainer.engine.task import MinedTriplets, TrainingTask
from nearshot.trainer.finetune import networks, self_supervised
from nearshot.trainer.finetune.module import EncoderModule
from nearshot.trainer.finetune.presets import get_preset

SEEDS = range(3)
COLLAPSE_STEP_COUNT = 200
COLLAPSE_BATCH_SIZE = 96
TEMPERATURES = (0.01, 0.03, 0.1, 0.3, 1.0)
SIMCLR_BATCH_SIZES = (4, 16, 64)
MOCO_BATCH_SIZE = 16
MOCO_QUEUE_SIZES = (16, 1024)
RETRIEVAL_COLUMNS = ("top-1", "mAP")

SCRATCH_OPTIONS = TrainingOptions(unlabelled=Path(), scratch=True)
SCRATCH_PRESET = get_preset(SCRATCH_OPTIONS, "cpu", has_text_tower=False)
AUGMENTATIONS = {
    "crop and color": SCRATCH_PRESET.augmentation,
    "crop only": replace(
        SCRATCH_PRESET.augmentation, color_jitter=0, hue_jitter=0, grayscale_probability=0
    ),
    "color only": replace(SCRATCH_PRESET.augmentation, crop_area_range=(1, 1)),
}


class ResidualLinearHead(TrainingModule):
    """Computes `normalize(x + x @ W)` for rows of fixed embeddings. `W` starts at zero."""

    def __init__(self, vectors: Vectors) -> None:
        super().__init__()
        dimension = vectors.shape[1]
        self.vectors = torch.from_numpy(vectors)
        self.weight = nn.Parameter(torch.zeros(dimension, dimension))

    def forward(self, tower: Tower, inputs: Tensor) -> Tensor:
        """Map `(n,)` row indices to `(n, dimension)` embeddings."""
        return F.normalize(self.vectors[inputs] + self.vectors[inputs] @ self.weight)


class InBatchPairTask(TrainingTask):
    """The pair loss on all same-class pairs of a batch, and optionally about as many other pairs.

    Attributes:
        variances: The total variance of each step's embeddings, appended as training proceeds.
    """

    def __init__(self, dataset: GroceryDataset, *, use_negatives: bool) -> None:
        self.variances: list[float] = []
        self._dataset = dataset
        self._use_negatives = use_negatives

    def sample_batch(
        self, step: int, rng: np.random.Generator, triplets: Sequence[MinedTriplets]
    ) -> Batch:
        """Sample training photos uniformly, and select the pairs among them."""
        rows = rng.choice(self._dataset.train_rows, COLLAPSE_BATCH_SIZE, replace=False)
        classes = self._dataset.class_indices[rows]
        indices_a, indices_b = np.triu_indices(len(rows), 1)
        is_same = classes[indices_a] == classes[indices_b]
        is_selected = is_same
        if self._use_negatives:
            is_selected = is_same | (rng.random(len(is_same)) < is_same.mean())

        def compute_loss(features: Features) -> Tensor:
            embeddings = features["photo"]
            self.variances.append(compute_total_variance(embeddings.detach().numpy()))
            return losses.pair(
                embeddings[indices_a[is_selected]],
                embeddings[indices_b[is_selected]],
                torch.from_numpy(is_same[is_selected]),
            )

        return Batch({"photo": rows}, compute_loss)


@dataclass(frozen=True)
class AblationConfig:
    """One self-supervised run: SimCLR if `queue_size` is 0, and MoCo otherwise."""

    epoch_count: int
    temperature: float = self_supervised.DEFAULT_TEMPERATURE
    batch_size: int = SCRATCH_PRESET.hyperparameters.batch_size
    queue_size: int = 0
    augmentation_name: str = "crop and color"
    seed: int = 0


@click.command()
@data_option
@work_option
@click.option("--epochs", "epoch_count", default=12, help="Epochs per run of the small ResNet.")
@click.option("--plot", "plot_path", type=click.Path(path_type=Path), help="Save a figure here.")
@json_option
def command(
    data_directory: Path,
    work_directory: Path,
    epoch_count: int,
    plot_path: Path | None,
    as_json: bool,
) -> None:
    """Test six claims about contrastive learning."""
    dataset = GroceryDataset.read(data_directory)
    with Library(work_directory / "grocery.nearshot") as library:
        model = library.registry.get_photo_model()
        _, vectors = embed_photos(library.context, model, dataset.paths)
    pixels = dataset.load_pixels(networks.create_small_resnet().transform)

    def run_ablation(**overrides: Any) -> ResultRow:
        config = AblationConfig(epoch_count, **overrides)
        return _run_cached_ablation(config, dataset, pixels, work_directory / "claims")

    rows_by_temperature = {str(value): run_ablation(temperature=value) for value in TEMPERATURES}
    rows_by_negative_count = {}
    for batch_size in SIMCLR_BATCH_SIZES:
        label = f"{2 * batch_size - 2} in batch"
        rows_by_negative_count[label] = run_ablation(batch_size=batch_size)
    for queue_size in MOCO_QUEUE_SIZES:
        label = f"{MOCO_BATCH_SIZE - 1 + queue_size} with queue"
        rows_by_negative_count[label] = run_ablation(
            batch_size=MOCO_BATCH_SIZE, queue_size=queue_size
        )
    seed_rows = [run_ablation(seed=seed) for seed in SEEDS]
    rows_by_augmentation = {name: run_ablation(augmentation_name=name) for name in AUGMENTATIONS}
    collapse_table, variance_curves = _measure_collapse(dataset, vectors)
    train_head = partial(_train_head_with_mining, dataset, vectors)

    results: BenchmarkResults = {
        "1. collapse": collapse_table,
        "2. negative mining": {
            "random": _average_over_seeds([train_head("random", seed) for seed in SEEDS]),
            "hard": _average_over_seeds([train_head("hard", seed) for seed in SEEDS]),
        },
        "3. temperature": _select_columns(rows_by_temperature, "alignment", "uniformity"),
        "4. negatives per view": _select_columns(rows_by_negative_count, "information bound"),
        "5. augmentation": _select_columns(rows_by_augmentation),
        "6. representation": {
            "z": _average_over_seeds(seed_rows, column_prefix="z "),
            "h": _average_over_seeds(seed_rows),
        },
    }
    if plot_path:
        save_claims_plot(results, variance_curves, plot_path)
    print_results(results, as_json)


def _measure_collapse(
    dataset: GroceryDataset, vectors: Vectors
) -> tuple[BenchmarkResults, dict[str, list[float]]]:
    """Train without and with negative pairs. Return the result table and each variance curve."""
    table, variance_curves = {}, {}
    for name, use_negatives in (("positives only", False), ("with negatives", True)):
        task = InBatchPairTask(dataset, use_negatives=use_negatives)
        schedule = Schedule(COLLAPSE_STEP_COUNT, learning_rate=2e-3)
        collapse_step = None
        try:
            run_training_loop(ResidualLinearHead(vectors), task, schedule)
        except DivergenceError:
            collapse_step = len(task.variances)
        table[name] = {"stopped at step": collapse_step, "total variance": task.variances[-1]}
        variance_curves[name] = task.variances
    return table, variance_curves


def _train_head_with_mining(
    dataset: GroceryDataset, vectors: Vectors, strategy: Literal["hard", "random"], seed: int
) -> ResultRow:
    """Train a linear head on the class labels, with negatives that are mined by `strategy`."""
    all_rows = np.arange(len(vectors))
    labeled_set = LabeledSet(
        name="",
        kind="classes",
        anchor_rows=dataset.class_indices[dataset.train_rows],
        photo_rows=dataset.train_rows,
        is_positive=np.ones(len(dataset.train_rows), bool),
    )
    training_dataset = TrainingDataset(
        photo_ids=all_rows,
        texts=[],
        labeled_sets=[labeled_set],
        duplicate_group_ids=all_rows,
        background_rows=np.empty(0, np.int64),
    )
    hyperparameters = Hyperparameters(
        epoch_count=10,
        batch_size=128,
        learning_rate=1e-3,
        negatives_per_anchor=4,
        round_count=5,
        use_text_anchors=False,
    )
    head = ResidualLinearHead(vectors)
    options = TrainingOptions(negatives=strategy, seed=seed)
    train_supervised(head, training_dataset, options, hyperparameters, LogitScaleBias(1, 0))
    return dataset.evaluate_embeddings(embed_rows(head, "photo", all_rows))


def _run_cached_ablation(
    config: AblationConfig, dataset: GroceryDataset, pixels: Pixels, cache_directory: Path
) -> ResultRow:
    def write_result(path: Path) -> None:
        path.write_text(json.dumps(_train_small_resnet(config, dataset, pixels)))

    result_path = get_or_create(cache_directory / f"{config}.json", write_result)
    row: ResultRow = json.loads(result_path.read_text())
    return row


def _train_small_resnet(
    config: AblationConfig, dataset: GroceryDataset, pixels: Pixels
) -> ResultRow:
    """Return the retrieval metrics of h and (prefixed with "z ") of z, and the last diagnostics."""
    log_status(str(config))
    torch.manual_seed(config.seed)
    augmentation = AUGMENTATIONS[config.augmentation_name]
    network = networks.create_small_resnet()
    encoder = EncoderModule(network, lambda rows: pixels[rows], (), augmentation, "cpu")
    module = self_supervised.create_self_supervised_module(
        encoder, config.queue_size, config.temperature
    )
    options = replace(SCRATCH_OPTIONS, batch_size=config.batch_size, epochs=config.epoch_count)
    hyperparameters = get_preset(options, "cpu", has_text_tower=False).hyperparameters
    schedule = Schedule(
        hyperparameters.count_steps(len(dataset.train_rows)),
        hyperparameters.learning_rate,
        weight_decay=hyperparameters.weight_decay,
        seed=config.seed,
    )
    validation_rows = np.random.default_rng(0).choice(
        dataset.test_rows, self_supervised.MAX_VALIDATION_PHOTOS, replace=False
    )
    history = self_supervised.train_self_supervised(
        module, dataset.train_rows, validation_rows, config.batch_size, schedule
    )

    backbone_vectors = embed_rows(module, "photo", np.arange(len(pixels)))
    projected_vectors = module.projection(torch.from_numpy(backbone_vectors)).detach().numpy()
    row = dataset.evaluate_embeddings(backbone_vectors)
    for column, value in dataset.evaluate_embeddings(projected_vectors).items():
        row[f"z {column}"] = value
    _, final_diagnostics = history.metrics[-1]
    return row | final_diagnostics


def _average_over_seeds(rows: Sequence[ResultRow], column_prefix: str = "") -> ResultRow:
    """Return the mean of the retrieval columns with `column_prefix`, and the range of their mAP."""
    top_1_values = [row[f"{column_prefix}top-1"] for row in rows]
    map_values = [row[f"{column_prefix}mAP"] for row in rows]
    return {
        "top-1": mean(top_1_values),
        "mAP": mean(map_values),
        "mAP range": max(map_values) - min(map_values),
    }


def _select_columns(table: Mapping[str, ResultRow], *extra_columns: str) -> ResultTable:
    columns = (*RETRIEVAL_COLUMNS, *extra_columns)
    return {name: {column: row[column] for column in columns} for name, row in table.items()}
