"""The API's responses, compared with the results of `Library`."""

import os
import shutil
import sys
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path

import pillow_heif
import pytest
from PIL import Image

from nearshot import Library
from nearshot.progress import logger
from tests.support.images import make_image, save_image
from tests.web.conftest import run_server


def get_file_names(hit_page):
    return [Path(hit["path"]).name for hit in hit_page["hits"]]


def test_search_returns_same_hits_as_library(shared_client):
    expected_hits = shared_client.library.search(
        "a dog", like=[3], avoid=["a cat"], unlike=[4], limit=7
    )
    params = {"q": "a dog", "like": 3, "not": "a cat", "unlike": 4, "limit": 7}
    hits = shared_client.get_json("search", **params)["hits"]
    expected = [(hit.id, hit.score) for hit in expected_hits]
    assert [(hit["id"], hit["score"]) for hit in hits] == expected


@pytest.mark.parametrize(("path", "params"), [("search", {"q": "a dog"}), ("recent", {})])
def test_concatenated_pages_equal_single_request(shared_client, path, params):
    pages = [
        get_file_names(shared_client.get_json(path, **params, offset=offset, limit=40))
        for offset in (0, 40, 80, 120)
    ]
    expected_names = get_file_names(shared_client.get_json(path, **params, limit=100))
    assert [len(page) for page in pages] == [40, 40, 20, 0]
    assert [name for page in pages for name in page] == expected_names


def test_filters_and_date_sort(shared_client):
    root_directories = shared_client.get_json("settings")["folders"]
    ids_by_name = {Path(path).name: root_id for root_id, path in root_directories.items()}
    by_date = shared_client.get_json("search", q="a dog", folder=ids_by_name["trip"], sort="date")
    assert get_file_names(by_date) == [f"{index}.jpg" for index in range(99, 89, -1)]

    by_camera = shared_client.get_json("search", q="a dog", camera="pinhole")
    assert get_file_names(by_camera) == ["07.jpg"]

    in_date_range = shared_client.get_json("recent", after="2024-01-02", before="2024-01-04")
    assert get_file_names(in_date_range) == ["02.jpg", "01.jpg"]


def test_upload_finds_same_image_and_is_not_stored(shared_client, album_directory):
    # The trailing bytes change the digest, so the server must embed the upload.
    files = {"photo": (album_directory / "home" / "12.jpg").read_bytes() + b"other bytes"}
    response = shared_client.post("/api/search?limit=1", files=files)
    assert get_file_names(response.json()) == ["12.jpg"]
    next_photo_id = 101
    assert shared_client.get("/api/search", params={"like": next_photo_id}).status_code == 404


def test_thumbnail_batch_omits_unknown_photos(shared_client):
    data_urls = shared_client.get_json("thumbnails", photo=[2, 999, 1])
    jpegs = {int(photo_id): b64decode(url.partition(",")[2]) for photo_id, url in data_urls.items()}
    assert jpegs == {photo_id: shared_client.library.thumbnail(photo_id) for photo_id in (1, 2)}


def test_error_responses_state_their_cause(shared_client):
    cases = [
        (400, "The query is empty", shared_client.get("/api/search?q=%20")),
        (400, "03/04/2024", shared_client.get("/api/search?q=x&after=03/04/2024")),
        (400, "Cannot read", shared_client.post("/api/search", files={"photo": b"plain text"})),
        (404, "no photo with id 999", shared_client.get("/api/photos/999/thumbnail")),
        (404, "Start one", shared_client.get("/api/duplicates")),
        (422, "query.limt", shared_client.get("/api/search?q=x&limt=5")),
    ]
    for expected_status, expected_text, response in cases:
        assert response.status_code == expected_status
        assert expected_text in response.json()["detail"]


def test_concurrent_requests_receive_only_their_own_notices(shared_client):
    def count_notices(request_index):
        # Every second query exceeds the context length, which logs a truncation warning.
        repeat_count = 80 if request_index % 2 else 1
        text = f"dog {request_index} " * repeat_count
        return len(shared_client.get_json("search", q=text)["notices"])

    with ThreadPoolExecutor(8) as executor:
        assert list(executor.map(count_notices, range(16))) == [0, 1] * 8


def test_shutdown_removes_log_filter(album_library):
    filters_before = list(logger.filters)
    with run_server(album_library) as client:
        assert client.get_json("search", q="dog " * 160)["notices"]
    assert logger.filters == filters_before


def test_heic_photo_is_served_as_resized_jpeg(start_server, library, tmp_path):
    photo_directory = tmp_path / "photos"
    photo_directory.mkdir()
    pillow_heif.from_pillow(make_image(1, (600, 400))).save(photo_directory / "a.heic")
    library.index(photo_directory)
    client = start_server(library)

    image = Image.open(BytesIO(client.get("/api/photos/1/picture?side=450").content))
    thumbnail = Image.open(BytesIO(client.get("/api/photos/1/thumbnail").content))
    assert (image.format, image.size) == ("JPEG", (450, 300))
    assert thumbnail.format == "JPEG"
    assert client.get_json("photos/1")["metadata"]["format"] == "HEIC"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux allows non-UTF-8 file names")
def test_non_utf8_paths_round_trip(start_server, library, tmp_path):
    directory = tmp_path / os.fsdecode(b"caf\xe9")
    original_path = save_image(directory / os.fsdecode(b"\xff.jpg"), 1)
    copy_path = shutil.copy(original_path, directory / os.fsdecode(b"\xff copy.jpg"))
    empty_path = directory / os.fsdecode(b"\xfe.jpg")
    empty_path.touch()
    library.index(directory)
    client = start_server(library)
    expected_paths = {str(original_path), str(copy_path)}

    [(root_id, root_path)] = client.get_json("settings")["folders"].items()
    assert root_path == str(directory)
    [hit] = client.get_json("search", q="a dog", folder=root_id)["hits"]
    assert {hit["path"], *hit["also"]} == expected_paths
    assert set(client.get_json("photos/1")["paths"]) == expected_paths
    assert [entry["path"] for entry in client.get_json("status")["skipped"]] == [str(empty_path)]
    client.put("/api/marks", json={"text": "a dog", "photo": 1, "right": True})
    assert client.get_json("marks")[0]["path"] in expected_paths

    job = client.wait_for_job(client.post("/api/duplicates", json={}))
    [group] = client.get_json("duplicates")["groups"]
    assert {group["keep"]["path"], group["others"][0]["path"]} == expected_paths
    plan = client.post("/api/trash/plan", json={"job": job["id"]}).json()
    assert [total["folder"] for total in plan["folders"]] == [str(directory)]


def test_server_sees_photos_and_model_from_another_library_instance(
    start_server, album_library, tiny_image_model, tmp_path
):
    client = start_server(album_library)
    scores_before = [hit["score"] for hit in client.get_json("search", like=1)["hits"]]
    save_image(tmp_path / "new" / "new.jpg", 500)
    with Library(album_library.path, device="cpu") as other_library:
        other_library.index(tmp_path / "new")
        assert "new.jpg" in get_file_names(client.get_json("search", q="a dog", limit=200))
        other_library.use_model(tiny_image_model)
        expected_scores = [hit.score for hit in other_library.search(like=[1])]
    scores_after = [hit["score"] for hit in client.get_json("search", like=1)["hits"]]
    assert scores_after == expected_scores
    assert scores_after != scores_before


def test_only_latest_plan_is_executed_and_only_once(start_server, library, tmp_path):
    directory = tmp_path / "photos"
    for seed in (1, 2):
        shutil.copy(save_image(directory / f"{seed}.jpg", seed), directory / f"{seed} copy.jpg")
    library.index(directory)
    client = start_server(library)
    job_id = client.wait_for_job(client.post("/api/duplicates", json={}))["id"]
    duplicate = client.get_json("duplicates", limit=1)["groups"][0]["others"][0]

    assert client.post("/api/trash/plan", json={"job": job_id + 1}).status_code == 409
    replaced_plan = client.post("/api/trash/plan", json={"job": job_id}).json()
    selection = {"job": job_id, "files": [duplicate["file_id"]]}
    latest_plan = client.post("/api/trash/plan", json=selection).json()
    assert (replaced_plan["files"], latest_plan["files"]) == (2, 1)
    assert client.post("/api/trash", json={"plan": replaced_plan["plan"]}).status_code == 409
    assert len(list(directory.iterdir())) == 4

    confirmation = {"plan": latest_plan["plan"]}
    assert client.wait_for_job(client.post("/api/trash", json=confirmation))["state"] == "done"
    assert [file["path"] for file in client.get_json("trash")["moved"]] == [duplicate["path"]]
    assert len(list(directory.iterdir())) == 3
    assert client.post("/api/trash", json=confirmation).status_code == 409
