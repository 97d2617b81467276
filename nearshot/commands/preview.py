"""Draws images in the terminal with the kitty graphics protocol, sixels or Unicode half blocks."""

import logging
import sys
from io import BytesIO

PREVIEW_HEIGHT_ROWS = 10


def print_image(jpeg: bytes) -> None:
    """Draw `jpeg` on stdout at the cursor, `PREVIEW_HEIGHT_ROWS` text rows high."""
    # On import, textual-image queries the terminal's capabilities and reads the reply from stdin.
    # It raises if stdin is a pipe, and logs a traceback if the terminal does not reply.
    if sys.__stdin__ and not sys.__stdin__.isatty():
        sys.__stdin__ = None  # type: ignore[misc]
    logging.getLogger("textual_image").setLevel(logging.ERROR)

    from rich.console import Console
    from textual_image.renderable import Image

    Console().print(Image(BytesIO(jpeg), width="auto", height=PREVIEW_HEIGHT_ROWS))
