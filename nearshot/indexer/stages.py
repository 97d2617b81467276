"""Two-stage indexing: a student embeds a backlog quickly, and its teacher replaces those vectors.

The student shares the teacher's embedding space, so its provisional vectors are stored under the
teacher's encoder id, and one index holds both kinds.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from enum import Enum, auto
from typing import TYPE_CHECKING

from nearshot.arrays import Ids
from nearshot.encoders.base import Encoder
from nearshot.errors import NearshotError, summarize_items
from nearshot.progress import logger
from nearshot.registry.context import LibraryContext
from nearshot.store import photos, provisional
from nearshot.store.database import Store
from nearshot.store.file_queries import FileFilter

if TYPE_CHECKING:  # A library without provisional vectors does not import the decoders.
    from nearshot.indexer.ingest import HashResult
    from nearshot.indexer.pipeline import EmbeddingRequest, EmbeddingResult, EmbedFunction
    from nearshot.media.decode_pool import ReadFailure

MIN_TWO_STAGE_BACKLOG = 200
"""With fewer pending files, a single stage is too short to be worth a second model."""

type _PhotoKey = tuple[int, str]
"""A photo id, and the path that the second stage reads."""


class Stages(Enum):
    """The stages of an indexing run. A first stage runs only if it has a student and a backlog."""

    BOTH = auto()
    FIRST_ONLY = auto()
    """Provisional vectors are left for a later run."""
    SINGLE = auto()
    """New photos get exact vectors at once, and earlier provisional ones are replaced."""


class StudentUnavailableError(NearshotError):
    """The student cannot be converted, so the teacher must embed the backlog."""


def create_student_embed_function(student: Encoder) -> EmbedFunction:
    """Return an `embed_files` that runs `student` in place of its one encoder, the teacher.

    If `student` cannot be converted, it raises `StudentUnavailableError` before its first result.
    """
    from nearshot.indexer.pipeline import embed_files

    def embed_with_student(
        requests: Iterable[EmbeddingRequest], encoders: Mapping[int, Encoder]
    ) -> Generator[EmbeddingResult]:
        [(encoder_id, teacher)] = encoders.items()

        def iter_requests() -> Iterator[EmbeddingRequest]:
            has_requests = False
            for request in requests:
                if not has_requests:
                    _convert_encoders(teacher, student)
                has_requests = True
                yield request
            if has_requests:  # The last batches are still queued. First use reports any error.
                teacher_loader.submit(teacher.load_tower, "photo")

        with ThreadPoolExecutor(1) as teacher_loader:
            yield from embed_files(iter_requests(), {encoder_id: student})

    return embed_with_student


def list_provisional_photos(
    context: LibraryContext, file_filter: FileFilter, *, online_only: bool = False
) -> dict[int, Ids]:
    """Return the provisional photos that pass `file_filter`, by the id of each active encoder."""
    ids_by_encoder = provisional.list_provisional_ids(
        context.store, file_filter, online_only=online_only
    )
    if not ids_by_encoder:
        return {}
    active_ids = context.registry.get_active_encoder_ids()
    return {
        encoder_id: photo_ids
        for encoder_id, photo_ids in ids_by_encoder.items()
        if encoder_id in active_ids
    }


def count_provisional_photos(context: LibraryContext, file_filter: FileFilter) -> int:
    """Return the number of photos that pass `file_filter` and await the second stage."""
    return sum(map(len, list_provisional_photos(context, file_filter).values()))


def run_second_stage(
    context: LibraryContext, file_filter: FileFilter, embed: EmbedFunction | None = None
) -> list[int]:
    """Call `refine_photos` on all online provisional photos that pass `file_filter`."""
    refined_ids = []
    ids_by_encoder = list_provisional_photos(context, file_filter, online_only=True)
    for encoder_id, photo_ids in ids_by_encoder.items():
        refined_ids += refine_photos(context, encoder_id, photo_ids, "Refining (stage 2)", embed)
    return refined_ids


def refine_photos(
    context: LibraryContext,
    encoder_id: int,
    photo_ids: Ids,
    title: str,
    embed: EmbedFunction | None = None,
) -> list[int]:
    """Replace provisional vectors with exact ones. The caller holds the library lock.

    A photo that cannot be read now keeps its provisional vector, and is named in a warning. The
    files of one that decodes only at the student's scale are skipped, as in a single stage.

    Args:
        context: The open library.
        encoder_id: The encoder that embeds the photos.
        photo_ids: Photos with a provisional vector from that encoder.
        title: The title of the progress stage.
        embed: Embeds on a Ray cluster. By default, this machine does.

    Returns:
        The ids of the photos whose vector is now exact.
    """
    from nearshot.indexer.index_updates import PeriodicIndexUpdater
    from nearshot.indexer.ingest import Ingestor, ProvisionalPolicy
    from nearshot.indexer.pipeline import embed_files

    refined_ids = []
    problems = []
    index_updater = PeriodicIndexUpdater(context)

    def on_commit(results: list[tuple[_PhotoKey, int | ReadFailure]]) -> None:
        for (photo_id, path), result in results:
            if isinstance(result, int):
                refined_ids.append(result)
            elif result.is_retryable:
                problems.append(f"{path} ({result.reason})")
            else:
                provisional.skip_photo_files(context.store, photo_id, result.reason)
        index_updater.update_if_due(ingestor.embedded_count)

    encoders = {encoder_id: context.registry.get_encoder(encoder_id)}
    with context.progress(title, len(photo_ids), "photos") as advance:
        ingestor = Ingestor(context.store, encoders, on_commit, advance, ProvisionalPolicy.REPLACE)
        ingestor.ingest_hashed_files(_iter_files(context.store, photo_ids), embed or embed_files)
    if problems:
        logger.warning(
            f"Cannot read {summarize_items(problems)}. These photos stay provisional until "
            "`nearshot index` can read them."
        )
    return refined_ids


def _convert_encoders(teacher: Encoder, student: Encoder) -> None:
    """Convert both on the calling thread, which is the only one that Ctrl-C can stop."""
    _ = teacher.spec
    try:
        _ = student.spec
    except (NearshotError, OSError) as error:
        raise StudentUnavailableError(
            f"Indexing in a single stage, because the first stage's model is unavailable: {error}"
        ) from error


def _iter_files(store: Store, photo_ids: Ids) -> Iterator[tuple[_PhotoKey, str, HashResult]]:
    """Yield a file of each photo. Only a modified file is hashed again."""
    from nearshot.media.decode_pool import ReadFailure
    from nearshot.photo_files import find_local_file

    for photo_id in map(int, photo_ids):
        photo = photos.get_photos_by_id(store, [photo_id]).get(photo_id)
        if photo is None:  # It was forgotten while the caller waited for the lock.
            continue
        file = find_local_file(store, photo_id)
        if file is None:
            failure = ReadFailure("missing or changed", is_retryable=True)
            yield (photo_id, photo.last_path), photo.last_path, failure
        else:
            yield (photo_id, file.path), file.path, (file.signature, photo.digest)
