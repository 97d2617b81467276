"""Streaming readers for CSV and JSON Lines that tolerate what spreadsheets and scripts write."""

import csv
import json
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from nearshot.errors import NearshotError

_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")
_CSV_DELIMITERS = ",;\t|"
_MAX_HEADER_LINE_NUMBER = 50


class TableRow(NamedTuple):
    """One data row of a CSV or JSON Lines file."""

    line_number: int
    """The 1-based line on which the row starts."""
    cells: list[str]
    """The requested columns, in the requested order, stripped of surrounding whitespace."""


class _CsvHeader(NamedTuple):
    line_number: int
    delimiter: str
    column_names: list[str]


def is_json_lines(path: Path) -> bool:
    """Return whether the suffix of `path` selects JSON Lines. Any other suffix selects CSV."""
    return path.suffix.lower() in _JSON_LINES_SUFFIXES


def iter_lines(path: Path) -> Iterator[str]:
    """Yield the lines of a UTF-8 file with their line endings, without any byte order mark.

    Raises:
        NearshotError: If the file is unreadable or is not UTF-8.
    """
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield from file
    except UnicodeDecodeError:
        raise NearshotError(
            f'{path} is not UTF-8 text. Save it as UTF-8 ("CSV UTF-8" in a spreadsheet).'
        ) from None
    except OSError as error:
        raise NearshotError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def iter_rows(path: Path, columns: Sequence[str]) -> Iterator[TableRow]:
    """Yield the nonempty rows of a CSV or JSON Lines file.

    Args:
        path: The file. Its suffix selects the format.
        columns: Lowercase names of the columns to read. They match case-insensitively, and other
            columns are ignored.

    Raises:
        NearshotError: If the file is unreadable or malformed, or a column is missing or repeated.
    """
    if is_json_lines(path):
        return _iter_json_rows(path, columns)
    return _iter_csv_rows(path, columns)


def _iter_csv_rows(path: Path, columns: Sequence[str]) -> Iterator[TableRow]:
    lines = iter_lines(path)
    header = _read_csv_header(path, lines, columns)
    header_location = f"{path}, line {header.line_number}"
    column_indices = _get_column_indices(header_location, header.column_names, columns)
    column_count = len(header.column_names)
    # Without `strict`, an unbalanced quote would silently absorb all later rows into one cell.
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line_number = header.line_number + 1
    try:
        for raw_cells in reader:
            cells = [cell.strip() for cell in raw_cells]
            cells += [""] * (column_count - len(cells))
            if any(cells[column_count:]):
                raise NearshotError(
                    f"{path}, line {line_number}: the row has more cells than the header's "
                    f"{column_count} columns. Put double quotes around a cell that contains "
                    f"{header.delimiter!r}."
                )
            # Concatenated files repeat their header.
            if any(cells) and _normalize_column_names(cells) != header.column_names:
                yield TableRow(line_number, [cells[index] for index in column_indices])
            line_number = header.line_number + reader.line_num + 1
    except csv.Error:
        raise NearshotError(
            f"{path}, line {line_number}: unbalanced quotes. Put double quotes around the whole "
            "cell, and double each quote inside it."
        ) from None


def _read_csv_header(path: Path, lines: Iterator[str], columns: Sequence[str]) -> _CsvHeader:
    """Consume `lines` up to the first one that some delimiter splits into all of `columns`."""
    fewest_missing_columns = list(columns)
    for line_number, line in enumerate(islice(lines, _MAX_HEADER_LINE_NUMBER), start=1):
        truncated_line = line[: csv.field_size_limit()]
        for delimiter in _CSV_DELIMITERS:
            cells = next(csv.reader([truncated_line], delimiter=delimiter, skipinitialspace=True))
            column_names = _normalize_column_names(cells)
            missing_columns = [column for column in columns if column not in column_names]
            if not missing_columns:
                return _CsvHeader(line_number, delimiter, column_names)
            if len(missing_columns) < len(fewest_missing_columns):
                fewest_missing_columns = missing_columns
    missing_names = " and ".join(map(repr, fewest_missing_columns))
    raise NearshotError(
        f"{path} has no header row that names {missing_names}. Start it with the line "
        f'"{",".join(columns)}". If it is JSON Lines, give it the suffix .jsonl.'
    )


def _iter_json_rows(path: Path, columns: Sequence[str]) -> Iterator[TableRow]:
    for line_number, line in enumerate(iter_lines(path), start=1):
        if not line.strip():
            continue
        location = f"{path}, line {line_number}"
        record = _parse_json_object(location, line)
        column_names = _normalize_column_names(list(record))
        column_indices = _get_column_indices(location, column_names, columns)
        values = list(record.values())
        cells = []
        for column, index in zip(columns, column_indices, strict=True):
            value = values[index]
            if isinstance(value, list | dict):
                raise NearshotError(
                    f"{location}: {column} is an array or an object. Write one line per value."
                )
            cells.append("" if value is None else str(value).strip())
        yield TableRow(line_number, cells)


def _parse_json_object(location: str, line: str) -> dict[str, object]:
    try:
        record = json.loads(line)
    except ValueError, RecursionError:
        record = None
    if isinstance(record, dict):
        return record
    problem = "starts a JSON array" if line.lstrip().startswith("[") else "is not a JSON object"
    raise NearshotError(
        f"{location}: the line {problem}. Use JSON Lines: one complete object per line, "
        "with no commas between objects and no enclosing brackets."
    )


def _normalize_column_names(cells: list[str]) -> list[str]:
    """Lowercase `cells`, and drop the trailing empty ones that spreadsheets write."""
    column_names = [cell.strip().lower() for cell in cells]
    while column_names and not column_names[-1]:
        column_names.pop()
    return column_names


def _get_column_indices(
    location: str, column_names: list[str], columns: Sequence[str]
) -> list[int]:
    """Return the index of each of `columns` in `column_names`, where it must occur exactly once."""
    for column in columns:
        occurrence_count = column_names.count(column)
        if occurrence_count != 1:
            problem = "occurs more than once" if occurrence_count else "is missing"
            raise NearshotError(
                f"{location}: column {column} {problem}. "
                f"Include each of {', '.join(columns)} exactly once."
            )
    return [column_names.index(column) for column in columns]
