"""Path normalization, and the default locations of the library and the model cache."""

import os
import unicodedata
from pathlib import Path

AnyPath = str | os.PathLike[str]


def make_absolute(path: AnyPath) -> str:
    """Expand `~` and remove `..` and any trailing slash, without resolving symlinks."""
    return os.path.abspath(os.path.expanduser(path))


def fold_name(name: str) -> str:
    """Return `name` in NFC and lower case, as case-insensitive file systems compare names."""
    return unicodedata.normalize("NFC", name).lower()


def is_within(path: str, directory: str) -> bool:
    """Return whether `path` is `directory` or is below it. `/trip2` is not within `/trip`."""
    return path == directory or path.startswith(os.path.join(directory, ""))


def resolve_library_directory(path: AnyPath | None) -> Path:
    """Return the real path of `path`, else of `NEARSHOT_LIBRARY`, else the user data directory."""
    directory = path or os.environ.get("NEARSHOT_LIBRARY")
    if not directory:
        import platformdirs

        directory = platformdirs.user_data_dir("nearshot", appauthor=False)
    return Path(os.path.realpath(make_absolute(directory)))


def get_cache_directory() -> Path:
    """Return the cache of converted models: `NEARSHOT_CACHE`, else the user cache directory."""
    directory = os.environ.get("NEARSHOT_CACHE")
    if directory:
        return Path(directory).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("nearshot", appauthor=False)
