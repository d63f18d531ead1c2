"""Long-lived processes, with and without the shim, that take turns at the same work."""

from __future__ import annotations

import contextlib
import os
import random
import statistics
import time
from collections.abc import Iterator
from typing import Callable

from kit.machine import Host
from kit.run import Group, Run
from kit.sizes import GIB
from kit.workload import Workload
from table import Sides

# Far more than any benchmark takes, and within what a default simulated card has.
BUDGET = 15 * GIB


def shim_run(host: Host) -> Run:
    """No reclaim between turns: the question is what a call costs, not what a wake does."""
    return host.run(memory=BUDGET, idle_after="1h", reclaim="caches")


@contextlib.contextmanager
def team(size: int, start: Callable[[Group], Workload]) -> Iterator[tuple[Run, Sides[Workload]]]:
    """The shim's run, and that many processes a side: each has a speed of its own, so one is no sample."""
    with Host(os.environ) as host:
        plain, run = host.baseline(), shim_run(host)
        sides: Sides[Workload] = Sides([], [], [])
        for _ in range(size):
            sides.plain.append(start(plain))
            sides.shim.append(start(run))
            sides.control.append(start(plain))
        for process in everyone(sides):
            process.ready()
        for group, loaded in ((sides.plain + sides.control, False), (sides.shim, True)):
            if any(_has_shim(process) != loaded for process in group):
                raise RuntimeError(f"the shim is {'missing from its side' if loaded else 'in the baseline'}")
        yield run, sides


def everyone(sides: Sides[Workload]) -> list[Workload]:
    return sides.plain + sides.control + sides.shim


def pin(sides: Sides[Workload]) -> None:
    """Puts every main thread on the same core. Threads that exist already, the shim's too, stay free."""
    core = max(os.sched_getaffinity(0))
    for process in everyone(sides):
        os.sched_setaffinity(process.pid, {core})


def take_turns(sides: Sides[Workload], command: str, seconds: float, scale: float = 1) -> Sides[float]:
    """Each process's median `time` for the command, over rounds in random order, for about that long."""
    processes = everyone(sides)
    rounds: list[dict[Workload, float]] = []
    deadline = time.monotonic() + seconds
    while not rounds or time.monotonic() < deadline:
        order = random.sample(processes, len(processes))
        rounds.append({process: process.ask(*command.split())["time"] for process in order})

    # A slow spell of the machine hits a whole round, so measure each turn against its own round.
    levels = [statistics.median(times.values()) for times in rounds]
    typical = statistics.median(levels) * scale

    def medians(group: list[Workload]) -> list[float]:
        return [
            typical * statistics.median(times[process] / level for times, level in zip(rounds, levels))
            for process in group
        ]

    return Sides(medians(sides.plain), medians(sides.control), medians(sides.shim))


def _has_shim(process: Workload) -> bool:
    with open(f"/proc/{process.pid}/maps") as mappings:
        return "libgpuslice" in mappings.read()
