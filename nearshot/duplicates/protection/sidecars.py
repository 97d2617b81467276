"""Decide whether a photo's companion is a sidecar that its keeper has an identical copy of."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from stat import S_ISREG

from nearshot.duplicates.protection.companion_index import get_extension, is_photo_name
from nearshot.duplicates.protection.unique_content import find_unique_attribute
from nearshot.media.cloud_files import is_online_only
from nearshot.paths import fold_name

MAX_SIDECAR_BYTES = 16 * 2**20
"""Larger companions are media or project files, which planning must not spend time reading."""

_RECORDING_EXTENSION = re.compile(
    r"\.(mov|mp4|mp(~\d+)?|m4[av]|3gp|avi|mkv|m2?ts|mpe?g|webm|wav|mp3|aac)"
)


def has_identical_counterpart(
    companion_path: str, photo_path: str, keeper_companions: Iterable[str], keeper_path: str
) -> bool:
    """Return whether one of `keeper_companions` has the role and the bytes of `companion_path`.

    RAW files, videos and sound recordings never have one, since they are not sidecars.
    """
    name = os.path.basename(companion_path)
    is_apple_double = name.startswith("._")  # macOS moves it implicitly with its photo
    if (
        is_photo_name(name)
        or is_apple_double
        or _RECORDING_EXTENSION.fullmatch(get_extension(name))
    ):
        return False
    directory, photo_directory = os.path.dirname(companion_path), os.path.dirname(photo_path)
    expected_directory = os.path.join(
        os.path.realpath(photo_directory), os.path.relpath(directory, photo_directory)
    )
    if os.path.realpath(directory) != os.path.normpath(expected_directory):
        return False  # A linked subdirectory can lead out of the specified directories.
    role = _get_role(companion_path, photo_path)
    for counterpart in keeper_companions:
        if _get_role(counterpart, keeper_path) == role and _are_identical_files(
            companion_path, counterpart
        ):
            return True
    return False


def _get_role(companion_path: str, photo_path: str) -> str:
    """Return the part of a companion's relative path that does not come from its photo's name."""
    if get_extension(companion_path) == ".json":  # Takeout truncates and numbers the rest
        return ".json"
    directory, photo_name = os.path.split(photo_path)
    subdirectory, name = os.path.split(os.path.relpath(companion_path, directory))
    remainder = fold_name(name).removeprefix(fold_name(os.path.splitext(photo_name)[0]))
    return os.path.join(subdirectory, remainder)


def _are_identical_files(path: str, counterpart: str) -> bool:
    """Return whether both are separate, local, regular files with equal content and attributes."""
    try:
        stats = {file_path: os.lstat(file_path) for file_path in (path, counterpart)}
        if os.path.samestat(stats[path], stats[counterpart]):
            return False
        for file_path, stat in stats.items():
            # An empty file is a marker or is still being written, so equality proves nothing.
            has_content = S_ISREG(stat.st_mode) and 0 < stat.st_size <= MAX_SIDECAR_BYTES
            if not has_content or is_online_only(file_path, stat):
                return False
        if Path(path).read_bytes() != Path(counterpart).read_bytes():
            return False
    except OSError:
        return False
    return find_unique_attribute(path, counterpart) is None
