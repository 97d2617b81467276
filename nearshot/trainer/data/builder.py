"""Assembly of a run's data from the new label file, the stored example sets and the marks."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nearshot.arrays import Ids
from nearshot.errors import NearshotError, UsageError
from nearshot.indexer.ingest import find_unavailable_photos, ingest_photos
from nearshot.progress import logger
from nearshot.registry.context import LibraryContext
from nearshot.registry.models import Model, ModelRegistry
from nearshot.store import training_sets
from nearshot.store.database import Store
from nearshot.store.file_queries import get_photo_ids
from nearshot.store.marks import list_pair_marks, list_text_marks
from nearshot.store.training_sets import ExampleRecord, ExampleSet
from nearshot.trainer.config import TrainingOptions
from nearshot.trainer.data.dataset import LabeledSet, TrainingDataset, concatenate_photo_rows
from nearshot.trainer.data.sources import (
    LABEL_READERS,
    LabelRows,
    build_labeled_set,
    compute_checksum,
    ingest_labels,
    read_training_labels,
    read_validation_labels,
)
from nearshot.trainer.data.splits import Split, create_split

MAX_BACKGROUND_PHOTOS = 4096
"""The size of the random sample that represents the rest of the library."""


@dataclass(frozen=True, eq=False)
class TrainingData:
    """Everything that a run trains and validates on.

    Attributes:
        base_model: The active encoder without its head. The catalog has its embedding of every
            photo in `dataset`.
        dataset: The training sets, including their held-out folds.
        split: The validation fold of each photo row.
        validation_set: The samples from `--validate`, which use the rows of `dataset`.
        new_set_names: The sets on which the model must improve. On the others it must not regress.
        stored_set_ids: The catalog ids of the example sets in `dataset`.
        label_paths: By photo id, the first path in the new label file. Empty without `--mined`.
    """

    base_model: Model
    dataset: TrainingDataset
    split: Split
    validation_set: LabeledSet | None
    new_set_names: list[str]
    stored_set_ids: list[int]
    label_paths: dict[int, Path]


@dataclass(frozen=True)
class _StoredSet:
    id: int
    name: str
    source_type: str


def prepare_training_data(context: LibraryContext, options: TrainingOptions) -> TrainingData:
    """Store the set that `options` name, combine it with earlier sets and marks, and split it.

    This ingests and embeds every labeled photo that the catalog lacks.

    Raises:
        UsageError: There are no labels, and `options.unlabelled` is not set.
        NearshotError: The labels are malformed, or none of their photos is readable.
    """
    store = context.store
    source_type = next((name for name in options.source_paths if name in LABEL_READERS), None)

    # Read both label files first, so that a mistake in either is reported before any embedding.
    new_set_name = None
    new_labels: LabelRows = []
    if source_type:
        new_labels = read_training_labels(options.source_paths[source_type], source_type)
        new_set_name = training_sets.get_set_name(options.source_paths[source_type])
    validation_labels: LabelRows = []
    if options.validate:
        validation_labels = read_validation_labels(options.validate, source_type)

    earlier_sets = [] if options.unlabelled else _list_earlier_sets(store, new_set_name)
    text_marks, pair_marks = ([], []) if options.unlabelled else _load_marks(store)
    if not (options.source_paths or earlier_sets or text_marks or pair_marks):
        raise UsageError(
            "There is no training data. Mark some results with `nearshot mark`, "
            "or pass --folders, --captions or --pairs."
        )
    source_types = {source_type, *(example_set.source for example_set in earlier_sets)}
    has_texts = bool(text_marks or source_types & {"folders", "captions"})
    base_model = select_base_model(context.registry, has_texts=has_texts)

    stored_sets = [
        _StoredSet(example_set.id, example_set.name, example_set.source)
        for example_set in earlier_sets
    ]
    label_paths: dict[int, Path] = {}
    if source_type and new_set_name:
        new_set, label_paths = _store_new_set(
            context, base_model, new_set_name, source_type, new_labels, options
        )
        stored_sets.append(new_set)
    del new_labels  # Free the paths of a large set before its arrays are built.

    rows_by_text: dict[str, int] = {}
    file_sets = [_load_stored_set(store, stored_set, rows_by_text) for stored_set in stored_sets]
    mark_sets = [
        build_labeled_set(name, records, "marks", rows_by_text)
        for name, records in (("marks", text_marks), ("pair marks", pair_marks))
        if records
    ]
    labeled_sets = _combine_sets(context, file_sets, mark_sets, options)
    if new_set_name:
        new_set_names = [new_set_name]
    else:
        new_set_names = [labeled_set.name for labeled_set in mark_sets or labeled_sets]

    validation_set = None
    if options.validate:
        records, _ = ingest_labels(context, base_model, validation_labels)
        validation_type = "folders" if options.validate.is_dir() else "captions"
        validation_name = str(options.validate)
        validation_set = build_labeled_set(validation_name, records, validation_type, rows_by_text)
    if earlier_sets:
        earlier_names = ", ".join(example_set.name for example_set in earlier_sets)
        logger.info(f"Also training on the sets of earlier runs: {earlier_names}.")

    dataset, split, validation_set = _build_dataset(
        context, base_model, labeled_sets, validation_set, list(rows_by_text)
    )
    stored_set_ids = [stored_set.id for stored_set in stored_sets]
    return TrainingData(
        base_model, dataset, split, validation_set, new_set_names, stored_set_ids, label_paths
    )


def select_base_model(registry: ModelRegistry, *, has_texts: bool) -> Model:
    """Return the encoder that training starts from: the active text or photo model's, headless."""
    active_model = registry.get_text_model() if has_texts else registry.get_photo_model()
    return registry.get_base_model(active_model)


def check_towers_have_data(options: TrainingOptions, dataset: TrainingDataset) -> None:
    """Raise `UsageError` if only the text tower is to be trained, and `dataset` has no texts."""
    if options.towers == "text" and not dataset.has_text_anchors:
        raise UsageError(
            "--towers text needs texts, and the training data has none. Omit --towers."
        )


def describe_training(options: TrainingOptions, dataset: TrainingDataset) -> str:
    """Return the note that `models list` shows for the new model, such as "head on birds"."""
    names = [str(options.unlabelled)] if options.unlabelled else dataset.set_names
    note = f"{options.method} on {', '.join(os.path.basename(name) for name in names)}"
    return note.encode(errors="replace").decode()  # A path need not be valid Unicode.


def _list_earlier_sets(store: Store, new_set_name: str | None) -> list[ExampleSet]:
    """Return the sets that an active model was trained on, except the one that is replaced."""
    return [
        example_set
        for example_set in training_sets.list_example_sets(store)
        if example_set.in_use and example_set.name != new_set_name
    ]


def _load_marks(store: Store) -> tuple[list[ExampleRecord], list[ExampleRecord]]:
    """Return the text marks, and the pairs that are marked as the same."""
    text_marks = [
        ExampleRecord(
            text=mark.text, other_photo_id=None, photo_id=mark.photo_id, is_positive=mark.is_right
        )
        for mark in list_text_marks(store)
    ]
    pair_marks = [
        ExampleRecord(
            text=None, other_photo_id=mark.photo_id_a, photo_id=mark.photo_id_b, is_positive=True
        )
        for mark in list_pair_marks(store)
        if mark.is_same
    ]
    return text_marks, pair_marks


def _store_new_set(
    context: LibraryContext,
    base_model: Model,
    name: str,
    source_type: str,
    label_rows: LabelRows,
    options: TrainingOptions,
) -> tuple[_StoredSet, dict[int, Path]]:
    """Ingest and store the labels. Return the set, and `TrainingData.label_paths`."""
    records, ids_by_path = ingest_labels(context, base_model, label_rows)
    label_paths: dict[int, Path] = {}
    if options.mined:
        for path, photo_id in ids_by_path.items():
            label_paths.setdefault(photo_id, path)
    checksum = compute_checksum(records)
    set_id = training_sets.add_example_set(context.store, name, source_type, checksum, records)
    return _StoredSet(set_id, name, source_type), label_paths


def _load_stored_set(
    store: Store, stored_set: _StoredSet, rows_by_text: dict[str, int]
) -> LabeledSet:
    records = training_sets.iter_examples(store, stored_set.id)
    return build_labeled_set(stored_set.name, records, stored_set.source_type, rows_by_text)


def _combine_sets(
    context: LibraryContext,
    file_sets: list[LabeledSet],
    mark_sets: list[LabeledSet],
    options: TrainingOptions,
) -> list[LabeledSet]:
    """Return the sets with the newest last, without their unavailable or contradicted samples."""
    ordered_sets = [*mark_sets, *file_sets] if options.source_paths else [*file_sets, *mark_sets]
    text_marks = next((mark_set for mark_set in mark_sets if mark_set.has_text_anchors), None)
    usable_sets = []
    for labeled_set in ordered_sets:
        # Fine-tuning skips a marked photo that has no file, but refuses a stored set that lacks
        # files, in `finetune.launcher`.
        requires_files = options.method != "head" and labeled_set in mark_sets
        usable_set = _drop_unavailable_photos(context, labeled_set, requires_files=requires_files)
        if text_marks is not None and usable_set.kind in ("classes", "captions"):
            usable_set = _drop_samples_marked_wrong(usable_set, text_marks)
        if len(usable_set):
            usable_sets.append(usable_set)
    if not usable_sets and not options.unlabelled:
        raise NearshotError("None of the labeled photos can be read. Restore their files.")
    return usable_sets


def _drop_unavailable_photos(
    context: LibraryContext, labeled_set: LabeledSet, *, requires_files: bool
) -> LabeledSet:
    """Drop photos without a file, unless the active models' stored embeddings of them suffice."""
    store, registry = context.store, context.registry
    photo_ids = labeled_set.unique_photo_rows
    if requires_files:
        unavailable_ids = find_unavailable_photos(store, None, photo_ids)
    else:
        unavailable_ids = np.union1d(
            find_unavailable_photos(store, registry.get_text_model(), photo_ids),
            find_unavailable_photos(store, registry.get_photo_model(), photo_ids),
        )
    if len(unavailable_ids):
        logger.warning(
            f"Skipped {len(unavailable_ids):,} photo(s) of {labeled_set.name}: "
            "their files are missing."
        )
    is_unavailable = np.isin(labeled_set.photo_rows, unavailable_ids)
    if not labeled_set.has_text_anchors:
        is_unavailable |= np.isin(labeled_set.anchor_rows, unavailable_ids)
    return labeled_set.select_samples(~is_unavailable)


def _drop_samples_marked_wrong(labeled_set: LabeledSet, text_marks: LabeledSet) -> LabeledSet:
    """Drop the (text, photo) samples that the user marked wrong. A mark overrides a label file."""
    wrong_keys = (text_marks.anchor_rows << 32 | text_marks.photo_rows)[~text_marks.is_positive]
    sample_keys = labeled_set.anchor_rows << 32 | labeled_set.photo_rows
    return labeled_set.select_samples(~np.isin(sample_keys, wrong_keys))


def _build_dataset(
    context: LibraryContext,
    base_model: Model,
    labeled_sets: list[LabeledSet],
    validation_set: LabeledSet | None,
    texts: list[str],
) -> tuple[TrainingDataset, Split, LabeledSet | None]:
    """Add background photos, convert the sets' photo ids to rows, embed the photos and split."""
    all_sets = labeled_sets if validation_set is None else [*labeled_sets, validation_set]
    labeled_ids = np.unique(concatenate_photo_rows(all_sets))
    photo_ids = np.union1d(labeled_ids, _sample_background_ids(context.store))
    background_rows = np.flatnonzero(~np.isin(photo_ids, labeled_ids))
    ingest_photos(context, base_model, photo_ids.tolist())

    labeled_sets = [_convert_ids_to_rows(labeled_set, photo_ids) for labeled_set in labeled_sets]
    sets_to_split = list(labeled_sets)
    if validation_set is not None:
        validation_set = _convert_ids_to_rows(validation_set, photo_ids)
        sets_to_split.append(validation_set)
    split = create_split(context, base_model, photo_ids, sets_to_split)
    dataset = TrainingDataset(
        photo_ids, texts, labeled_sets, split.duplicate_group_ids, background_rows
    )
    return dataset, split, validation_set


def _sample_background_ids(store: Store) -> Ids:
    library_ids = get_photo_ids(store)
    sample_size = min(MAX_BACKGROUND_PHOTOS, len(library_ids))
    return np.random.default_rng(0).choice(library_ids, sample_size, replace=False)


def _convert_ids_to_rows(labeled_set: LabeledSet, photo_ids: Ids) -> LabeledSet:
    """Replace each catalog id in `labeled_set` with its index in the sorted `photo_ids`."""
    anchor_rows = labeled_set.anchor_rows
    if not labeled_set.has_text_anchors:
        anchor_rows = photo_ids.searchsorted(anchor_rows)
    photo_rows = photo_ids.searchsorted(labeled_set.photo_rows)
    return replace(labeled_set, anchor_rows=anchor_rows, photo_rows=photo_rows)
