"""Two-stage indexing. A second tiny checkpoint of the same dimension stands in for the student."""

import json
import logging
import os
import random
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from nearshot import Library, NearshotError, UsageError
from nearshot.encoders import base, checkpoints
from nearshot.encoders.openvino_backend import cache
from nearshot.indexer import runner
from nearshot.indexer.ingest import ingest_photos
from nearshot.media import cloud_files, files, reader
from nearshot.media.formats import UnreadableImageError
from nearshot.retrieval import shortlist
from nearshot.store import duplicates, file_queries, photos, provisional, thumbnails
from nearshot.trainer.config import TrainingOptions
from nearshot.vector_index import builder
from nearshot.web.routes.schemas.library import StatusResponse
from nearshot.web.routes.schemas.search import HitResponse
from tests.support.images import save_image
from tests.support.library_state import get_nonzero_counts
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("in_process_decoding")

PHOTO_COUNT = 24
SHORTLIST_SIZE = 6
TEXT = "a red square"

# Frequent commits and index updates let a kill interrupt every phase of a run.
CLI_SCRIPT = """
import sys
from nearshot.cli import main
from nearshot.encoders import checkpoints
from nearshot.indexer import index_updates, ingest, runner
student = checkpoints.resolve_checkpoint(sys.argv[1])
checkpoints.get_student_checkpoint = lambda checkpoint: student
runner.MIN_TWO_STAGE_BACKLOG = 1
ingest.COMMIT_INTERVAL_SECONDS = 0.002
index_updates.PHOTOS_PER_INDEX_UPDATE = 20
main(sys.argv[2:])
"""


@pytest.fixture(autouse=True)
def _use_tiny_student(tiny_image_model, monkeypatch):
    student = checkpoints.resolve_checkpoint(str(tiny_image_model))
    monkeypatch.setattr(checkpoints, "get_student_checkpoint", lambda checkpoint: student)
    monkeypatch.setattr(runner, "MIN_TWO_STAGE_BACKLOG", 10)
    monkeypatch.setattr(shortlist, "MAX_SHORTLIST_SIZE", SHORTLIST_SIZE)


def write_photos(directory, photo_count):
    for seed in range(photo_count):
        save_image(directory / f"{'ab'[seed % 2]}/{seed}.jpg", seed, camera=f"Camera {seed % 3}")
    return directory


@pytest.fixture
def photo_directory(tmp_path):
    """Photos in the subdirectories `a` and `b`."""
    return write_photos(tmp_path / "photos", PHOTO_COUNT)


@pytest.fixture
def reference_library(create_library, photo_directory, tmp_path):
    """`photo_directory`, indexed in a single stage."""
    with create_library(tmp_path / "reference") as library:
        library.index(photo_directory, single_stage=True)
        yield library


@pytest.fixture
def first_stage(library, photo_directory):
    """Leave `library` with a provisional vector for each photo of `photo_directory`."""
    stages = runner.Stages.FIRST_ONLY
    runner.index_directories(library.context, [str(photo_directory)], stages=stages)
    assert library.status().provisional == PHOTO_COUNT


def get_library_state(library):
    """Return each file's metadata, thumbnail and stored vector, by path."""
    store, encoder_id = library.store, library.registry.get_text_model().encoder_id
    state = {}
    for batch in file_queries.iter_file_batches(store):
        for file in batch:
            [photo] = photos.get_photos_by_id(store, [file.photo_id]).values()
            _, [vector] = photos.load_vectors(store, encoder_id, [photo.id])
            thumbnail = thumbnails.load_thumbnail(store, photo.digest)
            state[file.path] = replace(photo, id=0), thumbnail, vector.tobytes()
    return state


def get_ranking(library, **options):
    hits = library.search(**{"text": TEXT, "limit": 1000, **options})
    return [(hit.path, pytest.approx(hit.score, abs=1e-5), hit.provisional) for hit in hits]


def get_exact_paths(library):
    return {hit.path for hit in library.search(TEXT, limit=1000) if not hit.provisional}


def assert_libraries_equal(library, reference_library):
    status = library.status(check=True)
    assert (status.provisional, status.problems) == (0, [])
    assert get_library_state(library) == get_library_state(reference_library)
    assert get_ranking(library) == get_ranking(reference_library)


def test_index_runs_both_stages_and_hashes_once(
    library, reference_library, photo_directory, monkeypatch
):
    stage_log, hashed_paths = [], []
    compute_digest = files.compute_digest

    @contextmanager
    def record_stage(title, total, unit):
        increments = []
        yield increments.append
        stage_log.append((title, total, sum(increments)))

    def record_digest(path):
        hashed_paths.append(path)
        return compute_digest(path)

    monkeypatch.setattr(files, "compute_digest", record_digest)
    with Library(library.path, device="cpu", progress=record_stage) as observed_library:
        report = observed_library.index(photo_directory)

    assert get_nonzero_counts(report) == {"added": PHOTO_COUNT, "embedded": PHOTO_COUNT}
    assert stage_log[1:] == [
        ("Indexing (stage 1)", PHOTO_COUNT, PHOTO_COUNT),
        ("Refining (stage 2)", PHOTO_COUNT, PHOTO_COUNT),
    ]
    assert len(hashed_paths) == PHOTO_COUNT
    assert_libraries_equal(library, reference_library)


def test_small_backlog_takes_a_single_stage(library, photo_directory, monkeypatch):
    monkeypatch.setattr(runner, "MIN_TWO_STAGE_BACKLOG", PHOTO_COUNT + 1)
    library.search(TEXT, folders=photo_directory)
    assert library.status().provisional == 0


@pytest.mark.parametrize("error_type", [NearshotError, FileNotFoundError])
def test_unconvertible_student_falls_back_to_a_single_stage(
    library, reference_library, photo_directory, monkeypatch, caplog, error_type
):
    student, ensure_converted = checkpoints.get_student_checkpoint(None), cache.ensure_converted

    def convert_all_but_student(checkpoint):
        if checkpoint == student:
            raise error_type("conversion failed")
        return ensure_converted(checkpoint)

    monkeypatch.setattr(cache, "ensure_converted", convert_all_but_student)
    report = library.index(photo_directory)

    assert "single stage" in caplog.text
    assert "conversion failed" in caplog.text
    assert get_nonzero_counts(report) == {"added": PHOTO_COUNT, "embedded": PHOTO_COUNT}
    assert_libraries_equal(library, reference_library)


@pytest.fixture
def undecodable_path(first_stage, photo_directory, monkeypatch):
    """A provisional photo that no longer decodes, like a RAW file with only a tiny preview."""
    path, read_image = photo_directory / "a/0.jpg", reader.read_image

    def read_other_images(source, *arguments, **options):
        if source == path:
            raise UnreadableImageError("unsupported camera")
        return read_image(source, *arguments, **options)

    monkeypatch.setattr(reader, "read_image", read_other_images)
    return path


def test_second_stage_skips_an_undecodable_file(library, undecodable_path, request):
    report = library.index()
    reference_library = request.getfixturevalue("reference_library")
    assert [skipped.reason for skipped in report.skipped] == ["unsupported camera"]
    assert report.skipped == reference_library.status().skipped
    assert_libraries_equal(library, reference_library)


def test_distillation_has_only_exact_targets(library, undecodable_path, tmp_path, request, caplog):
    from nearshot.trainer.finetune.student_launcher import _create_job

    teacher, options = library.registry.get_text_model(), TrainingOptions(distill=True)
    job = _create_job(library.context, teacher, options, tmp_path / "checkpoint")

    assert "1 photo(s) have no readable file" in caplog.text
    reference_state = get_library_state(request.getfixturevalue("reference_library"))
    targets = zip(job.paths_by_row.values(), job.teacher_embeddings, strict=True)
    assert {str(path): vector.tobytes() for path, vector in targets} == {
        path: vector_bytes for path, (_, _, vector_bytes) in reference_state.items()
    }


@pytest.mark.usefixtures("first_stage")
def test_second_stage_does_not_download_evicted_files(library, tmp_path, monkeypatch):
    monkeypatch.setattr(cloud_files, "is_cloud_placeholder", lambda path, stat: True)
    assert library.export(tmp_path / "vectors.npz") == PHOTO_COUNT
    assert library.status().provisional == PHOTO_COUNT


@pytest.mark.usefixtures("first_stage")
def test_export_validates_its_path_before_the_second_stage(library, tmp_path):
    with pytest.raises(UsageError, match="Cannot export"):
        library.export(tmp_path / "vectors.csv")
    assert library.status().provisional == PHOTO_COUNT


@pytest.mark.usefixtures("first_stage")
def test_plain_search_flags_hits_and_embeds_nothing(library, run_cli):
    hits = library.search(TEXT, limit=1000)
    assert [hit.provisional for hit in hits] == [True] * PHOTO_COUNT
    assert library.thumbnail(hits[0].id).startswith(b"\xff\xd8")
    assert "(provisional)" in run_cli("search", TEXT).stdout
    assert json.loads(run_cli("search", TEXT, "--json").stdout)["hits"][0]["provisional"]
    assert f"Provisional: {PHOTO_COUNT} photos" in run_cli("status").stdout
    assert json.loads(run_cli("status", "--json").stdout)["provisional"] == PHOTO_COUNT
    assert HitResponse.from_hit(hits[0]).model_dump(by_alias=True)["provisional"]
    status_response = StatusResponse.from_status(library.status())
    assert status_response.model_dump(by_alias=True)["provisional"] == PHOTO_COUNT


def test_search_in_new_directory_answers_after_first_stage(library, photo_directory, run_cli):
    result = run_cli("search", TEXT, "--in", photo_directory)
    remaining_count = PHOTO_COUNT - SHORTLIST_SIZE
    assert library.status().provisional == remaining_count
    assert f"{remaining_count} photo(s) still have provisional" in result.stderr
    assert "`nearshot index`" in result.stderr

    report = library.index()
    assert get_nonzero_counts(report) == {"unchanged": PHOTO_COUNT, "embedded": remaining_count}


@pytest.mark.usefixtures("first_stage")
def test_search_refines_best_hits_and_ranks_again(library, reference_library, photo_directory):
    best_paths = {hit.path for hit in library.search(TEXT, limit=SHORTLIST_SIZE)}
    exact_scores = {path: score for path, score, _ in get_ranking(reference_library)}

    hits = library.search(TEXT, folders=photo_directory, limit=1000)

    assert len(hits) == PHOTO_COUNT
    assert hits == sorted(hits, key=lambda hit: -hit.score)
    assert {hit.path: hit.score for hit in hits if not hit.provisional} == {
        path: exact_scores[path] for path in best_paths
    }
    list(library.search_each(["a dog", "a cat", "sky"], folders=photo_directory, limit=1000))
    assert len(get_exact_paths(library)) == 2 * SHORTLIST_SIZE


def test_shortlist_stops_once_the_top_hits_are_exact():
    provisional_ids, refined_batches = {3, 5, 7, 8, 9}, []
    rankings = [[0, 1, 2, 3, 4, 5, 6, 7, 8, 9], [7, 0, 1, 2, 4, 6, 8, 9, 3, 5]]

    def rank_candidates(hit_count):
        top_ids = rankings[min(len(refined_batches), 1)][:hit_count]
        return [{photo_id: top_ids.index(photo_id) for photo_id in provisional_ids & {*top_ids}}]

    # The photos stay provisional, as unreadable ones would, and must not be attempted again.
    shortlist.refine_shortlist(rank_candidates, refined_batches.append, limit=2)
    assert refined_batches == [[3, 5], [7]]


@pytest.mark.usefixtures("first_stage")
@pytest.mark.parametrize("obstacle", ["busy", "read-only"])
def test_search_answers_if_it_cannot_refine(library, photo_directory, obstacle, monkeypatch):
    revision = library.registry.get_text_model().checkpoint.revision
    monkeypatch.setitem(base._MATCH_LOGITS, revision, -100)
    with Library(library.path, device="cpu") as searcher, library.store.acquire_lock("testing"):
        searcher.store.is_read_only = obstacle == "read-only"
        for limit in (PHOTO_COUNT, None):
            hits = searcher.search(TEXT, folders=photo_directory, limit=limit)
            assert [hit.provisional for hit in hits] == [True] * PHOTO_COUNT


@pytest.mark.usefixtures("first_stage")
@pytest.mark.parametrize("operation", ["duplicates", "classify", "search --all", "mark"])
def test_operation_finishes_only_its_own_photos(library, photo_directory, operation, monkeypatch):
    revision = library.registry.get_text_model().checkpoint.revision
    monkeypatch.setitem(base._MATCH_LOGITS, revision, -100)
    scope = {"folders": photo_directory / "a", "refresh": False}
    with Library(library.path, device="cpu") as reopened:
        operations = {
            "duplicates": lambda: reopened.duplicates(**scope),
            "classify": lambda: reopened.classify(["red", "blue"], **scope),
            "search --all": lambda: reopened.search(TEXT, limit=None, **scope),
            "mark": lambda: reopened.mark("a dog", right=photo_directory / "a"),
        }
        operations[operation]()
    assert get_exact_paths(library) == set((photo_directory / "a").iterdir())


@pytest.mark.usefixtures("first_stage")
@pytest.mark.parametrize("operation", ["export", "evaluate", "ingest ids"])
def test_operation_finishes_all_photos(
    library, reference_library, photo_directory, tmp_path, operation
):
    model, photo_ids = library.registry.get_text_model(), file_queries.get_photo_ids(library.store)
    operations = {
        "export": lambda: library.export(tmp_path / "vectors.npz"),
        "evaluate": lambda: library.evaluate(folders=photo_directory),
        "ingest ids": lambda: ingest_photos(library.context, model, photo_ids),  # As `train` does.
    }
    operations[operation]()
    assert_libraries_equal(library, reference_library)


@pytest.mark.usefixtures("first_stage")
def test_query_image_is_embedded_exactly_without_a_write(library):
    [hit] = library.search(TEXT, limit=1)
    expected = get_ranking(library, text=None, like=hit.path.read_bytes())
    assert get_ranking(library, text=None, like=hit.id) == expected
    assert get_ranking(library, text=None, like=hit.path) == expected
    hit.path.unlink()
    assert library.search(like=hit.id, limit=1)[0].id == hit.id
    assert library.status().provisional == PHOTO_COUNT


@pytest.mark.usefixtures("first_stage")
def test_files_that_change_between_the_stages(
    library, create_library, photo_directory, tmp_path, caplog
):
    save_image(photo_directory / "a/0.jpg", 1000)
    (photo_directory / "a/2.jpg").unlink()
    (photo_directory / "a/4.jpg").rename(photo_directory / "a/moved.jpg")
    os.utime(photo_directory / "a/6.jpg", (1e9, 1e9))

    with caplog.at_level(logging.WARNING, "nearshot"):
        library.export(tmp_path / "vectors.npz")
    assert "0.jpg (missing or changed)" in caplog.text
    assert "3 photo(s) still have provisional" in caplog.text

    counts = get_nonzero_counts(library.index())
    assert counts == {"changed": 1, "moved": 1, "missing": 1, "unchanged": 21, "embedded": 2}
    with create_library(tmp_path / "reference") as reference_library:
        reference_library.index(photo_directory, single_stage=True)
        assert_libraries_equal(library, reference_library)


@pytest.mark.usefixtures("first_stage")
def test_offline_photos_stay_searchable_until_they_return(
    library, reference_library, photo_directory, tmp_path
):
    photo_directory.rename(tmp_path / "unmounted")
    assert library.index().offline == [str(photo_directory)]
    hits = library.search(TEXT, limit=1000)
    assert [(hit.offline, hit.provisional) for hit in hits] == [(True, True)] * PHOTO_COUNT
    assert library.mark("a dog", right=hits[0].id) == 1

    (tmp_path / "unmounted").rename(photo_directory)
    assert library.index().embedded == PHOTO_COUNT
    assert_libraries_equal(library, reference_library)


@pytest.mark.usefixtures("first_stage")
def test_model_switch_and_forget_with_provisional_photos(library, photo_directory, tiny_clip):
    library.use_model(tiny_clip)
    assert library.status().provisional == 0
    assert len(get_exact_paths(library)) == PHOTO_COUNT
    library.rollback()
    library.forget(photo_directory / "a")
    [photo_ids] = provisional.list_provisional_ids(library.store).values()
    assert len(photo_ids) == library.status().provisional == PHOTO_COUNT // 2


@pytest.mark.usefixtures("first_stage")
def test_replacement_invalidates_duplicate_examination(library):
    encoder_id = library.registry.get_text_model().encoder_id
    [hit] = library.search(TEXT, limit=1)
    duplicates.save_links(library.store, [], encoder_id, {hit.id: 0.5})
    library.index()
    assert duplicates.get_min_examined_similarities(library.store, encoder_id) == {}


@pytest.mark.usefixtures("first_stage")
def test_replacement_during_a_segment_build(library, photo_directory, monkeypatch):
    model, build_segment = library.registry.get_text_model(), builder._build_segment

    def build_and_replace(*arguments):
        segment = build_segment(*arguments)
        ingest_photos(library.context, model, [photo_directory / "a/0.jpg"])
        return segment

    for path in library.store.cache_directory.glob("index/*"):
        path.unlink()
    with monkeypatch.context() as patch:
        patch.setattr(builder, "_build_segment", build_and_replace)
        library.registry.get_vector_index(model).update_segments()

    query = model.encoder.embed_texts([TEXT])
    result = library.registry.get_vector_index(model).search(query, 2 * PHOTO_COUNT)
    assert len(result.ids[result.ids >= 0]) == PHOTO_COUNT
    assert library.status(check=True).problems == []


@pytest.mark.skipif(os.name != "posix", reason="sends signals")
def test_kills_at_random_times_end_in_the_single_stage_library(
    library, create_library, tiny_image_model, tmp_path
):
    photo_count = 160
    photo_directory = write_photos(tmp_path / "photos", photo_count)
    command = [sys.executable, "-c", CLI_SCRIPT, tiny_image_model, "--library", library.path]
    rng = random.Random(0)
    # Each stage writes one vector per photo, so two kills aim at the first and two at the second.
    for quarter in range(4):
        target_id = quarter * photo_count // 2 + rng.randrange(1, photo_count // 4)
        with subprocess.Popen([*command, "index", photo_directory]) as process:
            wait_until(lambda: photos.get_last_vector_id(library.store) >= target_id)  # noqa: B023
            time.sleep(rng.uniform(0, 0.01))
            process.kill()
        status = library.status(check=True)
        assert status.problems == []
        hit_ids = [hit.id for hit in library.search(TEXT, limit=1000)]
        assert np.array_equal(sorted(hit_ids), file_queries.get_photo_ids(library.store))

    library.index(photo_directory)
    with create_library(tmp_path / "reference") as reference_library:
        reference_library.index(photo_directory, single_stage=True)
        assert_libraries_equal(library, reference_library)
