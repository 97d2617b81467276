"""Embeddings of query images. Unlike `indexer.ingest`, this writes nothing to the library."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nearshot.arrays import Vectors
from nearshot.errors import NotFound, UsageError
from nearshot.media import files
from nearshot.media.formats import UnreadableImageError
from nearshot.paths import AnyPath, make_absolute
from nearshot.registry.models import Model
from nearshot.store import photos
from nearshot.store.database import Store

if TYPE_CHECKING:
    from PIL import Image

type QueryImage = AnyPath | int | bytes | Image.Image
"""A path, a photo id, the bytes of an image file, or a Pillow image."""


def embed_query_images(store: Store, model: Model, query_images: Sequence[QueryImage]) -> Vectors:
    """Return the `(len(query_images), dimension)` embeddings from `model`'s encoder.

    An image whose embedding is in the catalog is not decoded.

    Raises:
        UsageError: If an image is unreadable or has an unsupported type.
        NotFound: If a photo id has no embedding.
    """
    vectors = np.empty((len(query_images), model.encoder.spec.dimension), np.float32)
    for row, query_image in enumerate(query_images):
        vector = _load_stored_vector(store, model, query_image)
        if vector is None:
            with _translate_read_errors(query_image):
                vector = _decode_and_embed(model, query_image)
        vectors[row] = vector
    return vectors


def find_photo_id(store: Store, query_image: QueryImage) -> int | None:
    """Return an id unchanged, or the id of the photo with a file's digest. Otherwise None.

    Raises:
        UsageError: If `query_image` is the path of an unreadable file.
    """
    if isinstance(query_image, int | np.integer):
        return int(query_image)
    if not isinstance(query_image, str | os.PathLike):
        return None
    with _translate_read_errors(query_image):
        digest = files.compute_digest(make_absolute(query_image))
    return photos.get_ids_by_digest(store, [digest]).get(digest)


def _load_stored_vector(store: Store, model: Model, query_image: QueryImage) -> Vectors | None:
    photo_id = find_photo_id(store, query_image)
    if photo_id is None:
        return None
    _, vectors = photos.load_vectors(store, model.encoder_id, [photo_id])
    return vectors[0] if len(vectors) else None


def _decode_and_embed(model: Model, query_image: QueryImage) -> Vectors:
    from PIL import Image

    from nearshot.media.reader import normalize_pillow_image, read_image

    transform = model.encoder.spec.transform
    if isinstance(query_image, int | np.integer):
        raise NotFound(f"There is no photo {query_image}.")
    if isinstance(query_image, bytes):
        image = read_image(BytesIO(query_image), transform.min_short_side).image
    elif isinstance(query_image, str | os.PathLike):
        image = read_image(Path(make_absolute(query_image)), transform.min_short_side).image
    elif isinstance(query_image, Image.Image):
        image = normalize_pillow_image(query_image)
    else:
        raise UsageError(
            "A query image must be a path, a photo id, bytes or a Pillow image, "
            f"got {type(query_image).__name__}."
        )
    vector: Vectors = model.encoder.embed_pixels(transform(image)[None])[0]
    return vector


@contextmanager
def _translate_read_errors(query_image: QueryImage) -> Iterator[None]:
    try:
        yield
    except (UnreadableImageError, OSError) as error:
        name = "the query image"
        if isinstance(query_image, str | os.PathLike):
            name = os.fspath(query_image)
        reason = error.strerror if isinstance(error, OSError) else error.reason
        raise UsageError(f"Cannot read {name}: {reason}. Pass the path of a photo.") from error
