"""Leak-free assignment of photos to validation folds.

A photo's fold follows from a hash of its bytes, so it is the same in every run and library, and an
earlier model has not trained on the fold that it is validated on. Copies and burst frames form a
duplicate group, which is assigned to a fold as a whole.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

import numpy as np
from numpy.typing import NDArray

from nearshot.arrays import Ids, iter_batches
from nearshot.concurrency import CPU_COUNT, map_in_threads
from nearshot.duplicates.matching.matcher import FeatureMatcher, PixelsUnavailableError
from nearshot.registry.context import LibraryContext
from nearshot.registry.models import Model
from nearshot.store.database import Store
from nearshot.store.photos import PhotoRecord, get_photos_by_id
from nearshot.trainer.data.dataset import LabeledSet, concatenate_rows, label_connected_components
from nearshot.trainer.data.embeddings import EmbeddingLoader
from nearshot.vector_index.knn import search_knn_batches

FOLD_COUNT = 5

TARGET_VALIDATION_GROUPS = 150
"""If one fold has fewer duplicate groups than this, more folds are held out in turn."""

MAX_VALIDATION_CANDIDATES = 4096
"""The number of photos per set that may be held out, which bounds the validation time."""

MAX_DUPLICATE_NEIGHBORS = 8
MAX_BURST_INTERVAL = timedelta(seconds=2)

ContentHashes = NDArray[np.uint64]


@dataclass(frozen=True, eq=False)
class Split:
    """The validation fold of each photo row.

    Attributes:
        duplicate_group_ids: For each photo row, an id that its copies and burst frames share.
        folds: For each photo row, its fold, or -1 if it is never held out.
    """

    duplicate_group_ids: Ids
    folds: Ids

    def get_validation_fold(self, labeled_set: LabeledSet, fold: int) -> LabeledSet:
        """Return the samples whose photo is in `fold`. A pair needs only one held-out photo."""
        return labeled_set.select_samples(self.folds[labeled_set.photo_rows] == fold)

    def count_required_folds(self, labeled_set: LabeledSet) -> int:
        """Return how many folds hold `TARGET_VALIDATION_GROUPS`, from 1 to `FOLD_COUNT`."""
        photo_rows = labeled_set.photo_rows
        _, first_indices = np.unique(self.duplicate_group_ids[photo_rows], return_index=True)
        group_folds = self.folds[photo_rows[first_indices]]
        groups_per_fold = np.bincount(group_folds[group_folds >= 0], minlength=FOLD_COUNT)
        last_fold = int(groups_per_fold.cumsum().searchsorted(TARGET_VALIDATION_GROUPS))
        return min(FOLD_COUNT, last_fold + 1)


def create_split(
    context: LibraryContext, model: Model, photo_ids: Ids, labeled_sets: list[LabeledSet]
) -> Split:
    """Group the duplicates among a run's photos, and assign each group to a fold.

    Args:
        context: The library.
        model: Proposes duplicates by k-NN search. The catalog has its embedding of every photo.
        photo_ids: The sorted catalog id of each photo row.
        labeled_sets: The sets whose photos may be held out.
    """
    hashes = _load_content_hashes(context.store, photo_ids)
    # Only these rows are searched for duplicates, which bounds the time.
    candidates_by_set = [_select_candidates(hashes, labeled_set) for labeled_set in labeled_sets]
    candidate_rows = np.unique(concatenate_rows(candidates_by_set))

    duplicate_pairs = _find_duplicate_pairs(context, model, photo_ids, candidate_rows)
    rows_a, rows_b = photo_ids.searchsorted(np.reshape(duplicate_pairs, (-1, 2))).T
    group_ids = label_connected_components(len(photo_ids), rows_a, rows_b)

    # A group that contains a candidate goes to the fold of its lowest hash.
    min_hash_by_group = np.full(len(hashes), np.iinfo(np.uint64).max)
    np.minimum.at(min_hash_by_group, group_ids, hashes)
    folds = (min_hash_by_group[group_ids] % FOLD_COUNT).astype(np.int64)
    is_in_candidate_group = np.isin(group_ids, group_ids[candidate_rows])
    return Split(group_ids, np.where(is_in_candidate_group, folds, -1))


def _load_content_hashes(store: Store, photo_ids: Ids) -> ContentHashes:
    """Return the first 8 bytes of each photo's digest."""
    digest_prefixes = bytearray()
    for batch_ids in iter_batches(photo_ids):
        photos_by_id = get_photos_by_id(store, batch_ids)
        for photo_id in batch_ids.tolist():
            digest_prefixes += photos_by_id[photo_id].digest[:8]
    return np.frombuffer(digest_prefixes, "<u8")


def _select_candidates(hashes: ContentHashes, labeled_set: LabeledSet) -> Ids:
    """Return the photo rows that may be held out: those with the lowest hashes."""
    photo_rows = labeled_set.unique_photo_rows
    return photo_rows[hashes[photo_rows].argsort()[:MAX_VALIDATION_CANDIDATES]]


def _find_duplicate_pairs(
    context: LibraryContext, model: Model, photo_ids: Ids, query_rows: Ids
) -> list[tuple[int, int]]:
    """Return pairs of photo ids: each of `query_rows` with its copies and burst frames."""
    loader = EmbeddingLoader(context, model, photo_ids)
    all_rows = np.arange(len(photo_ids))
    batches = ((rows, loader.load_photos(rows)) for rows in iter_batches(all_rows))
    _, neighbor_rows = search_knn_batches(
        loader.load_photos(query_rows),
        batches,
        MAX_DUPLICATE_NEIGHBORS + 1,  # A query also finds itself.
        context.registry.device,
    )
    involved_rows = np.union1d(query_rows, neighbor_rows[neighbor_rows >= 0])
    photos_by_id = get_photos_by_id(context.store, photo_ids[involved_rows])
    neighborhoods = []
    for query_row, rows in zip(query_rows, neighbor_rows, strict=True):
        other_rows = rows[(rows >= 0) & (rows != query_row)]
        neighborhoods.append((int(photo_ids[query_row]), photo_ids[other_rows].tolist()))

    duplicate_pairs = []
    with (
        FeatureMatcher(context.store, max_keypoints=0) as matcher,
        context.progress("Finding duplicates", len(neighborhoods), "photos") as advance,
    ):
        verify_neighbors = partial(_verify_neighbors, matcher, photos_by_id)
        for pairs in map_in_threads(verify_neighbors, neighborhoods, CPU_COUNT, 4 * CPU_COUNT):
            duplicate_pairs += pairs
            advance(1)
    return duplicate_pairs


def _verify_neighbors(
    matcher: FeatureMatcher,
    photos_by_id: Mapping[int, PhotoRecord],
    neighborhood: tuple[int, list[int]],
) -> list[tuple[int, int]]:
    """Pair a photo with each of its nearest neighbors, up to the first that is no duplicate."""
    photo_id, neighbor_ids = neighborhood
    pairs = []
    with suppress(PixelsUnavailableError):
        for neighbor_id in neighbor_ids:
            is_burst = _is_same_burst(photos_by_id[photo_id], photos_by_id[neighbor_id])
            if not is_burst and matcher.match_photos(photo_id, neighbor_id).kind is None:
                break
            pairs.append((photo_id, neighbor_id))
    return pairs


def _is_same_burst(photo_a: PhotoRecord, photo_b: PhotoRecord) -> bool:
    if photo_a.taken_at is None or photo_b.taken_at is None or photo_a.camera is None:
        return False
    interval = abs(photo_a.taken_at - photo_b.taken_at)
    return photo_a.camera == photo_b.camera and interval <= MAX_BURST_INTERVAL
