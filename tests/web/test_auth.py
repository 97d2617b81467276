"""Authentication, Host and Origin checks, input limits, and read-only mode."""

import re

import httpx
import pytest

from nearshot.web.dependencies import MAX_BODY_BYTES, MAX_UPLOAD_BYTES

STATIC_PATHS = ["/", "/page/main.js"]
READ_ONLY_OPERATION_IDS = {
    "cameras",
    "details",
    "jobs",
    "picture",
    "recent",
    "search",
    "search_by_upload",
    "settings",
    "status",
    "thumbnail",
    "thumbnails",
}


def iter_operations(client):
    """Yield `(operation_id, method, path)` from the live schema, so new routes are covered.

    Path parameters are set to 1.
    """
    for path_template, operations in client.get("/openapi.json").json()["paths"].items():
        for method, operation in operations.items():
            yield operation["operationId"], method, re.sub(r"{\w+}", "1", path_template)


@pytest.fixture
def anonymous_client(shared_client):
    """A client of the shared server that has no credentials."""
    with httpx.Client(base_url=shared_client.server_url, trust_env=False) as client:
        yield client


@pytest.mark.parametrize(
    "header_template", ["", "Bearer", "Bearer wrong", "Basic {}", "Bearer {}x", "Bearer é"]
)
def test_every_request_requires_token(shared_client, anonymous_client, header_template):
    headers = {}
    if header_template:
        headers["Authorization"] = header_template.format(shared_client.token).encode()
    requests = [(method, path) for _, method, path in iter_operations(shared_client)]
    other_paths = [*STATIC_PATHS, "/openapi.json", "/nowhere", "/?token=x"]
    requests += [("get", path) for path in other_paths]
    assert len(requests) > 30
    for method, path in requests:
        assert anonymous_client.request(method, path, headers=headers).status_code == 401, path


def test_login_cookie_authorizes_only_static_files(shared_client, anonymous_client):
    login_response = anonymous_client.get(shared_client.login_url).raise_for_status()
    assert "HttpOnly" in login_response.headers["set-cookie"]
    assert shared_client.token not in login_response.headers["set-cookie"]
    assert [anonymous_client.get(path).status_code for path in STATIC_PATHS] == [200, 200]

    for _, method, path in iter_operations(shared_client):
        response = anonymous_client.request(method, path, params={"token": shared_client.token})
        assert response.status_code == 401
    [cookie_value] = anonymous_client.cookies.values()
    cookie_as_bearer = {"Authorization": f"Bearer {cookie_value}"}
    assert anonymous_client.get("/api/status", headers=cookie_as_bearer).status_code == 401
    assert anonymous_client.get("/page/%2e%2e/api/status").status_code == 404


@pytest.mark.parametrize(
    ("host", "expected_status"),
    [
        ("localhost:8737", 200),
        ("LOCALHOST", 200),
        ("[::1]:8737", 200),
        ("photos.example.org", 200),
        ("example.org", 403),
        ("localhost.example.org", 403),
        ("example.org@localhost", 403),
        ("localhost/example.org", 403),
        ("localhost:port", 403),
        ("192.0.2.1", 403),
        ("[", 403),
        ("", 403),
    ],
)
def test_host_header_must_be_allowed(shared_client, host, expected_status):
    response = shared_client.get(shared_client.login_url, headers={"Host": host})
    assert response.status_code == expected_status


@pytest.mark.parametrize(
    ("origin_template", "expected_status"),
    [
        ("{}", 200),
        ("https://photos.example.org", 200),
        ("https://example.org", 403),
        ("http://127.0.0.1:1", 403),
        ("{}.example.org", 403),
        ("null", 403),
        ("", 403),
    ],
)
def test_cross_origin_request_is_rejected_despite_token(
    shared_client, origin_template, expected_status
):
    origin = origin_template.format(shared_client.server_url.removesuffix("/"))
    response = shared_client.get("/api/status", headers={"Origin": origin})
    assert response.status_code == expected_status
    assert "access-control-allow-origin" not in response.headers


def test_paths_are_not_accepted_as_ids(shared_client, album_directory):
    client = shared_client
    root_directory = album_directory / "home"
    photo_path = str(root_directory / "00.jpg")
    for photo in ["00.jpg", photo_path.replace("/", "%2F"), "..%2Fcatalog.sqlite"]:
        for suffix in ["", "/thumbnail", "/picture"]:
            assert client.get(f"/api/photos/{photo}{suffix}").status_code in (404, 422)
    responses = [
        client.get("/api/search", params={"like": photo_path}),
        client.get("/api/search", params={"q": "x", "unlike": photo_path}),
        client.put("/api/marks", json={"text": "x", "photo": photo_path, "right": True}),
        client.post("/api/trash/plan", json={"job": 1, "files": [photo_path]}),
        client.post("/api/index", json={"folders": [str(album_directory)]}),
    ]
    assert [response.status_code for response in responses] == [422] * len(responses)
    assert client.get("/api/recent", params={"folder": str(root_directory)}).status_code == 404
    assert client.post("/api/models/use", json={"name": str(album_directory)}).status_code == 404
    assert client.get("/page/%2e%2e/app.py").status_code == 404


def test_oversized_bodies_are_rejected(shared_client):
    def generate_chunked_upload():  # httpx sends a generator without a Content-Length.
        yield b'--b\r\nContent-Disposition: form-data; name="photo"; filename="a"\r\n\r\n'
        yield from [bytes(MAX_UPLOAD_BYTES // 100)] * 101

    multipart_headers = {"Content-Type": "multipart/form-data; boundary=b"}
    responses = [
        shared_client.post(
            "/api/search", content=generate_chunked_upload(), headers=multipart_headers
        ),
        shared_client.post("/api/search", files={"photo": bytes(MAX_UPLOAD_BYTES)}),
        shared_client.put("/api/marks", json={"text": "x" * MAX_BODY_BYTES}),
    ]
    assert [response.status_code for response in responses] == [413, 413, 413]


@pytest.mark.parametrize(
    "path",
    [
        "search?q=x&limit=501",
        "search?q=x&limit=0",
        "search?q=x&offset=2001",
        f"search?q={'x' * 1001}",
        "recent?limit=501",
        "duplicates?limit=101",
        f"thumbnails?{'photo=1&' * 101}",
        "photos/1/picture?side=4097",
        f"photos/{2**64}",
    ],
    ids=lambda path: path[:30],
)
def test_out_of_range_parameters_are_rejected(shared_client, path):
    assert shared_client.get(f"/api/{path}").status_code == 422


def test_read_only_server_forbids_all_other_operations(start_server, album_library):
    client = start_server(album_library, read_only=True)
    for operation_id, method, path in iter_operations(client):
        is_forbidden = client.request(method, path).status_code == 403
        assert is_forbidden == (operation_id not in READ_ONLY_OPERATION_IDS), operation_id
    assert client.get_json("search", q="a dog")["hits"]


def test_responses_forbid_external_content_and_caching(shared_client, anonymous_client):
    responses = [
        shared_client.get("/"),
        shared_client.get("/api/photos/1/thumbnail"),
        anonymous_client.get("/"),
    ]
    for response in responses:
        assert response.headers["content-security-policy"].startswith("default-src 'none';")
        assert "unsafe" not in response.headers["content-security-policy"]
        assert response.headers["referrer-policy"] == "no-referrer"
        assert response.headers["cache-control"] == "no-store"
    assert [shared_client.get(path).status_code for path in ["/docs", "/redoc"]] == [404, 404]


def test_login_ticket_redirects_only_once(start_server, library):
    client = start_server(library, login_ticket="once")
    with httpx.Client(base_url=client.server_url, trust_env=False) as anonymous_client:
        assert anonymous_client.get("/?ticket=other").status_code == 401
        assert anonymous_client.get("/?ticket=once", follow_redirects=True).url == client.login_url
        anonymous_client.cookies.clear()
        assert anonymous_client.get("/?ticket=once").status_code == 401
