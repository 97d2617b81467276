"""Lexicographic criteria that select the keeper among photos, and among a photo's files.

A criterion's label is reported as `Group.reason`, and describes the selected file.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from nearshot.duplicates.pair_result import PairResult, Reason
from nearshot.duplicates.protection import edit_markers, file_names
from nearshot.duplicates.protection.companion_finder import CompanionFinder, is_link
from nearshot.duplicates.protection.training_files import find_training_files
from nearshot.duplicates.protection.unique_content import InventoryCache, list_attribute_names
from nearshot.duplicates.types import Kind
from nearshot.media.inventory.comparison import find_unique_content
from nearshot.media.inventory.fields import has_capture_time
from nearshot.media.inventory.model import Inventory
from nearshot.paths import is_within
from nearshot.store.database import Store
from nearshot.store.file_queries import FileRecord
from nearshot.store.photos import PhotoRecord, get_photos_by_id

type _Criterion[Item] = tuple[str, Callable[[Item], Any]]
"""A label, and a key function that is greater for the better keeper."""

type _KeyPair = tuple[str, Any, Any]
"""A label, and the keys of the first and the second item. The greater key wins."""

_SAME_EXPOSURE_KINDS = (Kind.COPY, Kind.EDIT)

_IN_KEEP_DIRECTORY = "in the folder to keep"
_DESCRIPTIVE_NAME = "a descriptive name"
_NOT_NAMED_AS_EDIT = "not named as an edit"
_NO_EDITOR = "not saved by an editor"
_MORE_PIXELS = "more pixels"
_MORE_METADATA = "more metadata"
_OLDER = "older"
_SHORTEST_PATH = "the shortest path"
_ALL_EQUAL = "as good as the rest"


@dataclass(frozen=True)
class KeeperCandidate:
    """A photo, with everything that keeper selection needs to know about it."""

    photo: PhotoRecord
    files: Sequence[FileRecord]
    """The photo's byte-identical files, best first."""
    file_reasons: Sequence[str]
    """The labels of the criteria by which `files[0]` outranks the other files."""
    is_in_keep_directory: bool
    load_inventory: Callable[[], Inventory | None] = field(repr=False, compare=False)


class KeeperDecision(NamedTuple):
    """Which of two items to keep, and the label of the deciding criterion."""

    prefers_first: bool
    reason: str


_PRIMARY_CRITERIA: list[_Criterion[KeeperCandidate]] = [
    (Reason.NOT_DAMAGED, lambda candidate: not candidate.photo.is_damaged),
    (_IN_KEEP_DIRECTORY, lambda candidate: candidate.is_in_keep_directory),
    ("the RAW original", lambda candidate: candidate.photo.format == "RAW"),
    ("more frames", lambda candidate: candidate.photo.frame_count),
]
_PROVENANCE_CRITERIA: list[_Criterion[KeeperCandidate]] = [
    (_NOT_NAMED_AS_EDIT, lambda candidate: not _has_edit_name(candidate)),
    ("as the camera saved it", lambda candidate: _is_camera_original(candidate)),
]
_QUALITY_CRITERIA: list[_Criterion[KeeperCandidate]] = [
    (_MORE_PIXELS, lambda candidate: count_pixels(candidate.photo)),
    ("names its camera", lambda candidate: bool(candidate.photo.camera)),
    (_NO_EDITOR, lambda candidate: not _has_editor_tag(candidate)),
]
_FILE_TIEBREAKERS: list[_Criterion[FileRecord]] = [
    ("not named as a copy", lambda file: not file_names.has_copy_marker(file.path)),
    (_OLDER, lambda file: -file.mtime),
    (_SHORTEST_PATH, lambda file: -len(file.path)),
]


def build_keeper_candidates(
    store: Store,
    files_by_photo: Mapping[int, Sequence[FileRecord]],
    keep_in: str | None,
    inventories: InventoryCache,
) -> list[KeeperCandidate]:
    """Return a candidate for each photo, by ascending photo id, with its files ranked.

    `compare_keepers` reads through `inventories`, which the caller saves afterwards.
    """
    finder = CompanionFinder()
    training_files = find_training_files(store, files_by_photo)

    def is_in_keep_directory(file: FileRecord) -> bool:
        return keep_in is not None and is_within(file.path, keep_in)

    # Keeping a file that is protected anyway makes all the others removable.
    criteria: list[_Criterion[FileRecord]] = [
        (_IN_KEEP_DIRECTORY, is_in_keep_directory),
        ("not a link", lambda file: not is_link(file.path)),
        ("in a photo library", lambda file: finder.is_managed(file.path)),
        ("in a training set", lambda file: file.id in training_files),
        ("has companions", lambda file: len(finder.list_companions(file.path))),
        ("has extended attributes", lambda file: len(list_attribute_names(file.path))),
    ]
    candidates = []
    for photo_id, photo in sorted(get_photos_by_id(store, files_by_photo).items()):
        files, reasons = _rank_files(files_by_photo[photo_id], criteria)
        candidate = KeeperCandidate(
            photo=photo,
            files=files,
            file_reasons=reasons,
            is_in_keep_directory=is_in_keep_directory(files[0]),
            load_inventory=partial(inventories.get_or_read, photo, files[0].path),
        )
        candidates.append(candidate)
    return candidates


def get_keeper_sort_key(candidate: KeeperCandidate) -> list[Any]:
    """Return a key from metadata alone that is greatest for the likeliest keeper."""
    photo = candidate.photo
    return [
        *(key(candidate) for _, key in _PRIMARY_CRITERIA),
        photo.taken_at is not None,
        *(key(candidate) for _, key in (*_PROVENANCE_CRITERIA, *_QUALITY_CRITERIA)),
        _count_annotations(photo),
        photo.metadata_field_count,
        candidate.files[0].size,
        -photo.id,
    ]


def compare_keepers(a: KeeperCandidate, b: KeeperCandidate, result: PairResult) -> KeeperDecision:
    """Decide which photo to keep, given the `result` of the pair `(a, b)`. A tie prefers `a`."""
    return _decide_by_keys(_iter_key_pairs(a, b, result))


def is_tied_with_edit(keeper: KeeperCandidate, other: KeeperCandidate, result: PairResult) -> bool:
    """Return whether `other` is an EDIT of `keeper`, with no evidence that `keeper` came first."""
    if result.kind is not Kind.EDIT:
        return False
    decision = compare_keepers(keeper, other, result)
    if not decision.prefers_first or decision.reason in (_OLDER, _SHORTEST_PATH, _ALL_EQUAL):
        return True
    # Stretching adds pixels.
    return result.reason == Reason.NOT_STRETCHED and decision.reason == _MORE_PIXELS


def count_pixels(photo: PhotoRecord) -> int:
    """Return the width of `photo` times its height."""
    return photo.width * photo.height


def _rank_files(
    files: Sequence[FileRecord], primary_criteria: Sequence[_Criterion[FileRecord]]
) -> tuple[Sequence[FileRecord], Sequence[str]]:
    """Return byte-identical `files`, best first, and the reasons for the choice of the first."""
    if len(files) == 1:
        return files, ()
    name_scores = dict(zip(files, _score_names(files), strict=True))
    criteria: list[_Criterion[FileRecord]] = [
        *primary_criteria,
        (_DESCRIPTIVE_NAME, name_scores.__getitem__),
        *_FILE_TIEBREAKERS,
    ]
    labels = [label for label, _ in criteria]
    keys = {file: [key(file) for _, key in criteria] for file in files}
    ranked_files = sorted(files, key=keys.__getitem__, reverse=True)
    reasons = set()
    for file in ranked_files[1:]:
        key_pairs = zip(labels, keys[ranked_files[0]], keys[file], strict=True)
        reasons.add(_decide_by_keys(key_pairs).reason)
    return ranked_files, sorted(reasons)


def _score_names(files: Sequence[FileRecord]) -> list[int]:
    """Score each name by its descriptive word count. One word only outranks generated names."""
    word_counts = [len(file_names.extract_descriptive_words(file.path)) for file in files]
    if not any(word_counts):
        return word_counts
    scores = []
    for file, word_count in zip(files, word_counts, strict=True):
        scores.append(0 if file_names.is_generated_name(file.path) else max(word_count, 1))
    return scores


def _iter_key_pairs(
    a: KeeperCandidate, b: KeeperCandidate, result: PairResult
) -> Iterator[_KeyPair]:
    """Yield the keys of all criteria by priority. Lazily, since some of them read files."""
    pixel_evidence = result.reason, result.preference, 0
    if result.reason == Reason.NOT_DAMAGED:  # Decoding found it, and the catalog may not have.
        yield pixel_evidence
    yield from _apply_criteria(_PRIMARY_CRITERIA, a, b)

    has_same_size = count_pixels(a.photo) == count_pixels(b.photo)
    if result.kind is Kind.EDIT and has_same_size:
        # Sharpening or added text can pass for more detail, so the name is the better evidence.
        yield _NOT_NAMED_AS_EDIT, not _has_edit_name(a), not _has_edit_name(b)
    if not result.is_heuristic:
        yield pixel_evidence
    if a.photo.taken_at != b.photo.taken_at:
        yield "has its date", _has_capture_date(a, result), _has_capture_date(b, result)
    if result.kind is Kind.COPY and has_same_size:
        # Tagging changes the Software tag and the mtime, which the criteria below would penalize.
        yield "more metadata or payloads", _has_unique_content(a, b), _has_unique_content(b, a)
    yield from _apply_criteria(_PROVENANCE_CRITERIA, a, b)
    if result.kind is Kind.EDIT and has_same_size and a.photo.camera == b.photo.camera:
        yield _NO_EDITOR, not _has_editor_tag(a), not _has_editor_tag(b)
    yield pixel_evidence
    yield from _apply_criteria(_QUALITY_CRITERIA, a, b)
    yield _MORE_METADATA, _count_annotations(a.photo), _count_annotations(b.photo)
    if a.photo.metadata_field_count != b.photo.metadata_field_count:
        yield _MORE_METADATA, *_count_metadata_fields(a, b, result)

    file_a, file_b = a.files[0], b.files[0]
    if result.kind is Kind.EDIT:
        is_a_source = file_names.is_derived_name(file_b.path, file_a.path)
        is_b_source = file_names.is_derived_name(file_a.path, file_b.path)
        yield "the original name", is_a_source, is_b_source
    if result.kind is Kind.COPY:
        score_a, score_b = _score_names([file_a, file_b])
        yield _DESCRIPTIVE_NAME, score_a, score_b
    yield from _apply_criteria(_FILE_TIEBREAKERS, file_a, file_b)


def _apply_criteria[Item](
    criteria: Sequence[_Criterion[Item]], item_a: Item, item_b: Item
) -> Iterator[_KeyPair]:
    for label, key in criteria:
        yield label, key(item_a), key(item_b)


def _decide_by_keys(key_pairs: Iterable[_KeyPair]) -> KeeperDecision:
    for label, key_a, key_b in key_pairs:
        if key_a != key_b:
            return KeeperDecision(key_a > key_b, label)
    return KeeperDecision(True, _ALL_EQUAL)


def _has_unique_content(candidate: KeeperCandidate, other: KeeperCandidate) -> bool:
    inventory, other_inventory = candidate.load_inventory(), other.load_inventory()
    if inventory is None or other_inventory is None:
        return False
    return find_unique_content(inventory, other_inventory) is not None


def _has_capture_date(candidate: KeeperCandidate, result: PairResult) -> bool:
    """Return whether `taken_at` is a capture time, and not the save time that an editor adds."""
    if candidate.photo.taken_at is None:
        return False
    inventory = candidate.load_inventory() if result.kind in _SAME_EXPOSURE_KINDS else None
    return inventory is None or has_capture_time(inventory)


def _count_metadata_fields(
    a: KeeperCandidate, b: KeeperCandidate, result: PairResult
) -> tuple[int, int]:
    """Count both photos' fields. For one exposure, omit the technical ones that saving adds."""
    if result.kind in _SAME_EXPOSURE_KINDS:
        inventory_a, inventory_b = a.load_inventory(), b.load_inventory()
        if inventory_a is not None and inventory_b is not None:
            return len(inventory_a.entries), len(inventory_b.entries)
    return a.photo.metadata_field_count, b.photo.metadata_field_count


def _has_edit_name(candidate: KeeperCandidate) -> bool:
    return all(edit_markers.has_edit_name(file.path) for file in candidate.files)


def _has_editor_tag(candidate: KeeperCandidate) -> bool:
    return edit_markers.is_editor_software(candidate.photo.software)


def _is_camera_original(candidate: KeeperCandidate) -> bool:
    return bool(candidate.photo.camera) and not _has_editor_tag(candidate)


def _count_annotations(photo: PhotoRecord) -> int:
    """Count the photo's rating, location and keywords."""
    present_values = [value for value in (photo.rating, photo.location) if value is not None]
    return len(present_values) + len(photo.keywords)
