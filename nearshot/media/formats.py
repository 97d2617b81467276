"""The supported image formats: their suffixes, magic numbers and size limits."""

import errno
import re

from nearshot.errors import NearshotError

_RAW_EXTENSIONS = (
    "3fr arw cr2 cr3 crw dcr dng erf iiq kdc mef mos mrw nef nrw orf pef raf rw2 rwl sr2 srf srw"
)
_OTHER_EXTENSIONS = "apng avif bmp gif heic heif hif jfif jpe jpeg jpg jxl mpo png tif tiff webp"

RAW_SUFFIXES = frozenset(f".{extension}" for extension in _RAW_EXTENSIONS.split())
IMAGE_SUFFIXES = RAW_SUFFIXES | {f".{extension}" for extension in _OTHER_EXTENSIONS.split()}
"""The suffixes of the files that a scan opens. The format is detected from the content alone."""

_SYSTEM_NAMES = frozenset(
    {"@eadir", "@recycle", "@recently-snapshot", "#recycle", "#snapshot"}  # Synology and QNAP
    | {"$recycle.bin", "recycler", "system volume information", "__macosx", "lost+found"}
)

MAX_FILE_BYTES = 4 * 10**9
MAX_SIDE = 200_000
MAX_PIXELS = 10**9
MAX_DECODED_PIXELS = 300 * 10**6
"""The limit on pixels in memory. A larger image must be downscaled while it is decoded."""

SIGNATURE_BYTES = 64
"""The number of leading bytes that `detect_format` needs."""

# The first match wins. AVIF and CR3 share HEIC's container, and CR2 shares TIFF's.
_SIGNATURE_PATTERNS = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WEBP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "JXL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "RAW": rb"II\*\0....CR|....ftypcrx |II....HEAPCCDR|FUJIFILM|IIR[OS]|MMOR|IIU\0|\0MRM",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "AVIF": rb"....ftyp(....)*?avi[fs]",
    "HEIC": rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1)",
}


class UnreadableImageError(NearshotError):
    """A file's content yields no image.

    The catalog stores `reason`, and reports count the files that share one. So it contains no path
    or other per-file value, and its wording is stable across versions.
    """

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


def is_hidden_or_system(name: str) -> bool:
    """Return whether a file or directory is hidden, or has system previews, snapshots or trash."""
    return name.startswith(".") or name.casefold() in _SYSTEM_NAMES


def detect_format(signature: bytes) -> str:
    """Return the name of the format, such as "JPEG", given a file's first `SIGNATURE_BYTES` bytes.

    Raises:
        UnreadableImageError: The file is empty, or matches no supported format.
    """
    for format_name, pattern in _SIGNATURE_PATTERNS.items():
        if re.match(pattern, signature, re.DOTALL):
            return format_name
    raise UnreadableImageError("not a picture in a known format" if signature else "empty file")


def check_file_size(byte_count: int) -> None:
    """Raise UnreadableImageError if `byte_count` exceeds `MAX_FILE_BYTES`."""
    if byte_count > MAX_FILE_BYTES:
        raise UnreadableImageError(f"larger than the limit of {MAX_FILE_BYTES // 10**9} GB")


def check_image_size(width: int, height: int) -> None:
    """Raise UnreadableImageError if an image exceeds `MAX_PIXELS` or `MAX_SIDE`."""
    if width * height > MAX_PIXELS:
        raise UnreadableImageError(describe_pixel_limit(MAX_PIXELS))
    if max(width, height) > MAX_SIDE:
        raise UnreadableImageError(f"longer than the limit of {MAX_SIDE:,} pixels")


def check_decoded_size(width: int, height: int) -> None:
    """Like `check_image_size`, but also enforce `MAX_DECODED_PIXELS`."""
    check_image_size(width, height)
    if width * height > MAX_DECODED_PIXELS:
        raise UnreadableImageError(
            f"{describe_pixel_limit(MAX_DECODED_PIXELS)} for a picture decoded whole"
        )


def describe_pixel_limit(max_pixels: int) -> str:
    """Return the reason for skipping an image that has more than `max_pixels` pixels."""
    return f"larger than the limit of {max_pixels // 10**6:,} megapixels"


def is_io_error(error: Exception) -> bool:
    """Return whether `error` comes from the storage device, and not from the file's content.

    Decoders raise OSError too: without an errno, or with EINVAL after seeking to a corrupt offset.
    """
    return isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)
