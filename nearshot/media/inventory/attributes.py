"""Read extended attributes on Linux and macOS, and alternate data streams on Windows."""

import ctypes
import errno
import hashlib
import os
import sys

from nearshot.media.inventory.technical import is_technical_attribute

_UNSUPPORTED_ERRNOS = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS)


def read_attribute_digests(path: str) -> dict[str, bytes]:
    """Return the SHA-256 of each non-technical attribute of `path`, by name.

    A file system without attributes yields none. Raises OSError if they cannot be read.
    """
    try:
        names = _list_names(path)
    except OSError as error:
        if error.errno in _UNSUPPORTED_ERRNOS:
            return {}
        raise
    return {name: _hash_value(path, name) for name in names if not is_technical_attribute(name)}


if sys.platform == "win32":
    _INVALID_HANDLE = ctypes.c_void_p(-1).value
    _ERROR_HANDLE_EOF = 38
    _UNSUPPORTED_WINDOWS_ERRORS = (1, 50, 87)  # invalid function, not supported, invalid parameter

    class _StreamData(ctypes.Structure):
        """WIN32_FIND_STREAM_DATA."""

        _fields_ = (("size", ctypes.c_longlong), ("name", ctypes.c_wchar * 296))

    _kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel32.FindFirstStreamW.restype = ctypes.c_void_p

    def _list_names(path: str) -> list[str]:
        stream = _StreamData()
        handle = _kernel32.FindFirstStreamW(path, 0, ctypes.byref(stream), 0)
        if handle == _INVALID_HANDLE:
            code = ctypes.get_last_error()
            if code == _ERROR_HANDLE_EOF or code in _UNSUPPORTED_WINDOWS_ERRORS:
                return []
            raise ctypes.WinError(code)
        try:
            names = [stream.name]
            while _kernel32.FindNextStreamW(ctypes.c_void_p(handle), ctypes.byref(stream)):
                names.append(stream.name)
            if ctypes.get_last_error() != _ERROR_HANDLE_EOF:
                raise ctypes.WinError(ctypes.get_last_error())
        finally:
            _kernel32.FindClose(ctypes.c_void_p(handle))
        # Names have the form ":name:$DATA". The unnamed stream is the file's content.
        return [name[1:].removesuffix(":$DATA") for name in names if name != "::$DATA"]

    def _hash_value(path: str, name: str) -> bytes:
        with open(f"{path}:{name}", "rb") as stream:
            return hashlib.file_digest(stream, "sha256").digest()

elif sys.platform == "darwin":
    # Python has os.listxattr only on Linux. The macOS calls take extra position and option values.
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.listxattr.restype = _libc.getxattr.restype = ctypes.c_ssize_t

    def _check_size(size: int, path: str) -> int:
        if size < 0:
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code), path)
        return size

    def _list_names(path: str) -> list[str]:
        encoded_path = os.fsencode(path)
        size = _check_size(_libc.listxattr(encoded_path, None, ctypes.c_size_t(0), 0), path)
        buffer = ctypes.create_string_buffer(size + 1)
        size = _libc.listxattr(encoded_path, buffer, ctypes.c_size_t(len(buffer)), 0)
        names = buffer.raw[: _check_size(size, path)].split(b"\0")
        return [os.fsdecode(name) for name in names if name]

    def _hash_value(path: str, name: str) -> bytes:
        arguments = os.fsencode(path), os.fsencode(name)
        size = _check_size(_libc.getxattr(*arguments, None, ctypes.c_size_t(0), 0, 0), path)
        buffer = ctypes.create_string_buffer(size + 1)
        size = _libc.getxattr(*arguments, buffer, ctypes.c_size_t(len(buffer)), 0, 0)
        return hashlib.sha256(buffer.raw[: _check_size(size, path)]).digest()

else:

    def _list_names(path: str) -> list[str]:
        if not hasattr(os, "listxattr"):
            raise OSError(errno.EINVAL, f"nearshot cannot list attributes on {sys.platform}")
        return os.listxattr(path)

    def _hash_value(path: str, name: str) -> bytes:
        return hashlib.sha256(os.getxattr(path, name)).digest()
