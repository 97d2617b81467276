"""Greedy star clustering of a connected component: each member is verified against its keeper."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from nearshot.duplicates.grouping.candidate_pool import CandidatePool, PhotoVectorLoader
from nearshot.duplicates.grouping.keepers import (
    KeeperCandidate,
    compare_keepers,
    get_keeper_sort_key,
    is_tied_with_edit,
)
from nearshot.duplicates.grouping.nodes import GroupNode
from nearshot.duplicates.pair_result import PairResult, is_at_most
from nearshot.duplicates.types import Kind
from nearshot.duplicates.verification.cache import PairResultCache
from nearshot.duplicates.verification.metadata_rules import apply_edit_name_rule
from nearshot.duplicates.verification.pair_marks import PairMarks
from nearshot.progress import Advance

MAX_KEEPER_CHANGES = 6  # Pairwise preferences are not transitive, so they can form a cycle.
MAX_ALTERNATIVE_KEEPERS = 4
MAX_UNMATCHED_PROBES = 4  # Unmatched photos that each alternative keeper is compared with.

type _Matches = dict[int, PairResult]
"""Node index -> the result of the pair (keeper, that node)."""


@dataclass(frozen=True)
class GroupBuilder:
    """Holds what the clustering of all components shares. Thread-safe."""

    results: PairResultCache
    pair_marks: PairMarks
    load_embeddings: PhotoVectorLoader
    load_descriptors: PhotoVectorLoader

    def merge_nodes(
        self, nodes: Sequence[GroupNode], loosest_kind: Kind, advance: Advance
    ) -> list[GroupNode]:
        """Attach as many `nodes` as possible to the best keeper, and repeat with the rest.

        Args:
            nodes: The trees of one connected component.
            loosest_kind: The loosest relation under which a node is attached to a keeper.
            advance: Counts each node once, when it first matches a keeper or is tried as one.

        Returns:
            The merged trees, followed by the nodes that matched no other.
        """
        return _ComponentClustering(self, nodes, loosest_kind, advance).merge_nodes()


class _ComponentClustering:
    """The state of one `merge_nodes` call. Nodes are addressed by index, likeliest keeper first."""

    def __init__(
        self,
        builder: GroupBuilder,
        nodes: Sequence[GroupNode],
        loosest_kind: Kind,
        advance: Advance,
    ) -> None:
        self._results = builder.results
        self._pair_marks = builder.pair_marks
        self._loosest_kind = loosest_kind
        self._advance = advance
        self._nodes = sorted(
            nodes, key=lambda node: get_keeper_sort_key(node.candidate), reverse=True
        )
        self._candidates = [node.candidate for node in self._nodes]
        self._photos = [node.photo for node in self._nodes]
        self._pool = CandidatePool(
            self._photos, loosest_kind, builder.load_embeddings, builder.load_descriptors
        )
        self._reported_indices: set[int] = set()

    def merge_nodes(self) -> list[GroupNode]:
        merged_nodes = []
        for start_index in range(len(self._nodes)):
            while start_index in self._pool:
                keeper_index, matches = self._select_keeper([start_index])
                if not matches:
                    break  # The node stays in the pool, where a later keeper may match it.
                if self._loosest_kind is not Kind.COPY and not self._pool.is_large:
                    keeper_index, matches = self._break_keeper_tie(keeper_index, matches)
                children = [(self._nodes[index], result) for index, result in matches.items()]
                merged_nodes.append(self._nodes[keeper_index].with_children(children))
                self._pool.remove([keeper_index, *matches])
            self._report_progress([start_index])
        unmatched_nodes = [node for index, node in enumerate(self._nodes) if index in self._pool]
        return [*merged_nodes, *unmatched_nodes]

    def _select_keeper(self, initial_indices: Sequence[int]) -> tuple[int, _Matches]:
        """Return a keeper and its matches, by hill climbing from the last of `initial_indices`.

        Verification restarts from any match that is a better keeper and has not been tried.
        """
        tried_indices = list(initial_indices)
        derived_indices: set[int] = set()  # The pixels show these to be edits of a tried keeper.
        while True:
            keeper_index = tried_indices[-1]
            keeper = self._candidates[keeper_index]
            matches: _Matches = {}
            for batch_matches in self._iter_matches(tried_indices):
                matches.update(batch_matches)
                self._report_progress(batch_matches)
                better_indices = []
                for index, result in batch_matches.items():
                    if compare_keepers(keeper, self._candidates[index], result).prefers_first:
                        if result.preference > 0:
                            derived_indices.add(index)
                    elif index not in tried_indices:
                        is_source = result.preference < 0
                        if is_source or index not in derived_indices:
                            better_indices.append(index)
                if better_indices and len(tried_indices) <= MAX_KEEPER_CHANGES:
                    tried_indices.append(self._select_by_metadata(sorted(better_indices)))
                    break
            else:
                return keeper_index, matches

    def _select_by_metadata(self, indices: Sequence[int]) -> int:
        """Return the best keeper among `indices` without the cost of comparing their pixels."""
        best_index = indices[0]
        for index in indices[1:]:
            candidate, best = self._candidates[index], self._candidates[best_index]
            if compare_keepers(candidate, best, PairResult(None)).prefers_first:
                best_index = index
        return best_index

    def _break_keeper_tie(self, keeper_index: int, matches: _Matches) -> tuple[int, _Matches]:
        """Return an equally good keeper that has more matches, or else the arguments."""
        for index in self._iter_alternative_keepers(keeper_index, matches):
            alternative_index, alternative_matches = self._select_keeper([keeper_index, index])
            if len(alternative_matches) > len(matches):
                return alternative_index, alternative_matches
        return keeper_index, matches

    def _iter_alternative_keepers(self, keeper_index: int, matches: _Matches) -> Iterator[int]:
        """Yield the matches that tie with the keeper and match a photo that it does not."""
        pool_indices = chain.from_iterable(self._pool.iter_batches(keeper_index))
        unmatched_photos = (self._photos[index] for index in pool_indices if index not in matches)
        probe_photos = list(islice(unmatched_photos, MAX_UNMATCHED_PROBES))
        if not probe_photos:
            return
        keeper = self._candidates[keeper_index]
        tied_indices = (
            index
            for index, result in matches.items()
            if is_tied_with_edit(keeper, self._candidates[index], result)
        )
        for index in islice(tied_indices, MAX_ALTERNATIVE_KEEPERS):
            results = self._results.get_or_compute(self._photos[index], probe_photos)
            if any(is_at_most(result.kind, self._loosest_kind) for result in results):
                yield index

    def _iter_matches(self, tried_indices: Sequence[int]) -> Iterator[_Matches]:
        """Yield the matches of the last of `tried_indices` by batch, until a batch has none."""
        *earlier_indices, keeper_index = tried_indices
        keeper = self._candidates[keeper_index]
        member_ids = set(self._nodes[keeper_index].iter_photo_ids())
        for batch in self._pool.iter_batches(keeper_index, priority_indices=earlier_indices):
            photos = [self._photos[index] for index in batch]
            cached_results = self._results.get_or_compute(keeper.photo, photos)
            matches = {}
            for index, cached_result in zip(batch, cached_results, strict=True):
                result = self._adjust_result(keeper, self._candidates[index], cached_result)
                if not is_at_most(result.kind, self._loosest_kind):
                    continue
                photo_ids = list(self._nodes[index].iter_photo_ids())
                if not self._pair_marks.has_different_pair(photo_ids, member_ids):
                    member_ids.update(photo_ids)
                    matches[index] = result
            if not matches:
                return
            yield matches

    def _adjust_result(
        self, keeper: KeeperCandidate, other: KeeperCandidate, result: PairResult
    ) -> PairResult:
        """Apply file names and pair marks, which can change while a result stays cached."""
        paths = (file.path for file in chain(keeper.files, other.files))
        result = apply_edit_name_rule(result, keeper.photo, other.photo, paths)
        result = self._pair_marks.override_result(keeper.photo.id, other.photo.id, result)
        if result.kind is Kind.COPY and self._loosest_kind is not Kind.COPY:
            return result.with_kind(Kind.EDIT)  # `other` may have children, and copies are leaves.
        return result

    def _report_progress(self, indices: Iterable[int]) -> None:
        new_indices = set(indices) - self._reported_indices
        self._reported_indices.update(new_indices)
        self._advance(len(new_indices))
