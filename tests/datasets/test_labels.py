"""Reading class directories, caption files, pair files and query lists."""

import csv
import json
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nearshot.datasets.labels import (
    CaptionedPhoto,
    LabeledPair,
    format_path_cell,
    list_photo_paths,
    parse_class_name,
    read_captions,
    read_class_directories,
    read_pairs,
    read_queries,
)
from nearshot.errors import NearshotError

# Every variant encodes the same two rows.
CSV_VARIANTS = {
    "plain": 'image,caption\np/a.jpg,"one, two"\np/b.jpg,猫\n',
    "bom and crlf": '\ufeffimage,caption\r\np/a.jpg,"one, two"\r\np/b.jpg,猫',
    "cr": 'image,caption\rp/a.jpg,"one, two"\rp/b.jpg,猫\r',
    "semicolons": "sep=;\nimage;caption\np/a.jpg;one, two\np/b.jpg;猫\n",
    "tabs": "image\tcaption\np/a.jpg\tone, two\np/b.jpg\t猫\n",
    "case and spaces": ' Image , "CAPTION"\np/a.jpg , "one, two"\n p/b.jpg, 猫 \n',
    "empty rows": '\nimage,caption,,\n,,,\np/a.jpg,"one, two",,\n\np/b.jpg,猫\n  \n',
    "title": 'Our "image, caption list\n;\nimage;caption\np/a.jpg;one, two\np/b.jpg;猫\n',
    "backslashes": 'image,caption\np\\a.jpg,"one, two"\n.\\p\\b.jpg,猫\n',
    "other columns": ',caption,note,image\n0,"one, two",x,p/a.jpg\n1,猫,,p/b.jpg\n',
    "concatenated files": 'image,caption\np/a.jpg,"one, two"\nimage,caption\np/b.jpg,猫\n',
    "line break and nul": 'image,caption\np/a.jpg,"one,\r\ntwo"\np/b.jpg,猫\0\n',
}
JSON_VARIANTS = {
    "plain": '{"image":"p/a.jpg","caption":"one, two"}\n{"image":"p/b.jpg","caption":"猫"}\n',
    "irregular": '\ufeff{"Caption":"one,\u2028two","IMAGE":"p\\\\a.jpg","tags":[1]}\r\n\r\n'
    '{"image":"p/b.jpg","caption":"\\u732b"}',
}


def create_empty_files(directory, *relative_paths):
    for relative_path in relative_paths:
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


@pytest.fixture
def write_table(tmp_path):
    """A function that writes a table from which `p/a.jpg` and `p/b.jpg` resolve."""
    create_empty_files(tmp_path, "p/a.jpg", "p/b.jpg")

    def write_content(content, filename="labels.csv"):
        path = tmp_path / filename
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_content


@pytest.mark.parametrize(
    ("content", "filename"),
    [pytest.param(content, "labels.csv", id=name) for name, content in CSV_VARIANTS.items()]
    + [pytest.param(content, "labels.JSONL", id=name) for name, content in JSON_VARIANTS.items()],
)
def test_format_variants_give_equal_captions(write_table, tmp_path, content, filename):
    assert read_captions(write_table(content, filename)) == [
        CaptionedPhoto(tmp_path / "p/a.jpg", "one, two"),
        CaptionedPhoto(tmp_path / "p/b.jpg", "猫"),
    ]


@settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    texts=st.lists(st.text("a猫,;|\t\n\r\"'\\ <>\x1b").filter(str.strip), min_size=1, max_size=5),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_captions_round_trip_through_csv_writer(write_table, texts, delimiter, quoting):
    path = write_table("")
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, quoting=quoting)
        writer.writerow(("image", "caption"))
        writer.writerows(("p/a.jpg", text) for text in texts)
    expected_texts = [" ".join(text.split()) for text in texts]
    assert [caption.text for caption in read_captions(path)] == expected_texts


@pytest.mark.parametrize(
    ("filename", "content", "message"),
    [
        ("x.csv", "image,caption\np/a.jpg,猫\n".encode("shift_jis"), "not UTF-8.*Save it as UTF-8"),
        ("x.csv", "image,caption\np/a.jpg,cat\n".encode("utf-16"), "not UTF-8"),
        ("x.csv", "", "no header row"),
        ("x.csv", "p/a.jpg,cat\n", 'Start it with the line "image,caption"'),
        ("x.csv", "image;text\np/a.jpg;cat\n", r"no header row that names 'caption'\."),
        ("x.csv", "image,caption\n", "has no rows"),
        ("x.csv", "image,caption,caption\n", "line 1: column caption occurs more than once"),
        ("x.csv", "image,caption,\np/a.jpg,one, two\n", "line 2: the row has more cells"),
        ("x.csv", 'image,caption\np/a.jpg,"one\np/b.jpg,two\n', "line 2: unbalanced quotes"),
        ("x.csv", 'image,caption\np/a.jpg,"one\np/b.jpg,"two"\n', "line 2: unbalanced quotes"),
        ("x.csv", "image,caption\np/a.jpg\n", "line 2: caption is empty"),
        ("x.csv", "image,caption\np,cat\n", "line 2: there is no file 'p'"),
        ("x.csv", "image,caption\n\x1b[2J.jpg,cat\n", r"no file '\\x1b\[2J.jpg'"),
        ("x.jsonl", '\n[{"image": "p/a.jpg"}]', "line 2: the line starts a JSON array"),
        ("x.jsonl", '{"image": "p/a.jpg",', "line 1: the line is not a JSON object"),
        ("x.jsonl", '{"image": "p/a.jpg"}', "line 1: column caption is missing"),
        ("x.jsonl", '{"image": "p/a.jpg", "caption": null}', "line 1: caption is empty"),
        ("x.jsonl", '{"image": "p/a.jpg", "caption": ["x"]}', "caption is an array or an object"),
        ("x.jsonl", '{"image": "p/a.jpg", "caption": "\\ud83d"}', "not valid Unicode"),
    ],
)
def test_malformed_table_error_names_the_cause(write_table, filename, content, message):
    with pytest.raises(NearshotError, match=message):
        read_captions(write_table(content, filename))


def test_missing_files_are_counted_and_listed_by_line(write_table):
    invalid_rows = "".join(f"{index}.jpg,cat\n" for index in range(8))
    with pytest.raises(NearshotError) as error:
        read_captions(write_table(f'Title\nimage,caption\np/a.jpg,"two\nlines"\n\n{invalid_rows}'))
    assert error.match("8 invalid row.*: line 6: there is no file '0.jpg'; line 7.*and 3 more")


@pytest.mark.parametrize(
    "read_labels",
    [read_captions, read_pairs, read_queries, read_class_directories, list_photo_paths],
)
def test_nonexistent_input_error_names_the_path(tmp_path, read_labels):
    with pytest.raises(NearshotError, match=r"Cannot read .*absent"):
        read_labels(tmp_path / "absent")


def test_relative_paths_resolve_against_the_table_directory(tmp_path, monkeypatch):
    create_empty_files(tmp_path, "cafe\u0301.jpg", "lists/a.jpg", "a.jpg")
    cells = ["a.jpg", "../a.jpg", str(tmp_path / "a.jpg"), "~/a.jpg", "../caf\u00e9.jpg"]
    lines = [json.dumps({"image": cell, "caption": 2024}) for cell in cells]
    (tmp_path / "lists/x.jsonl").write_text("\n".join(lines))
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))

    *ascii_captions, accented_caption = read_captions(Path("lists/x.jsonl"))

    expected_paths = [tmp_path / "lists/a.jpg"] + [tmp_path / "a.jpg"] * 3
    assert [caption.path for caption in ascii_captions] == expected_paths
    assert accented_caption.path.samefile(tmp_path / "cafe\u0301.jpg")
    assert accented_caption.text == "2024"


def test_utf8_paths_resolve_in_an_ascii_locale(write_table, tmp_path):
    create_empty_files(tmp_path, "猫.jpg")
    table_path = write_table("image,caption\n猫.jpg,cat\n")
    script = (
        "import pathlib, sys; from nearshot.datasets.labels import read_captions;"
        "print(read_captions(pathlib.Path(sys.argv[1]))[0].path.exists())"
    )
    command = [sys.executable, "-X", "utf8=0", "-c", script, table_path]
    assert subprocess.check_output(command, env=os.environ | {"LC_ALL": "C"}).strip() == b"True"


@pytest.mark.parametrize(
    ("true_cell", "false_cell"),
    [("1", "0"), ("TRUE", "False"), ("yes", "n"), ("1.000e+00", "0.0"), ("１", "０")],
)
def test_pairs_accept_common_boolean_spellings(write_table, tmp_path, true_cell, false_cell):
    path_a, path_b = tmp_path / "p/a.jpg", tmp_path / "p/b.jpg"
    content = f"A,B,Same\np/a.jpg,p/b.jpg,{true_cell}\np/b.jpg,p/a.jpg,{false_cell}\n"
    assert read_pairs(write_table(content)) == [
        LabeledPair(path_a, path_b, is_same=True),
        LabeledPair(path_b, path_a, is_same=False),
    ]


@pytest.mark.parametrize("value", [False, 0, "false"])
def test_json_false_is_not_an_empty_cell(write_table, value):
    path = write_table(json.dumps({"a": "p/a.jpg", "b": "p/b.jpg", "same": value}), "pairs.jsonl")
    assert read_pairs(path)[0].is_same is False


@pytest.mark.parametrize("cell", ["maybe", "0.7", "-1", "nan"])
def test_non_boolean_pair_label_is_rejected(write_table, cell):
    with pytest.raises(NearshotError, match=f"line 2: same is '{cell}'"):
        read_pairs(write_table(f"a,b,same\np/a.jpg,p/b.jpg,{cell}\n"))


def test_queries_are_the_stripped_nonblank_lines(write_table):
    path = write_table('\ufeffa dog, "wet"\r\n\r\n  猫 \r\n#1')
    assert read_queries(path) == ['a dog, "wet"', "猫", "#1"]
    with pytest.raises(NearshotError, match="contains no queries"):
        read_queries(write_table(" \n"))


@pytest.mark.parametrize(
    ("directory_name", "expected_text"),
    [
        ("Granny-Smith", "Granny Smith"),
        ("golden_retriever", "golden retriever"),
        ("red t-shirt", "red t-shirt"),
        ("red_t-shirt", "red t-shirt"),
        ("St. Paul's", "St. Paul's"),
        ("-", "-"),
    ],
)
def test_directory_name_is_split_into_words(directory_name, expected_text):
    assert parse_class_name(directory_name) == expected_text


def test_class_directories_skip_hidden_and_unclassified_files(tmp_path, caplog):
    photo_paths = ["big_dog/1.JPG", "big_dog/2020/2.heic", "cat/1.png"]
    hidden_paths = ["cat/._1.png", "cat/@eaDir/1.jpg", ".git/1.jpg", "__MACOSX/cat/1.png"]
    other_paths = ["cat/notes.txt", "unclassified.jpg", "unused/notes.txt"]
    create_empty_files(tmp_path, *photo_paths, *hidden_paths, *other_paths)

    with caplog.at_level(logging.INFO, "nearshot"):
        captions = read_class_directories(tmp_path)

    assert [caption.path for caption in captions] == [tmp_path / path for path in photo_paths]
    assert [caption.text for caption in captions] == ["big dog", "big dog", "cat"]
    unclassified_message, empty_message, nested_message = caplog.messages
    assert "1 photo(s) directly in" in unclassified_message
    assert empty_message.endswith("no photos: unused.")
    assert nested_message.endswith("subdirectories included: big_dog.")


def test_photo_paths_are_listed_recursively(tmp_path):
    create_empty_files(tmp_path, "1.jpg", "a/b/2.png", "a/.3.jpg", "text/notes.txt")
    assert list_photo_paths(tmp_path) == [tmp_path / "1.jpg", tmp_path / "a/b/2.png"]
    with pytest.raises(NearshotError, match="no photos in"):
        list_photo_paths(tmp_path / "text")


def test_directory_without_classes_is_rejected(tmp_path):
    create_empty_files(tmp_path, "1.jpg", "2.jpg")
    with pytest.raises(NearshotError, match="one subdirectory per class"):
        read_class_directories(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="needs symlinks, FIFOs and non-UTF-8 names")
def test_class_directories_handle_links_fifos_and_non_utf8_names(tmp_path):
    filename = os.fsdecode(b"\xff.jpg")
    create_empty_files(tmp_path, f"target/{filename}", "classes/.keep")
    (tmp_path / "classes/cat").symlink_to(tmp_path / "target")
    (tmp_path / "target/loop").symlink_to(tmp_path)
    (tmp_path / "target/dangling.jpg").symlink_to("nonexistent")
    os.mkfifo(tmp_path / "target/pipe.jpg")
    expected = [CaptionedPhoto(tmp_path / "classes/cat" / filename, "cat")]
    assert read_class_directories(tmp_path / "classes") == expected

    create_empty_files(tmp_path, os.fsdecode(b"classes/\x94L/1.jpg"))
    with pytest.raises(NearshotError, match=r"not valid Unicode\. Rename it"):
        read_class_directories(tmp_path / "classes")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems restrict file names")
@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.text(' ;,|\t\n"=+-@%#?a\u00e9\udcff\\', min_size=1, max_size=6))
def test_path_cells_round_trip_and_start_no_formula(tmp_path, filename):
    path = tmp_path / filename
    path.touch()
    cell = format_path_cell(str(path))
    with (tmp_path / "pairs.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("a", "b", "same"), (cell, cell, 1)])
    assert read_pairs(tmp_path / "pairs.csv") == [LabeledPair(path, path, is_same=True)]
    for fragment in re.split(r"[,;|\t\n]", cell):
        assert not fragment.lstrip(' "').startswith(("=", "+", "-", "@"))
