"""The final check of a planned removal against the disk, immediately before the move."""

import os
from collections.abc import Mapping
from pathlib import Path

from nearshot.duplicates.copy_detection.classifier import compare_files
from nearshot.duplicates.protection.companion_finder import CompanionFinder
from nearshot.duplicates.protection.training_files import find_training_files
from nearshot.duplicates.protection.unique_content import find_unique_attribute
from nearshot.duplicates.removal import rules
from nearshot.duplicates.removal.file_moves import is_same_file
from nearshot.duplicates.removal.results import Removal
from nearshot.duplicates.types import Kind, Member
from nearshot.media.files import FileSignature, get_file_signature, verify_local_file
from nearshot.media.formats import UnreadableImageError
from nearshot.store.database import Store
from nearshot.store.file_queries import get_files_by_photo
from nearshot.store.photos import PhotoRecord


class PreflightChecker:
    """Use one instance for a whole run, and call `check_removal` in plan order.

    Args:
        store: The catalog.
        photos_by_id: The photos of all files that the plan removes or requires.
    """

    def __init__(self, store: Store, photos_by_id: Mapping[int, PhotoRecord]) -> None:
        self._store = store
        self._photos_by_id = photos_by_id
        self._companion_finder = CompanionFinder()
        self._link_targets_by_photo: dict[int, set[str]] = {}
        self._training_set_names: dict[int, str] = {}

    def check_removal(self, removal: Removal) -> str | None:
        """Return the reason why `removal` is no longer safe, or None if the file may be moved.

        The files are hashed again, and a copy is compared with its keeper at full size.
        """
        signatures: dict[Path, FileSignature] = {}
        for member in (*removal.required_files, removal.file):
            signature = self._verify_digest(member)
            if signature is None:
                is_keeper = member is not removal.file
                return rules.KEEPER_UNAVAILABLE if is_keeper else rules.FILE_UNAVAILABLE
            signatures[member.path] = signature
        try:
            reason = self.check_protection_rules(removal) or self._check_duplicate(removal)
            if reason:
                return reason
            for path, signature in signatures.items():
                if get_file_signature(path) != signature:
                    return "it or its keeper changed during the check"
        except OSError as error:
            return f"it cannot be checked: {describe_failure(error)}"
        except UnreadableImageError as error:
            return f"it cannot be checked: {error.reason}"
        return None

    def check_protection_rules(self, removal: Removal) -> str | None:
        """Reapply the rules that depend on more than file content: links, sidecars, attributes."""
        file, path = removal.file, str(removal.file.path)
        self._load_photo_state(file.photo_id)
        self._companion_finder.refresh_listing(path)
        try:
            if any(os.path.samefile(path, member.path) for member in removal.required_files):
                return rules.SAME_FILE
        except OSError:
            return rules.KEEPER_UNAVAILABLE if os.path.exists(path) else rules.FILE_UNAVAILABLE
        if os.path.realpath(path) in self._link_targets_by_photo[file.photo_id]:
            return rules.LINK_TARGET
        reason = rules.check_location(file, self._companion_finder, self._training_set_names)
        reason = reason or self._check_sidecars(removal)
        if reason is None and removal.is_bulk:
            return find_unique_attribute(path, str(removal.keeper.path))
        return reason

    def _verify_digest(self, member: Member) -> FileSignature | None:
        """Return the signature of the member's file if it still has the indexed content."""
        photo = self._photos_by_id.get(member.photo_id)
        return None if photo is None else verify_local_file(member.path, photo.digest)

    def _check_duplicate(self, removal: Removal) -> str | None:
        """Check that the file is distinct from its keeper and, if a COPY, is explained by it."""
        file, keeper = removal.file, removal.keeper
        if file.photo_id == keeper.photo_id and is_same_file(file.path, keeper.path):
            return rules.SAME_FILE
        if file.kind is not Kind.COPY or file.of != keeper.path:
            return None
        photo, keeper_photo = self._photos_by_id[file.photo_id], self._photos_by_id[keeper.photo_id]
        result = compare_files(keeper_photo, keeper.path, photo, file.path)
        if result.kind is not Kind.COPY:
            return "it differs from its keeper at full size"
        if removal.is_bulk and result.preference < 0:
            return rules.BETTER_THAN_KEEPER
        return None

    def _load_photo_state(self, photo_id: int) -> None:
        if photo_id not in self._link_targets_by_photo:
            files_by_photo = get_files_by_photo(self._store, [photo_id])
            files = files_by_photo.get(photo_id, ())
            self._link_targets_by_photo[photo_id] = rules.resolve_link_targets(files)
            self._training_set_names |= find_training_files(self._store, files_by_photo)

    def _check_sidecars(self, removal: Removal) -> str | None:
        """Check that exactly those companions move that no other file owns."""
        path, finder = str(removal.file.path), self._companion_finder
        companion_paths = finder.list_companions(path)
        if not set(removal.sidecars) <= set(map(Path, companion_paths)):
            return "its sidecar has vanished"
        reason = rules.check_companions(removal, companion_paths, finder)
        if reason:
            return reason
        for companion_path in companion_paths:
            other_owner = next(finder.iter_other_owners(path, companion_path), None)
            is_moved = Path(companion_path) in removal.sidecars
            if is_moved and other_owner is not None:
                return rules.describe_shared_sidecar(other_owner)
            if not is_moved and other_owner is None:
                return rules.describe_companion(companion_path)
        return None


def describe_failure(error: OSError) -> str:
    """Return the cause of `error` for a skip reason. Trash backends may set no `strerror`."""
    return (error.strerror or str(error)).lower()
