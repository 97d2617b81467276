"""Concurrent decoding and batched inference, in bounded memory and without the catalog."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from nearshot.arrays import Vectors
from nearshot.concurrency import map_in_threads
from nearshot.encoders.base import Encoder
from nearshot.media.decode_pool import DECODER_COUNT, DecoderPool, ReadFailure
from nearshot.media.decode_worker import DecodedPhoto
from nearshot.media.files import FileSignature, get_file_signature
from nearshot.media.formats import UnreadableImageError
from nearshot.media.metadata import Metadata

_FILE_CHANGED_FAILURE = ReadFailure("still being written", is_retryable=True)


class EmbeddingRequest(NamedTuple):
    """A file to decode, and to embed with each of `encoder_ids`."""

    path: str
    signature: FileSignature
    """From before `digest` was computed, so that a later modification is detected."""
    digest: bytes
    encoder_ids: tuple[int, ...]


class EmbeddedPhoto(NamedTuple):
    """Everything that the library stores about the content of a file."""

    metadata: Metadata
    thumbnail: bytes
    vectors: dict[int, Vectors]
    """One `(dimension,)` embedding per encoder id."""


EmbeddingResult = tuple[EmbeddingRequest, EmbeddedPhoto | ReadFailure]

EmbedFunction = Callable[
    [Iterable[EmbeddingRequest], Mapping[int, Encoder]], Generator[EmbeddingResult, None, None]
]
"""`embed_files`, or its equivalent on a Ray cluster. Results may arrive in any order."""

_DecodeResult = tuple[EmbeddingRequest, DecodedPhoto | ReadFailure]


def embed_files(
    requests: Iterable[EmbeddingRequest], encoders: Mapping[int, Encoder]
) -> Generator[EmbeddingResult, None, None]:
    """Decode files in worker processes and embed them in batches, yielding one result for each.

    No model is loaded and no process is started until there is a request. Closing the generator
    stops the workers.

    Args:
        requests: Consumed lazily, a bounded number of items ahead of the results.
        encoders: The encoders, by the ids that the requests use.
    """
    requests = iter(requests)
    first_request = next(requests, None)
    if first_request is None:
        return
    main_encoder = encoders[first_request.encoder_ids[0]]  # Sets the batch size and thread count.
    decoder_pool = DecoderPool()
    # The first access may download and convert the model. Ctrl-C can stop that only on this thread.
    _ = main_encoder.spec

    with ExitStack() as stack:
        # Reading `stream_count` loads the model, which overlaps with decoding the first batch.
        model_loader = stack.enter_context(ThreadPoolExecutor(1))
        stream_count_future = model_loader.submit(lambda: main_encoder.stream_count)

        decode_results = map_in_threads(
            partial(_decode_file, decoder_pool, encoders),
            chain([first_request], requests),
            thread_count=DECODER_COUNT,
            max_pending=8 * DECODER_COUNT + 2 * main_encoder.batch_size,
        )
        stack.callback(decode_results.close)
        stack.callback(decoder_pool.close)  # Runs first, to unblock the decoding threads.
        batches = _iter_decoded_batches(decode_results, main_encoder)
        first_batch = next(batches)

        stream_count = stream_count_future.result()
        result_batches = map_in_threads(
            partial(_embed_batch, encoders),
            chain([first_batch], batches),
            thread_count=stream_count,
            max_pending=4 * stream_count,
        )
        stack.callback(result_batches.close)
        for results in result_batches:
            yield from results


def _decode_file(
    decoder_pool: DecoderPool, encoders: Mapping[int, Encoder], request: EmbeddingRequest
) -> _DecodeResult:
    transforms = {
        encoder_id: encoders[encoder_id].spec.transform for encoder_id in request.encoder_ids
    }
    result: DecodedPhoto | ReadFailure
    try:
        result = decoder_pool.decode(request.path, transforms)
    except (UnreadableImageError, OSError) as error:
        result = ReadFailure.from_error(error)
    # If the file changed after hashing, these pixels would be stored under the wrong digest.
    try:
        is_unchanged = get_file_signature(request.path) == request.signature
    except (UnreadableImageError, OSError):
        is_unchanged = False
    return request, (result if is_unchanged else _FILE_CHANGED_FAILURE)


def _iter_decoded_batches(
    decode_results: Iterator[_DecodeResult], encoder: Encoder
) -> Iterator[list[_DecodeResult]]:
    # `batch_size` is read for each batch, because an encoder halves it when a GPU is out of memory.
    while batch := list(islice(decode_results, encoder.batch_size)):
        yield batch


def _embed_batch(
    encoders: Mapping[int, Encoder], batch: list[_DecodeResult]
) -> list[EmbeddingResult]:
    """Run each encoder once, on the photos that requested it. Failures go last in the result."""
    decoded_photos = []
    embedded_photos = []
    successes: list[EmbeddingResult] = []
    failures: list[EmbeddingResult] = []
    for request, result in batch:
        if isinstance(result, ReadFailure):
            failures.append((request, result))
            continue
        embedded_photo = EmbeddedPhoto(result.metadata, result.thumbnail, vectors={})
        decoded_photos.append(result)
        embedded_photos.append(embedded_photo)
        successes.append((request, embedded_photo))

    for encoder_id, encoder in encoders.items():
        rows = [
            row for row, (request, _) in enumerate(successes) if encoder_id in request.encoder_ids
        ]
        if rows:
            pixels = np.stack([decoded_photos[row].pixels_by_encoder[encoder_id] for row in rows])
            for row, vector in zip(rows, encoder.embed_pixels(pixels), strict=True):
                embedded_photos[row].vectors[encoder_id] = vector
    return successes + failures
