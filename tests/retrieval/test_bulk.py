"""`export` and `classify` across many batches, checked against the row-by-row store queries."""

import os
import shutil
import sys

import numpy as np
import pytest

from nearshot import NearshotError
from nearshot.commands.output import quote_path
from nearshot.retrieval import bulk
from nearshot.store import bulk_reads, file_queries, photos
from tests.support.images import save_image

LABELS = ["red", "blue sky", "green"]


@pytest.fixture
def photo_directory(library, tmp_path, monkeypatch):
    """An indexed directory with unusual names, and with copies in the same and in later batches."""
    monkeypatch.setattr(bulk_reads, "FILES_PER_BATCH", 3)
    directory = tmp_path / "photos"
    names = ["a/0.jpg", "a/1,2.jpg", "a/桜.jpg", "b/3.jpg", "b/4.jpg", "c/5.jpg", "c/6.jpg"]
    if sys.platform == "linux":
        names += ["b/new\nline.jpg", os.fsdecode(b"b/\xff.jpg")]
    for seed, name in enumerate(names):
        save_image(directory / name, seed)
    shutil.copyfile(directory / "a/0.jpg", directory / "a/0 copy.jpg")
    shutil.copytree(directory / "b", directory / "d")
    library.index(directory)
    return directory


def load_expected_rows(library):
    files = [file for batch in file_queries.iter_file_batches(library.store) for file in batch]
    encoder_id = library.registry.get_text_model().encoder_id
    _, vectors = photos.load_vectors(library.store, encoder_id, [file.photo_id for file in files])
    return files, vectors


def test_export_has_every_file_in_path_order(library, photo_directory, tmp_path):
    files, expected_vectors = load_expected_rows(library)
    assert library.export(tmp_path / "vectors.npz") == len(files)
    with np.load(tmp_path / "vectors.npz") as arrays:
        assert arrays["paths"].tolist() == [file.path for file in files]
        np.testing.assert_array_equal(arrays["vectors"], expected_vectors, strict=True)


def test_classify_lists_each_photo_once_under_its_first_path(library, photo_directory):
    files, vectors = load_expected_rows(library)
    scores = vectors @ library.registry.get_text_model().encoder.embed_texts(LABELS).T
    first_rows = {}
    for row, file in enumerate(files):
        first_rows.setdefault(file.photo_id, row)
    rows = list(first_rows.values())

    results = list(library.classify(LABELS))
    assert [str(result.path) for result in results] == [files[row].path for row in rows]
    assert [result.label for result in results] == [LABELS[scores[row].argmax()] for row in rows]
    np.testing.assert_allclose([result.score for result in results], scores[rows].max(1), atol=1e-5)

    directories = [photo_directory / "d", photo_directory / "c"]
    filtered_paths = [result.path for result in library.classify(LABELS, folders=directories)]
    assert filtered_paths == sorted(photo_directory.glob("[cd]/*"))


def test_classify_command_prints_one_quoted_line_per_photo(library, photo_directory, run_cli):
    expected_lines = [
        f"{result.label:8}  {result.score:6.3f}  {quote_path(result.path)}"
        for result in library.classify(LABELS)
    ]
    assert run_cli("classify", *LABELS).stdout.splitlines() == expected_lines


@pytest.mark.parametrize("row_count", [1, 32, 37])
@pytest.mark.parametrize("label_count", [3, 30])
def test_scores_equal_one_matrix_product(row_count, label_count):
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((row_count, 768), np.float32)
    label_vectors = rng.standard_normal((label_count, 768), np.float32)
    scores = bulk._compute_scores(vectors, label_vectors)
    np.testing.assert_allclose(scores, vectors @ label_vectors.T, atol=1e-3, strict=True)


def test_photos_forgotten_after_listing_fail_export_and_are_not_classified(
    library, photo_directory, tmp_path, monkeypatch
):
    encoder_id = library.registry.get_text_model().encoder_id
    batches = list(
        bulk_reads.iter_embedded_files(library.store, encoder_id, file_queries.ALL_FILES)
    )
    library.forget(photo_directory / "a")
    expected_paths = [result.path for result in library.classify(LABELS)]
    monkeypatch.setattr(bulk, "iter_embedded_files", lambda *_: iter(batches))

    assert [result.path for result in library.classify(LABELS)] == expected_paths
    with pytest.raises(NearshotError, match="during the export"):
        library.export(tmp_path / "vectors.npz")
    assert not list(tmp_path.glob("*.npz")) + list(tmp_path.glob(".*.partial"))
