"""The duplicate detection pipeline: link candidates, verify them, and build groups."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from nearshot.arrays import Vectors
from nearshot.concurrency import CPU_COUNT
from nearshot.duplicates.candidates import link_new_photos
from nearshot.duplicates.components import DisjointSets
from nearshot.duplicates.grouping.builder import GroupBuilder
from nearshot.duplicates.grouping.keepers import build_keeper_candidates
from nearshot.duplicates.grouping.nodes import (
    GroupNode,
    convert_to_group,
    has_duplicates,
    merge_marked_nodes,
)
from nearshot.duplicates.matching.matcher import FeatureMatcher
from nearshot.duplicates.protection.unique_content import InventoryCache
from nearshot.duplicates.removal.planner import plan_removal
from nearshot.duplicates.types import Group, Kind
from nearshot.duplicates.verification.cache import PairResultCache
from nearshot.duplicates.verification.pair_marks import PairMarks
from nearshot.duplicates.verification.pairs import PairVerifier
from nearshot.errors import UsageError
from nearshot.progress import Advance
from nearshot.registry.context import LibraryContext
from nearshot.store import file_queries
from nearshot.store.database import Store
from nearshot.store.file_queries import FileFilter
from nearshot.store.photos import load_vectors


def find_duplicates(
    context: LibraryContext,
    *,
    directories: Sequence[str] = (),
    include_similar: bool = False,
    keep_in: str | None = None,
) -> list[Group]:
    """Return the duplicate groups, by descending freeable space. Results of pairs are cached.

    Args:
        context: The open library.
        directories: Limits the search to these directories and `keep_in`. Empty for all files.
        include_similar: Whether to also group other exposures of the same scene.
        keep_in: A directory whose files are preferred as keepers.

    Raises:
        UsageError: `keep_in` contains no indexed photo.
    """
    store = context.store
    if keep_in and not file_queries.has_files(store, FileFilter([keep_in])):
        raise UsageError(
            f"The directory to keep, {keep_in}, contains no indexed photo. "
            "Run `nearshot index` on it."
        )
    file_filter = FileFilter([*directories, keep_in] if directories and keep_in else directories)
    loosest_kind = Kind.SIMILAR if include_similar else Kind.EDIT
    pair_marks = PairMarks(store)
    inventories = InventoryCache(store)

    # A component's thread waits for the comparisons of its pairs, so one pool would deadlock.
    with (
        FeatureMatcher(store) as matcher,
        _open_executor() as component_executor,
        _open_executor() as pair_executor,
    ):
        photo_ids = file_queries.get_photo_ids(store, file_filter)
        components = link_new_photos(context, matcher, pair_executor, photo_ids)

        candidate_ids = set(components.get_linked_photo_ids(loosest_kind))
        candidate_ids.update(file_queries.list_photos_with_multiple_files(store, file_filter))
        candidate_ids.update(*pair_marks.same_pairs)
        files_by_photo = file_queries.get_files_by_photo(store, candidate_ids, file_filter)
        candidates = build_keeper_candidates(store, files_by_photo, keep_in, inventories)
        nodes = [GroupNode(candidate) for candidate in candidates]

        results = PairResultCache(store, PairVerifier(store, matcher), pair_executor, candidate_ids)
        encoder_id = context.registry.get_duplicates_model().encoder_id
        load_embeddings = partial(_load_embeddings, store, encoder_id)
        builder = GroupBuilder(results, pair_marks, load_embeddings, matcher.load_descriptors)
        try:
            # Copies are merged first, so the second pass compares one photo of each set of copies.
            for level, title in (Kind.COPY, "Verifying copies"), (loosest_kind, "Verifying edits"):
                with context.progress(title, len(nodes), "photos") as advance:
                    merge_component = partial(
                        builder.merge_nodes, loosest_kind=level, advance=_wrap_with_lock(advance)
                    )
                    node_lists = _split_by_component(nodes, components, level)
                    merged_lists = component_executor.map(merge_component, node_lists)
                    nodes = list(chain.from_iterable(merged_lists))
        finally:
            results.save()

    nodes = merge_marked_nodes(nodes, pair_marks)
    groups = [convert_to_group(node) for node in nodes if has_duplicates(node)]
    inventories.save()
    groups = _add_freeable_bytes(store, groups, directories, keep_in)
    return sorted(groups, key=lambda group: (-group.freeable, str(group.keep.path)))


@contextmanager
def _open_executor() -> Iterator[Executor]:
    """Yield a thread pool. Threads suffice, since OpenCV, NumPy and decoders release the GIL."""
    executor = ThreadPoolExecutor(CPU_COUNT)
    try:
        yield executor
    finally:
        executor.shutdown(cancel_futures=True)  # Otherwise Ctrl-C would wait for the whole queue.


def _split_by_component(
    nodes: Iterable[GroupNode], components: DisjointSets, level: Kind
) -> list[list[GroupNode]]:
    nodes_by_component = defaultdict(list)
    for node in nodes:
        nodes_by_component[components.get_representative(node.photo.id, level)].append(node)
    return list(nodes_by_component.values())


def _wrap_with_lock(advance: Advance) -> Advance:
    """Wrap `advance` so that several threads may call it."""
    lock = threading.Lock()

    def advance_with_lock(count: int) -> None:
        with lock:
            advance(count)

    return advance_with_lock


def _load_embeddings(store: Store, encoder_id: int, photo_ids: list[int]) -> Vectors:
    """Return one row per photo. A photo that only another model has embedded gets zeros."""
    embedded_ids, vectors = load_vectors(store, encoder_id, photo_ids)
    embeddings = np.zeros((len(photo_ids), vectors.shape[1]), np.float32)
    embeddings[np.isin(photo_ids, embedded_ids)] = vectors
    return embeddings


def _add_freeable_bytes(
    store: Store, groups: Sequence[Group], directories: Sequence[str], keep_in: str | None
) -> list[Group]:
    """Return `groups` with `freeable` set from a bulk removal plan."""
    bytes_by_keeper = Counter[int]()
    for removal in plan_removal(store, groups, directories=directories, keep_in=keep_in).removals:
        group_keeper = removal.required_files[-1]
        bytes_by_keeper[group_keeper.file_id] += removal.file.size
    return [replace(group, freeable=bytes_by_keeper[group.keep.file_id]) for group in groups]
