"""The ASGI application factory, and the socket and uvicorn server that run it."""

import json
import mimetypes
import socket
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, closing
from importlib.metadata import version
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.types import ASGIApp

from nearshot.errors import NearshotError, NotFound, UsageError
from nearshot.library.api import Library
from nearshot.web.auth import AuthMiddleware
from nearshot.web.dependencies import MAX_BODY_BYTES, ServerContext, require_write_access
from nearshot.web.jobs import JobManager
from nearshot.web.routes import duplicates, search, training
from nearshot.web.routes.library import router as library_router
from nearshot.web.routes.schemas.base import ErrorResponse, finalize_openapi_schema

STATIC_DIRECTORY = Path(__file__).with_name("static")
MAX_REPORTED_VALIDATION_ERRORS = 3


class AsciiJSONResponse(JSONResponse):
    """JSON with all non-ASCII characters escaped, as `--json` prints it.

    A file name that is not valid UTF-8 contains lone surrogates, which only escapes can represent.
    """

    def render(self, content: Any) -> bytes:
        """Serialize `content` as compact ASCII JSON. NaN raises `ValueError`."""
        return json.dumps(content, allow_nan=False, separators=(",", ":")).encode("ascii")


def create_app(
    library: Library,
    token: str,
    *,
    allowed_hosts: Iterable[str] = (),
    read_only: bool = False,
    suggested_directory: Path | None = None,
    login_ticket: str | None = None,
) -> FastAPI:
    """Return an ASGI application that serves the API under `/api`, and the page at `/`.

    Args:
        library: The library to serve. The caller closes it.
        token: The bearer token that every request must carry.
        allowed_hosts: Host names to accept in addition to loopback.
        read_only: Reject everything but searching and reading status, with HTTP 403.
        suggested_directory: A directory that the page offers to index while the library is empty.
        login_ticket: A single-use secret. `/?ticket=...` redirects to the URL with `token`.
    """
    context = ServerContext(
        library=library,
        job_manager=JobManager(library.path, library.registry.device),
        read_only=read_only,
        suggested_directory=None if read_only else suggested_directory,
    )

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with context.notice_filter.attach_to_logger(), closing(context.job_manager):
            yield

    app = FastAPI(
        title="nearshot",
        version=version("nearshot"),
        docs_url=None,  # Swagger UI and ReDoc load their scripts from a CDN.
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        default_response_class=AsciiJSONResponse,
        responses={"4XX": {"model": ErrorResponse, "description": "The cause and the remedy"}},
        redirect_slashes=False,
        max_body_size=MAX_BODY_BYTES,
        lifespan=lifespan,
    )
    app.state.context = context
    app.add_middleware(
        AuthMiddleware, token=token, allowed_hosts=allowed_hosts, login_ticket=login_ticket
    )
    app.add_exception_handler(NearshotError, _handle_error)
    app.add_exception_handler(RequestValidationError, _handle_error)

    api_router = APIRouter(prefix="/api")
    api_router.include_router(search.router)
    api_router.include_router(library_router)
    api_router.include_router(training.router, dependencies=[Depends(require_write_access)])
    api_router.include_router(duplicates.router, dependencies=[Depends(require_write_access)])
    app.include_router(api_router)

    mimetypes.add_type("text/javascript", ".js")  # The Windows registry may map it to text/plain.
    app.add_route("/", _get_index_page, include_in_schema=False)
    app.mount("/page", StaticFiles(directory=STATIC_DIRECTORY))
    app.openapi_schema = finalize_openapi_schema(app.openapi())
    return app


def _get_index_page(_: Request) -> FileResponse:
    return FileResponse(STATIC_DIRECTORY / "index.html")


async def _handle_error(_: Request, error: Exception) -> AsciiJSONResponse:
    """Convert a validation error or a `NearshotError` to a 4xx response with a `detail`."""
    message = str(error)
    match error:
        case RequestValidationError():
            status_code, message = 422, _format_validation_error(error)
        case NotFound():
            status_code = 404
        case UsageError():
            status_code = 400
        case _:
            status_code = 409  # The request is valid, but conflicts with the library's state.
    return AsciiJSONResponse({"detail": message}, status_code)


def _format_validation_error(error: RequestValidationError) -> str:
    sentences = []
    for field_error in error.errors()[:MAX_REPORTED_VALIDATION_ERRORS]:
        location = ".".join(map(str, field_error["loc"]))
        sentences.append(f"{location}: {field_error['msg']}.")
    return " ".join(sentences)


def open_listener(host: str, port: int) -> socket.socket:
    """Bind a listening TCP socket. Port 0 selects any free port.

    Binding before the server starts makes the URL usable as soon as it is printed.

    Raises:
        NearshotError: The address is in use, or is not an address of this machine.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        # The message has the form "[Errno 98] Address already in use (while attempting ...)".
        cause = str(error).partition(" (")[0].rpartition("] ")[2]
        raise NearshotError(
            f"Cannot listen on {host}, port {port}: {cause}. Choose another --host or --port."
        ) from None
    # With Nagle's algorithm, each response body waits 40 ms for the delayed ACK of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def get_base_url(listener: socket.socket) -> str:
    """Return the URL of `listener` for a local client. A wildcard address becomes loopback."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"


def create_server(app: ASGIApp) -> uvicorn.Server:
    """Return a uvicorn server for `app`. Start it with `server.run([listener])`."""
    config = uvicorn.Config(
        app,
        http="httptools",
        ws="none",
        log_level="warning",
        access_log=False,  # URLs contain the token and the search queries.
        server_header=False,
        timeout_keep_alive=60,
        timeout_graceful_shutdown=3,
    )
    return uvicorn.Server(config)
