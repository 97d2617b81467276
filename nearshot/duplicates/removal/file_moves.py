"""Move files without overwriting, so that a crash at any moment leaves a complete copy."""

import base64
import ctypes
import errno
import hashlib
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from nearshot.atomic_writes import sync_directory
from nearshot.paths import fold_name

_AT_FDCWD = -100  # <fcntl.h> on Linux
_RENAME_NOREPLACE = 1  # <linux/fs.h>
# File systems report an unsupported call with many codes (EINVAL, EPERM, EROFS, EIO), so any error
# other than these leads to the next way of renaming. A real fault recurs in the last one.
_CONCLUSIVE_ERRNOS = (errno.EEXIST, errno.EXDEV)


def move_file(source: Path, target: Path) -> None:
    """Move a regular file with its times, mode and extended attributes.

    Creates the parent directories of `target`. Raises FileExistsError if `target` exists. After
    any OSError, `source` is unchanged and nothing was added at `target`.
    """
    create_directories(target.parent)
    try:
        _rename_without_overwriting(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        _move_across_devices(source, target)


def create_directories(directory: Path, mode: int = 0o777) -> None:
    """Create `directory` and its missing parents with `mode`, and make the new entries durable."""
    if directory.is_dir() or directory.parent == directory:
        return
    create_directories(directory.parent, mode)
    try:
        directory.mkdir(mode, exist_ok=True)
    except FileExistsError:
        raise NotADirectoryError(errno.ENOTDIR, f"{directory} is not a directory") from None
    sync_directory(directory.parent)


def delete_partial_copy(source: Path, target: Path) -> None:
    """Delete the temporary file that a killed `move_file(source, target)` may have left."""
    with suppress(OSError):
        _unlink_file(_get_temporary_path(source, target))


def delete_duplicate_copy(duplicate: Path, original: Path) -> None:
    """Finish a killed move that left a file at both paths, whose contents the caller compared.

    `duplicate` stays unless its modification time and attributes are also those of `original`.
    """
    if original.is_symlink() or duplicate.stat().st_mtime_ns != original.stat().st_mtime_ns:
        return
    if not read_xattrs(duplicate).items() <= read_xattrs(original).items():
        return
    if not _is_same_directory(duplicate.parent, original.parent):
        _unlink_file(duplicate)


def compute_hex_digest(path: Path) -> str:
    """Return the hexadecimal SHA-256 of a regular file of any type."""
    if not stat.S_ISREG(path.lstat().st_mode):  # opening a pipe would block
        raise OSError(errno.EINVAL, "Not a regular file", str(path))
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_xattrs(path: Path) -> dict[str, str]:
    """Return a file's `user.` extended attributes on Linux, with values in base64."""
    xattrs = {}
    if sys.platform == "linux":
        with suppress(OSError):
            for name in os.listxattr(path):
                if name.startswith("user."):
                    xattrs[name] = base64.b64encode(os.getxattr(path, name)).decode("ascii")
    return xattrs


def write_xattrs(path: Path, xattrs: dict[str, str]) -> None:
    """Set extended attributes that `read_xattrs` returned."""
    if sys.platform == "linux":
        for name, value in xattrs.items():
            os.setxattr(path, name, base64.b64decode(value))


def find_mount_point(directory: Path) -> Path:
    """Return the root of the file system that holds `directory`, which need not exist."""
    current = Path(os.path.realpath(directory))
    while not os.path.ismount(current) and current.parent != current:
        current = current.parent
    return current


def is_same_file(path: Path, keeper: Path) -> bool:
    """Return whether two paths lead to one file, even if their device or inode numbers differ.

    They differ for a share that is mounted twice, and within one mount on some FUSE file systems.
    """
    if path.samefile(keeper):
        return True
    keeper = keeper.resolve()
    if fold_name(path.name) != fold_name(keeper.name):
        return False
    if not _is_same_directory(path.parent, keeper.parent):
        return False
    # Names that differ only in case or normalization are two files if both are listed.
    return path.name == keeper.name or not {path.name, keeper.name} <= set(os.listdir(path.parent))


def _is_same_directory(directory: Path, other: Path) -> bool:
    """Test whether a file created in `directory` appears in `other`. The mtime is preserved."""
    initial_stat = directory.stat()
    try:
        with tempfile.NamedTemporaryFile(dir=directory, prefix=".nearshot-") as probe:
            return os.path.lexists(other / os.path.basename(probe.name))
    finally:
        with suppress(OSError):  # only the directory's owner may set its times
            os.utime(directory, ns=(initial_stat.st_atime_ns, initial_stat.st_mtime_ns))


def _move_across_devices(source: Path, target: Path) -> None:
    initial_stat = source.stat()
    temporary_path = _get_temporary_path(source, target)
    delete_partial_copy(source, target)
    try:
        _copy_durably(source, temporary_path, initial_stat)
        is_intact = compute_hex_digest(temporary_path) == compute_hex_digest(source)
        if not is_intact or source.stat().st_mtime_ns != initial_stat.st_mtime_ns:
            raise OSError(errno.EIO, "The copy differs from the file", str(source))
        with suppress(OSError):  # reading the copy changed its access time
            os.utime(temporary_path, ns=(initial_stat.st_atime_ns, initial_stat.st_mtime_ns))
        _rename_without_overwriting(temporary_path, target)
    finally:
        delete_partial_copy(source, target)
    sync_directory(target.parent)
    _unlink_source(source, target)


def _get_temporary_path(source: Path, target: Path) -> Path:
    """The name is hidden from scans, and deterministic so that a later run can delete it."""
    key = hashlib.sha256(os.fsencode(source) + b"\0" + os.fsencode(target)).hexdigest()
    return target.with_name(f".nearshot-{key[:16]}.partial")


def _copy_durably(source: Path, target: Path, source_stat: os.stat_result) -> None:
    target.touch(mode=0o600, exist_ok=False)
    if sys.platform == "darwin":  # shutil drops extended attributes and resource forks there
        result = subprocess.run(["/bin/cp", "-p", source, target], capture_output=True, check=False)
        if result.returncode != 0:
            raise OSError(errno.EIO, os.fsdecode(result.stderr).strip())
    elif sys.platform == "win32":  # copy2 uses CopyFile2, which keeps alternate data streams
        shutil.copy2(source, target)
    else:
        shutil.copyfile(source, target)
    # FAT and some shares reject the calls that set metadata. The removal log has it for restoring.
    with suppress(OSError):
        target.chmod(0o600)
    with open(target, "r+b") as file:
        with suppress(OSError):
            shutil.copystat(source, target)
        if sys.platform != "win32":
            with suppress(OSError):
                os.chown(target, source_stat.st_uid, source_stat.st_gid)
        os.fsync(file.fileno())


def _rename_without_overwriting(source: Path, target: Path) -> None:
    if sys.platform == "win32":
        os.rename(source, target)  # never replaces a file there
    elif not _try_rename_noreplace(source, target) and not _try_link_and_unlink(source, target):
        # The file system has no atomic operation for this, so the check precedes the rename.
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(target))
        os.rename(source, target)


def _try_rename_noreplace(source: Path, target: Path) -> bool:
    """Rename with Linux's renameat2. Returns False where that is unsupported."""
    renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if sys.platform != "linux" or renameat2 is None:
        return False
    if renameat2(_AT_FDCWD, bytes(source), _AT_FDCWD, bytes(target), _RENAME_NOREPLACE) == 0:
        return True
    code = ctypes.get_errno()
    if code not in _CONCLUSIVE_ERRNOS:
        return False
    raise OSError(code, os.strerror(code), str(source))


def _try_link_and_unlink(source: Path, target: Path) -> bool:
    """Rename by way of a hard link. Returns False where those are unsupported."""
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in _CONCLUSIVE_ERRNOS:
            return False
        raise
    _unlink_source(source, target)
    return True


def _unlink_source(source: Path, target: Path) -> None:
    """Complete a move, or undo it if `source` cannot be unlinked."""
    try:
        _unlink_file(source)
    except OSError:
        if source.exists():
            _unlink_file(target)
            raise


def _unlink_file(path: Path) -> None:
    if sys.platform == "win32":  # a read-only file cannot be unlinked there
        path.chmod(stat.S_IWRITE)
    path.unlink()
