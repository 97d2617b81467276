"""Registers the weights in `models/` again after both the catalog and its backup were lost."""

import html
import re
from dataclasses import dataclass
from pathlib import Path

from nearshot.encoders.checkpoints import FAST_VARIANT, resolve_checkpoint
from nearshot.encoders.heads import HEAD_FILENAME
from nearshot.progress import logger
from nearshot.registry.registration import choose_unique_name, register_encoder
from nearshot.store import models as model_records
from nearshot.store.database import Store
from nearshot.store.models import EncoderRecord
from nearshot.store.reports import REPORT_FILENAME

# These match trainer/validation/report.html, and the reports that released versions wrote.
_NAME_PATTERN = re.compile(r"<title>([^<]+): training report</title>")
_BASE_NAME_PATTERN = re.compile(r"<th>base</th><td>([^<]+)</td>")

_RECOVERY_NOTE = "recovered"


@dataclass(frozen=True)
class _StoredModel:
    """A subdirectory of `models/`. The names come from its training report, if it has one."""

    directory: Path
    is_head: bool
    name: str | None
    base_name: str | None


def register_stored_models(store: Store) -> None:
    """Register each encoder in `models/`, and each head whose base model can be identified."""
    stored_models = _list_stored_models(store.models_directory)
    unnamed_encoder_ids = []
    for stored_model in stored_models:
        if not stored_model.is_head:
            encoder_id = _register_stored_encoder(store, stored_model)
            if stored_model.name is None:
                unnamed_encoder_ids.append(encoder_id)
    for stored_model in stored_models:
        if stored_model.is_head:
            _register_stored_head(store, stored_model, unnamed_encoder_ids)
    if stored_models:
        logger.warning("The default model is now in use. See `nearshot models list` for others.")


def _register_stored_encoder(store: Store, encoder: _StoredModel) -> int:
    revision = encoder.directory.name
    record = EncoderRecord(source=revision, is_local=True, revision=revision, variant="")
    name = choose_unique_name(store, encoder.name or "recovered-encoder")
    is_trained = encoder.name is not None  # Only training writes a report.
    return model_records.add_encoder(store, record, name, is_trained, _RECOVERY_NOTE)


def _register_stored_head(store: Store, head: _StoredModel, unnamed_encoder_ids: list[int]) -> None:
    for record in model_records.list_models(store):
        if record.head_directory == head.directory.name:
            return
    if head.base_name == FAST_VARIANT:
        register_encoder(store, resolve_checkpoint(FAST_VARIANT), FAST_VARIANT)

    candidate_encoder_ids = [
        record.encoder_id
        for record in model_records.list_models(store)
        if record.name == head.base_name and record.head_directory is None
    ]
    has_local_base = head.base_name is not None and "/" not in head.base_name  # not a Hub name
    if not candidate_encoder_ids and has_local_base:
        candidate_encoder_ids = unnamed_encoder_ids

    if len(candidate_encoder_ids) != 1:  # A head on the wrong encoder would give wrong results.
        logger.warning(
            f"The head in {head.directory} is kept but not registered, because its "
            "encoder is unknown. Restore catalog.sqlite from a backup to use it."
        )
        return
    [encoder_id] = candidate_encoder_ids
    name = choose_unique_name(store, head.name or "recovered-head")
    model_records.add_head(store, encoder_id, head.directory.name, name, _RECOVERY_NOTE)


def _list_stored_models(models_directory: Path) -> list[_StoredModel]:
    stored_models = []
    for directory in sorted(models_directory.glob("[!.]*")):  # Hidden ones are partial writes.
        is_head = (directory / HEAD_FILENAME).is_file()
        if not is_head and not (directory / "config.json").is_file():
            continue
        report_path = directory / REPORT_FILENAME
        report = report_path.read_text("utf-8", "replace") if report_path.is_file() else ""
        name = _search_report(report, _NAME_PATTERN)
        base_name = _search_report(report, _BASE_NAME_PATTERN)
        stored_models.append(_StoredModel(directory, is_head, name, base_name))
    return stored_models


def _search_report(report: str, pattern: re.Pattern[str]) -> str | None:
    match = pattern.search(report)
    return html.unescape(match[1]) if match else None
