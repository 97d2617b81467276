"""The part of an encoder run that every rank executes. It reads files, but not the catalog."""

import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
import xxhash
from safetensors import SafetensorError

from nearshot.arrays import Ids
from nearshot.encoders.base import Tower
from nearshot.encoders.torch_backend.model import EncoderModel
from nearshot.errors import NearshotError
from nearshot.progress import Progress, ignore_progress
from nearshot.trainer.config import Hyperparameters, TrainingOptions
from nearshot.trainer.data.dataset import TrainingDataset
from nearshot.trainer.data.images import ImageLoader
from nearshot.trainer.engine.checkpoint import CheckpointConfig
from nearshot.trainer.engine.grad_cache import seed_torch
from nearshot.trainer.engine.loop import Schedule, TrainingRun
from nearshot.trainer.engine.objectives import LogitScaleBias
from nearshot.trainer.engine.supervised import train_supervised
from nearshot.trainer.finetune import networks, self_supervised
from nearshot.trainer.finetune.distillation import FeatureDistillationLoss
from nearshot.trainer.finetune.module import EncoderModule
from nearshot.trainer.finetune.presets import get_preset

MIN_UNLABELED_PHOTOS = 8

# A self-supervised run mines nothing, so its rounds only set how often metrics are computed.
MAX_SELF_SUPERVISED_ROUNDS = 10
STEPS_PER_SELF_SUPERVISED_ROUND = 20


@dataclass(frozen=True, eq=False)
class FinetuneJob:
    """A picklable description of an encoder run, which rank 0 broadcasts to the other ranks.

    Attributes:
        options: The user's options.
        base_directory: The pretrained model to start from. None means random weights.
        towers: The towers of the resulting model.
        paths_by_row: The file of each photo row that the run reads.
        texts: The text of each text row.
        dataset: The labeled training samples. None means self-supervised training.
        distillation_rows: By tower, rows outside `dataset` whose embeddings should not change.
        config_hash: Identifies the options and data. A resumed run must have the same.
        checkpoint_path: The file to save to and resume from. None disables checkpoints.
    """

    options: TrainingOptions
    base_directory: Path | None
    towers: tuple[Tower, ...]
    paths_by_row: Mapping[int, Path]
    texts: Sequence[str] = ()
    dataset: TrainingDataset | None = None
    distillation_rows: Mapping[Tower, Ids] = field(default_factory=dict)
    config_hash: str = ""
    checkpoint_path: Path | None = None

    @property
    def trainable_towers(self) -> tuple[Tower, ...]:
        """The towers whose weights `--towers` allows to change."""
        return self.towers if self.options.towers == "both" else (self.options.towers,)

    def get_checkpoint_config(self, data_hash: str = "") -> CheckpointConfig | None:
        """Return the loop's checkpoint settings, with `data_hash` appended to `config_hash`."""
        if self.checkpoint_path is None:
            return None
        config_hash = self.config_hash + data_hash
        return CheckpointConfig(self.checkpoint_path, config_hash, self.options.resume)


def run_finetune_job(
    job: FinetuneJob,
    device: str,
    output_directory: Path | None,
    progress: Progress = ignore_progress,
) -> TrainingRun:
    """Train an encoder on `device`, and save it in `output_directory` unless that is None.

    Raises:
        NearshotError: A photo is unreadable, the GPU or the disk is full, or training diverged.
    """
    preset = get_preset(job.options, device, has_text_tower="text" in job.towers)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    seed_torch(job.options.seed)  # Every rank must start from the same weights.
    with tempfile.TemporaryDirectory() as tokenizer_directory:
        model, merge_adapters = _create_model(job, Path(tokenizer_directory))
        with closing(ImageLoader(job.paths_by_row, model.transform)) as image_loader:
            try:
                module = EncoderModule(
                    model,
                    image_loader.load_pixels,
                    job.texts,
                    preset.augmentation,
                    device,
                    frozen_towers=[name for name in job.towers if name not in job.trainable_towers],
                    micro_batch_size=preset.micro_batch_size,
                )
                hyperparameters = preset.hyperparameters
                if job.dataset is None:
                    run = _train_unlabeled(module, job, image_loader, hyperparameters, progress)
                else:
                    run = _train_labeled(module, job, job.dataset, hyperparameters, progress)
            except torch.OutOfMemoryError as error:
                raise NearshotError(
                    f"The GPU ran out of memory with --chunk {preset.micro_batch_size}. "
                    "Pass a smaller --chunk, which does not change the batch size."
                ) from error
        if output_directory:
            merge_adapters()
            save_model(model, output_directory)
    return run


def _create_model(
    job: FinetuneJob, tokenizer_directory: Path
) -> tuple[EncoderModel, Callable[[], object]]:
    """Return the model with only its trainable weights unfrozen, and its adapter merge function."""
    has_text_tower = "text" in job.towers
    if job.base_directory is not None:
        model = networks.load_pretrained(job.base_directory, keep_text_tower=has_text_tower)
        return model, networks.prepare_for_tuning(model, job.options.method, job.trainable_towers)
    if has_text_tower:
        return networks.create_small_siglip(job.texts, tokenizer_directory), lambda: None
    return networks.create_small_resnet(), lambda: None


def _train_labeled(
    module: EncoderModule,
    job: FinetuneJob,
    dataset: TrainingDataset,
    hyperparameters: Hyperparameters,
    progress: Progress,
) -> TrainingRun:
    spec = module.model.eval().compute_spec()
    logit_scale_bias = LogitScaleBias(spec.logit_scale, spec.logit_bias).to(module.device)
    distillation_rows: dict[str, Ids] = {
        tower: job.distillation_rows[tower]
        for tower in job.trainable_towers
        if len(job.distillation_rows.get(tower, ()))
    }
    step_count = sum(
        hyperparameters.count_steps(len(labeled_set)) for labeled_set in dataset.labeled_sets
    )
    run = train_supervised(
        module,
        dataset,
        job.options,
        hyperparameters,
        logit_scale_bias,
        compute_penalty=FeatureDistillationLoss(module, distillation_rows, step_count),
        progress=progress,
        checkpoint=job.get_checkpoint_config(),
    )

    # CLIP has a logit scale, SigLIP also has a bias, and an image-only model has neither.
    network = module.model.model
    if hasattr(network, "logit_scale"):
        network.logit_scale.data.fill_(logit_scale_bias.log_scale.item())
    if hasattr(network, "logit_bias"):
        network.logit_bias.data.fill_(logit_scale_bias.bias.item())
    return run


def _train_unlabeled(
    encoder: EncoderModule,
    job: FinetuneJob,
    image_loader: ImageLoader,
    hyperparameters: Hyperparameters,
    progress: Progress,
) -> TrainingRun:
    options = job.options
    photo_rows, pixel_hashes = image_loader.find_distinct_images(progress)
    if len(photo_rows) < MIN_UNLABELED_PHOTOS:
        raise NearshotError(
            f"--unlabelled {options.unlabelled} has {len(photo_rows)} distinct readable photo(s). "
            f"Provide at least {MIN_UNLABELED_PHOTOS}. Useful training takes hundreds."
        )
    temperature = options.temperature or self_supervised.DEFAULT_TEMPERATURE
    module = self_supervised.create_self_supervised_module(encoder, options.queue, temperature)
    training_rows, validation_rows = self_supervised.split_validation_rows(photo_rows)
    step_count = hyperparameters.count_steps(len(training_rows))
    round_count = math.ceil(step_count / STEPS_PER_SELF_SUPERVISED_ROUND)
    schedule = Schedule.from_hyperparameters(
        hyperparameters,
        step_count=step_count,
        round_count=min(MAX_SELF_SUPERVISED_ROUNDS, round_count),
        seed=options.seed,
    )
    history = self_supervised.train_self_supervised(
        module,
        training_rows,
        validation_rows,
        hyperparameters.batch_size,
        schedule,
        progress=progress,
        checkpoint=job.get_checkpoint_config(xxhash.xxh3_128_hexdigest(pixel_hashes.tobytes())),
    )
    settings = {
        "objective": f"MoCo, queue size {options.queue}" if options.queue else "SimCLR",
        "training photos": len(training_rows),
        "validation photos": len(validation_rows),
        "temperature": temperature,
        "steps": step_count,
        "batch size": min(hyperparameters.batch_size, len(training_rows)),
        "learning rate": hyperparameters.learning_rate,
        "seed": options.seed,
    }
    return TrainingRun(history, triplets=[], settings=settings)


def save_model(model: EncoderModel, output_directory: Path) -> None:
    """Save a trained checkpoint. Raises NearshotError if the disk is full."""
    try:
        model.to("cpu", memory_format=torch.contiguous_format).save(output_directory)  # type: ignore[call-overload]
    except (OSError, SafetensorError) as error:
        raise NearshotError(
            f"Could not save the model in {output_directory}. "
            "Free some disk space, and continue with --resume."
        ) from error
