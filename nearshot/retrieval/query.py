"""Construction of a query vector from texts, query images and relevance feedback."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nearshot.arrays import Vectors, l2_normalize
from nearshot.registry.context import LibraryContext
from nearshot.registry.models import Model, ModelRegistry
from nearshot.retrieval.query_images import QueryImage, embed_query_images
from nearshot.retrieval.texts import embed_texts
from nearshot.store import marks, photos
from nearshot.store.database import Store

MAX_QUERY_TERMS = 1000
"""The limit on the combined length of `like`, `avoid` and `unlike`."""

# Image-image cosines spread about three times as widely as text-image cosines, so an image at full
# weight would dominate a text in the same query.
_IMAGE_WEIGHT_WITH_TEXT = 0.3
_NEGATIVE_WEIGHT = 0.5

_FEEDBACK_STEP_COUNT = 50
_FEEDBACK_LEARNING_RATE = 0.02
_FEEDBACK_LOGIT_SCALE = 100
_FEEDBACK_L2_PENALTY = 0.1


@dataclass(frozen=True, eq=False)
class Query:
    """A `(dimension,)` unit vector to search for, in the vector index of `model`."""

    model: Model
    vector: Vectors
    match_threshold: float | None = None
    """The cosine below which a hit is weak, or None if no threshold is calibrated."""
    marks: dict[int, bool] = field(default_factory=dict)
    """By photo id, whether the user marked the photo right (True) or wrong for this text."""
    feedback_vector: Vectors | None = None
    """`vector` after relevance feedback from `marks`, or None if there are no marks."""


def build_queries(
    context: LibraryContext,
    texts: Sequence[str | None],
    like: Sequence[QueryImage] = (),
    avoid: Sequence[str] = (),
    unlike: Sequence[QueryImage] = (),
) -> list[Query]:
    """Build one query per item of `texts`, as positive minus negative centroids (Rocchio).

    Args:
        context: The open library.
        texts: Texts from `validate_query_text`, with None for a query that has only images.
        like: Positive images, shared by all queries.
        avoid: Negative texts from `validate_query_text`, shared by all queries.
        unlike: Negative images, shared by all queries.
    """
    query_texts = [text for text in texts if text]
    if query_texts and len(query_texts) < len(texts):  # Image-only queries may use another model.
        text_queries = iter(build_queries(context, query_texts, like, avoid, unlike))
        [image_query] = build_queries(context, [None], like, avoid, unlike)
        return [next(text_queries) if text else image_query for text in texts]

    store, registry = context.store, context.registry
    has_text = bool(query_texts or avoid)
    model = registry.get_text_model() if has_text else registry.get_photo_model()
    text_vectors = embed_texts(model, [*query_texts, *avoid])
    query_text_vectors, avoid_vectors = np.split(text_vectors, [len(query_texts)])
    image_vectors = embed_query_images(store, model, [*like, *unlike])
    like_vectors, unlike_vectors = np.split(image_vectors, [len(like)])
    image_weight = _IMAGE_WEIGHT_WITH_TEXT if has_text else 1

    def combine_terms(query_model: Model, positive_text_vectors: Vectors) -> Vectors:
        positive = _sum_centroids(query_model, positive_text_vectors, like_vectors, image_weight)
        negative = _sum_centroids(query_model, avoid_vectors, unlike_vectors, image_weight)
        return l2_normalize(positive - _NEGATIVE_WEIGHT * negative)

    if not query_texts:
        query_model = registry.get_base_model(model) if avoid else model
        return [Query(query_model, combine_terms(query_model, query_text_vectors))] * len(texts)

    is_plain_text = not (like or avoid or unlike)  # Thresholds are calibrated only for this case.
    queries = []
    for text, text_vector in zip(query_texts, query_text_vectors, strict=True):
        query_model = select_query_model(registry, model, text_vector[None])
        threshold = _get_match_threshold(query_model, text_vector) if is_plain_text else None
        query = Query(query_model, combine_terms(query_model, text_vector[None]), threshold)
        queries.append(_apply_marks(store, query, text))
    return queries


def select_query_model(registry: ModelRegistry, model: Model, text_vectors: Vectors) -> Model:
    """Return `model` if its head's gate accepts all of `text_vectors`, else its base model."""
    if model.head and model.head.accepts_text(text_vectors).all():
        return model
    return registry.get_base_model(model)


def apply_relevance_feedback(
    query_vector: Vectors, positives: Vectors, negatives: Vectors
) -> Vectors:
    """Adjust a query so that `positives` outrank `negatives`, without changing the model.

    This is gradient descent on a pairwise logistic loss, with an L2 penalty on the distance from
    `query_vector`.

    Args:
        query_vector: Shaped `(dimension,)`.
        positives: The `(P, dimension)` embeddings of the photos that are marked right.
        negatives: The `(N, dimension)` embeddings of the photos that are marked wrong.

    Returns:
        A `(dimension,)` unit vector, which is `query_vector` if either set is empty.
    """
    if not len(positives) or not len(negatives):
        return query_vector
    vector = query_vector.copy()
    for _ in range(_FEEDBACK_STEP_COUNT):
        margins = (positives @ vector)[:, None] - negatives @ vector  # (P, N)
        pair_weights = 1 / (1 + np.exp(_FEEDBACK_LOGIT_SCALE * margins)) / margins.size
        descent = pair_weights.sum(axis=1) @ positives - pair_weights.sum(axis=0) @ negatives
        penalty_gradient = _FEEDBACK_L2_PENALTY * (vector - query_vector)
        vector += _FEEDBACK_LEARNING_RATE * (descent - penalty_gradient)
    return l2_normalize(vector)


def _sum_centroids(
    model: Model, text_vectors: Vectors, image_vectors: Vectors, image_weight: float
) -> Vectors:
    """Add the unit centroids of the adapted texts and images. An empty set contributes zero."""
    text_centroid = l2_normalize(model.adapt_text_embeddings(text_vectors).sum(axis=0))
    image_centroid = l2_normalize(model.adapt_image_embeddings(image_vectors).sum(axis=0))
    return text_centroid + image_weight * image_centroid


def _get_match_threshold(model: Model, text_vector: Vectors) -> float | None:
    if model.head:
        return model.head.get_match_threshold(text_vector)
    return model.encoder.spec.match_threshold


def _apply_marks(store: Store, query: Query, text: str) -> Query:
    """Return `query` with the marks of `text`, and the feedback vector that they give."""
    is_right_by_photo = {
        mark.photo_id: mark.is_right for mark in marks.list_text_marks(store, text)
    }
    if not is_right_by_photo:
        return query
    photo_ids, stored_vectors = photos.load_vectors(
        store, query.model.encoder_id, is_right_by_photo
    )
    feedback_vector = query.vector
    if len(photo_ids):
        vectors = query.model.adapt_image_embeddings(stored_vectors)
        is_right = np.array([is_right_by_photo[photo_id] for photo_id in photo_ids.tolist()])
        positives, negatives = vectors[is_right], vectors[~is_right]
        feedback_vector = apply_relevance_feedback(query.vector, positives, negatives)
    return replace(query, marks=is_right_by_photo, feedback_vector=feedback_vector)
