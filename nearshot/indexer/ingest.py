"""Hashes files, embeds each new digest once, and stores the resulting photos in the catalog."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from enum import Enum, auto

import numpy as np

from nearshot.arrays import Ids, Vectors
from nearshot.concurrency import CPU_COUNT, map_in_threads
from nearshot.encoders.base import Encoder
from nearshot.errors import NearshotError, NotFound, summarize_items
from nearshot.indexer.pipeline import (
    EmbeddedPhoto,
    EmbeddingRequest,
    EmbeddingResult,
    EmbedFunction,
    embed_files,
)
from nearshot.media import files
from nearshot.media.decode_pool import ReadFailure
from nearshot.media.files import FileSignature
from nearshot.media.formats import UnreadableImageError
from nearshot.paths import AnyPath, make_absolute
from nearshot.photo_files import find_local_path
from nearshot.progress import Advance, logger
from nearshot.registry.context import LibraryContext
from nearshot.registry.models import Model
from nearshot.store import photos, provisional, thumbnails
from nearshot.store.database import Store
from nearshot.store.photos import NewPhoto

COMMIT_INTERVAL_SECONDS = 1.0  # The most work that a crash can lose.
_MAX_FILES_PER_COMMIT = 2000
_HASH_THREAD_COUNT = min(CPU_COUNT, 4)  # More threads would make a hard disk seek.

PhotoSource = AnyPath | int
"""The path of a photo file, inside or outside the root directories, or a photo id."""

HashResult = tuple[FileSignature, bytes] | ReadFailure
"""A file's signature and digest, or the reason why it could not be read."""


class ProvisionalPolicy(Enum):
    """How an `Ingestor` treats provisional vectors. See `stages`."""

    KEEP = auto()
    """New vectors are exact, and a photo with a provisional one is not embedded again."""
    CREATE = auto()
    """New vectors are provisional, and their thumbnails are left to the second stage."""
    REPLACE = auto()
    """A provisional vector counts as missing. This takes exactly one encoder."""


class Ingestor[Key]:
    """Turns files into stored photos, with periodic commits. `Key` is the caller's id for a file.

    Args:
        store: The catalog.
        encoders: By encoder id, the encoders from which every photo needs an embedding.
        on_commit: Receives each file's photo id or failure, after the embeddings are committed.
        advance: Is advanced once per file.
        policy: Whether to keep, create or replace provisional vectors.
    """

    def __init__(
        self,
        store: Store,
        encoders: Mapping[int, Encoder],
        on_commit: Callable[[list[tuple[Key, int | ReadFailure]]], object],
        advance: Advance,
        policy: ProvisionalPolicy = ProvisionalPolicy.KEEP,
    ) -> None:
        self.embedded_count = 0
        self._store = store
        self._encoders = encoders
        self._on_commit = on_commit
        self._advance = advance
        self._is_provisional = policy is ProvisionalPolicy.CREATE
        self._replaces_provisional = policy is ProvisionalPolicy.REPLACE
        # The files of each digest that is being embedded, or whose embedding is uncommitted.
        self._keys_by_pending_digest: dict[bytes, list[Key]] = {}
        self._uncommitted_results: list[EmbeddingResult] = []
        # The digest or failure of each file that the next commit passes to `on_commit`.
        self._finished_files: list[tuple[Key, bytes | ReadFailure]] = []
        self._commit_deadline = time.monotonic() + COMMIT_INTERVAL_SECONDS

    def ingest_files(
        self, keyed_paths: Iterable[tuple[Key, str]], embed: EmbedFunction = embed_files
    ) -> None:
        """Hash each (key, path), and pass the content that lacks an embedding to `embed`."""
        hashed_files = map_in_threads(
            _hash_file, keyed_paths, _HASH_THREAD_COUNT, max_pending=8 * _HASH_THREAD_COUNT
        )
        with closing(hashed_files):
            self.ingest_hashed_files(hashed_files, embed)

    def ingest_hashed_files(
        self, hashed_files: Iterable[tuple[Key, str, HashResult]], embed: EmbedFunction
    ) -> None:
        """Like `ingest_files`, for files whose signature and digest are already known."""
        with closing(embed(self._iter_requests(hashed_files), self._encoders)) as results:
            for result in results:
                self._uncommitted_results.append(result)
                self._advance_and_commit_if_due()
        self._commit_files()

    def _iter_requests(
        self, hashed_files: Iterable[tuple[Key, str, HashResult]]
    ) -> Iterator[EmbeddingRequest]:
        """Yield one request per digest that lacks an embedding, and account for the other files."""
        for key, path, hash_result in hashed_files:
            if isinstance(hash_result, ReadFailure):
                self._finished_files.append((key, hash_result))
                self._advance_and_commit_if_due()
                continue
            signature, digest = hash_result
            if digest in self._keys_by_pending_digest:
                self._keys_by_pending_digest[digest].append(key)
                self._advance_and_commit_if_due()
                continue
            stored_ids = photos.get_encoder_ids(
                self._store, digest, exact_only=self._replaces_provisional
            )
            missing_ids = tuple(sorted(self._encoders.keys() - stored_ids))
            if missing_ids:
                self._store.check_writable()
                self._keys_by_pending_digest[digest] = [key]
                yield EmbeddingRequest(
                    path, signature, digest, missing_ids, create_thumbnail=not self._is_provisional
                )
            else:
                self._finished_files.append((key, digest))
                self._advance_and_commit_if_due()

    def _advance_and_commit_if_due(self) -> None:
        self._advance(1)
        is_overdue = time.monotonic() > self._commit_deadline
        if is_overdue or len(self._finished_files) >= _MAX_FILES_PER_COMMIT:
            self._commit_files()

    def _commit_files(self) -> None:
        """Store the new photos, then pass every finished file to `on_commit`."""
        store = self._store
        new_photos = []
        for request, result in self._uncommitted_results:
            keys = self._keys_by_pending_digest.pop(request.digest)
            if isinstance(result, ReadFailure):
                self._finished_files += [(key, result) for key in keys]
            else:
                self._finished_files += [(key, request.digest) for key in keys]
                if result.thumbnail is not None:
                    thumbnails.save_thumbnail(store, request.digest, result.thumbnail)
                new_photos.append(_build_new_photo(request, result))
        self.embedded_count += len(new_photos)
        if self._replaces_provisional:
            new_photos = provisional.replace_provisional_vectors(store, new_photos)
        photos.add_photos(store, new_photos, is_provisional=self._is_provisional)

        if self._finished_files:
            digests = {value for _, value in self._finished_files if isinstance(value, bytes)}
            ids_by_digest = photos.get_ids_by_digest(store, digests)
            file_results = [
                (key, ids_by_digest[value] if isinstance(value, bytes) else value)
                for key, value in self._finished_files
            ]
            self._on_commit(file_results)
        self._uncommitted_results = []
        self._finished_files = []
        self._commit_deadline = time.monotonic() + COMMIT_INTERVAL_SECONDS


def ingest_photos(context: LibraryContext, model: Model, sources: Sequence[PhotoSource]) -> Ids:
    """Ensure that `model`'s encoder has embedded each of `sources`, and return their photo ids.

    This adds no file rows, so a photo outside the root directories never becomes a search hit.
    Provisional vectors are replaced, except that of a photo id without a readable file.

    Raises:
        NotFound: If a photo id has neither an embedding nor a readable file.
        NearshotError: If a file cannot be decoded, or no longer has its photo's content.
    """
    store = context.store
    keys = [
        int(source) if isinstance(source, int | np.integer) else make_absolute(source)
        for source in sources
    ]
    requested_ids = {key for key in keys if isinstance(key, int)}
    unembedded_ids = photos.find_missing_vectors(store, model.encoder_id, requested_ids)
    paths_by_key: dict[str | int, str] = {key: key for key in keys if isinstance(key, str)}
    for photo_id in unembedded_ids:
        paths_by_key[photo_id] = _require_local_path(store, photo_id)
    provisional_ids = provisional.find_provisional_ids(store, model.encoder_id, requested_ids)
    for photo_id in sorted(provisional_ids):
        path = find_local_path(store, photo_id)
        if path is not None:
            paths_by_key[photo_id] = str(path)

    results: dict[str | int, int | ReadFailure] = {photo_id: photo_id for photo_id in requested_ids}
    if paths_by_key:
        with context.progress("Reading", len(paths_by_key), "photos") as advance:
            encoders = {model.encoder_id: model.encoder}
            ingestor = Ingestor[str | int](
                store, encoders, results.update, advance, ProvisionalPolicy.REPLACE
            )
            ingestor.ingest_files(paths_by_key.items())

    unreadable_ids = provisional.find_provisional_ids(store, model.encoder_id, provisional_ids)
    if unreadable_ids:
        logger.warning(
            f"{len(unreadable_ids):,} photo(s) have no readable file, so their provisional "
            "embeddings are used."
        )
    results.update({photo_id: photo_id for photo_id in unreadable_ids})

    problems = [
        f"{paths_by_key[key]} ({result.reason})"
        for key, result in results.items()
        if isinstance(result, ReadFailure)
    ]
    problems += [
        f"{paths_by_key[photo_id]} (its content has changed)"
        for photo_id in requested_ids
        if results[photo_id] != photo_id
    ]
    if problems:
        raise NearshotError(f"Cannot read {summarize_items(problems)}. Fix or omit these files.")
    return np.array([results[key] for key in keys], np.int64)


def embed_photos(
    context: LibraryContext, model: Model, sources: Sequence[PhotoSource]
) -> tuple[Ids, Vectors]:
    """Call `ingest_photos`, and return the photo ids and the encoder's embeddings, in order."""
    photo_ids = ingest_photos(context, model, sources)
    return photos.load_vectors(context.store, model.encoder_id, photo_ids)


def find_unavailable_photos(store: Store, model: Model | None, photo_ids: Ids) -> Ids:
    """Return the `photo_ids` with no readable file and, if `model` is set, no embedding from it."""
    candidate_ids: Collection[int] = photo_ids.tolist()
    if model is not None:
        candidate_ids = photos.find_missing_vectors(store, model.encoder_id, candidate_ids)
    unavailable_ids = [
        photo_id for photo_id in candidate_ids if find_local_path(store, photo_id) is None
    ]
    return np.array(unavailable_ids, np.int64)


def _hash_file[Key](keyed_path: tuple[Key, str]) -> tuple[Key, str, HashResult]:
    key, path = keyed_path
    try:
        signature = files.get_file_signature(path)
        return key, path, (signature, files.compute_digest(path))
    except (UnreadableImageError, OSError) as error:
        return key, path, ReadFailure.from_error(error)


def _build_new_photo(request: EmbeddingRequest, embedded_photo: EmbeddedPhoto) -> NewPhoto:
    metadata = embedded_photo.metadata
    return NewPhoto(
        digest=request.digest,
        last_path=request.path,
        format=metadata.format,
        width=metadata.width,
        height=metadata.height,
        taken_at=metadata.taken,
        camera=metadata.camera,
        frame_count=metadata.frames,
        is_damaged=metadata.damaged,
        rating=metadata.rating,
        keywords=metadata.keywords,
        location=metadata.place,
        metadata_field_count=metadata.fields,
        software=metadata.software,
        vectors_by_encoder=embedded_photo.vectors,
    )


def _require_local_path(store: Store, photo_id: int) -> str:
    path = find_local_path(store, photo_id)
    if path is None:
        raise NotFound(f"Photo {photo_id} has no readable file. Run `nearshot index`.")
    return str(path)
