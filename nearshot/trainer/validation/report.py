"""The training report: one self-contained HTML page, with embedded thumbnails and no script.

Other packages read the page. `store.reports` redacts its thumbnails and paths on `forget`, and the
registry recovers a model's name from its `<title>` and the base model from its settings.
"""

from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np

from nearshot.arrays import Ids
from nearshot.photo_files import load_or_create_thumbnail
from nearshot.store.database import Store
from nearshot.store.reports import REPORT_FILENAME, format_thumbnail_class, format_thumbnail_rule
from nearshot.trainer.config import TrainingOptions
from nearshot.trainer.data.builder import TrainingData
from nearshot.trainer.data.dataset import LabelLookup, TrainingDataset
from nearshot.trainer.engine.checkpoint import History
from nearshot.trainer.engine.task import MinedTriplets
from nearshot.trainer.mining import RIGHT, UNKNOWN, WRONG
from nearshot.trainer.result import QueryComparison
from nearshot.trainer.validation.promotion import PromotionDecision
from nearshot.trainer.validation.validator import Candidate, ValidationResults

ANCHORS_PER_TOWER = 3
NEGATIVES_PER_ANCHOR = 4

# The size of a plot in SVG units, as in report.html.
_PLOT_WIDTH = 200
_PLOT_HEIGHT = 100
_LABEL_NAMES = {RIGHT: "positive", WRONG: "negative"}


class Thumbnail(NamedTuple):
    """A photo in the report. `label` is "anchor", "positive", "negative" or "unlabeled"."""

    photo_id: int
    label: str


class ThumbnailSection(NamedTuple):
    """A heading, and rows of thumbnails by caption."""

    title: str
    rows: dict[str, list[Thumbnail]]


class Curve(NamedTuple):
    """One plot. `points` is the attribute of an SVG polyline."""

    title: str
    points: str
    min_value: float
    max_value: float
    last_step: int


def write_report(
    store: Store,
    data: TrainingData,
    options: TrainingOptions,
    candidate: Candidate,
    results: ValidationResults,
    decision: PromotionDecision,
) -> Path:
    """Write the report into the candidate's model directory, and return its path."""
    comparison_sections = _build_comparison_sections(data.dataset, results.comparisons)
    triplet_sections = _build_triplet_sections(data.dataset, candidate.run.triplets)
    html = _load_template().render(
        model_name=candidate.model.name,
        decision=decision,
        set_comparisons=[*results.new_sets, *results.earlier_sets],
        retention=results.retention,
        diagnostics=results.diagnostics,
        comparison_sections=comparison_sections,
        triplet_sections=triplet_sections,
        thumbnail_rules=_build_thumbnail_rules(store, [*comparison_sections, *triplet_sections]),
        curves=_build_curves(candidate.run.history),
        settings={"method": options.method, "base": data.base_model.name} | candidate.run.settings,
    )
    assert candidate.model.directory
    report_path = candidate.model.directory / REPORT_FILENAME
    report_path.write_bytes(html.encode(errors="replace"))  # A path need not be valid Unicode.
    return report_path


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["metric"] = "{:.3f}".format
    environment.filters["thumbnail_class"] = format_thumbnail_class
    source = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    return environment.from_string(source)


def _build_comparison_sections(
    dataset: TrainingDataset, comparisons: Sequence[QueryComparison]
) -> list[ThumbnailSection]:
    """Return each query's hits before and after, with their labels."""
    if not comparisons:
        return []
    lookups_by_set = {
        labeled_set: LabelLookup(labeled_set, dataset)
        for labeled_set in dataset.labeled_sets
        if labeled_set.has_text_anchors
    }

    def label_hits(text: str, photo_ids: list[int]) -> list[Thumbnail]:
        text_row = np.array(dataset.texts.index(text))
        labels = [UNKNOWN] * len(photo_ids)
        for labeled_set, lookup in lookups_by_set.items():
            if text_row in labeled_set.unique_text_rows:
                photo_rows = dataset.photo_ids.searchsorted(photo_ids)
                labels = lookup.get_labels(text_row, photo_rows).tolist()
                break
        return [
            Thumbnail(photo_id, _LABEL_NAMES.get(label, "unlabeled"))
            for photo_id, label in zip(photo_ids, labels, strict=True)
        ]

    sections = []
    for comparison in comparisons:
        rows = {
            "before": label_hits(comparison.text, comparison.before),
            "after": label_hits(comparison.text, comparison.after),
        }
        sections.append(ThumbnailSection(comparison.text, rows))
    return sections


def _build_triplet_sections(
    dataset: TrainingDataset, triplets: Sequence[MinedTriplets]
) -> list[ThumbnailSection]:
    """Return a few random anchors per set and tower, each with a positive and its negatives."""

    def label_photos(photo_rows: Ids, label: str) -> list[Thumbnail]:
        photo_ids = dataset.photo_ids[photo_rows[photo_rows >= 0]]
        return [Thumbnail(photo_id, label) for photo_id in photo_ids.tolist()]

    sections = []
    for set_triplets in triplets:
        indices_with_negatives = np.flatnonzero(set_triplets.negative_rows[:, 0] >= 0)
        indices = np.random.default_rng(0).permutation(indices_with_negatives)[:ANCHORS_PER_TOWER]
        for index in indices:
            anchor_row = set_triplets.anchor_rows[index]
            if set_triplets.anchor_tower == "text":
                title = dataset.texts[anchor_row]
                thumbnails = []
            else:
                title = f"A photo from {set_triplets.set_name}"
                thumbnails = [Thumbnail(int(dataset.photo_ids[anchor_row]), "anchor")]
            negative_rows = set_triplets.negative_rows[index, :NEGATIVES_PER_ANCHOR]
            thumbnails += label_photos(set_triplets.positive_rows[index, :1], "positive")
            thumbnails += label_photos(negative_rows, "negative")
            sections.append(ThumbnailSection(title, {"": thumbnails}))
    return sections


def _build_thumbnail_rules(store: Store, sections: Sequence[ThumbnailSection]) -> list[str]:
    """Return one CSS rule per photo, so that a repeated thumbnail is embedded only once."""
    photo_ids: set[int] = set()
    for section in sections:
        for thumbnails in section.rows.values():
            photo_ids.update(thumbnail.photo_id for thumbnail in thumbnails)
    rules = []
    for photo_id in sorted(photo_ids):
        jpeg = load_or_create_thumbnail(store, photo_id)
        if jpeg:
            rules.append(format_thumbnail_rule(photo_id, jpeg))
    return rules


def _build_curves(history: History) -> list[Curve]:
    points_by_title = {
        "loss": list(enumerate(history.losses, 1)),
        "learning rate": list(enumerate(history.learning_rates, 1)),
    }
    for step, metrics in history.metrics:
        for title, value in metrics.items():
            points_by_title.setdefault(title, []).append((step, value))
    return [_build_curve(title, points) for title, points in points_by_title.items() if points]


def _build_curve(title: str, points: Sequence[tuple[int, float]]) -> Curve:
    """Scale (step, value) `points` to the plot, averaged to at most one per unit of width."""
    bins = np.array_split(np.array(points), min(_PLOT_WIDTH, len(points)))
    steps, values = np.array([bin_points.mean(axis=0) for bin_points in bins]).T
    min_value, max_value = values.min(), values.max()
    last_step = max(points[-1][0], 1)
    x_values = _PLOT_WIDTH * steps / last_step
    y_values = _PLOT_HEIGHT * (max_value - values) / ((max_value - min_value) or 1)
    polyline = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(x_values, y_values, strict=True))
    return Curve(title, polyline, min_value, max_value, last_step)
