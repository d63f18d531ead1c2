"""Waiting on a condition, with a deadline."""

import time
from typing import Callable


def eventually(condition: Callable[[], object], timeout: float, every: float = 0.001) -> bool:
    """Whether the condition came true in time."""
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(every)
    return True
