"""Converts each result type to the JSON object that `--json` prints.

The keys are a documented format. They are written out here, so that renaming a Python field cannot
change them. Paths become strings, and times ISO 8601 strings with a resolution of one second.
"""

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from datetime import datetime

    from nearshot.duplicates.comparison import Comparison
    from nearshot.duplicates.removal.restore import RemovalRun, RestoreReport
    from nearshot.duplicates.types import Group, Member
    from nearshot.indexer.runner import IndexReport
    from nearshot.library.marks import Mark, PairMark
    from nearshot.library.status import Status
    from nearshot.paths import AnyPath
    from nearshot.registry.models import ModelSummary
    from nearshot.retrieval.bulk import Classification
    from nearshot.retrieval.hits import Hit
    from nearshot.store.file_queries import SkippedPath
    from nearshot.store.roots import RootDirectory
    from nearshot.store.training_sets import ExampleSet
    from nearshot.trainer.result import Verdict

JsonObject = dict[str, Any]


def serialize_index_report(report: IndexReport) -> JsonObject:
    """Return the output of `index`."""
    return {
        "added": report.added,
        "changed": report.changed,
        "moved": report.moved,
        "unchanged": report.unchanged,
        "missing": report.missing,
        "embedded": report.embedded,
        "skipped": [_serialize_skipped_path(skipped) for skipped in report.skipped],
        "ignored": report.ignored,
        "offline": report.offline,
        "excluded": report.excluded,
    }


def serialize_search_result(query_text: str | None, hits: list[Hit]) -> JsonObject:
    """Return the output of `search` for one query."""
    return {"query": query_text, "hits": [_serialize_hit(hit) for hit in hits]}


def serialize_classification(classification: Classification) -> JsonObject:
    """Return the output of `classify` for one photo."""
    return {
        "path": os.fspath(classification.path),
        "label": classification.label,
        "score": classification.score,
    }


def serialize_status(status: Status) -> JsonObject:
    """Return the output of `status`. It has the key `problems` only if the check was run."""
    record: JsonObject = {
        "library": os.fspath(status.library),
        "photos": status.photos,
        "files": status.files,
        "pending": status.pending,
        "folders": [_serialize_root_directory(root) for root in status.folders],
        "models": [serialize_model(model) for model in status.models],
        "can_roll_back": status.can_roll_back,
        "device": status.device,
        "device_reason": status.device_reason,
        "search_device": status.search_device,
        "search_device_reason": status.search_device_reason,
        "skipped": [_serialize_skipped_path(skipped) for skipped in status.skipped],
        "damaged": status.damaged,
    }
    if status.problems is not None:
        record["problems"] = status.problems
    return record


def serialize_model(model: ModelSummary) -> JsonObject:
    """Return the output of `models` for one model."""
    return {
        "name": model.name,
        "roles": model.roles,
        "trained": model.trained,
        "note": model.note,
        "created": _format_time(model.created),
    }


def serialize_duplicate_group(group: Group) -> JsonObject:
    """Return the output of `duplicates` for one group."""
    return {
        "keep": os.fspath(group.keep.path),
        "others": [_serialize_group_member(member) for member in group.others],
        "reason": group.reason,
        "freeable": group.freeable,
    }


def serialize_comparison(comparison: Comparison) -> JsonObject:
    """Return the output of `compare`."""
    return {"distance": comparison.distance, "same": comparison.same, "kind": comparison.kind}


def serialize_restore_report(report: RestoreReport) -> JsonObject:
    """Return the output of `restore`."""
    return {
        "run_id": report.run_id,
        "restored": [os.fspath(path) for path in report.restored],
        "failed": [
            {"path": os.fspath(failure.path), "reason": failure.reason} for failure in report.failed
        ],
    }


def serialize_removal_run(run: RemovalRun) -> JsonObject:
    """Return the output of `restore --list` for one run."""
    return {
        "run_id": run.run_id,
        "time": _format_time(run.time),
        "to": _format_optional_path(run.to),
        "file_count": run.file_count,
        "restored_count": run.restored_count,
    }


def serialize_mark(mark: Mark) -> JsonObject:
    """Return the output of `marks` for one relevance mark."""
    return {"text": mark.text, "id": mark.id, "path": os.fspath(mark.path), "right": mark.right}


def serialize_pair_mark(mark: PairMark) -> JsonObject:
    """Return the output of `marks` for one pair."""
    return {"a": os.fspath(mark.a), "b": os.fspath(mark.b), "same": mark.same}


def serialize_verdict(verdict: Verdict) -> JsonObject:
    """Return the output of `train`. `before` and `after` have the keys of `evaluate`."""
    return {
        "model": verdict.model,
        "promoted": verdict.promoted,
        "reason": verdict.reason,
        "before": verdict.before,
        "after": verdict.after,
        "report": os.fspath(verdict.report),
        "comparisons": [
            {"text": comparison.text, "before": comparison.before, "after": comparison.after}
            for comparison in verdict.comparisons
        ],
    }


def serialize_example_set(example_set: ExampleSet) -> JsonObject:
    """Return the output of `examples` for one labeled set."""
    return {
        "id": example_set.id,
        "name": example_set.name,
        "source": example_set.source,
        "added": _format_time(example_set.added),
        "examples": example_set.examples,
        "in_use": example_set.in_use,
    }


def _serialize_hit(hit: Hit) -> JsonObject:
    return {
        "id": hit.id,
        "path": os.fspath(hit.path),
        "also": [os.fspath(path) for path in hit.also],
        "score": hit.score,
        "match": hit.match,
        "taken": _format_time(hit.taken),
        "offline": hit.offline,
        "width": hit.width,
        "height": hit.height,
        "mark": hit.mark,
    }


def _serialize_group_member(member: Member) -> JsonObject:
    return {
        "path": os.fspath(member.path),
        "kind": member.kind,
        "of": _format_optional_path(member.of),
        "size": member.size,
    }


def _serialize_root_directory(root: RootDirectory) -> JsonObject:
    return {
        "path": root.path,
        "files": root.files,
        "offline": root.offline,
        "exclude": root.exclude,
    }


def _serialize_skipped_path(skipped: SkippedPath) -> JsonObject:
    return {"path": skipped.path, "reason": skipped.reason}


def _format_time(time: datetime) -> str:
    return time.isoformat(timespec="seconds")


def _format_optional_path(path: AnyPath | None) -> str | None:
    return None if path is None else os.fspath(path)
