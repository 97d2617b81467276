"""Model weights on disk: in a library's `models/` directory, and in exports for other libraries."""

import json
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import xxhash

from nearshot.atomic_writes import create_temporary_directory, publish_directory
from nearshot.encoders.checkpoints import (
    FAST_VARIANT,
    Checkpoint,
    fetch_checkpoint,
    resolve_checkpoint,
)
from nearshot.encoders.heads import Head
from nearshot.errors import NearshotError, UsageError

_MANIFEST_FILENAME = "nearshot.json"
_EXPORT_FORMAT_VERSION = 1
_EXPORTED_HEAD_DIRECTORY = "head"
_CHECKPOINT_SUFFIXES = (".json", ".safetensors", ".model", ".txt")
_HUB_REFERENCE = re.compile(r"(?P<repository>\w[\w.-]*/[\w.-]+)@(?P<commit>[0-9a-f]{40})")


@dataclass(frozen=True)
class ModelExport:
    """The content of an export directory. `base_name` names the encoder without its head."""

    name: str
    note: str
    base_name: str
    is_encoder_trained: bool
    checkpoint: Checkpoint
    head: Head | None


def save_encoder(models_directory: Path, checkpoint: Checkpoint) -> str:
    """Copy a local checkpoint into `models_directory`, and return the name of its subdirectory.

    The library then no longer depends on the original directory.
    """
    encoder_directory = models_directory / checkpoint.revision
    if not encoder_directory.exists():
        with create_temporary_directory(encoder_directory, is_exclusive=False) as staging_directory:
            _copy_checkpoint(checkpoint, staging_directory)
            publish_directory(staging_directory, encoder_directory)
    return encoder_directory.name


def save_head(models_directory: Path, head: Head) -> str:
    """Save `head` in `models_directory`, and return the name of its subdirectory.

    The name is a content hash, so equal heads share one directory.
    """
    with create_temporary_directory(
        models_directory / "head", is_exclusive=False
    ) as staging_directory:
        head.save(staging_directory)
        content = b"".join(path.read_bytes() for path in sorted(staging_directory.iterdir()))
        head_directory = models_directory / xxhash.xxh3_128_hexdigest(content)
        if not head_directory.exists():
            publish_directory(staging_directory, head_directory)
    return head_directory.name


def read_head(directory: Path) -> Head:
    """Load the head in `directory`. Raises NearshotError if it is missing or damaged."""
    try:
        return Head.load(directory)
    except Exception as error:  # A damaged archive raises many types of error.
        raise NearshotError(
            f"The trained head in {directory} is missing or damaged. Restore it from a backup, "
            "or select another model with `nearshot models use`."
        ) from error


def write_export(export: ModelExport, output_directory: Path) -> None:
    """Write a manifest, the head if there is one, and the checkpoint unless it is on the Hub.

    The checkpoint's files go directly in `output_directory`, so that transformers can load it.

    Raises:
        UsageError: `output_directory` exists, and is not an empty directory.
    """
    if output_directory.exists() and (
        output_directory.is_file() or any(output_directory.iterdir())
    ):
        raise UsageError(f"{output_directory} is not empty. Export to a new directory.")

    checkpoint = export.checkpoint
    manifest = {
        "format": _EXPORT_FORMAT_VERSION,
        "name": export.name,
        "note": export.note,
        "base": export.base_name,
        "trained": export.is_encoder_trained,
        "hub": None if checkpoint.is_local else f"{checkpoint.source}@{checkpoint.revision}",
        "variant": checkpoint.variant,
        "head": export.head is not None,
    }
    with create_temporary_directory(output_directory, is_exclusive=False) as staging_directory:
        if checkpoint.is_local:
            _copy_checkpoint(checkpoint, staging_directory)
        if export.head is not None:
            (staging_directory / _EXPORTED_HEAD_DIRECTORY).mkdir()
            export.head.save(staging_directory / _EXPORTED_HEAD_DIRECTORY)
        (staging_directory / _MANIFEST_FILENAME).write_text(json.dumps(manifest, indent=2))
        if output_directory.exists():
            output_directory.rmdir()
        publish_directory(staging_directory, output_directory)


def read_export(directory: Path) -> ModelExport | None:
    """Read what `write_export` wrote. Return None if `directory` has no manifest.

    Raises:
        NearshotError: The export is damaged, or has a newer format.
    """
    manifest_path = directory / _MANIFEST_FILENAME
    if not manifest_path.is_file():
        return None
    try:
        manifest = json.loads(manifest_path.read_bytes())
        if manifest["format"] > _EXPORT_FORMAT_VERSION:
            raise NearshotError(
                f"{directory} was exported by a newer nearshot (format {manifest['format']}). "
                "Upgrade nearshot."
            )
        return ModelExport(
            name=str(manifest["name"]),
            note=str(manifest["note"]),
            base_name=str(manifest["base"]),
            is_encoder_trained=bool(manifest["trained"]),
            checkpoint=_parse_checkpoint(directory, manifest["hub"], manifest["variant"]),
            head=read_head(directory / _EXPORTED_HEAD_DIRECTORY) if manifest["head"] else None,
        )
    except (ValueError, KeyError, TypeError) as error:
        raise NearshotError(f"{manifest_path} is damaged. Export the model again.") from error


def _parse_checkpoint(directory: Path, hub_reference: str | None, variant: str) -> Checkpoint:
    """Validate the manifest's values: they are untrusted, and become part of cache paths."""
    if variant not in ("", FAST_VARIANT):
        raise ValueError(f"variant must be '' or {FAST_VARIANT!r}, got {variant!r}.")
    if hub_reference is None:
        return replace(resolve_checkpoint(str(directory.absolute())), variant=variant)
    match = _HUB_REFERENCE.fullmatch(hub_reference)
    if match is None:
        raise ValueError(f"hub must have the form owner/name@commit, got {hub_reference!r}.")
    return Checkpoint(match["repository"], match["commit"], variant)


def _copy_checkpoint(checkpoint: Checkpoint, output_directory: Path) -> None:
    for path in fetch_checkpoint(checkpoint).iterdir():
        if path.suffix in _CHECKPOINT_SUFFIXES and path.name != _MANIFEST_FILENAME:
            shutil.copyfile(path, output_directory / path.name)
