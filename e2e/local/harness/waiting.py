"""Waiting for a condition, with a deadline."""

import time

PATIENCE = 20
POLL = 0.01


def wait_until(condition, what, patience=PATIENCE):
    """Returns the first true value of `condition()`. `what` is text, or a function that gives some."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {patience} s for {what() if callable(what) else what}"
        time.sleep(POLL)
    return value


def wait_for(read, expected):
    wait_until(lambda: read() == expected, lambda: f"{expected!r}, and it is {read()!r}")


def best_time(trial, limit, tries=8):
    """The least time that `trial()` returns. Load only adds to it, so the first within `limit` will do."""
    times = [trial()]
    while min(times) > limit and len(times) < tries:
        times.append(trial())
    return min(times)
