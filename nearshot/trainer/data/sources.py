"""Reading of label files, and conversion of label records to a `LabeledSet`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import xxhash

from nearshot.datasets.labels import (
    CaptionedPhoto,
    LabeledPair,
    read_captions,
    read_class_directories,
    read_pairs,
)
from nearshot.encoders.tokenizer import normalize_text
from nearshot.errors import NearshotError
from nearshot.indexer.ingest import ingest_photos
from nearshot.registry.context import LibraryContext
from nearshot.registry.models import Model
from nearshot.store.training_sets import ExampleRecord
from nearshot.trainer.data.dataset import LabeledSet, LabelKind

LabelRows = Sequence[CaptionedPhoto | LabeledPair]

LABEL_READERS: dict[str, Callable[[Path], LabelRows]] = {
    "folders": read_class_directories,
    "captions": read_captions,
    "pairs": read_pairs,
}
"""By source type, which is the name of the option and is also stored with each example set."""

_SAMPLE_DTYPE = np.dtype([("anchor", np.int64), ("photo", np.int64), ("is_positive", np.bool_)])


def read_training_labels(path: Path, source_type: str) -> LabelRows:
    """Read the labels at `path`, without reading any photo.

    Raises:
        NearshotError: The labels are malformed, or they are all the same.
    """
    label_rows = LABEL_READERS[source_type](path)
    _check_has_distinct_labels(path, label_rows)
    return label_rows


def read_validation_labels(path: Path, training_source_type: str | None) -> LabelRows:
    """Read a directory of classes, or a table of either captions or pairs.

    If a table is neither, the error comes from the format that `training_source_type` suggests.
    """
    if path.is_dir():
        return read_training_labels(path, "folders")
    expected_type = "pairs" if training_source_type == "pairs" else "captions"
    fallback_type = "captions" if training_source_type == "pairs" else "pairs"
    try:
        label_rows = LABEL_READERS[expected_type](path)
    except NearshotError as error:
        try:
            label_rows = LABEL_READERS[fallback_type](path)
        except NearshotError:
            raise error from None
    _check_has_distinct_labels(path, label_rows)
    return label_rows


def ingest_labels(
    context: LibraryContext, model: Model, label_rows: LabelRows
) -> tuple[list[ExampleRecord], dict[Path, int]]:
    """Add the labeled photos to the catalog, with embeddings from `model`.

    Returns:
        The distinct labels with photo ids instead of paths, and the photo id of each path.
    """
    paths = list(dict.fromkeys(_iter_paths(label_rows)))
    ids_by_path = dict(zip(paths, ingest_photos(context, model, paths).tolist(), strict=True))
    records = (_convert_to_record(row, ids_by_path) for row in label_rows)
    return list(dict.fromkeys(records)), ids_by_path


def compute_checksum(records: Iterable[ExampleRecord]) -> str:
    """Return the hash by which the catalog recognizes an unchanged set. Its input is a format."""
    digest = xxhash.xxh3_128()
    for record in records:
        values = (record.text, record.other_photo_id, record.photo_id, record.is_positive)
        digest.update(repr(values).encode())
    return digest.hexdigest()


def build_labeled_set(
    name: str, records: Iterable[ExampleRecord], source_type: str, rows_by_text: dict[str, int]
) -> LabeledSet:
    """Return `records` as arrays, in which photos are still catalog ids instead of rows.

    Args:
        name: The name of the set.
        records: Either all text labels or all pairs. They are streamed, since a set can be large.
        source_type: A key of `LABEL_READERS`, or "marks".
        rows_by_text: The run's text rows. New texts are added to it.
    """
    has_pairs = False

    def iter_samples() -> Iterator[tuple[int | None, int, bool]]:
        nonlocal has_pairs
        for record in records:
            if record.text is None:
                has_pairs = True
                anchor = record.other_photo_id
            else:
                anchor = rows_by_text.setdefault(record.text, len(rows_by_text))
            yield anchor, record.photo_id, record.is_positive

    samples = np.fromiter(iter_samples(), _SAMPLE_DTYPE)
    anchors = np.ascontiguousarray(samples["anchor"])
    photo_ids = np.ascontiguousarray(samples["photo"])

    kind: LabelKind
    if has_pairs:
        kind = "pairs"
    elif source_type == "marks":
        kind = "marks"
    else:
        # Captions act as classes if each photo has one, and on average shares it with another.
        has_one_text_per_photo = len(np.unique(photo_ids)) == len(photo_ids)
        has_shared_texts = len(photo_ids) >= 2 * len(np.unique(anchors))
        is_class_set = source_type == "folders" or (has_one_text_per_photo and has_shared_texts)
        kind = "classes" if is_class_set else "captions"
    return LabeledSet(name, kind, anchors, photo_ids, np.ascontiguousarray(samples["is_positive"]))


def _check_has_distinct_labels(path: Path, label_rows: LabelRows) -> None:
    labels = {
        row.is_same if isinstance(row, LabeledPair) else normalize_text(row.text)
        for row in label_rows
    }
    if len(labels) > 1:
        return
    first_row = label_rows[0]
    if isinstance(first_row, CaptionedPhoto):
        raise NearshotError(
            f"Every photo in {path} has the text {first_row.text!r}, so there are no negatives. "
            "Provide at least two classes or captions."
        )
    raise NearshotError(
        f"Every pair in {path} has same={str(first_row.is_same).lower()}. "
        "Provide both same and different pairs."
    )


def _iter_paths(label_rows: LabelRows) -> Iterator[Path]:
    for row in label_rows:
        if isinstance(row, LabeledPair):
            yield row.path_a
            yield row.path_b
        else:
            yield row.path


def _convert_to_record(
    row: CaptionedPhoto | LabeledPair, ids_by_path: dict[Path, int]
) -> ExampleRecord:
    if isinstance(row, LabeledPair):
        return ExampleRecord(
            text=None,
            other_photo_id=ids_by_path[row.path_a],
            photo_id=ids_by_path[row.path_b],
            is_positive=row.is_same,
        )
    return ExampleRecord(
        text=normalize_text(row.text),
        other_photo_id=None,
        photo_id=ids_by_path[row.path],
        is_positive=True,
    )
