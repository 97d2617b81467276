"""Fixtures: a real server on a loopback port, an authenticated HTTP client, and Chromium."""

import os
import shutil
import threading
from contextlib import ExitStack, contextmanager
from datetime import date, timedelta

import httpx
import pytest

from nearshot import Library
from nearshot.web.app import create_app, create_server, get_base_url, open_listener
from tests.support.images import save_image
from tests.support.waiting import wait_until

TOKEN = "a-token-for-the-tests"
BROWSER_EXECUTABLES = ["chromium", "chromium-browser", "google-chrome", "chrome"]


class ServerTestClient(httpx.Client):
    """An HTTP client that sends the bearer token. `login_url` is the link that `serve` prints."""

    def __init__(self, server_url, library):
        headers = {"Authorization": f"Bearer {TOKEN}"}
        super().__init__(base_url=server_url, headers=headers, timeout=120, trust_env=False)
        self.server_url = server_url
        self.login_url = f"{server_url}?token={TOKEN}"
        self.token = TOKEN
        self.library = library

    def get_json(self, path, **params):
        """GET `/api/{path}`, and return the parsed body. Raises on an error status."""
        return self.get(f"/api/{path}", params=params).raise_for_status().json()

    def wait_for_job(self, start_response):
        """Poll the job that `start_response` started, and return it in its final state."""
        assert start_response.status_code == 202, start_response.text
        job_id = start_response.json()["id"]

        def get_finished_job():
            [job] = [job for job in self.get_json("jobs") if job["id"] == job_id]
            return None if job["state"] == "running" else job

        return wait_until(get_finished_job)


@contextmanager
def run_server(library, **app_options):
    """Serve `library` on a thread during the block, and yield a `ServerTestClient`."""
    with open_listener("127.0.0.1", 0) as listener:
        server = create_server(create_app(library, TOKEN, **app_options))
        server_url = get_base_url(listener)
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            with ServerTestClient(server_url, library) as client:
                client.get_json("settings")  # Blocks until the server has started.
                yield client
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def start_server(tmp_path, monkeypatch):
    """A function that serves a library until the test ends, and returns a `ServerTestClient`.

    The system trash is redirected to `tmp_path / "data" / "Trash"`.
    """
    (tmp_path / "data").mkdir()
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    with ExitStack() as stack:
        yield lambda library, **options: stack.enter_context(run_server(library, **options))


@pytest.fixture(scope="session")
def album_directory(tmp_path_factory):
    """The photos home/00.jpg to home/89.jpg and trip/90.jpg to trip/99.jpg. Do not modify it.

    They were taken one a day from 2024-01-01. Only 07.jpg has the camera "Pinhole".
    """
    directory = tmp_path_factory.mktemp("album")
    for index in range(100):
        capture_date = date(2024, 1, 1) + timedelta(days=index)
        save_image(
            directory / ("home" if index < 90 else "trip") / f"{index:02}.jpg",
            seed=index,
            size=(64, 96) if index % 3 == 0 else (96, 64),
            taken=f"{capture_date:%Y:%m:%d} 12:00:00",
            camera="Pinhole" if index == 7 else "Box",
        )
    return directory


@pytest.fixture(scope="session")
def template_library_directory(album_directory, create_library, tmp_path_factory):
    """A library of the album, which is indexed once and copied by other fixtures."""
    with create_library(tmp_path_factory.mktemp("template") / "library") as library:
        library.index(album_directory / "home", album_directory / "trip")
    return library.path


@pytest.fixture
def album_library(template_library_directory, tmp_path):
    """A library of the album that the test may modify."""
    directory = shutil.copytree(template_library_directory, tmp_path / "album_library")
    with Library(directory, device="cpu") as library:
        yield library


@pytest.fixture(scope="session")
def shared_client(template_library_directory, tmp_path_factory):
    """A client of one album server, shared by the tests that modify nothing."""
    directory = tmp_path_factory.mktemp("shared") / "library"
    shutil.copytree(template_library_directory, directory)
    with (
        Library(directory, device="cpu") as library,
        run_server(library, allowed_hosts=["photos.example.org"]) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def browser():
    """Headless Chromium. Without one, the test is skipped, or fails in CI."""
    from playwright.sync_api import sync_playwright

    executable_paths = [path for path in map(shutil.which, BROWSER_EXECUTABLES) if path]
    if not executable_paths:
        message = f"No browser is on PATH. Install one of: {', '.join(BROWSER_EXECUTABLES)}."
        if os.environ.get("CI"):
            pytest.fail(message)
        pytest.skip(message)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_paths[0])


@pytest.fixture
def page(browser, start_server):  # Depends on `start_server`, so that servers outlive the tab.
    """A browser tab. An uncaught exception or a CSP violation in it fails the test."""
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    page_errors = []

    def record_policy_violation(console_message):
        if "Security Policy" in console_message.text:
            page_errors.append(console_message.text)

    with browser.new_context(viewport={"width": 1200, "height": 700}, locale="en-GB") as context:
        page = context.new_page()
        page.on("pageerror", lambda error: page_errors.append(error))
        page.on("console", record_policy_violation)
        yield page
    assert not page_errors
