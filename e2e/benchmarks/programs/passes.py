"""Times passes of some models on command. Its arguments are the library of bypass.c and the shim's table."""

from __future__ import annotations

import ctypes
import gc
import random
import statistics
import sys
import time
from pathlib import Path
from typing import Callable

from talk import Reply, serve

PASSES_A_TURN = 4


def milliseconds(one_pass: Callable[[], object]) -> float:
    started = time.perf_counter()
    one_pass()
    return (time.perf_counter() - started) * 1000


def serve_passes(*models: Callable[[], object]) -> None:
    """Commands name a model by its position, and give durations in milliseconds."""
    bypass = ctypes.PyDLL(sys.argv[1])

    def turn(model: int) -> Reply:
        # The first pass brings this process back into the caches, and its context back onto the card.
        models[model]()
        return {"time": statistics.median(milliseconds(models[model]) for _ in range(PASSES_A_TURN))}

    def find_pointers() -> Reply:
        lines = Path(sys.argv[2]).read_bytes().splitlines()
        names = [line.split()[0] for line in lines if line.startswith(b"cu")]
        return {"found": bypass.find_pointers((ctypes.c_char_p * len(names))(*names), len(names))}

    def alternate(model: int, duration: int) -> Reply:
        """Single passes in threes: one through the shim and two around it, in random order."""
        times: dict[str, list[float]] = {"plain": [], "control": [], "shim": []}
        deadline = time.monotonic() + duration / 1000
        while time.monotonic() < deadline:
            for side in random.sample(list(times), len(times)):
                bypass.use_shim(side == "shim")
                # A switch makes the processor mispredict every swapped call, most often on the rarer side.
                models[model]()
                times[side].append(milliseconds(models[model]))
        bypass.use_shim(True)
        return times

    def go_around(duration: int) -> None:
        bypass.use_shim(False)
        deadline = time.monotonic() + duration / 1000
        while time.monotonic() < deadline:
            for model in models:
                model()
        bypass.use_shim(True)

    for model in models * PASSES_A_TURN:
        model()
    gc.disable()
    serve(turn, find_pointers, alternate, go_around)
