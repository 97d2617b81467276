"""Prepares the directories that a query is restricted to (`--in`)."""

from collections.abc import Sequence

from nearshot.errors import NearshotError
from nearshot.progress import logger
from nearshot.registry.context import LibraryContext
from nearshot.store.database import LibraryBusyError, ReadOnlyError, Store
from nearshot.store.file_queries import FileFilter, has_files

_PARTIAL_RESULTS_NOTICE = "Results cover only the photos indexed so far."


def refresh_directories(context: LibraryContext, directories: Sequence[str]) -> None:
    """Run an indexing pass over the resolved `directories`, or do nothing if there are none.

    If the library is locked or read-only, or the user interrupts the pass, this logs a warning and
    returns, so that the query still runs on the existing index.
    """
    if not directories:
        return
    # Imported here, so that a query without directories does not load the image decoders.
    from nearshot.indexer.runner import index_directories

    try:
        report = index_directories(context, directories, wait=False)
    except (LibraryBusyError, ReadOnlyError) as error:
        logger.warning(f"{error} {_PARTIAL_RESULTS_NOTICE}")
    except KeyboardInterrupt:
        logger.warning(f"Indexing was interrupted. {_PARTIAL_RESULTS_NOTICE}")
    else:
        if report.skipped:
            logger.info(f"Skipped {len(report.skipped):,} file(s). `nearshot status` lists them.")


def require_photos(store: Store, directories: Sequence[str] = ()) -> None:
    """Raise `NearshotError` if no photo is indexed in `directories` (by default, anywhere)."""
    if has_files(store, FileFilter(directories=directories)):
        return
    scope = f"from {', '.join(directories)}" if directories else "yet"
    raise NearshotError(f"The library has no photos {scope}. Add some with `nearshot index DIR`.")
