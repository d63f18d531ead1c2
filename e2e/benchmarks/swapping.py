"""How fast swap moves memory, beside one pinned copy and parking, and what it costs with no pressure."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Callable

from driver import PROGRAMS, linked_program, shared_library
from kit.machine import Host
from kit.paths import WORKLOADS
from kit.run import Run
from kit.sizes import GIB
from kit.watch import describe_counters
from kit.workload import Workload
from table import Sides, chosen_rows, ratio_row, row
from turns import everyone, take_turns

HEADER = (
    "| Measure | Baseline | Swap | Ratio | A/A control | At most | Verdict |\n|---|---|---|---|---|---|---|"
)
LARGE = 16 * GIB
PATIENCE = 120
PROCESSES_A_SIDE = 4
FEW_CPUS = 2

# The settings of a run that parks.
Parking = dict[str, Any]


def timed_row(measure: str, ours: float, baseline: float, target: float) -> str:
    ratios = f"{ours / baseline:.3f} ×", "", f"{target:.3g} ×"
    verdict = "met" if ours <= target * baseline else "MISSED"
    return row(measure, f"{baseline:.3f} s", f"{ours:.3f} s", *ratios, verdict)


def with_all_cpus_and_few() -> Iterator[int]:
    """Gives each count while the processes that are started have that many CPUs."""
    every = os.sched_getaffinity(0)
    try:
        for cpus in every, set(sorted(every)[:FEW_CPUS]):
            os.sched_setaffinity(0, cpus)
            yield len(cpus)
    finally:
        os.sched_setaffinity(0, every)


def bus(host: Host, _: Parking) -> Iterator[str]:
    with host.baseline() as plain:
        pinned = plain.workload("notebook").ready().ask("pinned_copy", LARGE, patience=PATIENCE)
    for cpus in with_all_cpus_and_few():
        with host.run(memory=20 * GIB, swap="true") as run:
            notebook = run.workload("notebook").ready()
            checksum = notebook.ask("hold", LARGE)["sum"]
            run.reclaim("swap")
            out = run.counters()["swap_out"]
            wake = notebook.ask("synchronize")["seconds"]
            assert out["bytes"] >= LARGE and notebook.ask("checksum")["sum"] == checksum
        where = f"with {cpus} CPUs, beside one pinned copy"
        yield timed_row(f"Wake 16 GiB {where}", wake, pinned["to_card"], 1 / 0.7)
        yield timed_row(f"First swap of 16 GiB {where}", out["seconds"], pinned["to_host"], 1 / 0.33)


def turn(host: Host, count: int, size: int, turns: int, **settings: Any) -> tuple[float, str]:
    """The median time until a process has its first result when they take turns, and what the run counted."""
    with host.run(max_wait="100s", **settings) as run:
        notebooks = [run.workload("notebook") for _ in range(count)]
        checksums = [notebook.ready().ask("hold", size, patience=PATIENCE)["sum"] for notebook in notebooks]
        seconds = []
        for notebook, checksum in itertools.islice(itertools.cycle(zip(notebooks, checksums)), turns):
            answer = notebook.ask("checksum", patience=PATIENCE)
            assert answer["sum"] == checksum is not None
            seconds.append(answer["seconds"])
        counted = describe_counters(run.counters()) if "build" not in settings else ""
    return float(statistics.median(seconds)), f"{' '.join(f'{each:.2f}' for each in seconds)} s; {counted}"


def switch(host: Host, parking: Parking) -> Iterator[str]:
    theirs, _ = turn(host, 2, LARGE, 1, memory=20 * GIB, **parking)
    for cpus in with_all_cpus_and_few():
        ours, details = turn(host, 2, LARGE, 3, memory=20 * GIB, swap="true")
        yield timed_row(f"Two of 16 GiB under 20 GiB with {cpus} CPUs, beside parking", ours, theirs, 1 / 10)
        yield row(f"Their turns: {details}")


def eight(host: Host, parking: Parking) -> Iterator[str]:
    ours, details = turn(host, 8, 2 * GIB, 8, memory=6 * GIB, swap="true")
    theirs, _ = turn(host, 8, 2 * GIB, 5, memory=6 * GIB, **parking)
    yield timed_row("Eight processes of 2 GiB under 6 GiB, beside parking", ours, theirs, 1 / 3)
    yield row(f"Their turns: {details}")


@contextlib.contextmanager
def off_and_on(host: Host, start: Callable[[Run], Workload]) -> Iterator[Sides[Workload]]:
    """Processes under a budget that they never fill. The baseline and the control have swap off."""
    with contextlib.ExitStack() as stack:
        runs = [
            stack.enter_context(host.run(memory=24 * GIB, swap=swap)) for swap in ("false", "false", "true")
        ]
        sides = Sides(*([start(run) for _ in range(PROCESSES_A_SIDE)] for run in runs))
        for process in everyone(sides):
            process.ready()
        yield sides


def work(host: Host, _: Parking) -> Iterator[str]:
    command = PROGRAMS / "card_bound.py", shared_library("bypass")
    with off_and_on(host, lambda run: run.workload(*command, PYTHONPATH=str(WORKLOADS))) as sides:
        for model, what in enumerate(["Training", "Inference"]):
            samples = take_turns(sides, f"turn {model}", 4)
            yield ratio_row(f"{what}, ResNet-50 at batch 32, beside swap off", samples, "ms", 1.005)


def allocate(host: Host, _: Parking) -> Iterator[str]:
    program = linked_program("allocate")
    with off_and_on(host, lambda run: run.workload(program, 1, 1)) as sides:
        for size, shown in {"small": "4 KiB", "page": "2 MiB", "large": "64 MiB"}.items():
            samples = take_turns(sides, size, 1, scale=1e-3)
            yield ratio_row(f"Allocate + free {shown}, beside swap off", samples, "µs", 1.1)


def main() -> None:
    rows = {measure.__name__: measure for measure in (bus, switch, eight, work, allocate)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--beside", type=Path, metavar="GPUSLICE", help="the program of a build that only parks"
    )
    chosen, beside = chosen_rows(parser, rows), parser.parse_args().beside
    parking: Parking = {"build": beside} if beside else {"swap": "false"}
    print(f"{len(os.sched_getaffinity(0))} CPUs. Parking is that of {beside or 'this build'}.\n\n{HEADER}")
    with Host(os.environ) as host:
        for name in chosen:
            for line in rows[name](host, parking):
                print(line)


if __name__ == "__main__":
    main()
