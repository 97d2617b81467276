"""`train --distill`: select the library's photos, train a student on them, and register it."""

from pathlib import Path

import numpy as np
import xxhash

from nearshot.encoders.checkpoints import fetch_checkpoint
from nearshot.encoders.factory import select_device
from nearshot.errors import UsageError
from nearshot.indexer.ingest import ingest_photos
from nearshot.photo_files import find_local_path
from nearshot.registry.context import LibraryContext
from nearshot.registry.models import Model
from nearshot.registry.stock_queries import CALIBRATION_QUERIES, DISTILLATION_QUERIES
from nearshot.store.file_queries import get_photo_ids
from nearshot.store.provisional import find_provisional_ids
from nearshot.trainer import distributed
from nearshot.trainer.config import TrainingOptions
from nearshot.trainer.data.builder import select_base_model
from nearshot.trainer.data.embeddings import EmbeddingLoader
from nearshot.trainer.engine.checkpoint import CheckpointConfig, check_checkpoint_exists
from nearshot.trainer.finetune.launcher import lock_workspace
from nearshot.trainer.finetune.student import StudentJob, run_student_job
from nearshot.trainer.result import Verdict
from nearshot.trainer.validation.promotion import PromotionDecision
from nearshot.trainer.validation.report import write_student_report
from nearshot.trainer.validation.validator import Candidate

MIN_PHOTO_COUNT = 8
MAX_PHOTO_COUNT = 100_000  # Their embeddings stay in memory: 300 MB at 768 dimensions.


def distill_student(context: LibraryContext, options: TrainingOptions) -> Verdict:
    """Distill the text model's encoder into a student, and register it without activating it.

    Raises:
        UsageError: The teacher is unsuitable, or the library has too few readable photos.
        NearshotError: Another encoder run holds the lock, or training failed.
    """
    teacher = select_base_model(context.registry, has_texts=True)
    if teacher.checkpoint.variant:
        raise UsageError(
            f"--distill needs a full-size teacher, and the text model is {teacher.name}. "
            "Select another with `nearshot models use`."
        )
    device, _ = select_device(context.registry.device)
    with lock_workspace(context.store) as (checkpoint_path, output_directory):
        if options.resume:
            check_checkpoint_exists(checkpoint_path)
        job = _create_job(context, teacher, options, checkpoint_path)
        with distributed.init_process_group(device):
            job = distributed.broadcast_object(job)
            run = run_student_job(job, device, output_directory, context.progress)
        note = f"distilled from {teacher.name}"
        student = context.registry.register_trained_encoder(output_directory, note)

    (_, metrics_before), (_, metrics_after) = run.history.metrics[0], run.history.metrics[-1]
    reason = (
        f"On held-out photos, its mean cosine similarity with {teacher.name} went from "
        f"{metrics_before['teacher_cosine']:.3f} to {metrics_after['teacher_cosine']:.3f}. "
        "A student trades accuracy for speed, so it is never activated automatically."
    )
    decision = PromotionDecision(is_promoted=False, reason=reason)
    report_path = write_student_report(
        Candidate(student, run, fold_models=[]), teacher.name, decision
    )
    return Verdict(
        model=student.name,
        promoted=False,
        reason=reason,
        before=metrics_before,
        after=metrics_after,
        report=report_path,
    )


def _create_job(
    context: LibraryContext, teacher: Model, options: TrainingOptions, checkpoint_path: Path
) -> StudentJob:
    """Sample the library's readable photos in a random order, with their teacher embeddings."""
    rng = np.random.default_rng(options.seed)
    paths_by_photo_id = {}
    for photo_id in rng.permutation(get_photo_ids(context.store))[:MAX_PHOTO_COUNT].tolist():
        path = find_local_path(context.store, photo_id)
        if path:
            paths_by_photo_id[photo_id] = path
    ingest_photos(context, teacher, list(paths_by_photo_id))
    for photo_id in find_provisional_ids(context.store, teacher.encoder_id, paths_by_photo_id):
        del paths_by_photo_id[photo_id]  # Its embedding is a student's, so it is no target.
    if len(paths_by_photo_id) < MIN_PHOTO_COUNT:
        raise UsageError(
            f"--distill needs at least {MIN_PHOTO_COUNT} readable photos in the library, got "
            f"{len(paths_by_photo_id)}. Index more: useful training takes thousands."
        )

    photo_ids = np.array(list(paths_by_photo_id))
    embedding_loader = EmbeddingLoader(context, teacher, photo_ids)
    settings = ("distill", teacher.checkpoint.revision, options.batch_size)
    config_hash = xxhash.xxh3_128_hexdigest(repr(settings).encode() + photo_ids.tobytes())
    return StudentJob(
        options,
        teacher_directory=fetch_checkpoint(teacher.checkpoint),
        paths_by_row=dict(enumerate(paths_by_photo_id.values())),
        teacher_embeddings=embedding_loader.load_photos(np.arange(len(photo_ids))),
        query_embeddings=embedding_loader.embed_texts(
            [*CALIBRATION_QUERIES, *DISTILLATION_QUERIES]
        ),
        checkpoint=CheckpointConfig(checkpoint_path, config_hash, options.resume),
    )
