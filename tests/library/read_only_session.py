"""Use libraries without write access, and print the results as JSON for test_read_only.py.

The arguments are a photo directory, a photo outside the libraries, and the library directories.
"""

import json
import sys

from click.testing import CliRunner

from nearshot import Library
from nearshot.cli import main
from tests.web.conftest import run_server


def run_command(library_path, *arguments):
    arguments = ["--library", library_path, *arguments]
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def observe_library(library_path, photo_directory, outside_photo):
    observed = {}
    with Library(library_path, device="cpu") as library:
        hits = library.search("a dog", limit=100)
        observed["python"] = [str(hit.path) for hit in hits]
        observed["marks"] = len(library.marks())
        with run_server(library, read_only=True) as client:
            observed["http"] = len(client.get_json("search", q="a dog", limit=100)["hits"])
        observed["thumbnail"] = library.thumbnail(hits[0].id).startswith(b"\xff\xd8")
        observed["problems"] = library.status(check=True).problems
    for option, value in [("--in", photo_directory), ("--like", outside_photo)]:
        result = run_command(library_path, "search", "a dog", option, value, "--json")
        observed[option] = [result.exit_code, bool(result.stdout)]
    observed["write_errors"] = []
    for arguments in (
        ["index"],
        ["duplicates"],
        ["forget", photo_directory],
        ["mark", "x", "--right", hits[0].path],
    ):
        result = run_command(library_path, *map(str, arguments))
        observed["write_errors"].append([result.exit_code, "is read-only. To" in result.stderr])
    return observed


if __name__ == "__main__":
    photo_directory, outside_photo, *library_paths = sys.argv[1:]
    observations = [observe_library(path, photo_directory, outside_photo) for path in library_paths]
    print(json.dumps(observations))
