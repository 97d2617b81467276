"""Classification of one directory's entries, from their names and `stat` results alone."""

import marshal
import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from stat import S_ISREG

import xxhash

from nearshot.errors import describe_os_error
from nearshot.indexer.scan.exclusions import ScanRules
from nearshot.media.cloud_files import is_cloud_placeholder, is_on_cloud_mount
from nearshot.media.formats import IMAGE_SUFFIXES, RAW_SUFFIXES
from nearshot.store.files import FileEntry

# Skip reasons are stored in the catalog, and are part of each directory's fingerprint.
ONLINE_ONLY_REASON = "online-only file of a cloud drive"
CLOUD_MOUNT_REASON = f"{ONLINE_ONLY_REASON} (NEARSHOT_READ_CLOUD_MOUNTS=1 downloads it)"
DANGLING_LINK_REASON = "link that leads nowhere"
LINK_LOOP_REASON = "link loop"
NOT_REGULAR_FILE_REASON = "not a regular file"

_ICLOUD_STUB_NAME = re.compile(r"\.(?P<filename>.+(?P<suffix>\.\w+))\.icloud")
_MARSHAL_VERSION = 2  # The last version whose output depends only on values, not on identity.


@dataclass
class DirectoryContents:
    """The direct children of one directory."""

    files: list[tuple[str, int, float, float]] = field(default_factory=list)
    """The (path, size, mtime, ctime) of each possible photo. Plain tuples keep a refresh fast."""
    skipped_entries: list[FileEntry] = field(default_factory=list)
    """Entries that must not or cannot be read, each with its reason."""
    subdirectories: list[os.DirEntry[str]] = field(default_factory=list)
    ignored_count: int = 0
    """The number of excluded files and files of other types, such as videos."""

    @property
    def is_empty(self) -> bool:
        """Whether the directory has no entries, not even skipped or ignored ones."""
        return not (self.files or self.skipped_entries or self.subdirectories or self.ignored_count)

    def compute_fingerprint(self) -> bytes:
        """Hash the files and skipped entries. The catalog stores it, so its layout is a format."""
        skipped_rows = [
            (
                entry.path,
                entry.size,
                entry.mtime,
                entry.ctime,
                entry.skip_reason,
                entry.is_non_file,
                entry.raw_pair_key,
            )
            for entry in self.skipped_entries
        ]
        return xxhash.xxh3_128_digest(marshal.dumps([self.files, skipped_rows], _MARSHAL_VERSION))

    def build_entries(self) -> list[FileEntry]:
        """Return the files and skipped entries as catalog rows, with their RAW pair keys."""
        entries = [
            FileEntry(path=path, size=size, mtime=mtime, ctime=ctime)
            for path, size, mtime, ctime in self.files
        ]
        entries += self.skipped_entries
        keys_by_path = _compute_raw_pair_keys([entry.path for entry in entries])
        for index, entry in enumerate(entries):
            if entry.path in keys_by_path:
                entries[index] = entry._replace(raw_pair_key=keys_by_path[entry.path])
        return entries


def list_directory(directory: str, rules: ScanRules) -> DirectoryContents:
    """List `directory` without opening any file. A file without a suffix may be a photo.

    Raises:
        OSError: If `directory` itself cannot be listed.
    """
    contents = DirectoryContents()
    has_patterns = rules.has_patterns
    with os.scandir(directory) as entries:
        for entry in entries:
            name = entry.name
            suffix_start = name.rfind(".")
            try:
                if name[0] == ".":
                    _add_icloud_stub(contents, directory, name)
                elif entry.is_dir():
                    contents.subdirectories.append(entry)
                elif has_patterns and rules.is_excluded(entry.path):
                    contents.ignored_count += 1
                elif suffix_start < 0 or name[suffix_start:].lower() in IMAGE_SUFFIXES:
                    _add_file(contents, entry.path, entry.stat())
                else:
                    if is_link(entry):
                        entry.stat()  # Raises if it dangles, as a link to an offline drive does.
                    contents.ignored_count += 1
            except OSError as error:
                _add_unreadable_entry(contents, entry, error)
    return contents


def is_link(entry: os.DirEntry[str]) -> bool:
    """Return whether `entry` is a symbolic link or a Windows junction."""
    return entry.is_symlink() or entry.is_junction()


def _add_file(contents: DirectoryContents, path: str, stat: os.stat_result) -> None:
    if not S_ISREG(stat.st_mode):
        entry = FileEntry(path, skip_reason=NOT_REGULAR_FILE_REASON, is_non_file=True)
    elif is_on_cloud_mount(path, stat):
        entry = FileEntry(path, stat.st_size, stat.st_mtime, skip_reason=CLOUD_MOUNT_REASON)
    elif is_cloud_placeholder(path, stat):
        entry = FileEntry(path, stat.st_size, stat.st_mtime, skip_reason=ONLINE_ONLY_REASON)
    else:
        contents.files.append((path, stat.st_size, stat.st_mtime, stat.st_ctime))
        return
    contents.skipped_entries.append(entry)


def _add_icloud_stub(contents: DirectoryContents, directory: str, hidden_name: str) -> None:
    """Record `a.jpg` as online-only if older macOS has replaced it with `.a.jpg.icloud`."""
    match = _ICLOUD_STUB_NAME.fullmatch(hidden_name)
    if match and match["suffix"].lower() in IMAGE_SUFFIXES:
        path = os.path.join(directory, match["filename"])
        if not os.path.lexists(path):
            contents.skipped_entries.append(FileEntry(path, skip_reason=ONLINE_ONLY_REASON))


def _add_unreadable_entry(
    contents: DirectoryContents, entry: os.DirEntry[str], error: OSError
) -> None:
    if is_link(entry) and not isinstance(error, PermissionError):
        link_entry = FileEntry(entry.path, skip_reason=DANGLING_LINK_REASON, is_non_file=True)
        contents.skipped_entries.append(link_entry)
    elif not isinstance(error, FileNotFoundError):  # Otherwise it was deleted during the scan.
        contents.skipped_entries.append(FileEntry(entry.path, skip_reason=describe_os_error(error)))


def _compute_raw_pair_keys(paths: list[str]) -> dict[str, int]:
    """Assign a shared key to the paths of each stem that has both RAW and non-RAW files."""
    suffixes_by_stem = defaultdict(list)
    for path in paths:
        stem, suffix = os.path.splitext(path)
        suffixes_by_stem[stem].append(suffix)
    keys_by_path = {}
    for stem, suffixes in suffixes_by_stem.items():
        is_raw = [suffix.lower() in RAW_SUFFIXES for suffix in suffixes]
        if any(is_raw) and not all(is_raw):
            key = xxhash.xxh3_64_intdigest(os.fsencode(stem)) >> 1  # SQLite integers are signed.
            for suffix in suffixes:
                keys_by_path[stem + suffix] = key
    return keys_by_path
