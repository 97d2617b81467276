"""The index matches an exact search of the catalog, with flat segments, PQ segments and none."""

import numpy as np
import pytest

from nearshot.arrays import l2_normalize
from nearshot.store import photos, segments
from nearshot.store.photos import NewPhoto
from nearshot.vector_index import builder
from nearshot.vector_index.index import VectorIndex
from tests.support.tiny_models import DIMENSION

K = 10
# Photo embeddings lie in a cone, as real ones do, and text embeddings lie outside it.
PHOTO_OFFSET = 0.3
TEXT_OFFSET = -0.1


class SyntheticCatalog:
    """Fills a library with random embeddings, and measures recall against exact search."""

    def __init__(self, library):
        self.store = library.store
        self.model = library.registry.get_text_model()
        self.rng = np.random.default_rng(0)
        self.vectors = np.empty((0, DIMENSION), np.float32)  # Row i has the photo id i + 1.

    def sample_vectors(self, count, offset):
        noise = self.rng.normal(size=(count, DIMENSION)) / np.arange(1, DIMENSION + 1) ** 0.5
        return l2_normalize(noise + offset)

    def add_photos(self, count):
        new_photos = [
            NewPhoto(
                digest=self.rng.bytes(32),
                last_path="unused.jpg",
                format="JPEG",
                width=1,
                height=1,
                vectors_by_encoder={self.model.encoder_id: vector},
            )
            for vector in self.sample_vectors(count, PHOTO_OFFSET)
        ]
        photos.add_photos(self.store, new_photos)
        photo_ids = range(1, len(self.vectors) + count + 1)
        _, self.vectors = photos.load_vectors(self.store, self.model.encoder_id, photo_ids)

    def create_index(self):
        return VectorIndex(
            self.store,
            self.model.id,
            self.model.encoder_id,
            DIMENSION,
            adapt_vectors=l2_normalize,
            load_calibration_queries=lambda: self.sample_vectors(100, TEXT_OFFSET),
        )

    def measure_recall(self, index, allowed_ids=None):
        """Return recall@K for text and photo queries, and assert that the scores are exact."""
        if allowed_ids is None:
            allowed_ids = np.arange(1, len(self.vectors) + 1)
        queries = [self.sample_vectors(20, TEXT_OFFSET), self.sample_vectors(20, PHOTO_OFFSET)]
        recalls = []
        for query in np.vstack(queries):
            expected_ids = allowed_ids[np.argsort(-self.vectors[allowed_ids - 1] @ query)[:K]]
            [scores], [ids] = index.search(query[None], K, allowed_ids)
            is_hit = ids >= 0
            assert set(ids[is_hit]) <= set(allowed_ids)
            expected_scores = self.vectors[ids[is_hit] - 1] @ query
            np.testing.assert_allclose(scores[is_hit], expected_scores, atol=1e-5)
            recalls.append(np.isin(expected_ids, ids).mean())
        return np.mean(recalls)

    def list_segments(self):
        return segments.list_segments(self.store, self.model.id)

    def list_segment_types(self):
        loaded_segments = [builder.load_segment(self.store, row) for row in self.list_segments()]
        return [type(segment).__name__ for segment in loaded_segments]


@pytest.fixture
def catalog(library, monkeypatch):
    monkeypatch.setattr(builder, "_MAX_FIRST_FLAT_SEGMENT_SIZE", 1000)
    monkeypatch.setattr(builder, "_MAX_LATER_FLAT_SEGMENT_SIZE", 200)
    monkeypatch.setattr(builder, "_MAX_SEGMENT_SIZE", 3000)
    # The cost model would otherwise bypass the PQ segments of such a small library.
    monkeypatch.setattr("nearshot.vector_index.index._is_exact_search_faster", lambda *_: False)
    return SyntheticCatalog(library)


def test_segment_type_depends_on_size_and_additions_do_not_rebuild(catalog):
    index = catalog.create_index()
    catalog.add_photos(500)
    assert catalog.measure_recall(index) == 1  # There is no segment yet.
    index.update_segments()
    assert catalog.list_segment_types() == ["FlatSegment"]

    catalog.add_photos(5000)
    index.update_segments()
    previous_segments = catalog.list_segments()
    catalog.add_photos(100)
    index.update_segments()
    assert catalog.list_segment_types() == ["PQSegment", "PQSegment", "FlatSegment"]
    assert catalog.list_segments()[:2] == previous_segments
    assert catalog.measure_recall(index) >= 0.99


def test_filtered_search_keeps_recall_at_any_selectivity(catalog):
    photo_count = 4500
    catalog.add_photos(photo_count)
    index = catalog.create_index()
    index.update_segments()
    for allowed_count, min_recall in [(2250, 0.99), (45, 1), (3, 1)]:
        allowed_ids = np.sort(catalog.rng.choice(photo_count, allowed_count, replace=False)) + 1
        assert catalog.measure_recall(index, allowed_ids) >= min_recall


@pytest.mark.parametrize(
    "corrupt_bytes",
    [lambda data: data[: len(data) // 2], lambda data: data[:-1] + b"?"],
    ids=["truncated", "last byte changed"],
)
def test_next_search_rebuilds_corrupt_segment(catalog, corrupt_bytes):
    catalog.add_photos(1500)
    catalog.create_index().update_segments()
    [segment_path] = catalog.store.cache_directory.glob("index/*.npy")
    segment_path.write_bytes(corrupt_bytes(segment_path.read_bytes()))
    assert catalog.create_index().find_problems()
    assert catalog.measure_recall(catalog.create_index()) >= 0.99
    assert not catalog.create_index().find_problems()


def test_finding_problems_writes_nothing_until_repairs_are_scheduled(catalog):
    catalog.add_photos(50)
    index = catalog.create_index()
    index.update_segments()
    with catalog.store.open_transaction() as connection:
        connection.exec_driver_sql("DELETE FROM vectors WHERE id = 1")

    [problem] = index.find_problems()
    assert [segment.is_stale for segment in catalog.list_segments()] == [False]
    index.schedule_repairs([problem])
    assert [segment.is_stale for segment in catalog.list_segments()] == [True]
    index.update_segments()
    assert index.find_problems() == []
