"""Benchmark output: results on stdout, as JSON or text tables, and status messages on stderr."""

import json
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import click

BenchmarkResults = dict[str, Any]
"""Maps a label to a value, or to nested results."""

ResultRow = dict[str, float]
"""Maps a column name to a value."""

ResultTable = dict[str, ResultRow]
"""Maps a row name to a row."""


def log_status(message: str) -> None:
    """Print `message` on stderr, so that stdout holds only results."""
    click.echo(message, err=True)


def print_results(results: BenchmarkResults, as_json: bool) -> None:
    """Print `results` as one JSON object, or as text."""
    if as_json:
        click.echo(json.dumps(results, default=float))  # `default` converts NumPy scalars.
    else:
        click.echo("\n".join(format_results(results)))


def format_results(results: Mapping[str, Any]) -> list[str]:
    """Format `results` as lines. A mapping of flat mappings becomes a table; others indent."""
    lines = []
    for label, value in results.items():
        if not isinstance(value, Mapping):
            lines.append(f"{label}: {_format_value(value)}")
        elif all(_is_flat_mapping(row) for row in value.values()):
            lines += ["", *_format_table(label, value), ""]
        else:
            lines.append(f"{label}:")
            lines += [f"  {line}".rstrip() for line in format_results(value)]
    return lines


def _is_flat_mapping(value: object) -> bool:
    if not isinstance(value, Mapping):
        return False
    return not any(isinstance(item, Mapping) for item in value.values())


def _format_table(title: str, rows: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Align `rows` under the union of their column names, with row names on the left."""
    column_names = list(dict.fromkeys(name for row in rows.values() for name in row))
    grid = [[title, *column_names]]
    for row_name, row in rows.items():
        grid.append([row_name, *(_format_value(row.get(name)) for name in column_names)])
    name_width, *cell_widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    lines = []
    for row_name, *cells in grid:
        padded_cells = [cell.rjust(width) for cell, width in zip(cells, cell_widths, strict=True)]
        lines.append("  ".join([row_name.ljust(name_width), *padded_cells]))
    return lines


def _format_value(value: object) -> str:
    """Format a float to 3 significant digits, or to an integer from 100 up, and None as "-"."""
    if value is None:
        return "-"
    if isinstance(value, Real) and not isinstance(value, Integral):
        number = float(value)
        return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"
    return str(value)
