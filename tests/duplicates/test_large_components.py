"""The cost, progress and saved work of `duplicates` where many photos look alike."""

from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime, timedelta
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from sqlalchemy import func, select

from benchmarks.data.edits import VISIBLE_EDITS
from nearshot.duplicates import candidates
from nearshot.duplicates.grouping import candidate_pool
from nearshot.duplicates.pair_result import is_at_most
from nearshot.duplicates.types import Kind
from nearshot.duplicates.verification import cache
from nearshot.duplicates.verification.metadata_rules import get_closest_possible_kind
from nearshot.store import schema
from tests.duplicates.helpers import set_old_mtime
from tests.support.scenes import add_grain, make_scene, save_photo, summarize_groups

FRAME_COUNT = 40


@pytest.fixture
def time_lapse(library, root, monkeypatch):
    """Index undated frames that differ only in their noise, as a large component."""
    monkeypatch.setattr(candidate_pool, "LARGE_COMPONENT_SIZE", FRAME_COUNT // 2)
    for number in range(FRAME_COUNT):
        path = save_photo(
            root / f"{number:03}.jpg", add_grain(make_scene(1, (128, 96)), number + 2, 4)
        )
        set_old_mtime(path)
    library.index(root)


def count_stored_results(library):
    with library.store.open_connection() as connection:
        return connection.scalar(select(func.count()).select_from(schema.verdicts))


def test_time_lapse_has_linear_cost_with_progress_and_saved_results(
    library, time_lapse, verified_pairs, monkeypatch
):
    monkeypatch.setattr(cache, "SAVE_BATCH_SIZE", 8)
    totals, steps, unsaved_counts = {}, {}, []

    @contextmanager
    def record_progress(title, total, unit):
        def advance(count):
            steps.setdefault(title, []).append(count)
            unsaved_counts.append(len(verified_pairs) - count_stored_results(library))

        totals[title] = total
        yield advance

    monkeypatch.setattr(library, "context", replace(library.context, progress=record_progress))
    [group] = library.duplicates()

    assert [member.kind for member in group.others] == ["edit"] * (FRAME_COUNT - 1)
    assert len(verified_pairs) < 5 * FRAME_COUNT
    assert max(unsaved_counts) < 8
    for title in "Verifying copies", "Verifying edits":
        assert sum(steps[title]) == totals[title] == FRAME_COUNT
        assert max(steps[title]) <= candidate_pool.BATCH_SIZE


def test_a_copy_of_one_frame_of_a_time_lapse_is_found(library, root, time_lapse):
    save_photo(root / "copy.png", Image.open(root / "017.jpg"))
    library.index(root)
    [group] = library.duplicates()
    copies = {
        (member.path.name, member.of.name) for member in group.others if member.kind == "copy"
    }
    assert copies == {("copy.png", "017.jpg")}


def test_a_crop_is_found_beyond_the_unrelated_neighbor_limit(library, root, monkeypatch):
    for seed in range(2, 14):
        save_photo(root / f"{seed}.jpg", make_scene(seed))
    tinted = Image.fromarray(np.asarray(make_scene(1)) // np.array([1, 1, 2], np.uint8))
    save_photo(root / "original.jpg", tinted)
    save_photo(root / "crop.jpg", tinted.crop((20, 10, 308, 226)))
    library.index(root)
    names = "original.jpg", "crop.jpg"
    pair_ids = {library.search(like=[root / name], limit=1)[0].id for name in names}
    search_neighbors = candidates._NeighborLinker.search_neighbors

    def rank_pair_last(linker, photo_ids, allowed_ids):
        """Rank as a model does among look-alike photos."""
        neighbors_by_photo = search_neighbors(linker, photo_ids, allowed_ids)
        for photo_id in pair_ids & neighbors_by_photo.keys():
            [partner_id] = pair_ids - {photo_id}
            others = [hit for hit in neighbors_by_photo[photo_id] if hit[0] != partner_id]
            neighbors_by_photo[photo_id] = [*others, (partner_id, -1.0)]
        return neighbors_by_photo

    monkeypatch.setattr(candidates._NeighborLinker, "search_neighbors", rank_pair_last)
    assert summarize_groups(library.duplicates()) == {"original.jpg": {"crop.jpg": "edit"}}


def test_the_original_is_the_keeper_although_its_edits_are_older(library, root):
    original = make_scene(1).resize((1600, 1200))  # the tiny model's thumbnails are decoded at 1/8
    names = ["meme", "vintage", "trim"]
    for index, name in enumerate(names):
        path = save_photo(root / f"{index}.jpg", VISIBLE_EDITS[name](original, Random(0)))
        set_old_mtime(path, index)
    save_photo(root / "9.jpg", original)
    library.index(root)
    expected = {f"{index}.jpg": "edit" for index in range(len(names))}
    assert summarize_groups(library.duplicates()) == {"9.jpg": expected}


def test_keeper_tie_is_broken_by_match_count(library, root):
    panorama = make_scene(1, (640, 240))
    for index, (name, left) in enumerate([("left.jpg", 0), ("mid.jpg", 110), ("right.jpg", 220)]):
        path = save_photo(root / name, panorama.crop((left, 0, left + 320, 240)))
        set_old_mtime(path, index)
    library.index(root)
    assert library.compare(root / "left.jpg", root / "right.jpg").kind is None
    assert summarize_groups(library.duplicates()) == {
        "mid.jpg": {"left.jpg": "edit", "right.jpg": "edit"}
    }


@pytest.mark.parametrize("loosest_kind", [Kind.COPY, Kind.EDIT, Kind.SIMILAR])
def test_pool_yields_exactly_the_pairs_that_metadata_allows(loosest_kind):
    rng, noon = Random(0), datetime(2024, 6, 30, 12)
    offsets = [0, 0.004, 0.5, 1, 30, 61, 900, 900.5, 3600, 86_407]
    capture_times = [None, *(noon + timedelta(seconds=offset) for offset in offsets)]
    photos = [
        SimpleNamespace(
            id=photo_id,
            taken_at=rng.choice(capture_times),
            camera=rng.choice([None, "A", "A", "B"]),
            software=rng.choice([None, None, "resizer"]),
            format="JPEG",
            frame_count=1,
            width=rng.choice([400, 400, 300]),
            height=300,
        )
        for photo_id in range(80)
    ]

    def load_vectors(photo_ids):
        return np.ones((len(photo_ids), 2), np.float32)

    pool = candidate_pool.CandidatePool(photos, loosest_kind, load_vectors, load_vectors)
    for keeper in photos:
        expected = [
            other.id
            for other in photos
            if other is not keeper
            and is_at_most(get_closest_possible_kind(keeper, other), loosest_kind)
        ]
        yielded = [index for batch in pool.iter_batches(keeper.id) for index in batch]
        assert sorted(yielded) == expected
