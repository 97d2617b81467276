"""Polling for the effects of other threads and processes."""

import time

POLL_INTERVAL_SECONDS = 0.02


def wait_until(condition, timeout_seconds=120):
    """Poll `condition()` until it is truthy, and return its value. Fail the test on a timeout."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        value = condition()
        if value:
            return value
        assert time.monotonic() < deadline, f"Condition still false after {timeout_seconds} s."
        time.sleep(POLL_INTERVAL_SECONDS)
