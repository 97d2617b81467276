"""The `serve` command, which runs the web interface and the HTTP API."""

import os
from contextlib import suppress

import click

from nearshot.commands.options import device_option, open_library
from nearshot.commands.output import print_message

MIN_SAFE_TOKEN_LENGTH = 16
_SECRET_BYTE_COUNT = 24


@click.command("serve")
@click.option("--host", default="127.0.0.1", show_default=True, help="Address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8737,
    show_default=True,
    help="Port to listen on. 0 selects a free port.",
)
@click.option("--read-only", is_flag=True, help="Allow only searching and browsing.")
@click.option(
    "--allow-host",
    "extra_hostnames",
    metavar="NAME",
    multiple=True,
    help="Also accept this name in the Host header, as for a reverse proxy. Repeatable.",
)
@click.option("--no-open", is_flag=True, help="Print the URL without opening a browser.")
@device_option
def serve_library(
    host: str,
    port: int,
    read_only: bool,
    extra_hostnames: tuple[str, ...],
    no_open: bool,
    device: str,
) -> None:
    """Run the web interface and the HTTP API.

    Every request needs the token in the printed URL. Scripts send it as a bearer token. Each run
    generates a new token, unless NEARSHOT_TOKEN sets one.

    \b
    Examples:
      nearshot serve
      nearshot serve --read-only --port 8080 --no-open
    """
    from urllib.parse import urlencode

    from platformdirs import user_pictures_path

    from nearshot.web.app import create_app, create_server, get_base_url, open_listener
    from nearshot.web.auth import LOOPBACK_HOSTS, parse_hostname

    for hostname in extra_hostnames:
        if parse_hostname(hostname) is None or "*" in hostname:
            raise click.UsageError(
                f"--allow-host takes one host name, such as photos.example.org, got {hostname!r}."
            )
    token = _read_or_generate_token()
    # The browser gets a single-use ticket, because its command line would expose the token.
    login_ticket = None if no_open else _generate_secret()

    with open_listener(host, port) as listener:
        library = open_library(device)
        if library.folders():  # An empty library starts without waiting for the model download.
            library.warm()
        pictures_directory = user_pictures_path()
        app = create_app(
            library,
            token,
            allowed_hosts=[host, *extra_hostnames],
            read_only=read_only,
            suggested_directory=pictures_directory if pictures_directory.is_dir() else None,
            login_ticket=login_ticket,
        )
        base_url = get_base_url(listener)
        click.echo(f"{base_url}?{urlencode({'token': token})}")
        if host not in LOOPBACK_HOSTS:
            print_message(
                "Other machines can connect. Plain HTTP sends the token and photos unencrypted."
            )
        print_message("Serving at the URL above. Press Ctrl-C to stop.")
        if login_ticket:
            click.launch(f"{base_url}?ticket={login_ticket}")
        with suppress(KeyboardInterrupt):  # Ctrl-C is the normal shutdown, so exit with status 0.
            create_server(app).run([listener])


def _read_or_generate_token() -> str:
    """Return the validated `NEARSHOT_TOKEN`, or a random token if it is unset.

    There is no flag for the token, because other users can read a process's command line.
    """
    token = os.environ.get("NEARSHOT_TOKEN") or _generate_secret()
    if not all("!" <= character <= "~" for character in token):
        raise click.UsageError(
            "NEARSHOT_TOKEN may contain only ASCII letters, digits and punctuation."
        )
    if len(token) < MIN_SAFE_TOKEN_LENGTH:
        print_message(
            f"NEARSHOT_TOKEN is easy to guess. Use at least {MIN_SAFE_TOKEN_LENGTH} characters."
        )
    return token


def _generate_secret() -> str:
    import secrets

    return secrets.token_urlsafe(_SECRET_BYTE_COUNT)
