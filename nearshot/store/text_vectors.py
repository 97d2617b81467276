"""The cache of text embeddings, so that no training run embeds a text again."""

from collections.abc import Sequence

from sqlalchemy import insert, select

from nearshot.arrays import Vectors
from nearshot.store.database import Store
from nearshot.store.photos import deserialize_vectors, serialize_vector
from nearshot.store.schema import text_vectors


def find_missing_texts(store: Store, encoder_id: int, texts: Sequence[str]) -> list[str]:
    """Return the distinct `texts` that have no embedding from `encoder_id`, in their order."""
    query = select(text_vectors.c.text).where(
        text_vectors.c.encoder_id == encoder_id, text_vectors.c.text.in_(texts)
    )
    with store.open_connection() as connection:
        cached_texts = set(connection.scalars(query))
    return [text for text in dict.fromkeys(texts) if text not in cached_texts]


def save_text_vectors(
    store: Store, encoder_id: int, texts: Sequence[str], vectors: Vectors
) -> None:
    """Cache `(len(texts), dimension)` embeddings. A text that is already cached is unchanged."""
    rows = [
        {"encoder_id": encoder_id, "text": text, "vector": serialize_vector(vector)}
        for text, vector in zip(texts, vectors, strict=True)
    ]
    with store.open_transaction() as connection:
        connection.execute(insert(text_vectors).prefix_with("OR IGNORE"), rows)


def load_text_vectors(store: Store, encoder_id: int, texts: Sequence[str]) -> Vectors:
    """Return the `(len(texts), dimension)` embeddings of `texts`, which must all be cached."""
    query = select(text_vectors.c.text, text_vectors.c.vector).where(
        text_vectors.c.encoder_id == encoder_id, text_vectors.c.text.in_(texts)
    )
    with store.open_connection() as connection:
        blobs_by_text = dict(connection.execute(query).all())
    return deserialize_vectors([blobs_by_text[text] for text in texts])
