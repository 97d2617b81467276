"""Private photo search, de-duplication and retraining. `Library` is the entry point."""

import os
import sys
from typing import TYPE_CHECKING

from nearshot.errors import NearshotError, NotFound, UsageError

if TYPE_CHECKING:
    from nearshot.library import Hit, Library

__all__ = ["Hit", "Library", "NearshotError", "NotFound", "UsageError"]


def _configure_dependencies() -> None:
    """Set the environment variables that dependencies read when they are imported.

    This must run when the package is imported: any submodule can be the first to import one of
    those dependencies, also in a child process, and some of them send telemetry on import.
    """
    os.environ.update(
        HF_HUB_DISABLE_TELEMETRY="1",
        OPENVINO_TELEMETRY_OPTOUT="1",
        ORT_DISABLE_TELEMETRY="1",
        RAY_USAGE_STATS_ENABLED="0",
    )
    if sys.platform == "darwin":
        # FAISS and torch each bundle libomp, which by default aborts when a second copy loads.
        os.environ.setdefault("KMP_DUPLICATE_LIB_OK", "TRUE")


def __getattr__(name: str) -> object:
    """Import `Library` and `Hit` on first access, since `--help` and the losses need neither."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from nearshot import library

    return getattr(library, name)


_configure_dependencies()
