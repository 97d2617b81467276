"""Catalog rows of photos, which are identified by content digest, and of their embeddings."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import SupportsInt

import numpy as np
from sqlalchemy import Connection, bindparam, exists, func, select
from sqlalchemy.dialects.sqlite import insert

from nearshot.arrays import ROWS_PER_BATCH, Ids, Vectors, l2_normalize
from nearshot.store.database import Store
from nearshot.store.schema import in_ids, photos, provisional_vectors, vectors

# Rounding to float16 changes a cosine by about 1e-5, far less than any encoder's own noise.
_STORAGE_DTYPE = np.dtype("<f2")


@dataclass(frozen=True, kw_only=True)
class _PhotoFields:
    digest: bytes
    """The SHA-256 of the whole file."""
    last_path: str
    """The path that the photo was last read from. The file may no longer exist."""
    format: str
    width: int
    height: int
    taken_at: datetime | None = None
    camera: str | None = None
    frame_count: int = 1
    is_damaged: bool = False
    """Whether only part of the image could be decoded."""
    rating: int | None = None
    keywords: Sequence[str] = ()
    location: Sequence[float] | None = None
    """Latitude and longitude in degrees."""
    metadata_field_count: int = 0
    """The number of EXIF, XMP and IPTC fields in the file."""
    software: str | None = None


@dataclass(frozen=True, kw_only=True)
class PhotoRecord(_PhotoFields):
    """A stored photo."""

    id: int


@dataclass(frozen=True, kw_only=True)
class NewPhoto(_PhotoFields):
    """A photo to store, with one `(dimension,)` embedding per encoder id."""

    vectors_by_encoder: Mapping[int, Vectors]


_INSERT_PHOTO = insert(photos)
_UPSERT_PHOTO = _INSERT_PHOTO.on_conflict_do_update(
    index_elements=["digest"], set_={"last_path": _INSERT_PHOTO.excluded.last_path}
)
_SELECT_ENCODER_IDS = (
    select(vectors.c.encoder_id).join(photos).where(photos.c.digest == bindparam("digest"))
)
_SELECT_EXACT_ENCODER_IDS = _SELECT_ENCODER_IDS.where(
    ~exists().where(
        provisional_vectors.c.photo_id == vectors.c.photo_id,
        provisional_vectors.c.encoder_id == vectors.c.encoder_id,
    )
)


def add_photos(
    store: Store, new_photos: Sequence[NewPhoto], *, is_provisional: bool = False
) -> None:
    """Insert photos and their vectors in one transaction.

    A photo that is already stored only gets its new `last_path`, and the vectors that it lacks.
    `is_provisional` flags the inserted vectors as a student's.
    """
    if not new_photos:
        return
    photo_rows = [build_photo_row(photo) for photo in new_photos]
    upsert = _UPSERT_PHOTO.returning(photos.c.digest, photos.c.id)
    with store.open_transaction() as connection:
        ids_by_digest: dict[bytes, int] = dict(connection.execute(upsert, photo_rows).all())
        vector_rows = [
            {
                "photo_id": ids_by_digest[photo.digest],
                "encoder_id": encoder_id,
                "vector": serialize_vector(vector),
            }
            for photo in new_photos
            for encoder_id, vector in photo.vectors_by_encoder.items()
        ]
        insert_vectors = insert(vectors).on_conflict_do_nothing()
        key_columns = vectors.c.photo_id, vectors.c.encoder_id
        inserted_rows = connection.execute(insert_vectors.returning(*key_columns), vector_rows)
        inserted_keys = [row._asdict() for row in inserted_rows]
        if is_provisional and inserted_keys:
            connection.execute(insert(provisional_vectors), inserted_keys)


def get_ids_by_digest(store: Store, digests: Collection[bytes]) -> dict[bytes, int]:
    """Return the photo id for each of `digests` that the catalog has."""
    query = select(photos.c.digest, photos.c.id).where(photos.c.digest.in_(digests))
    with store.open_connection() as connection:
        return dict(connection.execute(query).all())


def get_digest(store: Store, photo_id: int) -> bytes | None:
    """Return a photo's digest, or None if there is no such photo."""
    # Unlike `==`, `in_ids` accepts a user-supplied id that does not fit in 64 bits.
    query = select(photos.c.digest).where(in_ids(photos.c.id, [photo_id]))
    with store.open_connection() as connection:
        return connection.execute(query).scalar()


def get_photos_by_id(store: Store, photo_ids: Iterable[SupportsInt]) -> dict[int, PhotoRecord]:
    """Return the record of each of `photo_ids` that exists."""
    with store.open_connection() as connection:
        return {
            row.id: PhotoRecord(
                id=row.id,
                digest=row.digest,
                last_path=row.last_path,
                format=row.format,
                width=row.width,
                height=row.height,
                taken_at=row.taken_at,
                camera=row.camera,
                frame_count=row.frame_count,
                is_damaged=row.is_damaged,
                rating=row.rating,
                keywords=row.keywords,
                location=row.location,
                metadata_field_count=row.metadata_field_count,
                software=row.software,
            )
            for row in connection.execute(select(photos).where(in_ids(photos.c.id, photo_ids)))
        }


def get_image_sizes(store: Store, photo_ids: Iterable[SupportsInt]) -> dict[int, tuple[int, int]]:
    """Return `(width, height)` by photo id."""
    query = select(photos.c.id, photos.c.width, photos.c.height)
    with store.open_connection() as connection:
        rows = connection.execute(query.where(in_ids(photos.c.id, photo_ids)))
        return {photo_id: (width, height) for photo_id, width, height in rows}


def find_existing_ids(connection: Connection, photo_ids: Iterable[SupportsInt]) -> set[int]:
    """Return those of `photo_ids` that exist in the caller's transaction."""
    return set(connection.scalars(select(photos.c.id).where(in_ids(photos.c.id, photo_ids))))


def get_encoder_ids(store: Store, digest: bytes, *, exact_only: bool = False) -> set[int]:
    """Return the ids of the encoders that have embedded the photo with `digest`.

    With `exact_only`, a provisional vector does not count.
    """
    query = _SELECT_EXACT_ENCODER_IDS if exact_only else _SELECT_ENCODER_IDS
    with store.open_connection() as connection:
        return set(connection.scalars(query, {"digest": digest}))


def find_missing_vectors(store: Store, encoder_id: int, photo_ids: Collection[int]) -> set[int]:
    """Return those of `photo_ids` that have no vector from `encoder_id`."""
    query = select(vectors.c.photo_id).where(
        in_ids(vectors.c.photo_id, photo_ids), vectors.c.encoder_id == encoder_id
    )
    with store.open_connection() as connection:
        return set(photo_ids).difference(connection.scalars(query))


def load_vectors(
    store: Store, encoder_id: int, photo_ids: Iterable[SupportsInt]
) -> tuple[Ids, Vectors]:
    """Load the embeddings of `photo_ids`, in that order, omitting photos that have none.

    Returns:
        The `(n,)` ids of the photos that have an embedding, and the `(n, dimension)` embeddings.
        If `n` is 0, the dimension is 0 too.
    """
    requested_ids = [int(photo_id) for photo_id in photo_ids]
    query = select(vectors.c.photo_id, vectors.c.vector).where(
        in_ids(vectors.c.photo_id, requested_ids), vectors.c.encoder_id == encoder_id
    )
    with store.open_connection() as connection:
        blobs_by_photo = dict(connection.execute(query).all())
    embedded_ids = [photo_id for photo_id in requested_ids if photo_id in blobs_by_photo]
    blobs = [blobs_by_photo[photo_id] for photo_id in embedded_ids]
    return np.array(embedded_ids, np.int64), deserialize_vectors(blobs)


def get_last_vector_id(store: Store) -> int:
    """Return the largest vector id, or 0. Ids only grow, so a cache can use it as a watermark."""
    with store.open_connection() as connection:
        return connection.scalar(select(func.max(vectors.c.id))) or 0


def iter_vector_batches(
    store: Store, encoder_id: int, after_id: int, last_id: int
) -> Iterator[tuple[Ids, Vectors]]:
    """Yield non-empty batches of photo ids and embeddings for vector ids in (after_id, last_id]."""
    query = select(vectors.c.photo_id, vectors.c.vector).where(vectors.c.encoder_id == encoder_id)
    for batch_after_id in range(after_id, last_id, ROWS_PER_BATCH):
        batch_last_id = min(batch_after_id + ROWS_PER_BATCH, last_id)
        batch_query = query.where(vectors.c.id > batch_after_id, vectors.c.id <= batch_last_id)
        with store.open_connection() as connection:
            rows = connection.execute(batch_query).all()
        if rows:
            photo_ids = np.array([photo_id for photo_id, _ in rows], np.int64)
            yield photo_ids, deserialize_vectors([blob for _, blob in rows])


def serialize_vector(vector: Vectors) -> bytes:
    """Encode one embedding as little-endian float16."""
    return vector.astype(_STORAGE_DTYPE).tobytes()


def deserialize_vectors(blobs: Sequence[bytes]) -> Vectors:
    """Decode serialized embeddings to an L2-normalized `(len(blobs), dimension)` array."""
    values = np.frombuffer(b"".join(blobs), _STORAGE_DTYPE)
    return l2_normalize(values.reshape(len(blobs), -1 if blobs else 0))


def parse_concatenated_ids(concatenated_ids: str | None) -> Ids:
    """Parse the result of SQL's `group_concat`, which is far cheaper than one row per id."""
    return np.fromstring(concatenated_ids or "", np.int64, sep=",")


def convert_timestamp(timestamp: float) -> datetime:
    """Convert a file's timestamp to local time, for a photo that has no capture time."""
    try:
        return datetime.fromtimestamp(timestamp)
    except OSError, OverflowError, ValueError:  # Some file systems report out-of-range values.
        return datetime(1970, 1, 1)


def build_photo_row(photo: NewPhoto) -> dict[str, object]:
    """Return the values of the `photos` table's columns, by key."""
    return {
        "digest": photo.digest,
        "last_path": photo.last_path,
        "format": photo.format,
        "width": photo.width,
        "height": photo.height,
        "taken_at": photo.taken_at,
        "camera": photo.camera,
        "frame_count": photo.frame_count,
        "is_damaged": photo.is_damaged,
        "rating": photo.rating,
        "keywords": photo.keywords,
        "location": photo.location,
        "metadata_field_count": photo.metadata_field_count,
        "software": photo.software,
    }
