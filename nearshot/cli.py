"""The `nearshot` command group and its process entry point."""

import atexit
import errno
import gc
import io
import os
import sys
from contextlib import suppress
from typing import Any

import click

from nearshot.commands import (
    duplicates,
    index,
    marks,
    models,
    restore,
    search,
    serve,
    status,
    train,
)
from nearshot.commands.options import PATH_TYPE
from nearshot.commands.output import print_message
from nearshot.errors import NearshotError, UsageError

_FAILURE_EXIT_CODE = 1
_USAGE_EXIT_CODE = 2
_GC_ALLOCATION_THRESHOLD = 200_000


class _ErrorReportingGroup(click.Group):
    """Reports expected errors as a short message and an exit code, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except NearshotError as error:
            print_message(f"Error: {error}")
            ctx.exit(_USAGE_EXIT_CODE if isinstance(error, UsageError) else _FAILURE_EXIT_CODE)
        except OSError as error:
            # click exits silently on a broken pipe, as in `nearshot search ... | head`.
            if error.errno in (None, errno.EPIPE):
                raise
            print_message(_format_os_error(error))
            ctx.exit(_FAILURE_EXIT_CODE)


@click.group(cls=_ErrorReportingGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--library",
    type=PATH_TYPE,
    metavar="DIR",
    help="Library directory.  [default: $NEARSHOT_LIBRARY, else the user data directory]",
)
@click.version_option(package_name="nearshot")
def main(library: str | None) -> None:
    """Search photos by text or example, find duplicates, and train on your labels.

    \b
    Examples:
      nearshot search "a dog on a beach" --in ~/Pictures
      nearshot duplicates
      nearshot serve

    \b
    For shell completion, add one of these to your shell's startup file:
      eval "$(_NEARSHOT_COMPLETE=bash_source nearshot)"
      eval "$(_NEARSHOT_COMPLETE=zsh_source nearshot)"
      _NEARSHOT_COMPLETE=fish_source nearshot | source
    """
    # `library` is read from the root context, by `commands.options.open_library`.
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The console's code page may be unable to encode a file name.
        sys.stdout.reconfigure(errors="backslashreplace")


main.add_command(index.index_directories)
main.add_command(index.forget_directory)
main.add_command(search.search_photos)
main.add_command(search.classify_photos)
main.add_command(search.export_embeddings)
main.add_command(status.show_status)
main.add_command(duplicates.find_duplicates)
main.add_command(duplicates.compare_photos)
main.add_command(restore.restore_files)
main.add_command(marks.add_marks)
main.add_command(marks.list_marks)
main.add_command(marks.remove_marks)
main.add_command(train.train_model)
main.add_command(train.manage_examples)
main.add_command(models.manage_models)
main.add_command(models.evaluate_model)
main.add_command(serve.serve_library)


def run_cli() -> None:
    """Run `main` in a process of its own, tuned for a short lifetime. Does not return.

    Garbage collection during imports and interpreter teardown together take a fifth of a cold
    search's time, so this defers the first and skips the second. Both changes are process-wide: to
    run a command inside another program, call `main`.
    """
    gc.set_threshold(_GC_ALLOCATION_THRESHOLD)
    # Block the import of OpenVINO's model converter. It takes longer than that of the runtime, and
    # only the conversion subprocess needs it.
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]

    exit_code = _FAILURE_EXIT_CODE
    # Exit handlers run in reverse order of registration, so all later ones still run.
    atexit.register(lambda: _exit_without_teardown(exit_code))
    try:
        main(prog_name="nearshot")
    except SystemExit as system_exit:
        if isinstance(system_exit.code, int):
            exit_code = system_exit.code
        elif not system_exit.code:
            exit_code = 0
        raise


def _exit_without_teardown(exit_code: int) -> None:
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(exit_code)


def _format_os_error(error: OSError) -> str:
    message = f"Error: {error.strerror}"
    if error.filename:
        message += f": {error.filename}"
    message += "."
    if error.errno == errno.ENOSPC:
        message += " Free some space and run the command again."
    return message
