"""The format of the photo data in training reports, and its redaction by `forget`.

A report is one self-contained HTML file, which the trainer renders once. This module defines the
two kinds of private data in it. Reports on disk outlive releases, so neither format may change:

- A thumbnail appears once, as the CSS rule from `format_thumbnail_rule`. Elements display it by
  using the class from `format_thumbnail_class`.
- A path is HTML-escaped. It follows `>` or whitespace, and is followed by `<`, by `: `, or by a
  count in parentheses.
"""

import base64
import re
from collections.abc import Collection
from pathlib import Path

from nearshot.atomic_writes import write_atomically

REPORT_FILENAME = "report.html"
"""The name of the report in a trained model's directory."""

_THUMBNAIL_RULE_PATTERN = re.compile(rb"\.p(?P<photo_id>\d+) \{ background-image: [^}]*\}")
_BEFORE_PATH_PATTERN = rb"(?<=[>\s])"
_SUBPATH_PATTERN = rb"(?:[/\\][^<]*?)?"
_AFTER_PATH_PATTERN = rb"(?=<| \(\d|: )"
_REDACTED_PATH = b"(forgotten)"


def format_thumbnail_class(photo_id: int) -> str:
    """Return the CSS class that displays the thumbnail of `photo_id`."""
    return f"p{photo_id}"


def format_thumbnail_rule(photo_id: int, jpeg: bytes) -> str:
    """Return the CSS rule that embeds `jpeg` as the thumbnail of `photo_id`."""
    data_url = "data:image/jpeg;base64," + base64.b64encode(jpeg).decode("ascii")
    return f".{format_thumbnail_class(photo_id)} {{ background-image: url({data_url}); }}"


def list_reports(models_directory: Path) -> list[Path]:
    """Return the path of each training report."""
    return sorted(models_directory.glob(f"*/{REPORT_FILENAME}"))


def read_photo_ids(report_path: Path) -> set[int]:
    """Return the ids of the photos whose thumbnails a report embeds."""
    rules = _THUMBNAIL_RULE_PATTERN.finditer(report_path.read_bytes())
    return {int(rule["photo_id"]) for rule in rules}


def redact_report(report_path: Path, retained_photo_ids: Collection[int], directory: str) -> None:
    """Atomically remove the paths under `directory` and all thumbnails but the retained ones."""
    from markupsafe import escape

    def redact_rule(rule: re.Match[bytes]) -> bytes:
        return rule[0] if int(rule["photo_id"]) in retained_photo_ids else b""

    directory_pattern = re.escape(str(escape(directory)).encode(errors="replace"))
    path_pattern = _BEFORE_PATH_PATTERN + directory_pattern + _SUBPATH_PATTERN + _AFTER_PATH_PATTERN
    html = _THUMBNAIL_RULE_PATTERN.sub(redact_rule, report_path.read_bytes())
    with write_atomically(report_path) as file:
        file.write(re.sub(path_pattern, _REDACTED_PATH, html))
    # An interrupted `forget` of version 0.1.0 may have left this copy of the report.
    report_path.with_suffix(".draft").unlink(missing_ok=True)
