"""An exception, as the sidecar passes it on."""

from __future__ import annotations

from typing import Any

from gpuslice._errors import InvalidCall
from gpuslice._raised import LONGEST, explain, headline

_OUT_OF_MEMORY = (
    "out of memory",
    "out_of_memory",
    "alloc_failed",
    "allocation_failed",
    "can't allocate memory",
)


class Spoiled(BaseException):
    """A kernel has spoiled the context."""


class Refused(Exception):
    """A shortcut cannot be shown to be safe. The message says why, in words that follow the model's name."""


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(words in headline(error).lower() for words in _OUT_OF_MEMORY)


def describe(error: BaseException, doing: str) -> dict[str, Any]:
    if isinstance(error, InvalidCall):
        return {"code": "invalid", "message": str(error)[:LONGEST]}
    builtin = next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins")
    message = explain(error, f"The engine was {doing[:500]}.")
    return {"code": "model", "message": message, "detail": {"builtin": builtin}}
