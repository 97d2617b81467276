"""The ungrouped photos of one connected component, in the order in which to verify them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np

from nearshot.arrays import Ids, Mask, Vectors, l2_normalize
from nearshot.duplicates.pair_result import is_at_most
from nearshot.duplicates.types import Kind
from nearshot.duplicates.verification import metadata_rules
from nearshot.store.photos import PhotoRecord

BATCH_SIZE = 16
LARGE_COMPONENT_SIZE = 64
PROBE_SIZE = 2
"""The size of a keeper's first batch in a large component, where most pairs may not match."""

type PhotoVectorLoader = Callable[[list[int]], Vectors]
"""Maps `n` photo ids to `(n, dimension)` vectors."""


class CandidatePool:
    """Ranks the remaining photos for a keeper. Photos are addressed by their index in `photos`.

    Args:
        photos: The photos of the component.
        loosest_kind: The loosest kind of duplicate to look for.
        load_embeddings: Returns the model's embeddings.
        load_descriptors: Returns global pixel descriptors. A model cannot tell a frame's copy
            from the next frame of a time-lapse, so these rank copies in a large component.
    """

    def __init__(
        self,
        photos: Sequence[PhotoRecord],
        loosest_kind: Kind,
        load_embeddings: PhotoVectorLoader,
        load_descriptors: PhotoVectorLoader,
    ) -> None:
        self.is_large = len(photos) > LARGE_COMPONENT_SIZE
        self._photos = photos
        self._loosest_kind = loosest_kind
        self._load_embeddings = load_embeddings
        self._load_descriptors = load_descriptors
        self._is_available = np.ones(len(photos), bool)
        self._capture_times = np.array([photo.taken_at for photo in photos], "datetime64[us]")
        writer_keys = [metadata_rules.get_writer_key(photo) for photo in photos]
        writer_ids = {key: index for index, key in enumerate(writer_keys)}
        self._writer_ids = np.array([writer_ids[key] for key in writer_keys])

    def __contains__(self, index: int) -> bool:
        return bool(self._is_available[index])

    def remove(self, indices: Iterable[int]) -> None:
        """Exclude `indices` from all later batches."""
        self._is_available[list(indices)] = False

    def iter_batches(
        self, keeper_index: int, priority_indices: Sequence[int] = ()
    ) -> Iterator[list[int]]:
        """Yield the possible duplicates of a keeper, nearest first.

        The first batch also holds those of `priority_indices` that are possible duplicates.
        """
        keeper = self._photos[keeper_index]
        order = self._rank_candidates(keeper_index)
        has_priority = np.isin(order, priority_indices)
        batch_size = int(has_priority.sum()) + (PROBE_SIZE if self.is_large else BATCH_SIZE)
        batch = []
        for index in np.concatenate([order[has_priority], order[~has_priority]]):
            closest_kind = metadata_rules.get_closest_possible_kind(keeper, self._photos[index])
            if is_at_most(closest_kind, self._loosest_kind):
                batch.append(int(index))
            if len(batch) == batch_size:
                yield batch
                batch, batch_size = [], BATCH_SIZE
        if batch:
            yield batch

    @cached_property
    def _ranking_vectors(self) -> Vectors:
        photo_ids = [photo.id for photo in self._photos]
        if not self.is_large or self._loosest_kind is not Kind.COPY:
            return self._load_embeddings(photo_ids)
        descriptors = self._load_descriptors(photo_ids)
        # The background that all frames share does not indicate which two are closest.
        return l2_normalize(descriptors - np.median(descriptors, axis=0))

    def _rank_candidates(self, keeper_index: int) -> Ids:
        is_candidate = self._is_available & ~self._find_other_exposures(keeper_index)
        is_candidate[keeper_index] = False
        indices = np.flatnonzero(is_candidate)
        if len(self._photos) <= BATCH_SIZE or len(indices) <= PROBE_SIZE:
            return indices
        cosines = (self._ranking_vectors @ self._ranking_vectors[keeper_index])[indices]
        return np.take(indices, np.argsort(-cosines, kind="stable"))

    def _find_other_exposures(self, keeper_index: int) -> Mask:
        """Mask the other frames of the keeper's camera.

        This vectorizes `get_closest_possible_kind`, and must never mask a photo that it admits.
        """
        if self._loosest_kind is Kind.SIMILAR or not self._photos[keeper_index].camera:
            return np.zeros(len(self._photos), bool)
        offsets = abs(self._capture_times - self._capture_times[keeper_index])
        is_other_time = offsets >= np.timedelta64(1, "s")  # False if either is undated.
        zone_unit = np.timedelta64(metadata_rules.TIME_ZONE_UNIT)
        is_zone_shift = offsets % zone_unit == np.timedelta64(0, "s")
        has_same_writer = self._writer_ids == self._writer_ids[keeper_index]
        return np.asarray(is_other_time & ~is_zone_shift & has_same_writer)
