"""An application's own caches, as part of the reclaim ladder."""

from __future__ import annotations

import sys
import traceback
from typing import Callable, TypeVar

Callback = TypeVar("Callback", bound=Callable[[], object])

_callbacks: list[Callable[[], object]] = []


def on_pressure(callback: Callback) -> Callback:
    """Have `callback()` called when this process's caches are emptied. It also works as a decorator.

    The callback should drop what the program can rebuild. It runs on a thread of gpuslice's, before the
    frameworks' caches are emptied, so it needs the same locking as any other thread. If it raises, the
    traceback is printed and the other callbacks still run. Outside gpuslice it is never called.
    """
    if not callable(callback):
        raise TypeError(f"on_pressure takes a function of no arguments, not {type(callback).__name__}")
    if callback not in _callbacks:
        _callbacks.append(callback)
    return callback


def relieve() -> None:
    """Call every callback, in the order of registration."""
    for callback in tuple(_callbacks):
        try:
            callback()
        except BaseException:  # Even SystemExit: nothing above this frame could act on it.
            print(f"gpuslice: the on_pressure callback {callback!r} failed:", file=sys.stderr)
            traceback.print_exc()
