"""The part of `train --distill` that every rank executes. It reads files, but not the catalog.

The student is the teacher's photo tower on an input of half the side, so a quarter of the tokens.
LoRA adapters, biases, norms and position embeddings learn to reproduce the teacher's embeddings.
The text tower is shared, so the same queries search both.
"""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
from torch import Tensor, nn

from nearshot.arrays import Ids, Vectors
from nearshot.encoders.export.calibration import measure_activation_ranges
from nearshot.encoders.synthetic_images import generate_images
from nearshot.encoders.torch_backend.fused_siglip import FusedSiglipVision
from nearshot.encoders.torch_backend.model import EncoderModel
from nearshot.encoders.torch_backend.student import (
    ADAPTER_FILENAME,
    StudentAdapter,
    apply_adapter,
    resize_input,
)
from nearshot.errors import UsageError
from nearshot.progress import Progress, ignore_progress
from nearshot.trainer.config import TrainingOptions
from nearshot.trainer.data.images import ImageLoader
from nearshot.trainer.engine.checkpoint import CheckpointConfig
from nearshot.trainer.engine.grad_cache import seed_torch
from nearshot.trainer.engine.loop import Schedule, TrainingRun, run_training_loop
from nearshot.trainer.engine.module import Batch, Features, embed_rows
from nearshot.trainer.engine.task import MinedTriplets, TrainingTask, get_shuffled_batch
from nearshot.trainer.finetune import networks
from nearshot.trainer.finetune.module import EncoderModule
from nearshot.trainer.finetune.presets import get_preset
from nearshot.trainer.finetune.self_supervised import split_validation_rows
from nearshot.trainer.finetune.worker import save_model

ROUND_COUNT = 2  # Nothing is mined, so rounds only set how often the metrics are computed.
CALIBRATION_PHOTO_COUNT = 320
CALIBRATION_SYNTHETIC_COUNT = 64
CALIBRATION_BATCH_SIZE = 8


@dataclass(frozen=True, eq=False)
class StudentJob:
    """A picklable description of a distillation run, which rank 0 broadcasts to the other ranks.

    Attributes:
        options: The user's options.
        teacher_directory: The teacher's checkpoint.
        paths_by_row: The file of each photo row, from 0 to N - 1.
        teacher_embeddings: `(N, D)`, by photo row.
        query_embeddings: `(Q, D)` embeddings of generic text queries.
        checkpoint: Where the loop saves its state, and whether it resumes.
    """

    options: TrainingOptions
    teacher_directory: Path
    paths_by_row: Mapping[int, Path]
    teacher_embeddings: Vectors
    query_embeddings: Vectors
    checkpoint: CheckpointConfig | None = None


def compute_student_loss(student: Tensor, teacher: Tensor, queries: Tensor) -> Tensor:
    """Return the mean cosine distance, plus the squared error of the text-to-photo scores.

    The second term puts more weight on the directions that text queries use. It is scaled to equal
    the first for an isotropic error.

    Args:
        student: `(N, D)` L2-normalized photo embeddings.
        teacher: `(N, D)` L2-normalized targets.
        queries: `(Q, D)` L2-normalized text embeddings.
    """
    errors = student - teacher
    cosine_distance = errors.square().sum(dim=1).mean() / 2
    score_error = (errors @ queries.T).square().mean() * errors.shape[1] / 2
    return cosine_distance + score_error


class StudentTask(TrainingTask):
    """Regression of `module`'s photo embeddings on the teacher's, with some photos held out."""

    def __init__(self, module: EncoderModule, job: StudentJob, batch_size: int) -> None:
        self._module = module
        self._job = job
        self._batch_size = batch_size
        self._queries = torch.from_numpy(job.query_embeddings).to(module.device)
        photo_rows = np.arange(len(job.teacher_embeddings))
        self.training_rows, self.validation_rows = split_validation_rows(photo_rows)

    def sample_batch(
        self, step: int, rng: np.random.Generator, triplets: Sequence[MinedTriplets]
    ) -> Batch:
        seed = self._job.options.seed
        indices = get_shuffled_batch(len(self.training_rows), self._batch_size, step, seed)
        rows = self.training_rows[indices]

        def compute_loss(features: Features) -> Tensor:
            targets = torch.from_numpy(self._job.teacher_embeddings[rows]).to(self._module.device)
            return compute_student_loss(features["photo"], targets, self._queries)

        return Batch({"photo": rows}, compute_loss)

    def compute_metrics(self) -> dict[str, float]:
        student = embed_rows(self._module, "photo", self.validation_rows)
        teacher = self._job.teacher_embeddings[self.validation_rows]
        score_errors = (student - teacher) @ self._job.query_embeddings.T
        return {
            "teacher_cosine": float((student * teacher).sum(axis=1).mean()),
            "score_rmse": float(np.sqrt(np.square(score_errors).mean())),
        }


def run_student_job(
    job: StudentJob,
    device: str,
    output_directory: Path | None,
    progress: Progress = ignore_progress,
) -> TrainingRun:
    """Train a student, and save it with its adapter in `output_directory` unless that is None.

    Raises:
        UsageError: The teacher is not a SigLIP model.
        NearshotError: A photo is unreadable, the disk is full, or training diverged.
    """
    preset = get_preset(job.options, device, has_text_tower=False)
    hyperparameters = preset.hyperparameters
    seed_torch(job.options.seed)  # Every rank must start from the same weights.
    student = _create_untrained_student(job.teacher_directory)
    photo_tower = EncoderModel(student.model.vision_model, student.preprocessor_config)
    del student  # This frees the text tower.
    initial_values = _add_trainable_parameters(photo_tower.model)

    with closing(ImageLoader(job.paths_by_row, photo_tower.transform)) as image_loader:
        module = EncoderModule(
            photo_tower,
            image_loader.load_pixels,
            texts=(),
            augmentation=preset.augmentation,
            device=device,
            micro_batch_size=preset.micro_batch_size,
        )
        task = StudentTask(module, job, hyperparameters.batch_size)
        schedule = Schedule.from_hyperparameters(
            hyperparameters,
            step_count=hyperparameters.count_steps(len(task.training_rows)),
            round_count=ROUND_COUNT,
            seed=job.options.seed,
        )
        history, _ = run_training_loop(
            module, task, schedule, progress=progress, checkpoint=job.checkpoint
        )
        if output_directory:
            adapter = _extract_adapter(photo_tower.cpu(), initial_values)
            _save_student(job, adapter, image_loader, task.training_rows, output_directory)

    settings: dict[str, object] = {
        "input size": photo_tower.transform.height,
        "training photos": len(task.training_rows),
        "validation photos": len(task.validation_rows),
        "steps": schedule.step_count,
        "batch size": min(hyperparameters.batch_size, len(task.training_rows)),
        "learning rate": hyperparameters.learning_rate,
        "seed": job.options.seed,
    }
    return TrainingRun(history, triplets=[], settings=settings)


def _create_untrained_student(teacher_directory: Path) -> EncoderModel:
    teacher = EncoderModel.load(teacher_directory)
    config = teacher.model.config
    if config.model_type != "siglip":
        raise UsageError(
            f"--distill needs a SigLIP teacher, and the text model is {config.model_type!r}. "
            "Select one with `nearshot models use`."
        )
    patch_size = config.vision_config.patch_size
    patches_per_side = config.vision_config.image_size // patch_size
    return resize_input(teacher, max(1, patches_per_side // 2) * patch_size)


def _add_trainable_parameters(vision_model: Any) -> dict[str, Tensor]:
    """Add LoRA adapters, and unfreeze the small parameters. Return the initial values of those."""
    small_parameters = {
        name: parameter
        for name, parameter in vision_model.named_parameters()
        if parameter.ndim == 1 or name == "embeddings.position_embedding.weight"
    }
    networks.add_lora_adapters(vision_model, [vision_model], layer_types=(nn.Linear, nn.Conv2d))
    for parameter in small_parameters.values():
        parameter.requires_grad_(True)
    return {name: parameter.detach().clone() for name, parameter in small_parameters.items()}


def _extract_adapter(
    photo_tower: EncoderModel, initial_values: dict[str, Tensor]
) -> StudentAdapter:
    """Return the changes that training made, rounded to the float16 that the file stores."""
    lora_a, lora_b, deltas = {}, {}, {}
    for wrapped_name, parameter in photo_tower.model.named_parameters():
        name = wrapped_name.replace(".base_layer", "")  # peft nests each adapted layer.
        if name in initial_values:
            deltas[name] = (parameter.detach() - initial_values[name]).half()
    for name, layer in photo_tower.model.named_modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):  # Its scale, alpha / rank, is 1.
            lora_a[f"{name}.weight"] = (
                layer.lora_A["default"].get_parameter("weight").detach().flatten(1).half()
            )
            lora_b[f"{name}.weight"] = (
                layer.lora_B["default"].get_parameter("weight").detach().flatten(1).half()
            )
    return StudentAdapter(photo_tower.transform.height, lora_a, lora_b, deltas)


def _save_student(
    job: StudentJob,
    adapter: StudentAdapter,
    image_loader: ImageLoader,
    training_rows: Ids,
    output_directory: Path,
) -> None:
    """Save the merged checkpoint, and the adapter with its activation ranges for static int8."""
    student = apply_adapter(EncoderModel.load(job.teacher_directory), adapter)
    photos = image_loader.load_pixels(training_rows[:CALIBRATION_PHOTO_COUNT])
    image_size = adapter.image_size
    synthetic_images = generate_images(CALIBRATION_SYNTHETIC_COUNT, image_size, image_size, seed=1)
    batches = torch.from_numpy(np.concatenate([photos, synthetic_images])).split(
        CALIBRATION_BATCH_SIZE
    )
    ranges = measure_activation_ranges(FusedSiglipVision(student.model.vision_model), batches)

    save_model(student, output_directory)
    replace(adapter, activation_ranges=ranges).save(output_directory / ADAPTER_FILENAME)
