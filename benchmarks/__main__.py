"""The entry point: `python -m benchmarks NAME` runs the click `command` of benchmarks/NAME.py."""

import importlib
import pkgutil

import click

import benchmarks


class BenchmarkGroup(click.Group):
    """A group with one command per top-level module, which it imports only on demand."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        """Return the names of the public modules. Subpackages hold shared code."""
        return [
            module.name
            for module in pkgutil.iter_modules(benchmarks.__path__)
            if not module.ispkg and not module.name.startswith("_")
        ]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        """Import the benchmark `cmd_name` and return its command, or None if there is none."""
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"benchmarks.{cmd_name}").command
        return command


if __name__ == "__main__":
    BenchmarkGroup(
        help="Measure nearshot, and compare it with baselines and other tools.",
        context_settings={"show_default": True},
    )()
