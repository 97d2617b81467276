"""`--tune lora`, `--tune full` and `--scratch`: build a job, run it, and register the encoder."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import xxhash
from filelock import FileLock, Timeout

from nearshot.arrays import Ids
from nearshot.datasets.labels import list_photo_paths
from nearshot.encoders.base import Tower
from nearshot.encoders.checkpoints import fetch_checkpoint
from nearshot.encoders.factory import select_device
from nearshot.errors import NearshotError
from nearshot.photo_files import find_local_path
from nearshot.registry.context import LibraryContext
from nearshot.registry.models import Model
from nearshot.registry.stock_queries import DISTILLATION_QUERIES
from nearshot.store.database import Store
from nearshot.trainer import distributed
from nearshot.trainer.config import IMAGE_TEXT_LOSSES, TrainingOptions
from nearshot.trainer.data.builder import (
    TrainingData,
    check_towers_have_data,
    describe_training,
    select_base_model,
)
from nearshot.trainer.data.dataset import TrainingDataset, concatenate_photo_rows
from nearshot.trainer.engine.checkpoint import check_checkpoint_exists
from nearshot.trainer.engine.loop import DivergenceError
from nearshot.trainer.finetune.worker import FinetuneJob, run_finetune_job
from nearshot.trainer.validation.validator import Candidate

# In the library's directory.
LOCK_FILENAME = "training.lock"
CHECKPOINT_FILENAME = "training.pt"
OUTPUT_DIRECTORY_NAME = "training"


def train_encoder_candidate(
    context: LibraryContext, data: TrainingData, options: TrainingOptions
) -> Candidate:
    """Train and register an encoder. Under `torchrun`, only rank 0 calls this.

    An encoder is too slow to train once per fold, so it is trained once, without fold 0.

    Raises:
        UsageError: `options.resume` is set, and there is no matching checkpoint.
        NearshotError: Another encoder run holds the lock, a photo has no file, or training failed.
    """
    device, _ = select_device(context.registry.device)
    with _lock_workspace(context.store) as (checkpoint_path, output_directory):
        if options.resume:
            check_checkpoint_exists(checkpoint_path)
        if options.unlabelled:
            job = _create_unlabeled_job(context, options.unlabelled, options, checkpoint_path)
        else:
            job = _create_labeled_job(
                context, _drop_validation_fold(data), options, checkpoint_path
            )
        with distributed.init_process_group(device):
            job = distributed.broadcast_object(job)
            run = run_finetune_job(job, device, output_directory, context.progress)
        note = describe_training(options, data.dataset)
        model = context.registry.register_trained_encoder(output_directory, note)
    return Candidate(model, run, fold_models=[] if options.unlabelled else [model])


def run_nonzero_rank(device: str) -> None:
    """Receive rank 0's job and take part in it. Under `torchrun`, every other rank calls this."""
    device, _ = select_device(device)
    with distributed.init_process_group(device):
        run_finetune_job(distributed.broadcast_object(None), device, output_directory=None)


@contextmanager
def _lock_workspace(store: Store) -> Iterator[tuple[Path, Path]]:
    """Yield the library's checkpoint path and output directory, under an exclusive lock.

    The checkpoint is deleted on success, and after divergence, which resuming would only repeat.
    """
    try:
        lock = FileLock(store.directory / LOCK_FILENAME).acquire(timeout=0)
    except Timeout:
        raise NearshotError(
            "Another run is training an encoder in this library. Wait for it, or stop it."
        ) from None
    checkpoint_path = store.directory / CHECKPOINT_FILENAME
    output_directory = store.directory / OUTPUT_DIRECTORY_NAME
    with lock:
        shutil.rmtree(output_directory, ignore_errors=True)
        try:
            yield checkpoint_path, output_directory
        except DivergenceError:
            checkpoint_path.unlink(missing_ok=True)
            raise
        finally:
            shutil.rmtree(output_directory, ignore_errors=True)
        checkpoint_path.unlink(missing_ok=True)


def _drop_validation_fold(data: TrainingData) -> TrainingDataset:
    """Return the dataset without fold 0.

    With `--validate`, the new sets stay whole. The earlier sets still need a held-out fold, on
    which regressions are detected.
    """
    is_training_photo = data.split.folds != 0
    if data.validation_set is None:
        return data.dataset.restrict_to_photos(is_training_photo)
    training_sets = []
    for labeled_set in data.dataset.labeled_sets:
        is_new = labeled_set.name in data.new_set_names
        training_set = labeled_set if is_new else labeled_set.restrict_to_photos(is_training_photo)
        if len(training_set):
            training_sets.append(training_set)
    return replace(data.dataset, labeled_sets=training_sets)


def _create_unlabeled_job(
    context: LibraryContext, photo_directory: Path, options: TrainingOptions, checkpoint_path: Path
) -> FinetuneJob:
    base_model = select_base_model(context.registry, has_texts=False)
    return FinetuneJob(
        options,
        base_directory=None if options.scratch else fetch_checkpoint(base_model.checkpoint),
        towers=("photo",),
        paths_by_row=dict(enumerate(list_photo_paths(photo_directory))),
        config_hash=_compute_config_hash(options, base_model, None),
        checkpoint_path=checkpoint_path,
    )


def _create_labeled_job(
    context: LibraryContext,
    dataset: TrainingDataset,
    options: TrainingOptions,
    checkpoint_path: Path,
) -> FinetuneJob:
    check_towers_have_data(options, dataset)
    base_model = select_base_model(context.registry, has_texts=dataset.has_text_anchors)
    towers = _select_towers(options, dataset)

    training_rows = np.unique(concatenate_photo_rows(dataset.labeled_sets))
    training_paths = _find_paths(context.store, dataset, training_rows)
    missing_count = len(training_rows) - len(training_paths)
    if missing_count:
        raise NearshotError(
            f"Training an encoder needs pixels, and {missing_count:,} of the labeled photos have "
            "no readable file.\nRestore them, or see `nearshot examples` and `nearshot marks`."
        )

    # A pretrained encoder is distilled on background photos and on generic queries.
    background_paths: dict[int, Path] = {}
    generic_queries: list[str] = []
    if not options.scratch:
        background_paths = _find_paths(context.store, dataset, dataset.background_rows)
        if "text" in towers:
            generic_queries = sorted(set(DISTILLATION_QUERIES) - set(dataset.texts))
    rng = np.random.default_rng(options.seed)
    distillation_rows: dict[Tower, Ids] = {
        "photo": rng.permutation(list(background_paths)),
        "text": rng.permutation(len(generic_queries)) + len(dataset.texts),
    }
    return FinetuneJob(
        options,
        base_directory=None if options.scratch else fetch_checkpoint(base_model.checkpoint),
        towers=towers,
        paths_by_row=training_paths | background_paths,
        texts=dataset.texts + generic_queries,
        # Mining would run the encoder on every background photo in each round.
        dataset=replace(dataset, background_rows=np.empty(0, np.int64)),
        distillation_rows=distillation_rows,
        config_hash=_compute_config_hash(options, base_model, dataset),
        checkpoint_path=checkpoint_path,
    )


def _select_towers(options: TrainingOptions, dataset: TrainingDataset) -> tuple[Tower, ...]:
    """Return the towers of the resulting model."""
    has_text_tower = dataset.has_text_anchors
    if has_text_tower and options.scratch:
        # A few class names are too little text to train a text tower from random weights.
        has_captions = any(labeled_set.kind == "captions" for labeled_set in dataset.labeled_sets)
        needs_texts = has_captions or options.loss in IMAGE_TEXT_LOSSES
        has_text_tower = options.towers == "both" and needs_texts
    return ("photo", "text") if has_text_tower else ("photo",)


def _find_paths(store: Store, dataset: TrainingDataset, photo_rows: Ids) -> dict[int, Path]:
    """Return a local file for each of `photo_rows` that has one."""
    paths_by_row = {}
    for row in photo_rows.tolist():
        path = find_local_path(store, int(dataset.photo_ids[row]))
        if path:
            paths_by_row[row] = path
    return paths_by_row


def _compute_config_hash(
    options: TrainingOptions, base_model: Model, dataset: TrainingDataset | None
) -> str:
    """Return a hash of everything that a resumed run must share with the interrupted one.

    `resume`, `mined` and `chunk` may differ. Checkpoints store the hash, so the keys are a format.
    """
    settings = {
        "sources": {name: str(path) for name, path in options.source_paths.items()},
        "validate": str(options.validate),
        "tune": options.method,
        "towers": options.towers,
        "scratch": options.scratch,
        "loss": options.loss,
        "negatives": options.negatives,
        "temperature": options.temperature,
        "margin": options.margin,
        "batch_size": options.batch_size,
        "queue": options.queue,
        "epochs": options.epochs,
        "lr": options.lr,
        "seed": options.seed,
        "base": base_model.checkpoint.revision,
    }
    digest = xxhash.xxh3_128(repr(settings).encode())
    if dataset is not None:
        digest.update(repr(dataset.texts).encode())
        digest.update(dataset.photo_ids.tobytes())  # The saved triplets are rows of this array.
        for labeled_set in dataset.labeled_sets:
            digest.update(labeled_set.anchor_rows.tobytes())
            digest.update(labeled_set.photo_rows.tobytes())
            digest.update(labeled_set.is_positive.tobytes())
    return digest.hexdigest()
