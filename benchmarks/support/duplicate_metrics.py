"""Metrics that compare duplicate groups and removal plans with a variant set's labels."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

from benchmarks.data.copy_sets import DISTRACTOR, ORIGINAL, VariantLabel
from benchmarks.data.edits import COPY_RECIPES
from benchmarks.support.reporting import BenchmarkResults
from nearshot.duplicates.removal.results import Plan

LabelsByFileName = Mapping[str, VariantLabel]

GroupJson = dict[str, Any]
"""One line of `nearshot duplicates --json`: a path to "keep", and a list of "others"."""

SAME_IMAGE_EDITS = {ORIGINAL, *COPY_RECIPES}
# An upscaled copy has more pixels than its keeper, so bulk removal never takes it.
REMOVABLE_EDITS = set(COPY_RECIPES) - {"upscaled"}


def compute_pair_precision(labels: LabelsByFileName, groups: Iterable[Sequence[str]]) -> float:
    """Return the fraction of within-group pairs of paths that have the same source photo."""
    pair_count = correct_count = 0
    for paths in groups:
        sources = [labels[Path(path).name].source for path in paths]
        for source_a, source_b in combinations(sources, 2):
            pair_count += 1
            if source_a == source_b:
                correct_count += 1
    return correct_count / max(pair_count, 1)


def compute_recall_by_edit(
    labels: LabelsByFileName, groups: Iterable[Sequence[str]]
) -> dict[str, float]:
    """Return, for each edit, the fraction of its variants that share a group with the original."""
    group_index_by_name = {
        Path(path).name: group_index for group_index, paths in enumerate(groups) for path in paths
    }
    group_index_by_source = {
        label.source: group_index_by_name.get(file_name)
        for file_name, label in labels.items()
        if label.edit == ORIGINAL
    }
    variant_counts, recalled_counts = Counter[str](), Counter[str]()
    for file_name, label in labels.items():
        if label.edit in (ORIGINAL, DISTRACTOR):
            continue
        variant_counts[label.edit] += 1
        group_index = group_index_by_name.get(file_name)
        if group_index is not None and group_index == group_index_by_source[label.source]:
            recalled_counts[label.edit] += 1
    return {edit: recalled_counts[edit] / variant_counts[edit] for edit in sorted(variant_counts)}


def list_copies(groups: Iterable[GroupJson]) -> list[tuple[str, str]]:
    """Return the file names of each member of kind "copy", and of the file that it is a copy of."""
    return [
        (Path(member["path"]).name, Path(member["of"]).name)
        for group in groups
        for member in group["others"]
        if member["kind"] == "copy"
    ]


def evaluate_copy_labels(labels: LabelsByFileName, groups: Sequence[GroupJson]) -> BenchmarkResults:
    """Return the recall and the errors of the kind "copy", and which edits became keepers."""
    file_counts = Counter(label.edit for label in labels.values())
    copy_counts = Counter[str]()
    visible_edit_count = different_source_count = 0
    for copy_name, reference_name in list_copies(groups):
        copy_label, reference_label = labels[copy_name], labels[reference_name]
        copy_counts[copy_label.edit] += 1
        if not {copy_label.edit, reference_label.edit} <= SAME_IMAGE_EDITS:
            visible_edit_count += 1
        if copy_label.source != reference_label.source:
            different_source_count += 1
    keeper_counts = Counter(labels[Path(group["keep"]).name].edit for group in groups)
    return {
        "fraction classified as copy": {
            edit: copy_counts[edit] / file_counts[edit]
            for edit in sorted(SAME_IMAGE_EDITS & set(file_counts))
        },
        "visible edits classified as copy": visible_edit_count,
        "distinct shots classified as copy": different_source_count,
        "keepers": dict(keeper_counts.most_common()),
    }


def evaluate_removal_plan(labels: LabelsByFileName, plan: Plan) -> BenchmarkResults:
    """Return what `plan` would remove, and its reasons for skipping removable copies."""
    file_counts = Counter(label.edit for label in labels.values())
    removed_counts = Counter(labels[removal.file.path.name].edit for removal in plan.removals)
    removable_edits = sorted(REMOVABLE_EDITS & set(file_counts))
    removed_fractions = {edit: removed_counts[edit] / file_counts[edit] for edit in removable_edits}
    if removable_edits:
        removed_total = sum(removed_counts[edit] for edit in removable_edits)
        removable_total = sum(file_counts[edit] for edit in removable_edits)
        removed_fractions["all"] = removed_total / removable_total
    skip_reasons = Counter(
        skipped.reason
        for skipped in plan.held
        if labels[skipped.file.path.name].edit in REMOVABLE_EDITS
    )
    return {
        "fraction of plain copies removed": removed_fractions,
        "plain copies protected": dict(skip_reasons.most_common()),
        "originals removed": removed_counts[ORIGINAL],
        "edits removed": sum(
            count for edit, count in removed_counts.items() if edit not in SAME_IMAGE_EDITS
        ),
    }
