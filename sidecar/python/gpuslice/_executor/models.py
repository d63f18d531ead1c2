"""The executor's models, and step 3 of the reclaim ladder."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from gpuslice._executor import turns
from gpuslice._tensors import loaded_torch

if TYPE_CHECKING:
    from gpuslice._executor.served import Served

# A model is idle after this long without a call, in seconds.
_IDLE = 0.25

loaded: list[Served] = []
# The callers whose calls the models' own code is running.
begun: set[int] = set()


def move_idle_to_host(but: Served | None = None) -> bool:
    """Returns whether any model moved. The shim calls this by name, on a thread of its own."""
    if not turns.card.enter(turns.SHARED, wait=False):
        return False
    moved = False
    try:
        for model in list(loaded):
            if model is not but and model.lock.acquire(blocking=False):
                try:
                    if model.can_move() and time.monotonic() - model.last_used > _IDLE:
                        model.move_to_host([other for other in loaded if other is not model])
                        moved = True
                finally:
                    model.lock.release()
        if moved:
            empty_cache()
    finally:
        turns.card.leave()
    return moved


def empty_cache() -> None:
    torch = loaded_torch()
    if torch is not None and torch.cuda.is_initialized():
        turns.card.enter(turns.SHARED)
        try:
            torch.cuda.empty_cache()
        finally:
            turns.card.leave()
