"""Authentication: ASGI middleware that checks every request before it is routed.

The page reads the token from the login URL, `/?token=...`, and from then on sends it as a bearer
token, also for images. A browser cannot add that header when it loads the page's static files, so
a cookie authorizes those. The cookie authorizes nothing else, because browsers send a host's
cookies to every port of that host.
"""

import hmac
from collections.abc import Iterable
from urllib.parse import urlencode, urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

LOOPBACK_HOSTS = frozenset({"localhost", "127.0.0.1", "::1"})
COOKIE_MAX_AGE_SECONDS = 365 * 24 * 3600

SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob: data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"  # Makes innerHTML and other DOM sinks reject strings.
    ),
    "Cache-Control": "no-store",  # Keeps photos out of the browser's disk cache.
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class AuthMiddleware:
    """Checks Host, Origin and the credentials, in that order, and adds `SECURITY_HEADERS`.

    Args:
        app: The application to protect.
        token: The bearer token.
        allowed_hosts: Host names to accept in addition to loopback and the socket's own address.
        login_ticket: A secret that redirects to the login URL once. Unlike `token`, it is safe in
            a browser's command line, which other local users can read.
    """

    def __init__(
        self,
        app: ASGIApp,
        token: str,
        allowed_hosts: Iterable[str] = (),
        login_ticket: str | None = None,
    ) -> None:
        self._app = app
        self._token = token
        self._login_ticket = login_ticket
        self._cookie_value = hmac.new(token.encode(), b"page", "sha256").hexdigest()
        self._allowed_hostnames = {parse_hostname(host) for host in allowed_hosts} - {None}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        if scope["type"] != "http":
            return
        request = Request(scope)
        early_response = (
            self._check_host_and_origin(request)
            or self._redeem_login_ticket(request)
            or self._check_credentials(request)
        )
        extra_headers = Headers(SECURITY_HEADERS).raw
        if early_response is None and self._is_login_url(request):
            cookie = (
                f"{_get_cookie_name(request)}={self._cookie_value}; "
                f"Max-Age={COOKIE_MAX_AGE_SECONDS}; HttpOnly; SameSite=Lax"
            )
            extra_headers.append((b"set-cookie", cookie.encode()))

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).raw.extend(extra_headers)
            await send(message)

        handler = early_response or self._app
        await handler(scope, receive, send_with_headers)

    def _check_host_and_origin(self, request: Request) -> Response | None:
        """Return a 403 response if the Host or Origin header is not allowed, else None."""
        if not self._is_host_allowed(request):
            host = request.headers.get("host", "")
            message = f"Host {host!r} is not allowed. Add it with --allow-host."
            return _create_error_response(request, 403, message)
        if not self._is_origin_allowed(request):
            origin = request.headers["origin"]
            message = f"Origin {origin!r} is not allowed. Only same-origin requests are accepted."
            return _create_error_response(request, 403, message)
        return None

    def _redeem_login_ticket(self, request: Request) -> Response | None:
        """If `request` has the login ticket, invalidate it and redirect to the login URL."""
        ticket = request.query_params.get("ticket", "")
        if not self._login_ticket or not _matches_secret(ticket, self._login_ticket):
            return None
        self._login_ticket = None
        return RedirectResponse(f"/?{urlencode({'token': self._token})}")

    def _check_credentials(self, request: Request) -> Response | None:
        """Return a 401 response if `request` has no valid credentials for its path, else None."""
        if (
            self._has_bearer_token(request)
            or self._is_login_url(request)
            or self._is_authorized_by_cookie(request)
        ):
            return None
        message = "The token is missing or invalid. Open the link that `nearshot serve` printed."
        return _create_error_response(request, 401, message)

    def _is_host_allowed(self, request: Request) -> bool:
        # Prevents DNS rebinding: a site can resolve its name to this machine, but the browser
        # still sends that site's name as the Host.
        hostname = parse_hostname(request.headers.get("host", ""))
        # Under --host 0.0.0.0, this is the address that the client connected to.
        local_address, _ = request.scope["server"]
        return (
            hostname in LOOPBACK_HOSTS
            or hostname in self._allowed_hostnames
            or hostname == local_address
        )

    def _is_origin_allowed(self, request: Request) -> bool:
        origin = request.headers.get("origin")
        if origin is None:
            return True
        _, _, authority = origin.partition("://")
        if authority == request.headers["host"]:  # Includes the port, which is part of an origin.
            return True
        # A reverse proxy may have rewritten the Host header.
        proxy_hostnames = self._allowed_hostnames - LOOPBACK_HOSTS
        return parse_hostname(authority) in proxy_hostnames

    def _has_bearer_token(self, request: Request) -> bool:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and _matches_secret(token, self._token)

    def _is_login_url(self, request: Request) -> bool:
        if request.scope["path"] != "/":
            return False
        return _matches_secret(request.query_params.get("token", ""), self._token)

    def _is_authorized_by_cookie(self, request: Request) -> bool:
        path = request.scope["path"]
        if path != "/" and not path.startswith("/page/"):
            return False
        cookie_value = request.cookies.get(_get_cookie_name(request), "")
        return _matches_secret(cookie_value, self._cookie_value)


def parse_hostname(authority: str) -> str | None:
    """Return the lower-case host of `host` or `host:port`, or None for any other string."""
    try:
        url_parts = urlsplit(f"//{authority}")
        _ = url_parts.port  # Raises ValueError if the port is not a number.
    except ValueError:
        return None
    if url_parts.netloc != authority or "@" in authority:
        return None
    return url_parts.hostname


def _get_cookie_name(request: Request) -> str:
    # The port keeps two servers on one host from overwriting each other's cookie.
    return f"nearshot-{request.url.port or 0}"


def _matches_secret(candidate: str, secret: str) -> bool:
    """Compare in constant time. The strings are encoded because `candidate` may be non-ASCII."""
    return hmac.compare_digest(candidate.encode(), secret.encode())


def _create_error_response(request: Request, status_code: int, message: str) -> Response:
    headers = {"WWW-Authenticate": "Bearer"} if status_code == 401 else None
    if request.scope["path"] == "/":  # The browser displays this response directly.
        return PlainTextResponse(message, status_code, headers)
    return JSONResponse({"detail": message}, status_code, headers)
