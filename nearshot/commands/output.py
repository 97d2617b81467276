"""Terminal output: results on stdout, and messages and progress bars on stderr.

File names and labels are untrusted, so their control characters are escaped before printing.
"""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import click

# C0 and C1 control codes, line separators, bidirectional controls, and surrogates (which represent
# the bytes of a file name that are not valid UTF-8).
_UNPRINTABLE_PATTERN = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_BYTE_UNITS = ("bytes", "kB", "MB", "GB", "TB")

_PROGRESS_DELAY_SECONDS = 0.5
_TERMINAL_REDRAW_INTERVAL_SECONDS = 0.2
_LOG_REDRAW_INTERVAL_SECONDS = 10


def print_json(*records: Mapping[str, Any]) -> None:
    """Print each of `records` to stdout as one line of JSON, in a single write."""
    import json

    click.echo("\n".join(json.dumps(record) for record in records))


def print_message(message: str) -> None:
    """Print `message` to stderr, escaping every control character except newlines."""
    lines = [escape_control_characters(line) for line in message.split("\n")]
    click.echo("\n".join(lines), err=True)


def escape_control_characters(text: str) -> str:
    """Write as `\\xNN` each byte of `text` that a terminal would interpret or cannot display."""
    return _UNPRINTABLE_PATTERN.sub(lambda match: _escape_character(match[0]), text)


def quote_path(path: str | os.PathLike[str]) -> str:
    """Return `path` unchanged if it is printable, else in the `$'...'` quoting of bash and zsh."""
    path_text = os.fspath(path)
    if not _UNPRINTABLE_PATTERN.search(path_text):
        return path_text
    backslash_escaped = path_text.replace("\\", "\\\\").replace("'", "\\'")
    return f"$'{escape_control_characters(backslash_escaped)}'"


def format_link(path: str | os.PathLike[str]) -> str:
    """Return the quoted `path`, as an OSC 8 hyperlink if stdout is a terminal."""
    if not sys.stdout.isatty() or os.environ.get("TERM") == "dumb":
        return quote_path(path)
    from pathlib import Path

    uri = Path(path).absolute().as_uri()
    return f"\x1b]8;;{uri}\x1b\\{quote_path(path)}\x1b]8;;\x1b\\"


def format_count(count: int, noun: str) -> str:
    """Return, for example, "1 file" or "1,200 files"."""
    plural_suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{plural_suffix}"


def format_bytes(byte_count: float) -> str:
    """Return `byte_count` in decimal units, such as "512 bytes" or "1.5 MB"."""
    digit_count = len(str(int(byte_count)))
    exponent = min((digit_count - 1) // 3, len(_BYTE_UNITS) - 1)
    decimal_places = 1 if exponent else 0
    return f"{byte_count / 1000**exponent:.{decimal_places}f} {_BYTE_UNITS[exponent]}"


@contextmanager
def show_progress(title: str, total: int | None, unit: str) -> Iterator[Callable[[int], object]]:
    """The CLI's `Progress` callback: a bar on stderr with the rate and the remaining time.

    The bar appears only after `_PROGRESS_DELAY_SECONDS`, so a short stage prints nothing and does
    not import tqdm.
    """
    show_time = time.monotonic() + _PROGRESS_DELAY_SECONDS
    completed_count = 0
    progress_bar = None
    with ExitStack() as exit_stack:

        def advance_progress(item_count: int) -> None:
            nonlocal completed_count, progress_bar
            completed_count += item_count
            if progress_bar is not None:
                progress_bar.update(item_count)
            elif time.monotonic() > show_time and completed_count != total:
                progress_bar = exit_stack.enter_context(
                    _create_progress_bar(title, total, unit, completed_count)
                )

        yield advance_progress


@contextmanager
def print_log_messages() -> Iterator[None]:
    """Within the block, print the `nearshot` logger's records of level INFO and above to stderr."""
    import logging

    from nearshot.progress import logger

    class MessageHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            print_message(record.getMessage())

    handler = MessageHandler()
    previous_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


def _create_progress_bar(title: str, total: int | None, unit: str, completed_count: int) -> Any:
    from tqdm import tqdm

    is_terminal = sys.stderr.isatty()
    redraw_interval_seconds = (
        _TERMINAL_REDRAW_INTERVAL_SECONDS if is_terminal else _LOG_REDRAW_INTERVAL_SECONDS
    )
    return tqdm(
        desc=title,
        total=total,
        unit=f" {unit}",
        initial=completed_count,
        smoothing=0.05,
        dynamic_ncols=True,
        leave=not is_terminal,
        mininterval=redraw_interval_seconds,
    )


def _escape_character(character: str) -> str:
    # `os.fsdecode` maps each undecodable byte to U+DC80..U+DCFF, and "surrogateescape" undoes that.
    is_undecodable_byte = "\udc80" <= character <= "\udcff"
    error_handler = "surrogateescape" if is_undecodable_byte else "surrogatepass"
    return "".join(f"\\x{byte:02x}" for byte in character.encode(errors=error_handler))
