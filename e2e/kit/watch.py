"""Measures a run from outside: NVML's peak, the ledger's distance from NVML, and what was reclaimed."""

from __future__ import annotations

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .child import Process
from .run import Group, Run
from .sizes import MIB, mib
from .waiting import wait_until

LEDGER_TOLERANCE = 8 * MIB
# Kernels that the driver loads at a launch may overshoot the budget until the ladder answers. This is
# room for two processes to do so at once, and less than the context of one process too many.
MODULE_OVERSHOOT = 256 * MIB


class Peak:
    """Samples NVML's total for a run's processes during a `with` block. `size` is set when it ends."""

    def __init__(self, run: Group, every: float = 0.02) -> None:
        self.size = 0
        self._run = run
        self._every = every
        self._stop = threading.Event()

    def __enter__(self) -> Peak:
        executor = ThreadPoolExecutor(1)
        self._sampler = executor.submit(self._sample)
        executor.shutdown(wait=False)
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._stop.set()
        self.size = self._sampler.result(timeout=10)

    def _sample(self) -> int:
        peak, stopped = 0, False
        while not stopped:
            stopped = self._stop.wait(self._every)
            peak = max(peak, sum(self._run.held().values()))
        return peak


def at_rest(run: Run) -> tuple[int, int]:
    """NVML's total and the ledger's worst error for one process, once they agree or after 4 s."""
    total = error = 0

    def agree() -> bool:
        nonlocal total, error
        charged = {
            process["pid"]: sum(card["total"] for card in process["cards"])
            for process in run.status()["processes"]
        }
        held = run.held()
        total = sum(held.values())
        error = max((abs(charged.get(pid, 0) - held.get(pid, 0)) for pid in {*charged, *held}), default=0)
        return error <= LEDGER_TOLERANCE

    with contextlib.suppress(TimeoutError):
        wait_until(agree, "the ledger to agree with NVML", patience=4)
    return total, error


def await_estimates(run: Run, *children: Process) -> int:
    """Where NVML gives no figure: waits until each is charged its estimate, and returns the run's charge."""
    wait_until(lambda: not any(run.entry(child)["measured"] for child in children), "the estimates")
    return run.charged()


def verdict(value: float, at_most: float) -> str:
    return "met" if value <= at_most else "MISSED"


def describe_counters(counters: Any) -> str:
    steps = [f"{name} {step['count']} ({mib(step['bytes'])})" for name, step in counters["reclaims"].items()]
    return ", ".join([*steps, f"wakes {counters['wakes']}", f"refusals {counters['refusals']}"])
