"""Runs the `nearshot` command as `python -m nearshot`."""

from nearshot.cli import run_cli

run_cli()
