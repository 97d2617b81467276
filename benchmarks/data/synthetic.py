"""A real library of any size, filled with synthetic embeddings that are mixed from real ones.

Each embedding is a random combination of four photos of one dataset, weighted so as to preserve
that dataset's mean and covariance. The catalog lists files that do not exist. They are in albums
of 1,000, each from one dataset, under 100 top-level directories, and their capture times increase
evenly over 20 years.
"""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np

from benchmarks.data.photo_directories import get_flickr_directory
from benchmarks.support import timing
from benchmarks.support.cache import get_or_create
from benchmarks.support.reporting import log_status
from nearshot import Library
from nearshot.arrays import Ids, Vectors, l2_normalize
from nearshot.store.database import CATALOG_FILENAME, Store
from nearshot.store.file_queries import FileFilter, get_photo_ids
from nearshot.store.photos import load_vectors, serialize_vector
from nearshot.store.thumbnails import get_thumbnail_path, save_thumbnail

ROOT_DIRECTORY = os.path.abspath("/nearshot-synthetic")
TOP_DIRECTORY_COUNT = 100
PHOTOS_PER_ALBUM = 1000
PARENTS_PER_PHOTO = 4
START_TIME, END_TIME = datetime(2006, 1, 1), datetime(2026, 1, 1)
COMMON_CAMERAS = ("Apple iPhone 15", "Google Pixel 8", "Canon EOS R6", "SONY ILCE-7M4")
RARE_CAMERA = "Leica M11"
RARE_CAMERA_INTERVAL = 10_000  # Photo ids that are multiples of this have the rare camera.
QUERY_PHOTO_COUNT = 100
"""Real photos held out of every mix. Their ids follow the synthetic ones, and they have no file."""

_INSERT_PHOTO = """INSERT INTO photos (id, digest, taken, camera, seen_at, format, width, height,
    frames, damaged, keywords, fields) VALUES (?, ?, ?, ?, ?, 'JPEG', 4000, 3000, 1, 0, '[]', 40)"""
_INSERT_FILE = """INSERT INTO files (photo_id, directory_id, path, taken, size, modified, changed,
    pending) VALUES (?, ?, ?, ?, 3000000, 1e9, 1e9, 0)"""
_INSERT_VECTOR = "INSERT INTO vectors (photo_id, encoder_id, vector) VALUES (?, ?, ?)"
_INSERT_DIRECTORY = "INSERT OR IGNORE INTO directories (path, mounted, offline) VALUES (?, 0, 0)"


@dataclass(frozen=True)
class _SourceEmbeddings:
    """The real photos. A row is an index into `photo_ids` and `vectors`."""

    photo_ids: Ids
    vectors: Vectors
    parent_rows_by_dataset: list[Ids]
    query_rows: Ids


def prepare_synthetic_library(
    photo_count: int, data_directory: Path, work_directory: Path, *, with_thumbnails: bool = False
) -> Path:
    """Return a cached library with photo ids 1 to `photo_count`.

    It has no vector index yet: the first search builds one.
    """

    def create_library(library_path: Path) -> None:
        dataset_directories = [get_flickr_directory(data_directory), data_directory / "grocery"]
        source_path = work_directory / "grocery.nearshot"
        timing.index_directories(source_path, *dataset_directories)
        with Library(source_path) as source_library:
            source = _load_source_embeddings(source_library, dataset_directories)
            log_status(f"Generating {photo_count:,} synthetic photos")
            with Library(library_path) as empty_library:
                encoder_id = empty_library.registry.get_text_model().encoder_id
            catalog_path = library_path / CATALOG_FILENAME
            main_parent_ids = _fill_catalog(catalog_path, encoder_id, source, photo_count)
            if with_thumbnails:
                _link_thumbnails(source_library, library_path, main_parent_ids)

    suffix = "-thumbnails" if with_thumbnails else ""
    library_name = f"synthetic-{photo_count}{suffix}.nearshot"
    return get_or_create(work_directory / library_name, create_library)


def get_top_directory(index: int) -> str:
    """Return the path of a top-level directory. Number 0 holds the lowest 1% of the photo ids."""
    return os.path.join(ROOT_DIRECTORY, f"{index:02}")


def get_query_photo_ids(photo_count: int) -> range:
    """Return the ids of the held-out real photos in a library of `photo_count` synthetic ones."""
    return range(photo_count + 1, photo_count + QUERY_PHOTO_COUNT + 1)


def _load_source_embeddings(
    library: Library, dataset_directories: Sequence[Path]
) -> _SourceEmbeddings:
    ids_by_dataset = [
        get_photo_ids(library.store, FileFilter(directories=[str(directory.resolve())]))
        for directory in dataset_directories
    ]
    encoder_id = library.registry.get_text_model().encoder_id
    photo_ids, vectors = load_vectors(library.store, encoder_id, np.concatenate(ids_by_dataset))
    query_rows = np.linspace(0, len(photo_ids) - 1, QUERY_PHOTO_COUNT).astype(np.int64)
    parent_rows_by_dataset = [
        np.setdiff1d(np.flatnonzero(np.isin(photo_ids, dataset_ids)), query_rows)
        for dataset_ids in ids_by_dataset
    ]
    return _SourceEmbeddings(photo_ids, vectors, parent_rows_by_dataset, query_rows)


def _iter_albums(photo_count: int) -> Iterator[tuple[str, range]]:
    """Yield each album's directory and photo ids."""
    for top_index in range(TOP_DIRECTORY_COUNT):
        first_id = photo_count * top_index // TOP_DIRECTORY_COUNT + 1
        last_id = photo_count * (top_index + 1) // TOP_DIRECTORY_COUNT
        photo_ids = range(first_id, last_id + 1)
        for album_index, start in enumerate(range(0, len(photo_ids), PHOTOS_PER_ALBUM)):
            album_directory = os.path.join(get_top_directory(top_index), f"{album_index:04}")
            yield album_directory, photo_ids[start : start + PHOTOS_PER_ALBUM]


def _mix_embeddings(
    source: _SourceEmbeddings, dataset_means: list[Vectors], count: int, rng: np.random.Generator
) -> tuple[Vectors, Ids]:
    """Sample `count` embeddings from one random dataset, with the id of each one's main parent.

    An embedding is `mean + sum(weight * (parent - mean))`, normalized. The squared weights sum
    to 1, which preserves the covariance. The main parent has the largest weight.
    """
    dataset_index = rng.integers(len(dataset_means))
    candidate_rows = source.parent_rows_by_dataset[dataset_index]
    parent_rows = rng.choice(candidate_rows, (count, PARENTS_PER_PHOTO))
    weights = np.sqrt(rng.dirichlet([0.5] * PARENTS_PER_PHOTO, count)).astype(np.float32)
    mixed_vectors = (weights[:, None] @ source.vectors[parent_rows])[:, 0]
    mixed_vectors += (1 - weights.sum(axis=1, keepdims=True)) * dataset_means[dataset_index]
    main_parent_rows = parent_rows[np.arange(count), weights.argmax(axis=1)]
    return l2_normalize(mixed_vectors), source.photo_ids[main_parent_rows]


def _fill_catalog(
    catalog_path: Path, encoder_id: int, source: _SourceEmbeddings, photo_count: int
) -> Ids:
    """Insert all rows with plain SQL, and return each synthetic photo's main parent id."""
    rng = np.random.default_rng(0)
    dataset_means = [source.vectors[rows].mean(axis=0) for rows in source.parent_rows_by_dataset]
    main_parent_ids = []
    with closing(sqlite3.connect(catalog_path)) as connection, connection:
        connection.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")

        def insert_photo(photo_id: int, path: bytes, vector: Vectors) -> None:
            digest = _make_digest(photo_id, photo_count)
            taken_at = _format_capture_time(photo_id, photo_count)
            camera = _get_camera(photo_id)
            connection.execute(_INSERT_PHOTO, (photo_id, digest, taken_at, camera, path))
            connection.execute(_INSERT_VECTOR, (photo_id, encoder_id, serialize_vector(vector)))

        connection.execute("INSERT INTO folders VALUES (?)", [os.fsencode(ROOT_DIRECTORY)])
        for album_directory, photo_ids in _iter_albums(photo_count):
            for directory in (ROOT_DIRECTORY, os.path.dirname(album_directory)):
                connection.execute(_INSERT_DIRECTORY, [os.fsencode(directory)])
            album_id = connection.execute(
                _INSERT_DIRECTORY, [os.fsencode(album_directory)]
            ).lastrowid
            vectors, album_parent_ids = _mix_embeddings(source, dataset_means, len(photo_ids), rng)
            main_parent_ids.append(album_parent_ids)
            for photo_id, vector in zip(photo_ids, vectors, strict=True):
                path = os.fsencode(f"{album_directory}{os.sep}IMG_{photo_id:08}.jpg")
                insert_photo(photo_id, path, vector)
                taken_at = _format_capture_time(photo_id, photo_count)
                connection.execute(_INSERT_FILE, (photo_id, album_id, path, taken_at))
        for photo_id, row in zip(get_query_photo_ids(photo_count), source.query_rows, strict=True):
            insert_photo(photo_id, b"elsewhere", source.vectors[row])
        connection.commit()
        connection.execute("PRAGMA journal_mode = WAL")
    return np.concatenate(main_parent_ids)


def _link_thumbnails(source_library: Library, library_path: Path, main_parent_ids: Ids) -> None:
    """Give each synthetic photo its main parent's thumbnail. Repeats are hard links."""
    paths_by_parent: dict[int, Path] = {}
    with closing(Store(library_path)) as store:
        for photo_id, parent_id in enumerate(main_parent_ids.tolist(), 1):
            digest = _make_digest(photo_id, len(main_parent_ids))
            thumbnail_path = get_thumbnail_path(store, digest)
            if parent_id in paths_by_parent:
                thumbnail_path.parent.mkdir(exist_ok=True)
                thumbnail_path.hardlink_to(paths_by_parent[parent_id])
            else:
                jpeg = source_library.thumbnail(parent_id)
                assert jpeg is not None
                save_thumbnail(store, digest, jpeg)
                paths_by_parent[parent_id] = thumbnail_path


def _make_digest(photo_id: int, photo_count: int) -> bytes:
    """Return a digest that is uniform like a hash, but increasing, which SQLite inserts faster."""
    return (photo_id * 2**256 // (photo_count + QUERY_PHOTO_COUNT + 1)).to_bytes(32)


def _get_camera(photo_id: int) -> str:
    if photo_id % RARE_CAMERA_INTERVAL == 0:
        return RARE_CAMERA
    return COMMON_CAMERAS[photo_id % len(COMMON_CAMERAS)]


def _format_capture_time(photo_id: int, photo_count: int) -> str:
    """Return the photo's capture time, in the text format that SQLAlchemy stores."""
    interval = (END_TIME - START_TIME) / photo_count
    return (START_TIME + interval * (photo_id - 1)).isoformat(" ", "microseconds")
