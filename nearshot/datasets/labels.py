"""Readers for class directories, caption files, pair files and query lists."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NoReturn

from nearshot.datasets.tables import iter_lines, iter_rows
from nearshot.errors import MAX_LISTED_ITEMS, NearshotError, summarize_items
from nearshot.media.formats import IMAGE_SUFFIXES, is_hidden_or_system
from nearshot.paths import AnyPath, make_absolute
from nearshot.progress import logger

CAPTION_COLUMNS = ("image", "caption")
PAIR_COLUMNS = ("a", "b", "same")

_MAX_CACHED_PATHS = 100_000
_TRUE_VALUES = (1, "true", "t", "yes", "y", "same")
_FALSE_VALUES = (0, "false", "f", "no", "n", "different")
_FORMULA_AFTER_DELIMITER = re.compile(r"[,;|][\s\"']*[=+\-@]")


@dataclass(frozen=True, slots=True)
class CaptionedPhoto:
    """A photo file with one caption or class name."""

    path: Path
    text: str


@dataclass(frozen=True, slots=True)
class LabeledPair:
    """Two photo files, labeled as the same or as different."""

    path_a: Path
    path_b: Path
    is_same: bool


class _InvalidCellError(Exception):
    """One row is invalid. The reader continues, so that one message reports all invalid rows."""


def read_class_directories(directory: Path) -> list[CaptionedPhoto]:
    """Label each photo, at any depth, with the name of the child of `directory` that contains it.

    Photos directly in `directory`, and subdirectories without photos, are skipped with a warning.

    Raises:
        NearshotError: If a directory is unreadable, or no subdirectory contains a photo.
    """
    directory = directory.expanduser().resolve()
    with _translate_os_errors():
        children = sorted(
            child for child in directory.iterdir() if not is_hidden_or_system(child.name)
        )
        paths_by_class = {
            child: list(_iter_photo_paths(child)) for child in children if child.is_dir()
        }
    if not any(paths_by_class.values()):
        raise NearshotError(
            f"{directory} has no subdirectory that contains photos. Create one subdirectory per "
            "class, named with the text that describes the class."
        )
    unclassified_paths = [child for child in children if _is_photo_file(child)]
    if unclassified_paths:
        logger.warning(
            f"Skipped {len(unclassified_paths)} photo(s) directly in {directory}, "
            "which belong to no class."
        )
    _log_unusual_classes(paths_by_class)

    captioned_photos = []
    for class_directory, paths in paths_by_class.items():
        if paths:
            text = parse_class_name(class_directory.name)
            captioned_photos += [CaptionedPhoto(path, text) for path in paths]
    return captioned_photos


def parse_class_name(directory_name: str) -> str:
    """Return the class text for `directory_name`, in which underscores separate words.

    Hyphens separate words only if the name has no other separator, so "red t-shirt" is unchanged.

    Raises:
        NearshotError: If `directory_name` is not valid Unicode.
    """
    words = directory_name.replace("_", " ").split()
    if len(words) == 1:
        words = words[0].replace("-", " ").split()
    try:
        return _parse_text(" ".join(words) or directory_name)
    except _InvalidCellError as error:
        raise NearshotError(f"The class directory name {error}. Rename it.") from None


def list_photo_paths(directory: Path) -> list[Path]:
    """Return the photo files below `directory`, at any depth, in a deterministic order.

    Raises:
        NearshotError: If a directory is unreadable, or there are no photos.
    """
    directory = directory.expanduser().resolve()
    with _translate_os_errors():
        paths = list(_iter_photo_paths(directory))
    if not paths:
        raise NearshotError(
            f"There are no photos in {directory}. Pass a directory that contains photos."
        )
    return paths


def expand_directories[Item](items: Iterable[Item]) -> list[Item | Path]:
    """Replace each directory path in `items` with the photo files below it, at any depth."""
    expanded_items: list[Item | Path] = []
    for item in items:
        if isinstance(item, str | os.PathLike) and _is_directory(item):
            expanded_items.extend(list_photo_paths(Path(item)))
        else:
            expanded_items.append(item)
    return expanded_items


def read_captions(path: Path) -> list[CaptionedPhoto]:
    """Read the columns `image` and `caption` of a CSV or JSON Lines file.

    Raises:
        NearshotError: If the file is malformed, has no rows, or refers to missing photo files.
    """
    resolve_path = _create_path_resolver(path)

    def parse_row(image: str, caption: str) -> CaptionedPhoto:
        return CaptionedPhoto(resolve_path(image), _parse_text(caption))

    return _read_table(path, CAPTION_COLUMNS, parse_row)


def read_pairs(path: Path) -> list[LabeledPair]:
    """Read the columns `a`, `b` and `same` of a CSV or JSON Lines file.

    Raises:
        NearshotError: If the file is malformed, has no rows, or refers to missing photo files.
    """
    resolve_path = _create_path_resolver(path)

    def parse_row(image_a: str, image_b: str, same: str) -> LabeledPair:
        return LabeledPair(resolve_path(image_a), resolve_path(image_b), _parse_boolean(same))

    return _read_table(path, PAIR_COLUMNS, parse_row)


def read_queries(path: Path) -> list[str]:
    """Read one query per nonblank line.

    Raises:
        NearshotError: If the file is unreadable or has no queries.
    """
    queries = [line.strip() for line in iter_lines(path.expanduser()) if line.strip()]
    if not queries:
        raise NearshotError(f"{path} contains no queries. Write one query per line.")
    return queries


def format_path_cell(path: str) -> str:
    """Return an absolute `path` as a CSV cell that `read_pairs` reads back unchanged.

    It becomes a percent-encoded `file:` URI if it is not printable UTF-8, ends in whitespace, or
    would start a formula in a spreadsheet that splits it at another delimiter.
    """
    if path.isprintable() and path == path.strip() and not _FORMULA_AFTER_DELIMITER.search(path):
        return path
    return Path(path).as_uri()


def _read_table[Record](
    path: Path, columns: Sequence[str], parse_row: Callable[..., Record]
) -> list[Record]:
    """Call `parse_row` on the cells of each row, and report all invalid rows in one error."""
    records = []
    error_messages = []
    error_count = 0
    for line_number, cells in iter_rows(path.expanduser(), columns):
        try:
            if "" in cells:
                raise _InvalidCellError(f"{columns[cells.index('')]} is empty")
            records.append(parse_row(*cells))
        except _InvalidCellError as error:
            error_count += 1
            if error_count <= MAX_LISTED_ITEMS:
                error_messages.append(f"line {line_number}: {error}")
    if error_count:
        summary = summarize_items(error_messages, error_count)
        raise NearshotError(
            f"{path} has {error_count:,} invalid row(s): {summary}.\n"
            "Correct or remove them. Relative paths are resolved against the file's directory."
        )
    if not records:
        raise NearshotError(f"{path} has no rows. Add one row per sample.")
    return records


def _create_path_resolver(table_path: Path) -> Callable[[str], Path]:
    """Return a function that maps a cell of `table_path` to the absolute path of an existing file.

    Results are cached, so rows that repeat a cell share one `stat` call and one `Path` object.
    """
    base_directory = table_path.expanduser().parent.resolve()

    @lru_cache(_MAX_CACHED_PATHS)
    def resolve_path(cell: str) -> Path:
        for variant in _iter_path_variants(cell):
            path = os.path.normpath(os.path.join(base_directory, variant))
            if os.path.isfile(path):
                return Path(path)
        raise _InvalidCellError(f"there is no file {cell!r}")

    return resolve_path


def _iter_path_variants(cell: str) -> Iterator[str]:
    """Yield `cell` as a URI, literally, with `~` and backslashes converted, and in NFC and NFD."""
    if cell.startswith("file:"):
        with suppress(ValueError):
            yield str(Path.from_uri(cell))
    portable_path = os.path.expanduser(cell.replace("\\", "/"))
    composed_path = unicodedata.normalize("NFC", portable_path)
    decomposed_path = unicodedata.normalize("NFD", portable_path)  # As macOS stores names.
    for variant in (cell, portable_path, composed_path, decomposed_path):
        # File names are UTF-8 even if the locale is not, as under cron.
        with suppress(UnicodeError):
            yield os.fsdecode(variant.encode(errors="surrogateescape"))


def _parse_text(cell: str) -> str:
    """Collapse whitespace and NUL characters to single spaces, and reject lone surrogates."""
    try:
        cell.encode()
    except UnicodeEncodeError:
        raise _InvalidCellError(f"{cell!r} is not valid Unicode") from None
    return " ".join(cell.replace("\0", " ").split())


def _parse_boolean(cell: str) -> bool:
    value: str | float
    try:
        value = float(cell)
    except ValueError:
        value = cell.lower()
    if value not in _TRUE_VALUES + _FALSE_VALUES:
        raise _InvalidCellError(f"same is {cell!r}, expected 1 or 0, true or false, yes or no")
    return value in _TRUE_VALUES


def _log_unusual_classes(paths_by_class: dict[Path, list[Path]]) -> None:
    empty_names, nested_names = [], []
    for class_directory, paths in paths_by_class.items():
        if not paths:
            empty_names.append(class_directory.name)
        elif any(path.parent != class_directory for path in paths):
            nested_names.append(class_directory.name)
    if empty_names:
        logger.warning(f"Skipped directories with no photos: {summarize_items(empty_names)}.")
    if nested_names:
        logger.info(
            f"Each of these is one class, subdirectories included: {summarize_items(nested_names)}."
        )


@contextmanager
def _translate_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NearshotError(
            f"Cannot read {error.filename}: {error.strerror}. Pass a readable directory."
        ) from None


def _iter_photo_paths(directory: Path) -> Iterator[Path]:
    def raise_error(error: OSError) -> NoReturn:
        raise error

    for parent, subdirectory_names, filenames in os.walk(directory, onerror=raise_error):
        subdirectory_names[:] = sorted(
            name for name in subdirectory_names if not is_hidden_or_system(name)
        )
        for filename in sorted(filenames):
            path = Path(parent, filename)
            if not is_hidden_or_system(filename) and _is_photo_file(path):
                yield path


def _is_photo_file(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES and path.is_file()


def _is_directory(path: AnyPath) -> bool:
    # `make_absolute` would turn an empty path into the working directory.
    return bool(os.fspath(path)) and os.path.isdir(make_absolute(path))
