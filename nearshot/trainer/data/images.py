"""Parallel decoding of training photos by row index, with a bounded in-memory cache."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from nearshot.arrays import Ids, Pixels
from nearshot.errors import NearshotError
from nearshot.media.decode_pool import DECODER_COUNT, DecoderPool, ReadFailure
from nearshot.media.formats import UnreadableImageError
from nearshot.media.transforms import ResizeTransform
from nearshot.progress import Progress, logger
from nearshot.trainer import distributed

MAX_CACHE_BYTES = 1 << 30  # 7,000 photos at 224 px, or 87,000 at 64 px.
HASH_BATCH_SIZE = 256
_UNREADABLE_HASH = 0


class RowCache:
    """Memoizes `compute_rows`, up to `MAX_CACHE_BYTES` of equally sized results.

    Nothing is evicted: every epoch visits every row, so eviction could not raise the hit rate.
    """

    def __init__(self, compute_rows: Callable[[list[int]], Sequence[NDArray[Any]]]) -> None:
        self._compute_rows = compute_rows
        self._values_by_row: dict[int, NDArray[Any]] = {}

    def load_rows(self, rows: Ids) -> NDArray[Any]:
        """Return the stacked values of `rows`, and compute those that are not cached."""
        requested_rows = rows.tolist()
        cached = self._values_by_row
        missing_rows = [row for row in dict.fromkeys(requested_rows) if row not in cached]
        computed = {}
        if missing_rows:
            computed = dict(zip(missing_rows, self._compute_rows(missing_rows), strict=True))
        for row, value in computed.items():
            self.add_row(row, value)
        return np.stack(
            [computed[row] if row in computed else cached[row] for row in requested_rows]
        )

    def add_row(self, row: int, value: NDArray[Any]) -> None:
        """Cache `value`, unless the cache is full."""
        if len(self._values_by_row) * value.nbytes < MAX_CACHE_BYTES:
            self._values_by_row[row] = value


class ImageLoader:
    """Decodes photos with the indexer's decoders, so training and search see the same pixels."""

    def __init__(self, paths_by_row: Mapping[int, Path], transform: ResizeTransform) -> None:
        self._paths_by_row = paths_by_row
        self._transform = transform
        self._cache = RowCache(self._decode_rows)
        self._decoder_pool = DecoderPool()
        self._executor = ThreadPoolExecutor(DECODER_COUNT)

    def close(self) -> None:
        """Stop the decoder processes and threads."""
        self._decoder_pool.close()
        self._executor.shutdown(cancel_futures=True)

    def load_pixels(self, rows: Ids) -> Pixels:
        """Return `(len(rows), H, W, 3)` pixels.

        Raises:
            NearshotError: A file cannot be read.
        """
        return self._cache.load_rows(rows)

    def find_distinct_images(self, progress: Progress) -> tuple[Ids, Ids]:
        """Decode every file, sharded over the ranks, and drop unreadable and repeated images.

        Returns:
            The remaining rows and their pixel hashes. They are sorted by hash, so that renaming the
            files does not change the order.
        """
        all_rows = list(self._paths_by_row)
        shard_rows = all_rows[distributed.get_shard_slice(len(all_rows))]
        shard_hashes: list[int] = []
        with progress("Reading", len(shard_rows), "photos") as advance:
            for start in range(0, len(shard_rows), HASH_BATCH_SIZE):
                rows = shard_rows[start : start + HASH_BATCH_SIZE]
                for row, result in zip(rows, self._executor.map(self._decode, rows), strict=True):
                    if isinstance(result, ReadFailure):
                        logger.warning("Skipped %s: %s.", self._paths_by_row[row], result.reason)
                        shard_hashes.append(_UNREADABLE_HASH)
                    else:
                        self._cache.add_row(row, result)
                        # The shift makes the hash fit in an int64.
                        shard_hashes.append(xxhash.xxh3_64_intdigest(result.tobytes()) >> 1)
                advance(len(rows))

        shard = torch.tensor(shard_hashes, dtype=torch.int64)
        all_hashes = distributed.gather_shards(shard, len(all_rows)).numpy()
        unique_hashes, first_indices = np.unique(all_hashes, return_index=True)
        is_readable = unique_hashes != _UNREADABLE_HASH
        return np.array(all_rows)[first_indices[is_readable]], unique_hashes[is_readable]

    def _decode_rows(self, rows: list[int]) -> list[Pixels]:
        images = []
        for row, result in zip(rows, self._executor.map(self._decode, rows), strict=True):
            if isinstance(result, ReadFailure):
                raise NearshotError(
                    f"Cannot read {self._paths_by_row[row]}: {result.reason}. "
                    "Restore the file, and continue with --resume."
                )
            images.append(result)
        return images

    def _decode(self, row: int) -> Pixels | ReadFailure:
        try:
            decoded = self._decoder_pool.decode(str(self._paths_by_row[row]), {0: self._transform})
        except (UnreadableImageError, OSError) as error:
            return ReadFailure.from_error(error)
        return decoded.pixels_by_encoder[0]
