"""Compare two photos, which need not be indexed, by embedding distance and by their pixels."""

from dataclasses import dataclass

import numpy as np

from nearshot.duplicates.matching.matcher import FeatureMatcher
from nearshot.duplicates.types import Kind
from nearshot.duplicates.verification.pair_marks import PairMarks
from nearshot.duplicates.verification.pairs import IncompleteComparisonError, PairVerifier
from nearshot.indexer.ingest import PhotoSource, embed_photos
from nearshot.registry.context import LibraryContext
from nearshot.store.database import Store
from nearshot.store.photos import get_photos_by_id


@dataclass(frozen=True)
class Comparison:
    """The result of `Library.compare`."""

    distance: float
    """The Euclidean distance between the photo model's unit vectors, from 0 to 2."""
    same: bool | None
    """Whether they show the same subject. None until training has calibrated a threshold."""
    kind: Kind | None
    """How one duplicates the other, or None if it does not."""


def compare_photos(
    context: LibraryContext, source_a: PhotoSource, source_b: PhotoSource
) -> Comparison:
    """Compare two photos, each given by path or id. New files are embedded into the catalog."""
    model = context.registry.get_photo_model()
    photo_ids, vectors = embed_photos(context, model, [source_a, source_b])
    vector_a, vector_b = model.adapt_image_embeddings(vectors)
    distance = float(np.linalg.norm(vector_a - vector_b))
    threshold = model.head.pair_threshold if model.head else None
    is_same = None if threshold is None else distance <= threshold
    kind = _classify_pair(context.store, *sorted(photo_ids.tolist()))
    return Comparison(distance=distance, same=is_same, kind=kind)


def _classify_pair(store: Store, photo_id_a: int, photo_id_b: int) -> Kind | None:
    if photo_id_a == photo_id_b:
        return Kind.IDENTICAL
    photos = get_photos_by_id(store, [photo_id_a, photo_id_b])
    with FeatureMatcher(store) as matcher:
        verifier = PairVerifier(store, matcher)
        try:
            result = verifier.verify_pair(photos[photo_id_a], photos[photo_id_b])
        except IncompleteComparisonError as error:
            result = error.partial_result
    return PairMarks(store).override_result(photo_id_a, photo_id_b, result).kind
