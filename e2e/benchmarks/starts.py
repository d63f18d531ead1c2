"""What the shim adds to the start of a process."""

from collections.abc import Iterator

from driver import is_simulated, linked_program, plain_program
from table import added_row, row
from turns import take_turns, team

NS_TO_MS = 1e-6


def small_program() -> Iterator[str]:
    program = plain_program("start")
    with team(5, lambda run: run.workload(program)) as (_, sides):
        samples = take_turns(sides, "spawn", 2, NS_TO_MS)
        yield added_row("Start and exit of a program that never uses CUDA", samples, "ms", 0.5, decimals=3)
        plain, shim = (side[0].ask("threads")["threads"] for side in (sides.plain, sides.shim))
        yield row(
            "Its threads", plain, shim, f"{shim - plain:+}", "", 0, "met" if shim == plain else "MISSED"
        )


def first_call() -> Iterator[str]:
    program = linked_program("first_call")
    # The real driver takes seconds over each crowd.
    with team(5 if is_simulated() else 2, lambda run: run.workload(program, 64)) as (_, sides):
        samples = take_turns(sides, "crowd", 3, NS_TO_MS)
        yield added_row("First CUDA call, median of 64 processes starting together", samples, "ms", 10, 2)
