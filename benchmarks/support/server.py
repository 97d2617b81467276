"""`nearshot serve` in a subprocess, and an HTTP client for its API."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from urllib.parse import parse_qs, urlencode, urlsplit

from benchmarks.support import timing

REQUEST_TIMEOUT_SECONDS = 60
JOB_POLL_INTERVAL_SECONDS = 0.02


class ApiClient:
    """One keep-alive connection. It uses `http.client`, which adds the least latency."""

    def __init__(self, server_url: str) -> None:
        """Connect to `server_url`, the URL with a token that `nearshot serve` prints."""
        url_parts = urlsplit(server_url)
        [token] = parse_qs(url_parts.query)["token"]
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        self._connection = HTTPConnection(url_parts.netloc, timeout=REQUEST_TIMEOUT_SECONDS)

    def send_request(self, method: str, route: str, body: object = None, **query: object) -> bytes:
        """Request `/api/{route}?{query}` with `body` as JSON, and return the response body.

        Raises:
            HTTPException: The response status is 300 or above.
        """
        url = f"/api/{route}?{urlencode(query)}"
        encoded_body = None if body is None else json.dumps(body)
        self._connection.request(method, url, encoded_body, self._headers)
        response = self._connection.getresponse()
        content = response.read()
        if response.status >= 300:
            raise HTTPException(f"{method} {route} returned {response.status}: {content.decode()}")
        return content

    def run_job(self, route: str, body: object = None) -> None:
        """Start a background job with a POST to `route`, and poll until it has finished.

        Raises:
            HTTPException: The job's final state is not "done".
        """
        job = json.loads(self.send_request("POST", route, body))
        job_id = job["id"]
        while job["state"] == "running":
            time.sleep(JOB_POLL_INTERVAL_SECONDS)
            jobs = json.loads(self.send_request("GET", "jobs"))
            [job] = [candidate for candidate in jobs if candidate["id"] == job_id]
        if job["state"] != "done":
            raise HTTPException(f"The job started by POST {route} did not succeed: {job}")


@contextmanager
def start_nearshot(library_path: Path, *arguments: object) -> Iterator[subprocess.Popen[str]]:
    """Run a `nearshot` command in the background, and send it SIGINT when the block exits."""
    command = (timing.prepare_nearshot_executable(), "--library", library_path, *arguments)
    environment = {**os.environ, "NEARSHOT_TOKEN": ""}  # Makes a server generate and print one.
    with subprocess.Popen(
        [str(argument) for argument in command], env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGINT)


@contextmanager
def start_server(library_path: Path) -> Iterator[str]:
    """Serve a library on a free local port, and yield the URL, which includes the access token."""
    with start_nearshot(library_path, "serve", "--port", 0, "--no-open") as process:
        assert process.stdout is not None
        yield process.stdout.readline().strip()
