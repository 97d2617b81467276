"""Match the files of one directory to the photos that they belong to, by name alone."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator

from nearshot.media.formats import IMAGE_SUFFIXES, RAW_SUFFIXES
from nearshot.paths import fold_name

# Takeout truncates a JSON sidecar's stem to 46 characters. The range allows for a UTF-8 limit.
_MIN_TRUNCATED_BYTES = 30
_MAX_TRUNCATED_CHARACTERS = 51

_QUALIFIER_START = re.compile(r"[\W_]|(?<=\d{4})[a-z]")
_EXTENSION_START = re.compile(r"\.")
_TAKEOUT_SIDECAR = re.compile(r"(?P<stem>.*?)(?P<number>\(\d+\))?\.json", re.DOTALL)
_TAKEOUT_EDIT_SUFFIX = re.compile(r"-[^\d\-_.()]+(?=(\(\d+\))?$)")  # "-edited" in any language
_VARIANT_MARKERS = re.compile(
    r"""
      (?<=^[a-z_]{4}) [eo] (?=\d{4})  # Apple: IMG_E0001.JPG, IMG_O0001.AAE
    | _hevc                           # icloudpd: IMG_0001_HEVC.MOV
    | \.raw-\d\d (\.mp)? \.[a-z]+ (?=\.)  # Pixel: PXL_1.RAW-01.COVER.jpg
    | \.mp (?=\.)                     # Pixel: PXL_1.MP.jpg
    """,
    re.VERBOSE,
)

type _NameKey = tuple[str, str]
"""A naming scheme, and the folded name or stem that an owner and its companions share."""


def is_photo_name(name: str) -> bool:
    """Return whether `name` has a photo's extension and is not an AppleDouble file."""
    return get_extension(name) in IMAGE_SUFFIXES and not name.startswith("._")


def get_extension(name: str) -> str:
    """Return the last extension of `name` in lower case, with its dot."""
    return os.path.splitext(name)[1].lower()


class CompanionIndex:
    """Maps photos to their companions and back. It is built in time linear in the name count.

    A non-photo file belongs to the photos whose name or stem is the longest prefix of its own
    name that ends before a separator. RAW files and their JPEGs are each other's companions.

    Args:
        names: The names of the files in the directory.
        nested_paths: The relative paths of sidecar candidates in its subdirectories.
    """

    def __init__(self, names: Collection[str], nested_paths: Collection[str] = ()) -> None:
        self._owners: dict[_NameKey, list[str]] = defaultdict(list)
        self._companions: dict[_NameKey, list[str]] = defaultdict(list)
        self._companion_keys: dict[str, list[_NameKey]] = {}
        self._truncated_lengths: set[int] = set()

        non_photos = sorted(name for name in names if not is_photo_name(name))
        has_raw = any(get_extension(name) in RAW_SUFFIXES for name in names)
        if not (non_photos or nested_paths or has_raw):
            return
        for name in non_photos:
            truncated_stem = _get_truncated_stem(fold_name(name))
            if truncated_stem:
                self._truncated_lengths.add(len(truncated_stem))
        for name in sorted(names):
            self._add_owner(name)
        for path in [*non_photos, *sorted(nested_paths)]:
            self._add_companion(path)

    def iter_companions(self, photo_name: str) -> Iterator[str]:
        """Yield the relative path of each companion of `photo_name` once."""
        if not self._companions:
            return
        keys = self._list_owner_keys(photo_name)
        raw_pair_stem = _get_raw_pair_stem(photo_name)
        keys.append(("raw", raw_pair_stem))
        if get_extension(photo_name) in RAW_SUFFIXES:
            keys.append(("developed", raw_pair_stem))
        yielded_paths = {photo_name}
        for key in keys:
            for path in self._companions.get(key, ()):
                if path not in yielded_paths:
                    yielded_paths.add(path)
                    yield path

    def iter_owners(self, companion_path: str) -> Iterator[str]:
        """Yield the names of the files that claim the non-photo file `companion_path`."""
        for key in self._companion_keys.get(companion_path, ()):
            yield from self._owners.get(key, ())

    def _add_owner(self, name: str) -> None:
        for key in self._list_owner_keys(name):
            self._owners[key].append(name)
        if is_photo_name(name):
            scheme = "raw" if get_extension(name) in RAW_SUFFIXES else "developed"
            self._companions[scheme, _get_raw_pair_stem(name)].append(name)

    def _list_owner_keys(self, name: str) -> list[_NameKey]:
        name = fold_name(name)
        stem, extension = os.path.splitext(name)
        keys = []
        if extension != ".json":  # a video can share a truncated sidecar with a photo
            lengths = [length for length in self._truncated_lengths if length < len(name)]
            keys += [("truncated", name[:length]) for length in lengths]
        if is_photo_name(name):
            base_name = _VARIANT_MARKERS.sub("", name)
            unedited_stem = _TAKEOUT_EDIT_SUFFIX.sub("", stem)
            keys += [("prefix", name), ("prefix", stem)]
            keys += [("variant", base_name), ("variant", os.path.splitext(base_name)[0])]
            keys += [("takeout", name), ("takeout", stem)]
            keys += [("takeout", unedited_stem + extension), ("takeout", unedited_stem)]
        return list(dict.fromkeys(keys))

    def _add_companion(self, path: str) -> None:
        directory, name = os.path.split(fold_name(path))
        if name.endswith(":zone.identifier"):  # a download's origin, which WSL stores as a file
            return
        name = name.removeprefix("._").removeprefix(".")
        # A file in a subdirectory must carry the photo's whole stem and nothing but extensions.
        boundary = _EXTENSION_START if directory else _QUALIFIER_START
        prefixes = _list_prefixes(name, boundary)
        takeout_match = _TAKEOUT_SIDECAR.fullmatch(name)
        if takeout_match:
            number = takeout_match["number"]
            if number:
                prefixes = _insert_number(prefixes, number) + prefixes
            keys = self._find_longest_key("takeout", prefixes)
            truncated_stem = _get_truncated_stem(name)
            if truncated_stem:
                keys.append(("truncated", truncated_stem))
        else:
            base_prefixes = _list_prefixes(_VARIANT_MARKERS.sub("", name), boundary)
            keys = self._find_longest_key("prefix", prefixes)
            keys += self._find_longest_key("variant", base_prefixes)
            # Without its original, IMG-edited.jpg is the only still of the Live Photo IMG.MP4.
            keys = keys or self._find_longest_key("takeout", [os.path.splitext(name)[0]])
        self._companion_keys[path] = keys
        for key in keys:
            self._companions[key].append(path)

    def _find_longest_key(self, scheme: str, prefixes: list[str]) -> list[_NameKey]:
        """Return the key of the first of `prefixes` that has an owner, as a list of 0 or 1."""
        for prefix in prefixes:
            if (scheme, prefix) in self._owners:
                return [(scheme, prefix)]
        return []


def _list_prefixes(name: str, boundary: re.Pattern[str]) -> list[str]:
    """Return `name` and its prefixes that end at a match of `boundary`, longest first."""
    ends = [match.start() for match in boundary.finditer(name, 1)]
    return [name, *(name[:end] for end in reversed(ends))]


def _insert_number(prefixes: list[str], number: str) -> list[str]:
    """Takeout puts `number` last: the sidecar of IMG(1).jpg is IMG.jpg(1).json."""
    numbered = []
    for prefix in prefixes:
        stem, extension = os.path.splitext(prefix)
        numbered.append(
            stem + number + extension if extension in IMAGE_SUFFIXES else prefix + number
        )
    return numbered


def _get_truncated_stem(name: str) -> str | None:
    """Return the stem of a JSON file if it is long enough to be a truncated photo name."""
    match = _TAKEOUT_SIDECAR.fullmatch(name)
    if match is None:
        return None
    stem = match["stem"]
    byte_count = len(stem.encode(errors="replace"))
    is_in_range = byte_count >= _MIN_TRUNCATED_BYTES and len(stem) <= _MAX_TRUNCATED_CHARACTERS
    return stem if is_in_range else None


def _get_raw_pair_stem(photo_name: str) -> str:
    """Return the stem that a RAW file shares with IMG.jpg and with IMG.CR2.jpg."""
    stem = os.path.splitext(_VARIANT_MARKERS.sub("", fold_name(photo_name)))[0]
    return os.path.splitext(stem)[0] if get_extension(stem) in IMAGE_SUFFIXES else stem
