"""The per-user cache of checkpoints converted to OpenVINO, which all libraries share.

An entry is a directory with `photo.blob`, `spec.json`, `checks.json` and `manifest.json`, and for
a model with a text tower, `text.blob` and the tokenizer files. Each blob has a JSON file of its
compile properties. The entry of a variant has no text files: it shares those of the entry of
`Checkpoint.without_variant`.
"""

import json
import os
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import xxhash

from nearshot.atomic_writes import create_temporary_directory, publish_directory
from nearshot.encoders.base import EncoderSpec, Tower, compute_match_threshold
from nearshot.encoders.checkpoints import Checkpoint, fetch_checkpoint, get_adapter_path
from nearshot.encoders.openvino_backend import manifest
from nearshot.encoders.openvino_backend.compiled import describe_platform
from nearshot.errors import NearshotError
from nearshot.media.transforms import ResizeTransform
from nearshot.paths import get_cache_directory
from nearshot.progress import logger

_CONVERSION_VERSION = 4
"""Part of the cache key. Increment it when the output of the conversion changes."""

_CONVERSION_MODULE = "nearshot.encoders.export.convert"
_SPEC_FILENAME = "spec.json"


def ensure_converted(checkpoint: Checkpoint) -> Path:
    """Return the cache entry of `checkpoint`, after converting it if it is missing or corrupt.

    Raises:
        NearshotError: The checkpoint could not be fetched or converted.
    """
    entry_directory = _get_entry_directory(checkpoint)
    manifest.refresh_signatures(entry_directory)
    if not manifest.matches_manifest(entry_directory):
        if checkpoint.variant:  # Otherwise the first text query would wait for the text tower.
            ensure_converted(checkpoint.without_variant)
        _create_entry(checkpoint, entry_directory)
    return entry_directory


def is_converted(checkpoint: Checkpoint) -> bool:
    """Return whether the cache has an intact conversion of `checkpoint` for this platform."""
    if checkpoint.variant and not is_converted(checkpoint.without_variant):
        return False
    return manifest.matches_manifest(_get_entry_directory(checkpoint))


def get_blob_path(entry_directory: Path, tower: Tower) -> Path:
    """Return the path of a compiled tower within a cache entry."""
    return entry_directory / f"{tower}.blob"


def write_spec(entry_directory: Path, spec: EncoderSpec) -> None:
    """Save `spec` in a cache entry. Changing a key requires a new `_CONVERSION_VERSION`."""
    document = {
        "dimension": spec.dimension,
        "framing": {
            "height": spec.transform.height,
            "width": spec.transform.width,
            "resample": spec.transform.resample,
            "shorter": spec.transform.short_side,
        },
        "text_length": spec.context_length,
        "logit_scale": spec.logit_scale,
        "logit_bias": spec.logit_bias,
        "cut": spec.match_threshold,
    }
    (entry_directory / _SPEC_FILENAME).write_text(json.dumps(document))


def read_spec(entry_directory: Path, checkpoint: Checkpoint) -> EncoderSpec:
    """Read a saved spec. The match threshold is recomputed, so retuning it needs no conversion."""
    document = json.loads((entry_directory / _SPEC_FILENAME).read_bytes())
    transform = document["framing"]
    logit_scale, logit_bias = document["logit_scale"], document["logit_bias"]
    return EncoderSpec(
        dimension=document["dimension"],
        transform=ResizeTransform(
            height=transform["height"],
            width=transform["width"],
            resample=transform["resample"],
            short_side=transform["shorter"],
        ),
        context_length=document["text_length"],
        logit_scale=logit_scale,
        logit_bias=logit_bias,
        match_threshold=compute_match_threshold(checkpoint, logit_scale, logit_bias),
    )


def _get_entry_directory(checkpoint: Checkpoint) -> Path:
    # The platform is part of the key because machines with different CPUs may share a home.
    platform_hash = zlib.crc32(f"{_CONVERSION_VERSION} {describe_platform()}".encode())
    key_parts = [checkpoint.revision, checkpoint.variant, f"{platform_hash:08x}"]
    adapter_path = get_adapter_path(checkpoint)
    if adapter_path is not None:
        key_parts.append(xxhash.xxh3_64_hexdigest(adapter_path.read_bytes()))
    return get_cache_directory() / "-".join(part for part in key_parts if part)


def _create_entry(checkpoint: Checkpoint, entry_directory: Path) -> None:
    from filelock import FileLock

    checkpoint_directory = fetch_checkpoint(checkpoint)
    entry_directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{entry_directory}.lock"):
        if manifest.matches_manifest(entry_directory):  # Another process has just converted it.
            return
        if entry_directory.exists():
            logger.warning(
                "The converted model in %s is corrupt. Converting it again.", entry_directory
            )
            shutil.rmtree(entry_directory)
        else:
            model_name = checkpoint.variant or checkpoint.source
            logger.info("Converting %s for this CPU. This happens once.", model_name)
        with create_temporary_directory(entry_directory) as temporary_directory:
            _convert_in_subprocess(checkpoint, checkpoint_directory, temporary_directory)
            manifest.write_manifest(temporary_directory)
            publish_directory(temporary_directory, entry_directory)


def _convert_in_subprocess(
    checkpoint: Checkpoint, checkpoint_directory: Path, output_directory: Path
) -> None:
    """A subprocess keeps torch out of this process, and frees gigabytes of memory on exit."""
    arguments = [
        str(checkpoint_directory),
        str(output_directory),
        checkpoint.revision,
        checkpoint.variant,
        str(get_adapter_path(checkpoint) or ""),
        str(os.getpid()),
    ]
    process = subprocess.run(
        [sys.executable, "-P", "-m", _CONVERSION_MODULE, *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if process.returncode == 0:
        return
    if process.returncode < 0:
        cause = "The process was killed. Conversion needs about 4 GB of memory."
    else:
        cause = process.stderr.strip().rpartition("\n")[2]
    raise NearshotError(f"Could not convert {checkpoint.source}. {cause}")
