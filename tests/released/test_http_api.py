"""The released OpenAPI schema, compared with that of a running `nearshot serve`."""

import copy
import json
import re

import pytest

from tests.released.workspace import TOKEN, extract_workspace, load_snapshot

RELEASED_SCHEMA = load_snapshot("openapi")
PROSE_KEYWORDS = {"description", "summary", "title", "tags", "examples", "info", "openapi"}
# The keys below these keywords are names, so a field called "title" is not prose.
NAME_MAP_KEYWORDS = {"paths", "properties", "schemas", "securitySchemes", "responses", "content"}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with extract_workspace(tmp_path_factory.mktemp("released")).start_server() as client:
        yield client


def find_differences(released, current, location="#", is_name_map=False):
    """Yield the location of each part of `released` that `current` lacks or has changed."""
    if isinstance(released, dict) and isinstance(current, dict):
        for key, released_value in released.items():
            if not is_name_map and key in PROSE_KEYWORDS:
                continue
            if key not in current:
                yield f"{location}/{key}"
            elif is_name_map:
                yield from find_differences(released_value, current[key], f"{location}/{key}")
            else:
                yield from _compare_keyword(key, released_value, current[key], f"{location}/{key}")
        if not is_name_map and "properties" in released:
            newly_required = set(current.get("required", [])) - set(released.get("required", []))
            yield from (f"{location}/{name}" for name in newly_required & {*released["properties"]})
    elif isinstance(released, list) and isinstance(current, list) and len(released) == len(current):
        for index, items in enumerate(zip(released, current, strict=True)):
            yield from find_differences(*items, f"{location}/{index}")
    elif released != current:
        yield location


def _compare_keyword(keyword, released, current, location):
    if keyword == "parameters":
        released_parameters = {f"{item['in']}:{item['name']}": item for item in released}
        current_parameters = {f"{item['in']}:{item['name']}": item for item in current}
        yield from find_differences(released_parameters, current_parameters, location, True)
    elif keyword in ("enum", "required") and isinstance(released, list):
        yield from (f"{location}/{value}" for value in released if value not in current)
    else:
        yield from find_differences(released, current, location, keyword in NAME_MAP_KEYWORDS)


def get_required_inputs(schema, path, method):
    """Return the names of an operation's required parameters and request body fields."""
    operation = schema["paths"][path][method]
    names = {item["name"] for item in operation.get("parameters", []) if item.get("required")}
    request_body = json.dumps(operation.get("requestBody", {}))
    for schema_name in re.findall(r'"#/components/schemas/([^"]+)"', request_body):
        names.update(schema["components"]["schemas"][schema_name].get("required", []))
    return names


def test_schema_contains_released_schema(client):
    assert list(find_differences(RELEASED_SCHEMA, client.get("/openapi.json").json())) == []


def test_released_operations_require_no_new_input(client):
    current_schema = client.get("/openapi.json").json()
    for path, operations in RELEASED_SCHEMA["paths"].items():
        for method in operations:
            expected = get_required_inputs(RELEASED_SCHEMA, path, method)
            assert get_required_inputs(current_schema, path, method) == expected, (method, path)


def test_server_searches_released_library(client):
    response = client.get("/api/search", params={"q": "red", "limit": 1})
    [hit] = response.raise_for_status().json()["hits"]
    assert hit.keys() >= RELEASED_SCHEMA["components"]["schemas"]["Hit"]["properties"].keys()
    assert hit["path"].endswith("0.png")
    assert client.get(f"/api/photos/{hit['id']}/thumbnail").content.startswith(b"\xff\xd8")

    missing_photo = client.get("/api/photos/99999")
    assert missing_photo.status_code == 404
    assert isinstance(missing_photo.json()["detail"], str)


def test_token_link_opens_page(client):
    request = client.build_request("GET", "/", params={"token": TOKEN})
    del request.headers["Authorization"]
    response = client.send(request, follow_redirects=True)
    assert response.status_code == 200
    assert response.headers["content-type"].startswith("text/html")


@pytest.mark.parametrize(
    ("keys", "value", "is_breaking"),
    [
        (("paths", "/api/search", "get", "summary"), "Reworded", False),
        (("paths", "/api/new"), {}, False),
        (("components", "schemas", "Hit", "properties", "new"), {"type": "string"}, False),
        (("paths", "/api/search", "get", "operationId"), "renamed", True),
        (("paths", "/api/search", "get", "parameters", 0, "name"), "renamed", True),
        (("paths", "/api/search", "get", "parameters", 0, "required"), True, True),
        (("components", "schemas", "Hit", "properties", "id", "type"), "string", True),
        (("components", "schemas", "Hit", "required"), [], True),
        (("components", "schemas", "Stage", "properties", "title"), {"type": "integer"}, True),
        (("components", "schemas", "Kind", "enum"), ["identical"], True),
    ],
)
def test_comparison_reports_only_breaking_changes(keys, value, is_breaking):
    changed_schema = parent = copy.deepcopy(RELEASED_SCHEMA)
    for key in keys[:-1]:
        parent = parent[key]
    parent[keys[-1]] = value
    assert any(find_differences(RELEASED_SCHEMA, changed_schema)) == is_breaking
