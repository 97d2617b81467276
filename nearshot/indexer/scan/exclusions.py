"""The rules that exclude paths from a scan, and the parsing of `--exclude` patterns."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import NamedTuple

from nearshot.errors import UsageError
from nearshot.media.formats import is_hidden_or_system
from nearshot.media.managed_libraries import APPLE_LIBRARY_SUFFIX_PATTERN
from nearshot.paths import fold_name, is_within, make_absolute

# The preview and cache directories of Apple Photos, Capture One and Lightroom.
_PREVIEW_DIRECTORY = re.compile(
    rf"""(
        \.({APPLE_LIBRARY_SUFFIX_PATTERN}|cocatalog) / (?!(originals|masters)$) [^/]+
      | \.lrlibrary / [^/]+ / (?!originals$) [^/]+
      | \.lrdata | \.lrcat-data
      | /captureone / (cache|settings\d*)
    )$""",
    re.IGNORECASE | re.VERBOSE,
)


class _PatternSet(NamedTuple):
    """The exclusion patterns of one directory. Both kinds of prefix end with a separator."""

    prefix: str
    exempt_prefixes: tuple[str, ...]
    match_relative_path: Callable[[str], bool]


class ScanRules:
    """Decides which directories a scan enters, and which files it ignores.

    Args:
        patterns_by_directory: Gitignore patterns, which apply below their directory.
        root_directories: Directories that are exempt from their ancestors' patterns, because the
            user registered them explicitly.
        internal_directories: nearshot's own directories, which are never scanned.
    """

    def __init__(
        self,
        patterns_by_directory: Mapping[str, Sequence[str]],
        root_directories: Sequence[str] = (),
        internal_directories: Iterable[str] = (),
    ) -> None:
        self._internal_directories = set(map(os.path.realpath, internal_directories))
        self._pattern_sets = []
        for directory, patterns in patterns_by_directory.items():
            exempt_prefixes = tuple(
                root + os.sep
                for root in root_directories
                if root != directory and is_within(root, directory)
            )
            prefix = os.path.join(directory, "")
            self._pattern_sets.append(
                _PatternSet(prefix, exempt_prefixes, _compile_patterns(patterns))
            )

    @property
    def has_patterns(self) -> bool:
        """Whether any `--exclude` pattern is set."""
        return bool(self._pattern_sets)

    def is_internal(self, real_path: str) -> bool:
        """Return whether `real_path` is in one of nearshot's own directories."""
        return any(is_within(real_path, directory) for directory in self._internal_directories)

    def is_excluded(self, path: str) -> bool:
        """Return whether a pattern matches `path`. A directory's path must end with a separator."""
        parent_prefix = os.path.join(os.path.dirname(path.rstrip(os.sep)), "")
        for prefix, exempt_prefixes, match_relative_path in self._pattern_sets:
            if not parent_prefix.startswith(prefix) or parent_prefix.startswith(exempt_prefixes):
                continue
            if match_relative_path(fold_name(path[len(prefix) :])):
                return True
        return False

    def should_enter(self, directory: str) -> bool:
        """Return whether a scan of the parent of `directory` descends into it."""
        return not (
            is_hidden_or_system(os.path.basename(directory))
            or _PREVIEW_DIRECTORY.search(directory.replace(os.sep, "/"))
            or self.is_internal(directory)
            or self.is_excluded(directory + os.sep)
        )

    def is_reachable(self, directory: str, scan_root: str) -> bool:
        """Return whether a scan that starts at `scan_root` visits `directory`."""
        if not is_within(directory, scan_root):
            return False
        while directory != scan_root and self.should_enter(directory):
            directory = os.path.dirname(directory)
        return directory == scan_root


def parse_exclusion(directory: str, argument: str) -> str:
    """Convert an `--exclude` argument, a path or a glob, to a gitignore pattern for `directory`.

    Raises:
        UsageError: If `argument` is not a valid pattern.
    """
    path = resolve_excluded_path(directory, argument)
    if path:
        pattern = format_directory_pattern(directory, path)
        return pattern if os.path.isdir(path) else pattern.removesuffix("/")

    pattern = os.path.expanduser(argument)
    if os.path.isabs(pattern):
        real_path = os.path.realpath(pattern)
        if is_within(real_path, directory):
            pattern = os.sep + os.path.relpath(real_path, directory)
    pattern = pattern.replace(os.sep, "/")
    pattern = re.sub(r"^\./", "/", pattern)  # Anchor it at `directory`.
    pattern = re.sub(r"^\*/", "**/", pattern)  # Match at any depth, as `find -path` does.
    pattern = re.sub(r"^[!#]", r"\\\g<0>", pattern)  # Disable negation and comments.
    try:
        _compile_patterns([pattern])
    except ValueError:
        raise UsageError(
            f"--exclude {argument!r} is not a valid gitignore pattern. Try one like 'Screenshots'."
        ) from None
    return pattern


def resolve_excluded_path(directory: str, argument: str) -> str | None:
    """Return the existing path below `directory` that `argument` names, as a scan would list it.

    Returns None if there is none, or if `argument` has no separator and is therefore a pattern.
    """
    path = make_absolute(argument)
    has_separator = os.sep in os.path.normpath(os.path.expanduser(argument))
    if not has_separator or not os.path.lexists(path):
        return None
    # A scan does not resolve links below `directory`, so resolve the shortest prefix that works.
    for prefix in (*reversed(PurePath(path).parents), PurePath(path)):
        remainder = os.path.relpath(path, prefix)
        candidate = os.path.normpath(os.path.join(os.path.realpath(prefix), remainder))
        if candidate != directory and is_within(candidate, directory):
            return candidate
    return None


def format_directory_pattern(directory: str, subdirectory: str) -> str:
    """Return the escaped, anchored pattern for `directory` that matches only `subdirectory`."""
    relative_path = PurePath(subdirectory).relative_to(directory).as_posix()
    return "/" + re.sub(r"[\\*?\[\] ]", r"\\\g<0>", relative_path) + "/"


def _compile_patterns(patterns: Sequence[str]) -> Callable[[str], bool]:
    """Return a matcher for relative paths that `fold_name` has normalized."""
    from pathspec import GitIgnoreSpec

    return GitIgnoreSpec.from_lines(map(fold_name, patterns)).match_file
