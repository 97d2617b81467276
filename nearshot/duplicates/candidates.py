"""Candidate generation: link each new photo to the nearest neighbors whose thumbnails match it."""

import heapq
import math
import threading
from collections.abc import Iterable
from concurrent.futures import Executor
from contextlib import suppress
from functools import cache

import numpy as np

from nearshot.arrays import Ids
from nearshot.duplicates.components import DisjointSets
from nearshot.duplicates.matching.matcher import FeatureMatcher, PixelsUnavailableError
from nearshot.duplicates.pair_result import is_at_most
from nearshot.duplicates.types import Kind
from nearshot.registry.context import LibraryContext
from nearshot.store.duplicates import (
    LinkRecord,
    delete_stale_examinations,
    get_min_examined_similarities,
    list_links,
    save_links,
)
from nearshot.store.file_queries import get_photo_ids
from nearshot.store.photos import load_vectors

PHOTOS_PER_BATCH = 512

# The limits are ranks, because cosines depend on the model. Tuned on `benchmarks/duplicates.py`.
MAX_NEIGHBORS = 16
MAX_UNRELATED_NEIGHBORS = 4  # Stop matching a photo's neighbors after this many non-matches.
SEARCH_DEPTH = 96  # The k of the search, which also finds reverse neighbors and color matches.

# Tuned on 60 crops among 223 grocery photos. The model ranked an original as low as 58th.
COLOR_MATCH_COUNT = 4
MIN_COLOR_SIMILARITY = 0.88

type Neighbors = list[tuple[int, float]]
"""(photo id, cosine similarity) pairs, nearest first."""


def link_new_photos(
    context: LibraryContext, matcher: FeatureMatcher, executor: Executor, photo_ids: Ids
) -> DisjointSets:
    """Examine those of `photo_ids` that no earlier run has, and save their links batch by batch.

    Returns:
        The connected components of the whole library, from both stored and new links.
    """
    store = context.store
    encoder_id = context.registry.get_duplicates_model().encoder_id
    delete_stale_examinations(store)
    min_similarities = get_min_examined_similarities(store, encoder_id)
    components = DisjointSets()
    for link in list_links(store):
        components.add_link(link.photo_id_a, link.photo_id_b, link.kind)

    new_ids = [photo_id for photo_id in photo_ids.tolist() if photo_id not in min_similarities]
    if not new_ids:
        return components
    linker = _NeighborLinker(context, matcher, components, min_similarities)
    with context.progress("Comparing", len(new_ids), "photos") as advance:
        for start in range(0, len(new_ids), PHOTOS_PER_BATCH):
            batch_ids = new_ids[start : start + PHOTOS_PER_BATCH]
            neighbors = linker.search_neighbors(batch_ids, linker.all_photo_ids)
            for _ in executor.map(linker.examine_photo, neighbors.keys(), neighbors.values()):
                advance(1)
            linker.extend_large_components(batch_ids)
            linker.save_batch(batch_ids)
    return components


class _NeighborLinker:
    """Adds links to `components`. Only `examine_photo` may run on several threads at once.

    `min_similarities` maps each examined photo to the cosine down to which its neighbors were
    matched. Photos are added to it as they are examined.
    """

    def __init__(
        self,
        context: LibraryContext,
        matcher: FeatureMatcher,
        components: DisjointSets,
        min_similarities: dict[int, float],
    ) -> None:
        model = context.registry.get_duplicates_model()
        self._store = context.store
        self._encoder_id = model.encoder_id
        self._index = context.registry.get_vector_index(model)
        self._matcher = matcher
        self._components = components
        self._min_similarities = min_similarities
        self._lock = threading.Lock()
        self._unsaved_links: list[LinkRecord] = []
        # Larger id of a pair -> the smaller ids compared with it, until its batch is saved.
        self._compared_ids: dict[int, set[int]] = {}
        self.all_photo_ids = get_photo_ids(context.store)

    def search_neighbors(self, photo_ids: Iterable[int], allowed_ids: Ids) -> dict[int, Neighbors]:
        """Return the nearest of `allowed_ids` for each of `photo_ids` that has an embedding."""
        query_ids, vectors = load_vectors(self._store, self._encoder_id, photo_ids)
        if not len(query_ids) or not len(allowed_ids):
            return {}
        result = self._index.search(vectors, SEARCH_DEPTH, allowed_ids=allowed_ids)
        neighbors_by_photo = {}
        for row, photo_id in enumerate(query_ids.tolist()):
            hits = zip(result.ids[row].tolist(), result.scores[row].tolist(), strict=True)
            neighbors_by_photo[photo_id] = [
                (hit_id, score) for hit_id, score in hits if hit_id not in (-1, photo_id)
            ]
        return neighbors_by_photo

    def examine_photo(self, photo_id: int, neighbors: Neighbors) -> None:
        """Link a photo to its matching `neighbors`.

        It stays unexamined if its own pixels or those of a neighbor are unavailable.
        """
        unrelated_count = 0
        min_similarity = -math.inf
        is_complete = True
        skipped_ids = []
        for rank, (neighbor_id, similarity) in enumerate(neighbors):
            is_near = rank < MAX_NEIGHBORS and unrelated_count < MAX_UNRELATED_NEIGHBORS
            # The neighbor's own examination would have reached this photo, had it been indexed.
            is_reverse_neighbor = similarity > self._min_similarities.get(neighbor_id, math.inf)
            if not is_near and not is_reverse_neighbor:
                skipped_ids.append(neighbor_id)
                continue
            try:
                if not self._link_if_related(photo_id, neighbor_id):
                    unrelated_count += 1
            except PixelsUnavailableError:
                is_complete = False
            is_at_limit = rank + 1 == MAX_NEIGHBORS or unrelated_count == MAX_UNRELATED_NEIGHBORS
            if is_near and is_at_limit:
                min_similarity = similarity
        if is_complete:
            self._link_color_matches(photo_id, skipped_ids)
            self._min_similarities[photo_id] = max(min_similarity, -1)

    def extend_large_components(self, batch_ids: Iterable[int]) -> None:
        """Search outside each large component, whose photos fill each other's neighbor lists."""

        @cache
        def get_examined_ids() -> Ids:
            return np.intersect1d(self.all_photo_ids, list(self._min_similarities))

        for level in Kind.COPY, Kind.EDIT:
            photo_by_component = {
                self._components.get_representative(photo_id, level): photo_id
                for photo_id in batch_ids
            }
            for photo_id in photo_by_component.values():
                previous_size = MAX_NEIGHBORS
                component = self._components.get_component(photo_id, level)
                while len(component) > previous_size:
                    previous_size = len(component)
                    self._link_nearest(photo_id, np.setdiff1d(get_examined_ids(), component))
                    component = self._components.get_component(photo_id, level)

    def save_batch(self, batch_ids: Iterable[int]) -> None:
        """Save the new links and the completed examinations of a batch in one transaction."""
        min_similarities = {}
        for photo_id in batch_ids:
            self._compared_ids.pop(photo_id, None)
            if photo_id in self._min_similarities:
                min_similarities[photo_id] = self._min_similarities[photo_id]
        save_links(self._store, self._unsaved_links, self._encoder_id, min_similarities)
        self._unsaved_links = []

    def _link_nearest(self, photo_id: int, allowed_ids: Ids) -> None:
        neighbors = self.search_neighbors([photo_id], allowed_ids).get(photo_id, [])
        for neighbor_id, _ in neighbors[:MAX_UNRELATED_NEIGHBORS]:
            with suppress(PixelsUnavailableError):
                self._link_if_related(photo_id, neighbor_id)

    def _link_color_matches(self, photo_id: int, neighbor_ids: Iterable[int]) -> None:
        """Match the few of `neighbor_ids` whose color histograms are closest to the photo's.

        Among look-alike photos the model ranks dozens of other shots above a photo's own crop.
        A histogram hardly changes in a crop, and costs far less to compare than keypoints.
        """
        similarities = {}
        for neighbor_id in neighbor_ids:
            with suppress(PixelsUnavailableError):
                similarities[neighbor_id] = self._matcher.compare_histograms(photo_id, neighbor_id)
        closest_ids = heapq.nlargest(COLOR_MATCH_COUNT, similarities, similarities.__getitem__)
        for neighbor_id in closest_ids:
            if similarities[neighbor_id] >= MIN_COLOR_SIMILARITY:
                with suppress(PixelsUnavailableError):
                    self._link_if_related(photo_id, neighbor_id)

    def _link_if_related(self, photo_id: int, neighbor_id: int) -> bool:
        """Link two photos if they are related, and return whether they are.

        Photos that share a component are matched only if they could be linked at a closer level.
        """
        id_a, id_b = sorted([photo_id, neighbor_id])
        closest_level = Kind.COPY if self._matcher.have_close_colors(id_a, id_b) else Kind.EDIT
        with self._lock:
            level = self._components.get_closest_shared_level(id_a, id_b)
            compared_ids = self._compared_ids.setdefault(id_b, set())
            if id_a in compared_ids:
                return level is not None
        if not is_at_most(level, closest_level):
            matched_kind = self._matcher.match_photos(id_a, id_b).kind
            if matched_kind is Kind.EDIT:
                level = closest_level
            elif level is None:
                level = matched_kind
        with self._lock:
            compared_ids.add(id_a)
            if level is not None:
                self._components.add_link(id_a, id_b, level)
                self._unsaved_links.append(LinkRecord(photo_id_a=id_a, photo_id_b=id_b, kind=level))
        return level is not None
