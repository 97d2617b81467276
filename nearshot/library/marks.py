"""The user's labels: relevance marks on (text, photo), and duplicate marks on photo pairs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from nearshot.datasets.labels import expand_directories
from nearshot.errors import UsageError, summarize_items
from nearshot.indexer.ingest import PhotoSource, ingest_photos
from nearshot.photo_files import get_known_paths
from nearshot.registry.context import LibraryContext
from nearshot.retrieval.query_images import find_photo_id
from nearshot.retrieval.texts import validate_query_text
from nearshot.store import marks
from nearshot.store.database import Store


@dataclass(frozen=True)
class Mark:
    """A relevance label for one photo and one query text."""

    text: str
    """The normalized query text."""
    id: int
    """The photo id."""
    path: Path
    """The photo's current or last known path."""
    right: bool
    """Whether the photo matches the text."""


@dataclass(frozen=True)
class PairMark:
    """A duplicate label for two photos, given by their current or last known paths."""

    a: Path
    b: Path
    same: bool


def add_marks(
    context: LibraryContext,
    text: str,
    right_photos: Sequence[PhotoSource],
    wrong_photos: Sequence[PhotoSource],
) -> int:
    """Store relevance marks for `text`, and return the number of distinct photos marked.

    A directory stands for the photos below it. A photo that is not in the catalog is embedded and
    stored, without becoming searchable.

    Raises:
        UsageError: Both lists are empty, or a photo is in both.
    """
    text = validate_query_text(text)
    right_photos = expand_directories(right_photos)
    wrong_photos = expand_directories(wrong_photos)
    if not right_photos and not wrong_photos:
        raise UsageError("No photos to mark. Pass at least one with --right or --wrong.")

    model = context.registry.get_text_model()
    photo_ids = ingest_photos(context, model, [*right_photos, *wrong_photos]).tolist()
    right_ids = photo_ids[: len(right_photos)]
    wrong_ids = set(photo_ids[len(right_photos) :])
    conflicting_photos = [
        str(photo)
        for photo, photo_id in zip(right_photos, right_ids, strict=True)
        if photo_id in wrong_ids
    ]
    if conflicting_photos:
        raise UsageError(
            f"A photo is marked both right and wrong: {summarize_items(conflicting_photos)}. "
            "Remove it, or its identical copy, from --right or --wrong."
        )

    is_right_by_photo = {photo_id: photo_id not in wrong_ids for photo_id in photo_ids}
    marks.save_text_marks(context.store, text, is_right_by_photo)
    return len(is_right_by_photo)


def remove_marks(store: Store, text: str, photos: Sequence[PhotoSource] | None) -> int:
    """Delete the marks for `text` on `photos` (None for all), and return how many there were."""
    photo_ids = None
    if photos is not None:
        photo_ids = []
        for photo in expand_directories(photos):
            photo_id = find_photo_id(store, photo)
            if photo_id is not None:
                photo_ids.append(photo_id)
    return marks.delete_text_marks(store, validate_query_text(text), photo_ids)


def list_marks(store: Store, text: str | None) -> list[Mark]:
    """Return the relevance marks for `text`, or for every text if it is None."""
    records = marks.list_text_marks(store, None if text is None else validate_query_text(text))
    paths_by_photo = _get_paths_by_photo(store, {record.photo_id for record in records})
    return [
        Mark(
            text=record.text,
            id=record.photo_id,
            path=paths_by_photo[record.photo_id],
            right=record.is_right,
        )
        for record in records
    ]


def add_pair_mark(
    context: LibraryContext, photo_a: PhotoSource, photo_b: PhotoSource, is_same: bool
) -> None:
    """Store whether two photos are duplicates. Raises `UsageError` if their bytes are identical."""
    model = context.registry.get_photo_model()
    photo_id_a, photo_id_b = ingest_photos(context, model, [photo_a, photo_b]).tolist()
    if photo_id_a == photo_id_b:
        raise UsageError(
            f"{photo_a} and {photo_b} have the same bytes, so they are one photo. "
            "Pass two different photos."
        )
    marks.save_pair_mark(context.store, photo_id_a, photo_id_b, is_same)


def remove_pair_mark(store: Store, photo_a: PhotoSource, photo_b: PhotoSource) -> int:
    """Delete the mark on a pair, in either order, and return how many there were (0 or 1)."""
    photo_id_a = find_photo_id(store, photo_a)
    photo_id_b = find_photo_id(store, photo_b)
    if photo_id_a is None or photo_id_b is None:
        return 0
    return marks.delete_pair_mark(store, photo_id_a, photo_id_b)


def list_pair_marks(store: Store) -> list[PairMark]:
    """Return the duplicate marks on all pairs."""
    records = marks.list_pair_marks(store)
    photo_ids: set[int] = set()
    for record in records:
        photo_ids.update((record.photo_id_a, record.photo_id_b))
    paths_by_photo = _get_paths_by_photo(store, photo_ids)
    return [
        PairMark(
            a=paths_by_photo[record.photo_id_a],
            b=paths_by_photo[record.photo_id_b],
            same=record.is_same,
        )
        for record in records
    ]


def _get_paths_by_photo(store: Store, photo_ids: Iterable[int]) -> dict[int, Path]:
    """Map each photo id to the photo's current or last known path."""
    known_paths = get_known_paths(store, photo_ids)
    return {photo_id: Path(paths[0]) for photo_id, paths in known_paths.items()}
