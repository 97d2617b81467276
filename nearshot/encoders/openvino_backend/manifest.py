"""Checksums of a converted model's files, which detect a corrupt cache entry."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

import xxhash

from nearshot.atomic_writes import write_atomically

_MANIFEST_FILENAME = "manifest.json"
_MANIFEST_ERRORS = (OSError, ValueError, KeyError, TypeError, AttributeError)


def write_manifest(directory: Path) -> None:
    """Record the checksum and the signature (size and timestamps) of each file in `directory`."""
    entries = {}
    for path in sorted(directory.iterdir()):
        entries[path.name] = {"checksum": _hash_file(path), "signature": _get_signature(path)}
    (directory / _MANIFEST_FILENAME).write_text(json.dumps(entries))


def matches_manifest(directory: Path) -> bool:
    """Return whether every file that `write_manifest` recorded still has the same content.

    Only files whose signature changed are hashed: hashing all 440 MB of the default model would
    slow down every cold search.
    """
    try:
        entries = json.loads((directory / _MANIFEST_FILENAME).read_bytes())
        for name, entry in entries.items():
            path = directory / name
            if _get_signature(path) != entry["signature"] and _hash_file(path) != entry["checksum"]:
                return False
    except _MANIFEST_ERRORS:
        return False
    return bool(entries)


def refresh_signatures(directory: Path) -> None:
    """Record the new signature of each file whose timestamps changed but whose content did not.

    Otherwise a copied or restored cache would be hashed on every start. A read-only `directory` or
    an invalid manifest is left unchanged.
    """
    if not os.access(directory, os.W_OK):
        return
    manifest_path = directory / _MANIFEST_FILENAME
    with suppress(*_MANIFEST_ERRORS):
        entries = json.loads(manifest_path.read_bytes())
        has_changed = False
        for name, entry in entries.items():
            path = directory / name
            signature = _get_signature(path)
            if signature != entry["signature"] and _hash_file(path) == entry["checksum"]:
                entry["signature"] = signature
                has_changed = True
        if has_changed:
            with write_atomically(manifest_path, is_exclusive=False) as file:
                file.write(json.dumps(entries).encode())


def _get_signature(path: Path) -> list[int]:
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
