"""The released Python names, signatures and result attributes."""

import math
from contextlib import contextmanager
from datetime import datetime

import numpy as np
import pytest
import torch
from PIL import Image

import nearshot
from nearshot.retrieval import metrics
from nearshot.trainer import losses, mining
from tests.released import observations
from tests.released.workspace import load_snapshot

RELEASED_SIGNATURES = load_snapshot("signatures")
POSITIONAL_KINDS = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL")
HEAD_KEYS = {
    *("photo_adapter.down", "photo_adapter.up", "text_adapter.down", "text_adapter.up"),
    *("photo_gate.landmarks", "photo_gate.near", "photo_gate.far"),
    *("text_gate.centre", "text_gate.landmarks", "text_gate.subjects"),
    *("text_gate.least", "text_gate.ratio", "cuts", "threshold"),
}


def assert_attributes(result, attribute_names, type_name=None):
    assert [name for name in attribute_names.split() if not hasattr(result, name)] == []
    if type_name:
        assert type(result).__name__ == type_name


@pytest.mark.parametrize("function_name", RELEASED_SIGNATURES)
def test_signature_accepts_released_calls(function_name):
    function = observations.get_documented_functions()[function_name]
    current_parameters = observations.describe_signature(function)
    current_by_name = {parameter["name"]: parameter for parameter in current_parameters}
    for index, released in enumerate(RELEASED_SIGNATURES[function_name]):
        is_variadic = released["kind"] == "VAR_POSITIONAL"  # Callers cannot use its name.
        name = current_parameters[index]["name"] if is_variadic else released["name"]
        current = current_by_name.pop(name)
        if released["kind"] in POSITIONAL_KINDS:
            assert (current_parameters[index]["name"], current["kind"]) == (name, released["kind"])
        if "default" in released:
            assert current.get("default") == released["default"], name
    for name, new_parameter in current_by_name.items():
        assert "default" in new_parameter, name


def test_error_classes(library):
    assert issubclass(nearshot.UsageError, nearshot.NearshotError)
    assert issubclass(nearshot.NotFound, nearshot.NearshotError)
    with pytest.raises(nearshot.NotFound):
        library.photo(99_999)
    with pytest.raises(nearshot.UsageError):
        library.search("red", limit=0)


def test_index_results_and_progress_protocol(workspace):
    step_counts = []

    @contextmanager
    def track_progress(title, total, unit):
        assert isinstance(title, str)
        assert total is None or total >= 0
        assert isinstance(unit, str)
        yield step_counts.append

    directory = workspace.root / "new"
    directory.mkdir()
    Image.new("RGB", (32, 32), "teal").save(directory / "teal.png")
    with nearshot.Library(workspace.library_path, device="cpu", progress=track_progress) as library:
        report = library.index(directory)
        attribute_names = "added changed moved unchanged missing embedded skipped ignored offline"
        assert_attributes(report, attribute_names, "IndexReport")
        assert (report.added, report.embedded) == (1, 1)
        assert sum(step_counts) > 0
        assert library.forget(directory) == 1


def test_search_results(workspace, library):
    library.warm()
    options = {
        "like": [workspace.album / "market.jpg"],
        "avoid": ["blue"],
        "unlike": [workspace.album / "forest.jpg"],
        "folders": [workspace.album],
        "refresh": False,
        "after": "2000",
        "before": "2100",
        "camera": None,
        "limit": 3,
        "sort": "date",
    }
    hits = library.search("red", **options)
    assert len(hits) == 3
    assert list(library.search_each(["red"], **options)) == [hits]
    assert isinstance(hits[0], nearshot.Hit)
    assert_attributes(hits[0], "id path also score match taken offline width height mark", "Hit")
    assert isinstance(library.recent(limit=1, offset=1)[0], nearshot.Hit)
    assert_attributes(next(library.classify(["red", "blue"])), "path label score")

    export_path = workspace.root / "vectors.npz"
    assert library.export(export_path) == 23
    with np.load(export_path) as arrays:
        assert (arrays["paths"].shape, arrays["vectors"].shape) == ((23,), (23, 64))


def test_like_accepts_path_id_bytes_and_image(workspace, library):
    path = workspace.album / "market.jpg"
    [hit] = library.search(like=[path], limit=1)
    with Image.open(path) as image:
        for example in (hit.id, path.read_bytes(), image):
            assert library.search(like=[example], limit=1)[0].path == path


def test_status_and_photo_results(workspace, library):
    status = library.status(check=True)
    assert_attributes(
        status,
        "library photos files pending folders models can_roll_back device device_reason "
        "search_device search_device_reason skipped damaged problems",
        "Status",
    )
    assert_attributes(status.folders[0], "path files offline exclude")
    assert_attributes(status.skipped[0], "path reason")
    assert_attributes(library.list_models()[0], "name roles trained note created")
    assert_attributes(library.examples()[0], "id name source added examples in_use")
    assert_attributes(library.marks()[0], "text id path right")
    assert_attributes(library.pair_marks()[0], "a b same")

    [hit] = library.search(like=[workspace.album / "harbor.jpg"], limit=1)
    photo = library.photo(hit.id)
    assert_attributes(photo, "id paths offline size taken metadata")
    assert photo.taken == datetime(2021, 6, 5, 12)
    assert (photo.metadata.width, photo.metadata.height, photo.metadata.rating) == (320, 240, 4)
    assert library.thumbnail(hit.id).startswith(b"\xff\xd8")
    assert library.picture(hit.id, side=100).startswith(b"\xff\xd8")


def test_duplicate_results(workspace, library):
    groups = library.duplicates()
    assert_attributes(groups[0], "keep others reason freeable", "Group")
    assert_attributes(groups[0].others[0], "file_id photo_id path kind of size")
    plan = library.plan_removal(groups)
    assert_attributes(plan, "removals held size", "Plan")
    outcome = library.remove(plan, move_to=workspace.root / "moved")
    assert_attributes(outcome, "moved held log size", "Outcome")
    assert_attributes(outcome.moved[0], "path to size")
    assert outcome.moved[0].to.is_file()
    comparison = library.compare(workspace.album / "forest.jpg", workspace.album / "market.jpg")
    assert_attributes(comparison, "kind distance same", "Comparison")


def test_train_accepts_flags_as_keywords_and_saves_released_head_keys(workspace, library):
    # fmt: off
    verdict = library.train(
        folders=workspace.root / "training", captions=None, pairs=None, unlabelled=None,
        validate=None, tune="head", towers="both", scratch=False, loss="infonce", negatives="hard",
        temperature=None, margin=None, batch_size=32, chunk=None, queue=None, epochs=1, lr=None,
        seed=1, resume=False, mined=None,
    )
    # fmt: on
    assert_attributes(verdict, "model promoted reason before after report comparisons", "Verdict")
    assert verdict.model == "head-2"
    assert verdict.report.is_file()

    library.export_model(verdict.model, workspace.root / "new-export")
    for export_name in ("exported-head", "new-export"):
        with np.load(workspace.root / export_name / "head/head.npz") as arrays:
            assert set(arrays) >= HEAD_KEYS


def test_losses_return_documented_values():
    origin, near, far = torch.tensor([[[0.0, 0.0]], [[0.5, 0.0]], [[1.0, 0.0]]])
    assert losses.pair(a=origin, b=near, same=torch.tensor([True])) == 0.25
    assert losses.triplet(origin, far, near, 0.25) == 0.75

    basis = torch.eye(2)
    softplus = math.log(1 + math.exp(-1))
    assert losses.infonce(basis, basis, 1.0).item() == pytest.approx(softplus)
    assert losses.clip(basis, basis, 1.0).item() == pytest.approx(softplus)
    assert losses.ntxent(basis, basis, 1.0).item() == pytest.approx(math.log(1 + 2 / math.e))
    assert losses.siglip(basis, basis, 1.0, 0.0).item() == pytest.approx(softplus + math.log(2))


def test_mining_label_constants():
    assert (mining.WRONG, mining.UNKNOWN, mining.RIGHT, mining.COPY) == (-1, 0, 1, 2)


def test_metrics_return_documented_values():
    scores = np.array([[0.9, 0.1, 0.4], [0.2, 0.3, 0.8]])
    expected = {"recall@1": 0.5, "recall@5": 1, "recall@10": 1, "map": 0.75}
    assert metrics.rank(scores, [[0], [1]]).figures().items() >= expected.items()
    verification = metrics.verify(distances=[0.2, 0.5, 0.9], same=[True, True, False])
    assert (verification.auc, verification.eer) == (1, 0)
    assert 0.5 <= verification.threshold < 0.9
