"""The user's same/different marks on photo pairs, which override computed results."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from nearshot.duplicates.pair_result import PairResult, is_at_most
from nearshot.duplicates.types import Kind
from nearshot.store.database import Store
from nearshot.store.marks import list_pair_marks


class PairMarks:
    """A snapshot of the catalog's pair marks.

    Attributes:
        same_pairs: The photo id pairs that are marked as the same, each with the smaller id first.
    """

    def __init__(self, store: Store) -> None:
        self.same_pairs: set[tuple[int, int]] = set()
        self._different_ids: dict[int, set[int]] = defaultdict(set)
        for mark in list_pair_marks(store):
            if mark.is_same:
                self.same_pairs.add((mark.photo_id_a, mark.photo_id_b))
            else:
                self._different_ids[mark.photo_id_a].add(mark.photo_id_b)
                self._different_ids[mark.photo_id_b].add(mark.photo_id_a)

    def has_different_pair(self, photo_ids_a: Iterable[int], photo_ids_b: Collection[int]) -> bool:
        """Return whether any of `photo_ids_a` is marked as different from any of `photo_ids_b`."""
        for photo_id in photo_ids_a:
            if any(other_id in photo_ids_b for other_id in self._different_ids.get(photo_id, ())):
                return True
        return False

    def override_result(self, photo_id_a: int, photo_id_b: int, result: PairResult) -> PairResult:
        """Return `result` as unrelated if marked different, and as at least EDIT if marked same."""
        if self.has_different_pair([photo_id_a], [photo_id_b]):
            return PairResult(None)
        pair = min(photo_id_a, photo_id_b), max(photo_id_a, photo_id_b)
        if pair in self.same_pairs and not is_at_most(result.kind, Kind.EDIT):
            return PairResult(Kind.EDIT)
        return result
