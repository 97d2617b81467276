"""A catalog-backed cache of pair results, which computes missing ones on a thread pool."""

import threading
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor

from nearshot.duplicates.pair_result import PairResult
from nearshot.duplicates.types import Kind
from nearshot.duplicates.verification.pairs import IncompleteComparisonError, PairVerifier
from nearshot.store.database import Store
from nearshot.store.duplicates import PairResultRecord, list_pair_results, save_pair_results
from nearshot.store.photos import PhotoRecord

SAVE_BATCH_SIZE = 64  # Results per transaction, which bounds the work that an interruption loses.


class PairResultCache:
    """Thread-safe, but calling it from a thread of `executor` can deadlock.

    Args:
        store: The catalog that results are loaded from and saved to.
        verifier: Computes the results that are not stored.
        executor: Runs `verifier`.
        photo_ids: The photos whose stored results are loaded.
    """

    def __init__(
        self, store: Store, verifier: PairVerifier, executor: Executor, photo_ids: Iterable[int]
    ) -> None:
        self._store = store
        self._verifier = verifier
        self._executor = executor
        self._unsaved_records: deque[PairResultRecord] = deque()
        self._save_lock = threading.Lock()
        self._results: dict[tuple[int, int], PairResult] = {}  # The smaller photo id is first.
        for record in list_pair_results(store, photo_ids):
            kind = Kind(record.kind) if record.kind else None
            result = PairResult(kind, record.preference, record.reason)
            self._results[record.photo_id_a, record.photo_id_b] = result

    def get_or_compute(self, photo: PhotoRecord, others: Sequence[PhotoRecord]) -> list[PairResult]:
        """Return the result of `(photo, other)` for each of `others`. New ones may be saved."""
        pairs = [(photo, other) if photo.id < other.id else (other, photo) for other in others]
        missing_pairs = [(a, b) for a, b in pairs if (a.id, b.id) not in self._results]
        list(self._executor.map(self._compute_result, missing_pairs))
        if len(self._unsaved_records) >= SAVE_BATCH_SIZE:
            self.save()
        results = []
        for photo_a, photo_b in pairs:
            result = self._results[photo_a.id, photo_b.id]
            results.append(result if photo_a is photo else result.swap_order())
        return results

    def save(self) -> None:
        """Write the complete results that were computed since the last call."""
        with self._save_lock:
            records = [self._unsaved_records.popleft() for _ in range(len(self._unsaved_records))]
            if records:
                save_pair_results(self._store, records)

    def _compute_result(self, pair: tuple[PhotoRecord, PhotoRecord]) -> None:
        photo_a, photo_b = pair
        try:
            result = self._verifier.verify_pair(photo_a, photo_b)
        except IncompleteComparisonError as error:
            result = error.partial_result  # It is not saved, so the next run retries the pair.
        else:
            record = PairResultRecord(
                photo_id_a=photo_a.id,
                photo_id_b=photo_b.id,
                kind=result.kind,
                preference=result.preference,
                reason=result.reason,
            )
            self._unsaved_records.append(record)
        self._results[photo_a.id, photo_b.id] = result
