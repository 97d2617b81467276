"""Conversion of ranked photo ids to hits, each with a photo's identical files and RAW pairs."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from nearshot.media.formats import RAW_SUFFIXES
from nearshot.store import file_queries, photos
from nearshot.store.database import Store
from nearshot.store.file_queries import FileFilter, FileRecord


@dataclass(frozen=True)
class Hit:
    """One search result."""

    id: int
    """The photo id, which does not change when the photo's files move."""
    path: Path
    also: list[Path]
    """Identical files, and RAW files with the same stem."""
    score: float
    """The cosine similarity to the query vector."""
    match: bool | None
    """False for a weak hit, and None if the model or query has no calibrated match threshold."""
    taken: datetime
    """The capture time, else the file's modification time."""
    offline: bool
    width: int
    height: int
    mark: bool | None = None
    """True if the user marked this photo right for the query."""


class ResultGroup(NamedTuple):
    """The files that share one rank."""

    photo_id: int
    """The best-ranked photo of the group. It may be the RAW one, and not that of `files[0]`."""
    files: list[FileRecord]
    """The first file becomes `Hit.path`, and the others `Hit.also`."""


class ScoredGroup(NamedTuple):
    """A result group, with the values of its `Hit.score`, `Hit.match` and `Hit.mark`."""

    group: ResultGroup
    score: float
    is_match: bool | None = None
    mark: bool | None = None


def group_results(
    store: Store, ranked_photo_ids: Sequence[int], file_filter: FileFilter
) -> list[ResultGroup]:
    """Group the files of `ranked_photo_ids` that pass `file_filter`, in rank order.

    A photo with no such file is omitted, as is one that is already part of an earlier group.
    """
    files_by_photo = file_queries.get_files_by_photo(store, ranked_photo_ids, file_filter)
    files_by_raw_pair = _load_raw_pair_files(store, files_by_photo, file_filter)
    groups = []
    grouped_photo_ids: set[int] = set()
    for photo_id in ranked_photo_ids:
        if photo_id not in files_by_photo or photo_id in grouped_photo_ids:
            continue
        files = _add_raw_companions(files_by_photo[photo_id], files_by_raw_pair)
        if files[0].photo_id not in grouped_photo_ids:
            groups.append(ResultGroup(photo_id, files))
        grouped_photo_ids.update(file.photo_id for file in files)
    return groups


def build_hits(store: Store, scored_groups: Sequence[ScoredGroup]) -> list[Hit]:
    """Return a hit for each of `scored_groups`, with its image size from the catalog."""
    photo_ids = [scored.group.files[0].photo_id for scored in scored_groups]
    sizes_by_photo = photos.get_image_sizes(store, photo_ids)
    hits = []
    for scored in scored_groups:
        main_file, *other_files = scored.group.files
        if main_file.photo_id not in sizes_by_photo:  # A concurrent `forget` deleted it.
            continue
        width, height = sizes_by_photo[main_file.photo_id]
        hit = Hit(
            id=main_file.photo_id,
            path=Path(main_file.path),
            also=[Path(file.path) for file in other_files],
            score=scored.score,
            match=scored.is_match,
            taken=main_file.taken_at,
            offline=main_file.is_offline,
            width=width,
            height=height,
            mark=scored.mark,
        )
        hits.append(hit)
    return hits


def sort_hits_by_date(hits: Iterable[Hit]) -> list[Hit]:
    """Return `hits` newest first. Hits with equal times keep their order."""
    return sorted(hits, key=lambda hit: hit.taken, reverse=True)


def _load_raw_pair_files(
    store: Store, files_by_photo: Mapping[int, list[FileRecord]], file_filter: FileFilter
) -> dict[int | None, list[FileRecord]]:
    """Map each RAW pair key in `files_by_photo` to all passing files of that pair's photos."""
    raw_pair_keys: set[int] = set()
    for files in files_by_photo.values():
        raw_pair_keys.update(file.raw_pair_key for file in files if file.raw_pair_key)
    if not raw_pair_keys:
        return {}
    paired_files = file_queries.list_raw_pair_files(store, raw_pair_keys)
    unloaded_photo_ids = {file.photo_id for file in paired_files} - files_by_photo.keys()
    all_files_by_photo = {
        **files_by_photo,
        **file_queries.get_files_by_photo(store, unloaded_photo_ids, file_filter),
    }
    files_by_raw_pair: dict[int | None, list[FileRecord]] = defaultdict(list)
    for file in paired_files:
        files_by_raw_pair[file.raw_pair_key] += all_files_by_photo.get(file.photo_id, [])
    return files_by_raw_pair


def _add_raw_companions(
    files: list[FileRecord], files_by_raw_pair: Mapping[int | None, list[FileRecord]]
) -> list[FileRecord]:
    """Add the other half of each RAW pair. Non-RAW files go first: any viewer can open them."""
    companions = []
    for file in files:
        pair_files = files_by_raw_pair.get(file.raw_pair_key, [])
        companions += [other for other in pair_files if _is_raw(other) != _is_raw(file)]
    if not companions:
        return files
    files_by_id = {file.id: file for file in [*files, *companions]}
    return sorted(files_by_id.values(), key=lambda file: (file.is_offline, _is_raw(file)))


def _is_raw(file: FileRecord) -> bool:
    return os.path.splitext(file.path)[1].lower() in RAW_SUFFIXES
