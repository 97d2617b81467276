"""The protection rules that both planning and the final check before a move apply.

A `check_*` function returns the reason to skip a file, or None if the rule allows its removal.
The keeper is the duplicate that is retained. A companion is a file that belongs to a photo by name,
such as a sidecar or the video of a Live Photo.
"""

import os
from collections.abc import Mapping, Sequence

from nearshot.duplicates.protection.companion_finder import (
    MAX_SHARING_FILES,
    CompanionFinder,
    is_link,
)
from nearshot.duplicates.protection.companion_index import get_extension
from nearshot.duplicates.protection.sidecars import has_identical_counterpart
from nearshot.duplicates.removal.results import Removal
from nearshot.duplicates.types import Member
from nearshot.store.file_queries import FileRecord

KEEPER_UNAVAILABLE = "its keeper has changed, vanished or gone offline"
FILE_UNAVAILABLE = "it has changed, vanished or gone offline"
SAME_FILE = "it is the same file as its keeper"
LINK_TARGET = "a link leads to it"
BETTER_THAN_KEEPER = "it is larger or better than its keeper"


def check_location(
    file: Member, finder: CompanionFinder, training_set_names: Mapping[int, str]
) -> str | None:
    """Check whether `file` must stay at its path, whatever it duplicates.

    `training_set_names` maps the id of each file that a training set uses to the name of that set.
    """
    if is_link(file.path):
        return "it is a link, which takes no space"
    if finder.is_managed(str(file.path)):
        return "Apple Photos, Lightroom or Capture One keeps it"
    if not finder.is_listable(str(file.path)):
        return "its directory cannot be listed to check for companions"
    if file.file_id in training_set_names:
        return f"it is in the training set {training_set_names[file.file_id]}"
    return None


def check_companions(
    removal: Removal, companion_paths: Sequence[str], finder: CompanionFinder
) -> str | None:
    """Check that the keeper is byte-identical and has a copy of each of `companion_paths`."""
    if not companion_paths:
        return None
    file, keeper = removal.file, removal.keeper
    if file.photo_id != keeper.photo_id or len(companion_paths) > MAX_SHARING_FILES:
        return describe_companion(companion_paths[0])
    path, keeper_path = str(file.path), str(keeper.path)
    keeper_companions = finder.list_companions(keeper_path)
    for companion_path in companion_paths:
        if not has_identical_counterpart(companion_path, path, keeper_companions, keeper_path):
            return describe_companion(companion_path)
    return None


def describe_companion(companion_path: str) -> str:
    """Return the skip reason for a photo that has the companion `companion_path`."""
    return f"it belongs with a {get_extension(companion_path) or 'non-photo'} file of its name"


def describe_shared_sidecar(owner_path: str) -> str:
    """Return the skip reason for a photo whose sidecar also belongs to `owner_path`."""
    return f"it shares a sidecar with {os.path.basename(owner_path)}, which stays"


def resolve_link_targets(files: Sequence[FileRecord]) -> set[str]:
    """Return the real paths of those `files` that are links."""
    return {os.path.realpath(file.path) for file in files if is_link(file.path)}
