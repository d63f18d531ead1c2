"""How a workload talks to its check: commands come in as words, and events go out as JSON."""

from __future__ import annotations

import hashlib
import json
import sys
from typing import Any, Callable

MIB = 1 << 20

Reply = dict[str, Any]


def report(event: str, **fields: object) -> None:
    print(json.dumps({"event": event, **fields}), flush=True)


def serve(*handlers: Callable[..., Reply | None]) -> None:
    """Until `quit`, calls the handler that each command names, with its numbers, and reports the reply."""
    by_name = {handler.__name__: handler for handler in handlers}
    report("ready")
    for line in sys.stdin:
        name, *numbers = line.split()
        if name == "quit":
            return
        report(name, **(by_name[name](*map(int, numbers)) or {}))


def conclude(**fields: object) -> None:
    """Reports the result and stays until told to go, so that the check can see what the process holds."""
    report("result", **fields)
    sys.stdin.readline()


def digest(*arrays: Any) -> str:
    """A fingerprint of every bit of some numpy arrays."""
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]
