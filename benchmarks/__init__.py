"""The source of every published measurement. Run one with `python -m benchmarks NAME`."""
