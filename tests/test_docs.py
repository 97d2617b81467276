"""The manual's `sh` and `python` examples run, its links resolve, and it omits no command."""

import re
import shlex
import shutil
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from nearshot.cli import main
from tests.support.color_classes import write_class_directories
from tests.support.images import save_image

PROJECT_DIRECTORY = Path(__file__).parent.parent
PAGE_PATHS = [*PROJECT_DIRECTORY.glob("*.md"), *sorted(PROJECT_DIRECTORY.glob("docs/*.md"))]
TEXT_BY_PAGE = {path: path.read_text("utf-8") for path in PAGE_PATHS}
EXAMPLE_PATTERN = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
RELATIVE_LINK_PATTERN = re.compile(r"\]\(([^):#]+)[)#]")
SOURCE_PATH_PATTERN = re.compile(r"`((?:\w+/)+\w+\.py)`")
PAGES_WITH_EXAMPLES = [path for path in PAGE_PATHS if EXAMPLE_PATTERN.search(TEXT_BY_PAGE[path])]


@pytest.fixture(scope="module")
def home_directory(create_library, tmp_path_factory):
    """The files that the examples name, and a library that has indexed ~/Pictures."""
    home = tmp_path_factory.mktemp("docs") / "home"
    photo_names = ["Pictures/a", "Pictures/private/b", "Scans/c", "cat", "dog", "wolf"]
    for seed, name in enumerate(photo_names):
        save_image(home / f"{name}.jpg", seed, taken="2023:06:30 12:00:00", camera="iPhone")
    (home / "Downloads").mkdir()
    shutil.copy(home / "Pictures/a.jpg", home / "Downloads")

    bird_paths = write_class_directories(home / "birds", 6)
    caption_rows = [f"{path},a {path.parent.name} bird" for path in bird_paths]
    pair_rows = [f"{a},{b},{a.parent == b.parent}" for a in bird_paths[:8] for b in bird_paths[8:]]
    (home / "captions.csv").write_text("\n".join(["image,caption", *caption_rows]))
    (home / "pairs.csv").write_text("\n".join(["a,b,same", *pair_rows]))

    with create_library(home / "photos.nearshot") as library:
        library.index(home / "Pictures")
    shutil.copytree(home, home.with_name("snapshot"))
    return home


@pytest.mark.parametrize("page_path", PAGES_WITH_EXAMPLES, ids=lambda path: path.name)
def test_examples_run(page_path, home_directory, monkeypatch):
    # The catalog holds absolute paths, so the snapshot is restored to the same location.
    shutil.rmtree(home_directory)
    shutil.copytree(home_directory.with_name("snapshot"), home_directory)
    monkeypatch.chdir(home_directory)
    monkeypatch.setenv("HOME", str(home_directory))
    monkeypatch.setenv("XDG_DATA_HOME", str(home_directory / "data"))
    monkeypatch.setenv("NEARSHOT_LIBRARY", str(home_directory / "photos.nearshot"))

    for language, code in EXAMPLE_PATTERN.findall(TEXT_BY_PAGE[page_path]):
        if language == "python":
            exec(code, {})
            continue
        for line in code.splitlines():
            program, *arguments = shlex.split(line, comments=True)
            assert program == "nearshot", "Put commands that cannot run here in a `console` block."
            result = CliRunner().invoke(main, arguments, catch_exceptions=False)
            assert result.exit_code == 0, f"{line}\n{result.output}"


def iter_commands(group, prefix):
    """Yield the full name and the object of every command below `group`."""
    for name, command in group.commands.items():
        yield f"{prefix} {name}", command
        if isinstance(command, click.Group):
            yield from iter_commands(command, f"{prefix} {name}")


def test_every_command_and_option_is_documented():
    manual = "\n".join(TEXT_BY_PAGE.values())
    expected_names = set()
    for name, command in iter_commands(main, "nearshot"):
        expected_names.add(name)
        for parameter in command.params:
            expected_names.update(flag for flag in parameter.opts if flag.startswith("-"))
    undocumented_names = {
        name for name in expected_names if not re.search(rf"{re.escape(name)}(?![\w-])", manual)
    }
    assert undocumented_names == set()


def test_every_relative_link_resolves():
    links = []
    for page_path, text in TEXT_BY_PAGE.items():
        links.extend(page_path.parent / target for target in RELATIVE_LINK_PATTERN.findall(text))
    assert len(links) > len(PAGE_PATHS)
    assert [link for link in links if not link.exists()] == []


def test_every_source_path_exists():
    source_paths = SOURCE_PATH_PATTERN.findall("\n".join(TEXT_BY_PAGE.values()))
    assert source_paths
    base_directories = [PROJECT_DIRECTORY, PROJECT_DIRECTORY / "nearshot"]
    for path in source_paths:
        assert any((directory / path).exists() for directory in base_directories), path
