"""`Library.search` and related queries, checked against dot products of exported embeddings."""

import os
import random
import shutil
from dataclasses import replace
from datetime import date, datetime
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from nearshot import Library, NearshotError, NotFound, UsageError
from nearshot.retrieval import ranking
from nearshot.retrieval.filters import parse_date
from nearshot.retrieval.texts import MAX_TEXT_LENGTH
from nearshot.store.photos import get_last_vector_id
from tests.support.images import make_image, save_image
from tests.support.library_state import get_hit_names

PHOTO_COUNT = 120
SUBDIRECTORY_COUNT = 4
CAMERAS = ["Canon R5", "iPhone 15", "100%_cam"]  # The last has the wildcards of SQL's LIKE.


def get_capture_time(seed):
    return datetime(2020 + seed % 5, 1 + seed % 12, 1 + seed % 28)


def get_camera(seed):
    return CAMERAS[seed % len(CAMERAS)]


def get_seeds(hits):
    return [int(hit.path.stem) for hit in hits]


def get_ids(hits):
    return [hit.id for hit in hits]


def embed_texts(library, texts):
    return library.registry.get_text_model().encoder.embed_texts(texts)


@pytest.fixture(scope="module")
def photo_directory(tmp_path_factory):
    """`PHOTO_COUNT` synthetic photos, each at `<seed % SUBDIRECTORY_COUNT>/<seed>.jpg`."""
    directory = tmp_path_factory.mktemp("photos")
    for seed in range(PHOTO_COUNT):
        path = directory / str(seed % SUBDIRECTORY_COUNT) / f"{seed}.jpg"
        exif_time = f"{get_capture_time(seed):%Y:%m:%d %H:%M:%S}"
        save_image(path, seed, taken=exif_time, camera=get_camera(seed))
    return directory


@pytest.fixture(scope="module")
def template_library_path(create_library, photo_directory, tmp_path_factory):
    with create_library(tmp_path_factory.mktemp("template") / "library") as library:
        library.index(photo_directory)
    return library.path


@pytest.fixture
def library(template_library_path, tmp_path):
    """A private copy of a library that has indexed `photo_directory`."""
    with Library(shutil.copytree(template_library_path, tmp_path / "library")) as library:
        yield library


@pytest.fixture
def compute_exact_scores(library, tmp_path):
    """A function that maps a text to its brute-force cosine with each photo, keyed by seed."""
    export_path = tmp_path / "vectors.npz"
    library.export(export_path)
    with np.load(export_path, allow_pickle=False) as arrays:
        paths, vectors = arrays["paths"], arrays["vectors"]
    assert vectors.dtype == np.float32
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)
    seeds = [int(Path(path).stem) for path in paths]

    def compute_scores(text):
        [text_vector] = embed_texts(library, [text])
        return dict(zip(seeds, vectors @ text_vector, strict=True))

    return compute_scores


@pytest.fixture
def set_match_threshold(library, monkeypatch):
    """A function that gives the tiny model a match threshold, like the default model's."""

    def set_threshold(match_threshold):
        encoder = library.registry.get_text_model().encoder
        calibrated_spec = replace(encoder.spec, match_threshold=match_threshold)
        monkeypatch.setitem(vars(encoder), "spec", calibrated_spec)  # `spec` is a cached property.

    return set_threshold


@pytest.mark.parametrize("max_postfilter_candidates", [0, 10**6])
def test_filtered_search_matches_brute_force(
    library, photo_directory, compute_exact_scores, monkeypatch, max_postfilter_candidates
):
    monkeypatch.setattr(ranking, "MAX_POSTFILTER_CANDIDATES", max_postfilter_candidates)
    scores_by_seed = compute_exact_scores("a red car")
    rng = random.Random(0)
    for _ in range(40):
        subdirectory = rng.choice([None, 0, 1])
        camera = rng.choice([None, "canon", "%_"])
        after_year = rng.choice([None, 2021, 2022])
        before_year = rng.choice([None, 2023, 2024])
        limit = rng.choice([1, 3, 20, 10**12])
        allowed_seeds = [
            seed
            for seed in range(PHOTO_COUNT)
            if subdirectory in (None, seed % SUBDIRECTORY_COUNT)
            and (camera or "") in get_camera(seed).lower()
            and (after_year or 0) <= get_capture_time(seed).year < (before_year or 9999)
        ]
        allowed_scores = [scores_by_seed[seed] for seed in allowed_seeds]
        expected_scores = pytest.approx(sorted(allowed_scores, reverse=True)[:limit], abs=2e-4)

        hits = library.search(
            "a red car",
            folders=[] if subdirectory is None else photo_directory / str(subdirectory),
            refresh=False,
            after=str(after_year) if after_year else None,
            before=str(before_year) if before_year else None,
            camera=camera,
            limit=limit,
        )
        assert set(get_seeds(hits)) <= set(allowed_seeds)
        assert [scores_by_seed[seed] for seed in get_seeds(hits)] == expected_scores
        assert [hit.score for hit in hits] == expected_scores


def test_like_accepts_path_id_bytes_and_image(library, photo_directory):
    path = photo_directory / "1/5.jpg"
    [path_hit] = library.search(like=path, limit=1)
    assert (path_hit.path, path_hit.width, path_hit.height, path_hit.match) == (path, 96, 64, None)
    rgba_image = make_image(5).convert("RGBA")
    with Image.open(path) as opened_image:
        for example in (str(path), path_hit.id, path.read_bytes(), opened_image, rgba_image):
            [hit] = library.search(like=example, limit=1)
            assert (hit.id, hit.score) == (path_hit.id, pytest.approx(1, abs=0.01))


def test_unindexed_example_is_not_stored(library, tmp_path):
    last_vector_id = get_last_vector_id(library.store)
    example_path = save_image(tmp_path / "example.png", 7)
    assert get_seeds(library.search(like=[example_path], limit=1)) == [7]
    assert get_last_vector_id(library.store) == last_vector_id


def test_positive_terms_raise_and_negative_terms_lower_scores(library, photo_directory):
    def get_score(path, text=None, **query_terms):
        hits = library.search(text, limit=PHOTO_COUNT, **query_terms)
        return next(hit.score for hit in hits if hit.path == path)

    path_a, path_b = photo_directory / "0/0.jpg", photo_directory / "1/1.jpg"
    averaged_score = get_score(path_b, like=[path_a, path_b])
    assert get_score(path_a, like=[path_a, path_b]) == pytest.approx(averaged_score, abs=1e-3)
    negated_score = get_score(path_b, like=path_a, unlike=path_b)
    assert averaged_score > get_score(path_b, like=path_a) > negated_score

    text_score = get_score(path_a, "a dog")
    assert get_score(path_a, "a dog", like=path_a) > text_score
    assert get_score(path_a, "a dog", unlike=path_a) < text_score

    # A negative text is subtracted with weight 0.5, and the query is normalized again.
    dog_vector, sky_vector = embed_texts(library, ["a dog", "blue sky"])
    query_norm = np.linalg.norm(dog_vector - 0.5 * sky_vector)
    expected_score = (text_score - 0.5 * get_score(path_a, "blue sky")) / query_norm
    assert get_score(path_a, "a dog", avoid="blue sky") == pytest.approx(expected_score, abs=0.01)


def test_identical_files_and_raw_companions_form_one_hit(library, tmp_path):
    directory = tmp_path / "shoot"
    jpeg_path = save_image(directory / "IMG_1.JPG", 500)
    copy_path = shutil.copy(jpeg_path, directory / "copy.jpg")
    raw_path = save_image(directory / "IMG_1.DNG", 500, format="TIFF")
    unpaired_raw_path = save_image(directory / "IMG_2.DNG", 501, format="TIFF")
    for example in (jpeg_path, raw_path):
        hits = library.search(like=example, folders=directory)
        assert [(hit.path, hit.also) for hit in hits] == [
            (jpeg_path, [copy_path, raw_path]),
            (unpaired_raw_path, []),
        ]
    library.mark("a dog", wrong=jpeg_path)
    assert get_hit_names(library.search("a dog", folders=directory)) == ["IMG_2.DNG"]


def test_hits_below_match_threshold_are_flagged_and_omitted_without_limit(
    library, compute_exact_scores, set_match_threshold, monkeypatch
):
    monkeypatch.setattr(ranking, "INITIAL_MATCH_COUNT", 1)
    with pytest.raises(UsageError, match="calibrated"):
        library.search("a dog", limit=None)

    # Put the threshold in the widest score gap between ranks 40 and 60, clear of rounding error.
    sorted_scores = sorted(compute_exact_scores("a dog").values(), reverse=True)
    match_count = 40 + int(np.argmin(np.diff(sorted_scores[39:60])))
    set_match_threshold(float(sorted_scores[match_count - 1] + sorted_scores[match_count]) / 2)

    hits = library.search("a dog", limit=70)
    assert [hit.match for hit in hits] == [True] * match_count + [False] * (70 - match_count)
    assert get_seeds(library.search("a dog", limit=None)) == get_seeds(hits[:match_count])
    assert library.search("a dog", avoid="a cat")[0].match is None

    library.mark("a dog", right=hits[-1].id, wrong=hits[0].id)
    expected_seeds = set(get_seeds([*hits[1:match_count], hits[-1]]))
    assert set(get_seeds(library.search("a dog", limit=None))) == expected_seeds


def test_marks_apply_immediately_and_only_to_their_query(library):
    dog_hits = library.search("a dog", limit=PHOTO_COUNT)
    cat_hits = library.search("a cat")
    first_hit, second_hit, *_, last_hit = dog_hits
    library.mark("A  Dog", right=[last_hit.path], wrong=[first_hit.id, second_hit.path])

    marked_hits = library.search("a dog", limit=10)
    assert (len(marked_hits), marked_hits[0].id, marked_hits[0].mark) == (10, last_hit.id, True)
    remaining_ids = get_ids(library.search("a dog", limit=PHOTO_COUNT))
    assert {first_hit.id, second_hit.id}.isdisjoint(remaining_ids)
    assert library.search("a cat") == cat_hits

    assert library.unmark("a dog", first_hit.path) == 1
    remaining_marks = {(mark.id, mark.right) for mark in library.marks()}
    assert remaining_marks == {(last_hit.id, True), (second_hit.id, False)}
    assert library.unmark("a dog") == 2
    assert library.search("a dog", limit=PHOTO_COUNT) == dog_hits


def test_marking_photo_both_right_and_wrong_is_rejected(library, photo_directory):
    path = photo_directory / "1/5.jpg"
    with pytest.raises(UsageError, match=r"both right and wrong: .*5\.jpg"):
        library.mark("a dog", right=[photo_directory / "0/0.jpg", path], wrong=path)
    assert library.marks() == []


def test_marked_unindexed_photo_is_not_searchable(library, tmp_path):
    unindexed_path = save_image(tmp_path / "unindexed.jpg", 999)
    library.mark("a dog", right=unindexed_path)
    assert unindexed_path not in [hit.path for hit in library.search("a dog", limit=500)]
    assert library.status().photos == PHOTO_COUNT
    with pytest.raises(NotFound):
        library.thumbnail(library.marks()[0].id)


def test_query_case_whitespace_and_character_width_are_normalized(library):
    assert library.search("  A\tＤＯＧ ") == library.search("a dog")
    assert library.search("ｲﾇ") == library.search("イヌ")


def test_long_query_is_truncated_with_warning(library, caplog):
    assert library.search("a dog " * 50) == library.search("a dog " * 60)
    assert "truncated" in caplog.text


def test_date_sort_and_recent_return_newest_first(library):
    hits_by_score = library.search("a dog", limit=9)
    expected_hits = sorted(hits_by_score, key=lambda hit: hit.taken, reverse=True)
    assert library.search("a dog", limit=9, sort="date") == expected_hits

    recent_hits = []
    for offset in (0, 50, 100):
        recent_hits += library.recent(limit=50, offset=offset)
    expected_times = sorted(map(get_capture_time, range(PHOTO_COUNT)), reverse=True)
    assert [hit.taken for hit in recent_hits] == expected_times
    assert library.cameras() == sorted(CAMERAS)


@pytest.mark.parametrize("exif_time", [None, "0000:00:00 00:00:00", "yesterday"])
def test_missing_or_invalid_exif_time_falls_back_to_mtime(library, tmp_path, exif_time):
    path = save_image(tmp_path / "new/a.jpg", 900, taken=exif_time)
    modified_at = datetime(2011, 5, 6, 7)
    os.utime(path, (0, modified_at.timestamp()))
    [hit] = library.search("a dog", folders=path.parent, before="2011-05-07")
    assert hit.taken == modified_at


def test_classify_returns_label_with_highest_cosine(library, compute_exact_scores):
    labels = ["a dog", "Blue sky", "stripes"]
    scores_by_label = {label: compute_exact_scores(label) for label in labels}
    classifications = list(library.classify(labels))
    assert len(classifications) == PHOTO_COUNT
    for classification in classifications:
        seed = int(classification.path.stem)
        best_score = max(scores_by_label[label][seed] for label in labels)
        assert classification.score == pytest.approx(best_score, abs=0.01)
        assert scores_by_label[classification.label][seed] == pytest.approx(best_score, abs=0.01)
    with pytest.raises(UsageError, match="two different labels"):
        library.classify(["dog", "DOG"])


@pytest.mark.parametrize(
    ("value", "expected_start"),
    [
        ("2024", datetime(2024, 1, 1)),
        ("2024-06", datetime(2024, 6, 1)),
        (" ２０２４/6/3", datetime(2024, 6, 3)),
        ("2024-06-30T12:30+09:00", datetime(2024, 6, 30, 12, 30)),
        (date(2024, 6, 30), datetime(2024, 6, 30)),
    ],
)
def test_parse_date_returns_start_of_period(value, expected_start):
    assert parse_date(value) == expected_start


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "query is empty"),
        ({"text": " \n"}, "query is empty"),
        ({"avoid": "a dog"}, "query is empty"),
        ({"text": "x" * (MAX_TEXT_LENGTH + 1)}, "at most 10,000"),
        ({"like": "missing.jpg"}, "no file missing.jpg"),
        ({"like": __file__}, "not a picture"),
        ({"like": b"junk"}, "not a picture"),
        ({"text": "a", "after": "03/04/2024"}, "ambiguous"),
        ({"text": "a", "after": "2024-13"}, "not a date"),
        ({"text": "a", "after": "2024", "before": "2023"}, "earlier"),
        ({"text": "a", "limit": 0}, "limit must be at least 1, got 0"),
        ({"text": "a", "sort": "size"}, "'score' or 'date', got 'size'"),
    ],
)
def test_invalid_search_argument_raises_usage_error(library, arguments, message):
    with pytest.raises(UsageError, match=message):
        library.search(**arguments)


def test_empty_library_errors_give_remedy(create_library, tmp_path):
    with create_library(tmp_path / "empty") as library:
        with pytest.raises(NearshotError, match="nearshot index DIR"):
            library.search("a dog")
        with pytest.raises(UsageError, match="no directories yet"):
            library.index()


@pytest.mark.parametrize("texts", [[None, "a dog"], ["a dog", None, "sky", ""], [None, None], []])
def test_search_each_returns_one_result_per_input(library, photo_directory, texts):
    example = photo_directory / "0/0.jpg"
    results = library.search_each(texts, like=example, limit=3)
    expected_ids = [get_ids(library.search(text, like=example, limit=3)) for text in texts]
    assert [get_ids(hits) for hits in results] == expected_ids


@pytest.mark.parametrize(
    ("texts", "options"),
    [
        ([None], {}),
        ([7], {}),
        (["a dog"], {"limit": 0}),
        (["a dog"], {"limit": "5"}),
        (["a dog"], {"sort": "size"}),
        (["a dog"], {"after": "03/04/2024"}),
        (["a dog"], {"camera": 5}),
        (["a dog"], {"like": "missing.jpg"}),
        (["a dog"], {"like": [1.5]}),
        (["a dog"], {"like": b"not an image"}),
        (["a dog"], {"folders": "missing"}),
        (["a dog"], {"folders": [None]}),
        (["a dog"], {"unknown_option": 1}),
    ],
)
def test_search_each_validates_arguments_before_iteration(library, texts, options):
    with pytest.raises(UsageError):
        library.search_each(texts, **options)
