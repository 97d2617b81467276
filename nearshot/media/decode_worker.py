"""The worker process of `DecoderPool`: pickled requests on stdin, and replies on stdout."""

import faulthandler
import os
import pickle
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from nearshot.arrays import Pixels
from nearshot.concurrency import exit_with_parent
from nearshot.media.formats import UnreadableImageError
from nearshot.media.metadata import Metadata
from nearshot.media.transforms import ResizeTransform

READY_MESSAGE = "ready"

_STDOUT_DESCRIPTOR, _STDERR_DESCRIPTOR = 1, 2


class DecodeRequest(NamedTuple):
    """The arguments of `decode_photo`, and the time after which the worker exits."""

    path: str
    transforms: Mapping[int, ResizeTransform]
    timeout_seconds: float


class DecodedPhoto(NamedTuple):
    """Everything that indexing needs from a file's content."""

    metadata: Metadata
    thumbnail: bytes
    pixels_by_encoder: Mapping[int, Pixels]


def decode_photo(path: str, transforms: Mapping[int, ResizeTransform]) -> DecodedPhoto:
    """Decode a file once, and apply each of `transforms`, which are keyed by encoder id."""
    # The parent process imports this module too, and does not need the decoders.
    from nearshot.media.reader import read_image
    from nearshot.media.thumbnails import encode_thumbnail

    min_short_side = max(transform.min_short_side for transform in transforms.values())
    loaded = read_image(Path(path), min_short_side)
    pixels_by_encoder = {
        encoder_id: transform(loaded.image) for encoder_id, transform in transforms.items()
    }
    return DecodedPhoto(loaded.metadata, encode_thumbnail(loaded.image), pixels_by_encoder)


def serve_requests(parent_pid: int) -> None:
    """Reply to each request with a `DecodedPhoto` or an exception.

    The process exits when stdin closes, or when the process `parent_pid` exits.
    """
    exit_with_parent(parent_pid)
    reply_stream = os.fdopen(os.dup(_STDOUT_DESCRIPTOR), "wb")
    os.dup2(_STDERR_DESCRIPTOR, _STDOUT_DESCRIPTOR)  # A decoder's output must not corrupt replies.
    _send_reply(reply_stream, READY_MESSAGE)
    # Decoding imports native libraries, so no read of stdin may be pending meanwhile.
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            _handle_request(pickle.load(sys.stdin.buffer), reply_stream)
    os._exit(0)


def _handle_request(request: DecodeRequest, reply_stream: BinaryIO) -> None:
    # Unlike a Python timer, this watchdog fires even while native code holds the GIL.
    faulthandler.dump_traceback_later(request.timeout_seconds, exit=True)
    try:
        _send_reply(reply_stream, decode_photo(request.path, request.transforms))
    except (UnreadableImageError, OSError) as error:
        _send_reply(reply_stream, error)
    except Exception as error:
        _send_reply(reply_stream, RuntimeError(f"Decoding {request.path!r} failed: {error!r}"))
    faulthandler.cancel_dump_traceback_later()


def _send_reply(reply_stream: BinaryIO, reply: object) -> None:
    pickle.dump(reply, reply_stream, pickle.HIGHEST_PROTOCOL)
    reply_stream.flush()
