"""Drives a computation whose result depends only on how many steps it took."""

from __future__ import annotations

import itertools
import random
import select
import sys
import time
from typing import Any, Callable

from talk import conclude, digest, report

Pause = Callable[[], None]

LONGEST_PAUSE = 0.2


def serve_steps(step: Callable[[int, Pause], Any]) -> None:
    """`step` gets its number and a function to call wherever it may pause, and returns a numpy array.

    The command `steps N` takes N steps at full speed. `dawdle SEED` pauses at random, until the next line.
    """
    outputs = [step(0, lambda: None)]
    report("ready")
    command, number = sys.stdin.readline().split()
    if command == "steps":
        outputs += [step(index, lambda: None) for index in range(1, int(number))]
    else:
        chance = random.Random(int(number))
        for index in itertools.count(1):
            outputs.append(step(index, lambda: time.sleep(max(0, chance.uniform(-0.5, 1)) * LONGEST_PAUSE)))
            report("step")
            if select.select([sys.stdin], [], [], 0)[0]:
                sys.stdin.readline()
                break
    conclude(digest=digest(*outputs), steps=len(outputs))
