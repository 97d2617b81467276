"""The public Python API (`Library`), and the use cases that span several lower packages."""

from nearshot.library.api import Library
from nearshot.retrieval.hits import Hit

__all__ = ["Hit", "Library"]
