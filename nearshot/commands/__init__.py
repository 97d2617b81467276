"""The subcommands of `nearshot`. Each parses its arguments, calls `Library` and prints the result.

At import time these modules load only click, which keeps `--help` and shell completion fast.
"""
