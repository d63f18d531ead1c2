"""Judging programs/fill.h, which allocates until it is refused."""

from .sizes import BUDGET, MIB
from .worker import OUT_OF_MEMORY

BLOCK = 64 * MIB


def assert_held_to_the_budget(machine, done):
    """The program got all that fits, and no more."""
    assert done.returncode == 0, done
    assert BUDGET - BLOCK < machine.peak() <= BUDGET, done
    assert f"refused with {OUT_OF_MEMORY}" in done.stdout, done
