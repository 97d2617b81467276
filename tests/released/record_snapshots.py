"""Write `snapshots/`: the interfaces and results of commit 19b3a5b.

This script records how the snapshots were made. Never run it against newer code. Copy
`tests/released` into a checkout of that commit, and run there:

    python -m tests.released.record_snapshots
"""

import json
import tempfile
from pathlib import Path

from tests.released import observations
from tests.released.workspace import SNAPSHOT_DIRECTORY, extract_workspace


def write_snapshot(name, value):
    text = json.dumps(value, indent=1, ensure_ascii=False)
    (SNAPSHOT_DIRECTORY / f"{name}.json").write_text(f"{text}\n", encoding="utf-8")


def record_searches(workspace):
    with workspace.open_library() as library:
        searches = {"head-1": observations.run_searches(workspace, library)}
        library.rollback()
        searches["tiny-siglip"] = observations.run_searches(workspace, library)
        library.use_model("encoder-1")
        searches["encoder-1"] = observations.run_searches(workspace, library)
    write_snapshot("searches", searches)


def main():
    SNAPSHOT_DIRECTORY.mkdir(exist_ok=True)
    write_snapshot("commands", observations.describe_commands())

    functions = observations.get_documented_functions()
    signatures = {name: observations.describe_signature(item) for name, item in functions.items()}
    write_snapshot("signatures", signatures)

    with tempfile.TemporaryDirectory() as directory:
        workspace = extract_workspace(Path(directory, "commands"))
        records = observations.run_json_commands(workspace)
        keys = {name: observations.describe_json_keys(value) for name, value in records.items()}
        write_snapshot("json_keys", keys)

        workspace = extract_workspace(Path(directory, "searches"))
        with workspace.start_server() as client:
            write_snapshot("openapi", client.get("/openapi.json").raise_for_status().json())
        record_searches(workspace)


if __name__ == "__main__":
    main()
