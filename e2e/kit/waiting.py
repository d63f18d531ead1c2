"""Waiting for a condition, with a deadline."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import TypeVar

from .commands import Refused

T = TypeVar("T")

# Only a test that fails waits this long, so it is far more than a busy machine needs.
PATIENCE = float(os.environ.get("E2E_PATIENCE", "30"))
# A value for `max_wait` and its like that outlasts any patience. An answer then shows that nothing waited.
FOREVER = "10m"
_LONGEST_PAUSE = 0.3


def wait_until(
    condition: Callable[[], T | None],
    what: str | Callable[[], object],
    patience: float = PATIENCE,
    despite: type[Exception] | tuple[type[Exception], ...] = Refused,
) -> T:
    """Returns the first true value of `condition()`, or raises TimeoutError.

    `what` is text, or a function that gives some. An exception of the kind `despite` counts as not yet.
    """
    began = time.monotonic()
    while True:
        asked, failure = time.monotonic(), None
        try:
            if value := condition():
                return value
        except despite as error:
            failure = error
        if asked - began >= patience:
            text = what if isinstance(what, str) else what()
            raise TimeoutError(f"waited {patience:g} s for {text}") from failure
        # A short wait ends promptly, and a long one or a costly question leaves the cores to others.
        time.sleep(min(0.001 + (asked - began) / 10 + (time.monotonic() - asked), _LONGEST_PAUSE))


def wait_for(read: Callable[[], object], expected: object, patience: float = PATIENCE) -> None:
    wait_until(lambda: read() == expected, lambda: f"{expected!r}, and it is {read()!r}", patience)


def eventually(assertions: Callable[[], object], patience: float = PATIENCE) -> None:
    """Waits for them to pass. If they never do, their last failure is shown as the cause."""

    def passes() -> bool:
        assertions()
        return True

    wait_until(passes, "assertions to pass", patience, despite=(AssertionError, Refused))
