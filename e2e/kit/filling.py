"""Judging e2e/local/programs/fill.h, which allocates until it is refused."""

from __future__ import annotations

from subprocess import CompletedProcess

from .machine import Simulated
from .sizes import BUDGET, MIB
from .worker import OUT_OF_MEMORY

BLOCK = 64 * MIB


def assert_held_to_the_budget(machine: Simulated, done: CompletedProcess[str]) -> None:
    """The program got all that fits, and no more."""
    assert done.returncode == 0, done
    assert BUDGET - BLOCK < machine.peak() <= BUDGET, done
    assert f"refused with {OUT_OF_MEMORY}" in done.stdout, done
