"""Decide which files to remove. No pixels are read: `preflight` checks each file again later.

A group's keeper (`Group.keep`) is the file to retain. `Member.of` is the path of the member that a
file was verified against, and `Member.spare` is true for identical files and copies. `Plan.held`
lists the files that a protection rule skips.
"""

import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from nearshot.duplicates.protection.companion_finder import MAX_SHARING_FILES, CompanionFinder
from nearshot.duplicates.protection.file_names import would_lose_description
from nearshot.duplicates.protection.training_files import find_training_files
from nearshot.duplicates.protection.unique_content import InventoryCache, find_unique_attribute
from nearshot.duplicates.removal import rules
from nearshot.duplicates.removal.results import Plan, Removal, SkippedFile
from nearshot.duplicates.types import Group, Kind, Member
from nearshot.duplicates.verification.pair_marks import PairMarks
from nearshot.errors import NotFound
from nearshot.media.inventory.comparison import find_unique_content
from nearshot.paths import is_within
from nearshot.store.database import Store
from nearshot.store.file_queries import get_files_by_photo
from nearshot.store.photos import get_photos_by_id

type _Decision = Removal | SkippedFile


def plan_removal(
    store: Store,
    groups: Sequence[Group],
    *,
    directories: Sequence[str] = (),
    keep_in: str | None = None,
    selected_file_ids: Collection[int] | None = None,
) -> Plan:
    """Apply the protection rules to the duplicates in `groups`. Inventories are cached.

    Args:
        store: The catalog.
        groups: Possibly stale groups. Files that have left the catalog since are ignored.
        directories: If not empty, only files inside these directories are removed.
        keep_in: A directory whose files may replace files on other drives.
        selected_file_ids: Manually selected members of any kind. None plans a bulk removal of all
            identical files and copies, under stricter rules.

    Raises:
        NotFound: A selected file is not a member of `groups`.
    """
    members = [member for group in groups for member in group.members]
    selected_ids = set(selected_file_ids or ())
    unknown_ids = selected_ids.difference(member.file_id for member in members)
    if unknown_ids:
        raise NotFound(
            f"File id {min(unknown_ids)} is in none of these groups. Find duplicates again."
        )
    planner = _RemovalPlanner(store, members, directories, keep_in)
    decisions: list[_Decision] = []
    try:
        for group in groups:
            if selected_file_ids is None:
                decisions += planner.plan_bulk(group)
            else:
                decisions += planner.plan_selection(group, selected_ids)
    finally:
        planner.inventories.save()
    decisions = _assign_sidecars(decisions, planner.companion_finder)
    return Plan(
        removals=tuple(item for item in decisions if isinstance(item, Removal)),
        held=tuple(item for item in decisions if isinstance(item, SkippedFile)),
    )


class _RemovalPlanner:
    """Decides file by file. A `_check_*` method returns a reason to skip the file, or None."""

    def __init__(
        self,
        store: Store,
        members: Sequence[Member],
        directories: Sequence[str],
        keep_in: str | None,
    ) -> None:
        self.companion_finder = CompanionFinder()
        self.inventories = InventoryCache(store)
        self._directories = directories
        self._keep_in = keep_in
        self._pair_marks = PairMarks(store)
        photo_ids = {member.photo_id for member in members}
        self._photos_by_id = get_photos_by_id(store, photo_ids)
        self._files_by_photo = get_files_by_photo(store, photo_ids)
        self._files_by_id = {
            file.id: file for files in self._files_by_photo.values() for file in files
        }
        self._link_targets_by_photo: dict[int, set[str]] = {}
        self._training_set_names = find_training_files(store, self._files_by_photo)

    def plan_bulk(self, group: Group) -> Iterator[_Decision]:
        """Yield a decision for each identical file and each copy in `group`."""
        members_by_path = {member.path: member for member in group.members}
        for member in group.others:
            if member.spare and member.of and self._is_in_catalog(member):
                required_files = tuple(dict.fromkeys([members_by_path[member.of], group.keep]))
                yield self._decide_removal(Removal(member, required_files))

    def plan_selection(self, group: Group, selected_ids: set[int]) -> Iterator[_Decision]:
        """Yield a decision for each member of `group` whose file id is in `selected_ids`."""
        retained = [
            member
            for member in group.members
            if member.file_id not in selected_ids and self._is_in_catalog(member)
        ]
        retained_by_path = {member.path: member for member in retained}
        for member in group.members:
            if member.file_id not in selected_ids or not self._is_in_catalog(member):
                continue
            if not retained:
                yield SkippedFile(member, "one file of a group must stay")
                continue
            # The member that it was verified against is its keeper even if that file has changed.
            keeper = retained_by_path.get(member.of, retained[0]) if member.of else retained[0]
            yield self._decide_removal(Removal(member, (keeper,), is_bulk=False))

    def _decide_removal(self, removal: Removal) -> _Decision:
        """Return `removal` with all the sidecars of its file, or the reason to skip the file."""
        companion_paths = self.companion_finder.list_companions(str(removal.file.path))
        reason = self._check_mandatory_rules(removal)
        reason = reason or rules.check_companions(removal, companion_paths, self.companion_finder)
        if reason is None and removal.is_bulk:
            reason = self._check_bulk_rules(removal)
        if reason:
            return SkippedFile(removal.file, reason)
        return replace(removal, sidecars=tuple(map(Path, companion_paths)))

    def _check_mandatory_rules(self, removal: Removal) -> str | None:
        """Apply the rules that a manual selection cannot override."""
        file, path = removal.file, str(removal.file.path)
        if self._directories and not _is_physically_within(path, self._directories):
            return "it is outside the specified directories"
        required_ids = [member.photo_id for member in removal.required_files]
        if self._pair_marks.has_different_pair([file.photo_id], required_ids):
            return "it is marked as different from its keeper"
        required_stats = [self._stat_if_unchanged(member) for member in removal.required_files]
        keeper_stat = required_stats[0]
        if keeper_stat is None or None in required_stats:
            return rules.KEEPER_UNAVAILABLE
        file_stat = self._stat_if_unchanged(file)
        if file_stat is None:
            return rules.FILE_UNAVAILABLE
        reason = rules.check_location(file, self.companion_finder, self._training_set_names)
        if reason:
            return reason
        if os.path.samestat(file_stat, keeper_stat):
            return rules.SAME_FILE
        link_targets = self._get_link_targets(file.photo_id)
        if link_targets and os.path.realpath(path) in link_targets:
            return rules.LINK_TARGET
        return None

    def _check_bulk_rules(self, removal: Removal) -> str | None:
        """Apply the rules that protect backups, unique content and descriptive names."""
        file, keeper = removal.file, removal.keeper
        path, keeper_path = str(file.path), str(keeper.path)
        is_keeper_requested = (
            self._keep_in
            and is_within(keeper_path, self._keep_in)
            and not is_within(path, self._keep_in)
        )
        if not is_keeper_requested and get_device_id(file.path) != get_device_id(keeper.path):
            return "its keeper is on another drive, so it may be a backup"
        reason = None if file.kind is Kind.IDENTICAL else self._check_content(file, keeper)
        reason = reason or find_unique_attribute(path, keeper_path)
        if reason is None and would_lose_description(path, keeper_path):
            return "it has a descriptive name that its keeper lacks"
        return reason

    def _check_content(self, file: Member, keeper: Member) -> str | None:
        """Check that `keeper` provably contains everything that its copy `file` does."""
        photo, keeper_photo = self._photos_by_id[file.photo_id], self._photos_by_id[keeper.photo_id]
        if keeper_photo.is_damaged:
            return "its keeper is damaged"
        if file.richer:  # It has more pixels or more image content.
            return rules.BETTER_THAN_KEEPER
        inventory = self.inventories.get_or_read(photo, str(file.path))
        if inventory is None:
            return "its metadata cannot be read completely"
        keeper_inventory = self.inventories.get_or_read(keeper_photo, str(keeper.path))
        if keeper_inventory is None:
            return "its keeper's metadata cannot be read completely"
        return find_unique_content(inventory, keeper_inventory)

    def _is_in_catalog(self, member: Member) -> bool:
        """Return whether the catalog still has the member's file, with its path and content."""
        file = self._files_by_id.get(member.file_id)
        if file is None:
            return False
        return file.photo_id == member.photo_id and file.path == str(member.path)

    def _stat_if_unchanged(self, member: Member) -> os.stat_result | None:
        """Return None unless the member's file exists with its indexed size."""
        if not self._is_in_catalog(member) or self._files_by_id[member.file_id].skip_reason:
            return None
        try:
            stat = os.stat(member.path)
        except OSError:
            return None
        return stat if stat.st_size == member.size else None

    def _get_link_targets(self, photo_id: int) -> set[str]:
        if photo_id not in self._link_targets_by_photo:
            files = self._files_by_photo[photo_id]
            self._link_targets_by_photo[photo_id] = rules.resolve_link_targets(files)
        return self._link_targets_by_photo[photo_id]


def _assign_sidecars(decisions: Sequence[_Decision], finder: CompanionFinder) -> list[_Decision]:
    """Skip each photo whose sidecar also belongs to a retained file.

    A sidecar that only removed photos share moves with the last of them.
    """
    removals_by_path = {
        item.file.path: item for item in decisions if isinstance(item, Removal) and item.sidecars
    }
    skip_reasons = _find_shared_sidecar_conflicts(removals_by_path, finder)
    last_owners = {}
    for path, removal in removals_by_path.items():
        if path not in skip_reasons:
            last_owners.update(dict.fromkeys(removal.sidecars, path))

    assigned: list[_Decision] = []
    for decision in decisions:
        path = decision.file.path
        if path in skip_reasons:
            assigned.append(SkippedFile(decision.file, skip_reasons[path]))
        elif isinstance(decision, Removal) and decision.sidecars:
            sidecars = [sidecar for sidecar in decision.sidecars if last_owners[sidecar] == path]
            assigned.append(replace(decision, sidecars=tuple(sidecars)))
        else:
            assigned.append(decision)
    return assigned


def _find_shared_sidecar_conflicts(
    removals_by_path: dict[Path, Removal], finder: CompanionFinder
) -> dict[Path, str]:
    """Return a skip reason for each photo that shares a sidecar with a retained file.

    A skipped photo is retained too, so the conflicts propagate through a worklist.
    """
    owners_by_sidecar: dict[Path, set[Path]] = {}
    for path, removal in removals_by_path.items():
        for sidecar in removal.sidecars:
            if sidecar not in owners_by_sidecar:
                other_owners = finder.iter_other_owners(str(path), str(sidecar))
                owners_by_sidecar[sidecar] = {path, *map(Path, other_owners)}

    skip_reasons: dict[Path, str] = {}
    worklist = list(owners_by_sidecar)
    while worklist:
        sidecar = worklist.pop()
        owners = owners_by_sidecar.get(sidecar)
        if owners is None:
            continue
        retained_owners = {
            owner for owner in owners if owner not in removals_by_path or owner in skip_reasons
        }
        if not retained_owners and len(owners) <= MAX_SHARING_FILES:
            continue
        del owners_by_sidecar[sidecar]
        reason = rules.describe_shared_sidecar(str(min(retained_owners or owners)))
        for owner in owners - retained_owners:
            skip_reasons[owner] = reason
            worklist += removals_by_path[owner].sidecars
    return skip_reasons


def _is_physically_within(path: str, directories: Sequence[str]) -> bool:
    """Return whether `path` is in one of `directories`, both before and after resolving links."""
    real_parent = os.path.realpath(os.path.dirname(path))
    return any(
        is_within(path, directory) and is_within(real_parent, os.path.realpath(directory))
        for directory in directories
    )


def get_device_id(path: Path) -> int:
    """Return the id of the file system that holds `path`."""
    return path.stat().st_dev
