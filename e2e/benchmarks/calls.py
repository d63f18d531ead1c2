"""What the shim adds to one driver call."""

from collections.abc import Iterator

from driver import linked_program
from table import added_row
from turns import pin, take_turns, team

GATE_CALLS = {
    "query": "a query (`cuCtxGetCurrent`)",
    "record": "queued work (`cuEventRecord`)",
    "launch": "stack arguments (`cuLaunchKernel`)",
}
ROUTES = {"linked": "linked", "looked-up": "by `cuGetProcAddress`"}
SIZES = {"small": "4 KiB", "page": "2 MiB"}


def gate() -> Iterator[str]:
    program = linked_program("gate")
    with team(6, lambda run: run.workload(program)) as (_, sides):
        pin(sides)
        for call, what in GATE_CALLS.items():
            for route, how in ROUTES.items():
                yield added_row(f"Gate: {what}, {how}", take_turns(sides, f"{call}-{route}", 0.7), "ns", 3)


def allocate() -> Iterator[str]:
    program = linked_program("allocate")
    with team(6, lambda run: run.workload(program, 100_000, 1)) as (_, sides):
        pin(sides)
        for size, shown in SIZES.items():
            samples = take_turns(sides, size, 1.5)
            yield added_row(
                f"Allocate + free {shown}, 100,000 live allocations", samples, "ns", 300, decimals=0
            )


def threads() -> Iterator[str]:
    program = linked_program("allocate")
    with team(6, lambda run: run.workload(program, 1, 16)) as (_, sides):
        for size, shown in SIZES.items():
            samples = take_turns(sides, size, 2)
            yield added_row(f"Allocate + free {shown}, as each of 16 threads sees it", samples, "ns", 1000, 0)
