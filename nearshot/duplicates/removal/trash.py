"""The system trash: moving files into it, and finding them there again.

The freedesktop.org trash is written here, because send2trash copies to another device with no
temporary name and no fsync. macOS and Windows use their native calls through send2trash.
"""

import errno
import os
import stat
import struct
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes

from nearshot.duplicates.removal import file_moves
from nearshot.paths import fold_name

_INFO_SUFFIX = ".trashinfo"
_MAX_NAME_BYTES = 230  # leaves room for a number and _INFO_SUFFIX within NAME_MAX, 255
_FILETIME_UNIX_EPOCH = 116_444_736_000_000_000  # in units of 100 ns since 1601


@dataclass(frozen=True)
class TrashItem:
    """A trashed file, which may be missing if only its record was written."""

    path: Path
    record_path: Path | None = None
    """The file that records where it came from."""
    deletion_time: datetime | None = None
    """In local time, without a time zone."""


def move_to_trash(path: Path, trash_directory: Path | None) -> None:
    """Move `path` to the `trash_directory` that `prepare_trash_directory` returned for it.

    Raises OSError where there is no trash. The file is never deleted permanently.
    """
    if trash_directory is not None:
        _move_to_freedesktop_trash(path, trash_directory)
    elif sys.platform == "win32":
        _move_to_recycle_bin(path)
    else:
        from send2trash import send2trash

        send2trash(path)


def prepare_trash_directory(path: Path) -> Path | None:
    """Create and return the freedesktop.org trash for `path`. None on macOS and Windows."""
    if sys.platform in ("darwin", "win32"):
        return None
    directory = _get_home_trash()
    if _get_device(path.parent) not in (_get_device(directory), _get_device(Path.home())):
        directory = _choose_volume_trash(file_moves.find_mount_point(path.parent))
    try:
        for name in "files", "info":
            file_moves.create_directories(directory / name, mode=0o700)
    except OSError as error:
        raise OSError(error.errno, "No trash can be created on its drive; use --move-to") from error
    return directory


class TrashIndex:
    """Finds trashed files by their original paths. Each trash directory is read once."""

    def __init__(self) -> None:
        self._items: dict[Path, dict[str, list[TrashItem]]] = {}
        self._unreadable: set[Path] = set()

    def find_items(self, path: Path, trash_directory: Path | None) -> list[TrashItem]:
        """Return the items that may have come from `path`. The caller verifies their content.

        `trash_directory` is searched in addition to the platform's own directories.
        """
        real_path = path.parent.resolve() / path.name
        keys = dict.fromkeys([_get_lookup_key(path), _get_lookup_key(real_path)])
        items = []
        for directory in _list_trash_directories(path, trash_directory):
            items_by_key = self._read_directory(directory)
            for key in keys:
                items += items_by_key.get(key, [])
        return items

    def is_readable(self, path: Path, trash_directory: Path | None) -> bool:
        """Return whether `find_items` could list every trash directory for these arguments."""
        return self._unreadable.isdisjoint(_list_trash_directories(path, trash_directory))

    def _read_directory(self, directory: Path) -> dict[str, list[TrashItem]]:
        if directory not in self._items:
            self._items[directory] = defaultdict(list)
            try:
                for key, item in _read_items(directory):
                    self._items[directory][key].append(item)
            except FileNotFoundError, NotADirectoryError:
                pass
            except OSError:
                self._unreadable.add(directory)
        return self._items[directory]


def get_manual_instructions() -> str:
    """Return how to restore a file from this platform's trash without nearshot."""
    if sys.platform == "darwin":
        return "use Put Back in the Finder's Trash, or give this terminal Full Disk Access"
    if sys.platform == "win32":
        return "use Restore in the Recycle Bin"
    return "use Restore in your file manager's trash"


def _list_trash_directories(path: Path, trash_directory: Path | None) -> list[Path]:
    mount_point = file_moves.find_mount_point(path.parent)
    if sys.platform == "win32":
        with suppress(OSError):  # one directory per account; only the user's own is readable
            return sorted((mount_point / "$Recycle.Bin").iterdir())
        return [mount_point / "$Recycle.Bin"]
    user_id = str(os.getuid())
    if sys.platform == "darwin":
        icloud_trash = Path.home() / "Library/Mobile Documents/.Trash"
        return [Path.home() / ".Trash", icloud_trash, mount_point / ".Trashes" / user_id]
    directories = [
        trash_directory or _get_home_trash(),
        _get_home_trash(),
        mount_point / ".Trash" / user_id,
        mount_point / f".Trash-{user_id}",
    ]
    return list(dict.fromkeys(directories))


def _get_lookup_key(original_path: Path) -> str:
    if sys.platform == "darwin":
        return fold_name(original_path.name)
    return os.path.normcase(original_path)


def _read_items(directory: Path) -> Iterator[tuple[str, TrashItem]]:
    if sys.platform == "darwin":
        return _read_macos_trash(directory)
    if sys.platform == "win32":
        return _read_recycle_bin(directory)
    return _read_freedesktop_trash(directory)


# freedesktop.org Trash specification


def _get_home_trash() -> Path:
    data_home = os.path.expanduser(os.environ.get("XDG_DATA_HOME", ""))
    if not os.path.isabs(data_home):  # the base directory specification says to ignore it
        return Path.home() / ".local/share/Trash"
    return Path(data_home) / "Trash"


def _get_device(path: Path) -> int:
    existing = next(candidate for candidate in (path, *path.parents) if os.path.exists(candidate))
    return existing.stat().st_dev


def _choose_volume_trash(mount_point: Path) -> Path:
    shared_trash = mount_point / ".Trash"
    with suppress(OSError):
        mode = shared_trash.lstat().st_mode
        user_trash = shared_trash / str(os.getuid())
        if stat.S_ISDIR(mode) and mode & stat.S_ISVTX and not user_trash.is_symlink():
            file_moves.create_directories(user_trash, mode=0o700)
            return user_trash
    user_trash = mount_point / f".Trash-{os.getuid()}"
    if user_trash.is_symlink():
        raise OSError(errno.ELOOP, "The trash of its drive is a symbolic link; use --move-to")
    return user_trash


def _get_base_directory(trash_directory: Path) -> Path:
    """Return the directory that relative paths in this trash's records start from."""
    parent = trash_directory.parent
    return parent.parent if parent.name == ".Trash" else parent


def _move_to_freedesktop_trash(path: Path, trash_directory: Path) -> None:
    recorded_path = path.parent.resolve() / path.name
    base_directory = _get_base_directory(trash_directory)
    if trash_directory != _get_home_trash() and recorded_path.is_relative_to(base_directory):
        recorded_path = recorded_path.relative_to(base_directory)  # valid at any mount point
    record = (
        f"[Trash Info]\nPath={quote(bytes(recorded_path))}\n"
        f"DeletionDate={datetime.now().isoformat(timespec='seconds')}\n"
    )
    target, record_path = _reserve_name(path, trash_directory)
    try:
        with open(record_path, "wb") as file:
            file.write(record.encode("ascii"))
            file.flush()
            os.fsync(file.fileno())
        file_moves.move_file(path, target)
    except OSError:
        record_path.unlink()
        raise


def _reserve_name(path: Path, trash_directory: Path) -> tuple[Path, Path]:
    """Create an empty record under an unused name. Returns the file's path and the record's."""
    stem, suffix = path.stem, path.suffix
    while stem and len(os.fsencode(stem + suffix)) > _MAX_NAME_BYTES:
        stem = stem[:-1]
    for number in count(1):
        name = f"{stem}.{number}{suffix}" if number > 1 else stem + suffix
        target = trash_directory / "files" / name
        record_path = trash_directory / "info" / (name + _INFO_SUFFIX)
        if not os.path.lexists(target):
            with suppress(FileExistsError):
                record_path.touch(mode=0o600, exist_ok=False)
                break
    return target, record_path


def _read_freedesktop_trash(directory: Path) -> Iterator[tuple[str, TrashItem]]:
    base_directory = _get_base_directory(directory).resolve()
    for record_path in sorted((directory / "info").iterdir()):
        if record_path.suffix != _INFO_SUFFIX or not record_path.is_file():
            continue
        try:
            lines = record_path.read_bytes().splitlines()
            values = dict(line.split(b"=", 1) for line in lines if b"=" in line)
            original_path = base_directory / os.fsdecode(unquote_to_bytes(values[b"Path"]))
        except OSError, KeyError:
            continue
        deletion_time = None
        with suppress(KeyError, ValueError):
            text = values[b"DeletionDate"].decode("ascii")
            deletion_time = datetime.fromisoformat(text).replace(tzinfo=None)
        item = TrashItem(directory / "files" / record_path.stem, record_path, deletion_time)
        yield _get_lookup_key(original_path), item


# macOS


def _read_macos_trash(directory: Path) -> Iterator[tuple[str, TrashItem]]:
    """The trash has no readable record of origins, so each item is listed under all candidates.

    On a name collision, macOS appends a space and the time to the file's stem or whole name.
    """
    for path in sorted(directory.iterdir()):
        names = {path.name}
        for index, character in enumerate(path.name):
            if character == " ":
                names |= {path.name[:index], path.name[:index] + path.suffix}
        for name in names:
            yield fold_name(name), TrashItem(path)


# Windows


def _move_to_recycle_bin(path: Path) -> None:
    # Without pywin32, send2trash falls back to SHFileOperation, which deletes permanently on a
    # drive that has no Recycle Bin. Its IFileOperation backend aborts instead.
    from send2trash import TrashPermissionError

    try:
        from send2trash.win.modern import send2trash
    except ImportError as error:
        message = "The Recycle Bin needs pywin32; install send2trash[nativelib] or use --move-to"
        raise OSError(errno.ENOTSUP, message) from error
    try:
        send2trash(path)
    except TrashPermissionError as error:
        message = "Its drive has no Recycle Bin that can take it; use --move-to"
        raise OSError(errno.ENOTSUP, message) from error


def _read_recycle_bin(directory: Path) -> Iterator[tuple[str, TrashItem]]:
    """Each file `$R<id>` has a record `$I<id>`: version, size, FILETIME and a UTF-16 path."""
    for record_path in sorted(directory.glob("$I*")):
        try:
            record = record_path.read_bytes()
            version, _, filetime = struct.unpack_from("<qqq", record)
            path_offset = 24 if version == 1 else 28  # version 2 adds the path's length
            original_path = record[path_offset:].decode("utf-16-le", "surrogatepass").split("\0")[0]
            deletion_time = datetime.fromtimestamp((filetime - _FILETIME_UNIX_EPOCH) / 10**7)
        except OSError, ValueError, OverflowError, struct.error:
            continue
        path = record_path.with_name("$R" + record_path.name[2:])
        yield os.path.normcase(original_path), TrashItem(path, record_path, deletion_time)
