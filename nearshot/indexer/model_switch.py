"""Switching the active models: embed and index first, then change the roles in one transaction."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nearshot.encoders.base import Encoder
from nearshot.errors import NearshotError
from nearshot.indexer.exclusion_updates import apply_exclusions
from nearshot.indexer.forget import complete_interrupted_forget
from nearshot.indexer.index_updates import build_indexes, update_indexes
from nearshot.indexer.runner import (
    IndexReport,
    index_directories,
    merge_reports,
    refresh_directories,
)
from nearshot.paths import is_within
from nearshot.progress import logger
from nearshot.registry.context import LibraryContext
from nearshot.registry.models import Model
from nearshot.store import pending_files, roots
from nearshot.store.database import Store
from nearshot.store.models import ModelRoles, list_role_history, pop_roles, push_roles

_BYTES_PER_DIMENSION = 6  # float16 in the catalog, plus at most float32 in the vector index.


def switch_model(context: LibraryContext, model: Model) -> None:
    """Assign `model` every role that it supports. After an interruption, a new call resumes.

    Raises:
        NearshotError: If photos that `model` has not embedded are in offline directories.
    """
    with context.store.acquire_lock(f"switching to {model.name}"):
        _activate_model(context, model)


def switch_model_and_index(
    context: LibraryContext,
    model: Model,
    directories: Sequence[str],
    *,
    exclude: Sequence[str] = (),
    clear_excludes: bool = False,
    ray_address: str | None = None,
) -> IndexReport:
    """Run `switch_model`, then `index_directories`, and return one report for both.

    Exclusions apply before the switch, so it reads no excluded file. New directories are registered
    after it, so the previous model does not embed them.
    """
    store = context.store
    with store.acquire_lock(f"switching to {model.name}"):
        complete_interrupted_forget(context)
        exclusion_directories = directories or roots.list_roots(store)
        excluded_file_counts = apply_exclusions(
            store, exclusion_directories, exclude, clear_excludes
        )
        switch_reports = _activate_model(context, model, ray_address)
    if switch_reports:  # They cover every root directory, so the final report must too.
        directories = sorted({*directories, *roots.list_roots(store)})
    report = index_directories(context, directories, ray_address=ray_address)
    for switch_report in reversed(switch_reports):
        report = merge_reports(switch_report, report)
    excluded_count = excluded_file_counts.total()
    return replace(report, missing=report.missing + excluded_count, excluded=excluded_count)


def rollback_model(context: LibraryContext) -> None:
    """Restore the most recent model roles that differ from the current ones.

    Raises:
        NearshotError: If there are none, or if photos to embed are in offline directories.
    """
    store = context.store
    with store.acquire_lock("switching back to the previous model"):
        history = list_role_history(store)  # Newest first.
        previous_roles = next((roles for roles in history if roles != history[0]), None)
        if previous_roles is None:
            raise NearshotError("No other model has been active, so there is nothing to undo.")
        _embed_and_index_for_roles(context, previous_roles)
        while list_role_history(store)[0] != previous_roles:
            pop_roles(store)
        update_indexes(context)


def _activate_model(
    context: LibraryContext, model: Model, ray_address: str | None = None
) -> list[IndexReport]:
    model_roles = context.registry.get_roles_after_switch(model)
    reports = _embed_and_index_for_roles(context, model_roles, ray_address)
    push_roles(context.store, model_roles)
    update_indexes(context)
    return reports


def _embed_and_index_for_roles(
    context: LibraryContext, model_roles: ModelRoles, ray_address: str | None = None
) -> list[IndexReport]:
    """Create the embeddings and indexes that `model_roles` need. Returns each refresh's report."""
    store = context.store
    models = context.registry.get_active_models(model_roles)
    models_by_encoder = {model.encoder_id: model for model in models}
    reports = []
    for encoder_id, model in models_by_encoder.items():
        photo_count = pending_files.count_photos_without_vector(store, encoder_id)
        if not photo_count:
            continue
        seconds_per_photo = _benchmark_encoder(model.encoder)
        logger.info(_format_cost_estimate(model, photo_count, seconds_per_photo))
        pending_files.queue_files_without_vector(store, encoder_id)
        report = refresh_directories(
            context, roots.list_roots(store), ray_address=ray_address, extra_models=models
        )
        reports.append(report)
        _check_missing_vectors(store, model)
    build_indexes(context, models)
    return reports


def _check_missing_vectors(store: Store, model: Model) -> None:
    """Raise if offline photos lack an embedding from `model`, and warn if unreadable ones do."""
    incomplete_directories = pending_files.find_directories_missing_vectors(store, model.encoder_id)
    blocking_roots = [
        offline_root
        for offline_root in roots.select_outermost(roots.get_offline_directories(store))
        if any(is_within(directory, offline_root) for directory in incomplete_directories)
    ]
    if blocking_roots:
        raise NearshotError(
            f"Cannot switch to {model.name} while these directories are offline: "
            f"{', '.join(blocking_roots)}.\n"
            "Mount or `nearshot forget` them, and run this again. Completed embeddings are saved."
        )
    unreadable_count = pending_files.count_photos_without_vector(store, model.encoder_id)
    if unreadable_count:
        logger.warning(
            f"{unreadable_count:,} photo(s) cannot be read now, and are not searchable until they "
            "can. `nearshot status` lists them."
        )


def _benchmark_encoder(encoder: Encoder) -> float:
    """Embed a blank batch twice, and return the estimated seconds per photo with all streams."""
    transform = encoder.spec.transform
    pixels = np.zeros((encoder.batch_size, transform.height, transform.width, 3), np.uint8)
    encoder.embed_pixels(pixels)  # Warm-up: the first call loads the model.
    start_time = time.perf_counter()
    encoder.embed_pixels(pixels)
    return (time.perf_counter() - start_time) / (len(pixels) * encoder.stream_count)


def _format_cost_estimate(model: Model, photo_count: int, seconds_per_photo: float) -> str:
    minutes = photo_count * seconds_per_photo / 60
    megabytes = photo_count * model.encoder.spec.dimension * _BYTES_PER_DIMENSION / 1e6
    return (
        f"{model.name} must embed {photo_count:,} photo(s): about {minutes:,.1f} minutes plus "
        f"decoding, and {megabytes:,.1f} MB of disk. Searches use the current model until then."
    )
