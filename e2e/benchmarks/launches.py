"""What the shim costs a PyTorch program whose speed is set by how fast it can launch kernels."""

import os
from collections.abc import Iterator

from driver import PROGRAMS, shared_library
from kit.machine import Host
from kit.paths import FUNCTIONS, WORKLOADS
from kit.run import Group, Run
from kit.workload import Workload
from table import Sides, paired_ratio_row, ratio_row, row
from turns import pin, shim_run, take_turns, team

MODELS = ["ResNet-50 at batch 1", "decoding one token"]
TARGET = 1.005
PROCESSES_A_SIDE = 5


def start(run: Group) -> Workload:
    program = PROGRAMS / "launch_bound.py"
    return run.workload(program, shared_library("bypass"), FUNCTIONS, PYTHONPATH=str(WORKLOADS))


def separate() -> Iterator[str]:
    with team(PROCESSES_A_SIDE, start) as (_, sides):
        pin(sides)
        for model, what in enumerate(MODELS):
            yield ratio_row(
                f"{what}, separate processes", take_turns(sides, f"turn {model}", 4), "ms", TARGET
            )


def paired() -> Iterator[str]:
    with Host(os.environ) as host:
        run = shim_run(host)
        processes = [start(run) for _ in range(PROCESSES_A_SIDE)]
        for process in processes:
            process.ready()
        pin(Sides([], [], processes))
        found = min(process.ask("find_pointers")["found"] for process in processes)
        for model, what in enumerate(MODELS):
            samples = alternate(processes, model)
            yield paired_ratio_row(
                f"{what}, through and around the shim in one process", samples, "ms", TARGET
            )
        yield bypass_row(run, processes[-1], found)


def alternate(processes: list[Workload], model: int) -> Sides[float]:
    answers = [process.ask("alternate", model, 3000) for process in processes]
    return Sides(
        *([time for answer in answers for time in answer[side]] for side in ("plain", "control", "shim"))
    )


def bypass_row(run: Run, process: Workload, found: int) -> str:
    """If calls really go around the shim, it takes a busy process for an idle one."""

    def idle_seconds() -> float:
        return float(run.entry(process)["idle_seconds"])

    process.ask("alternate", 0, 300)
    through = idle_seconds()
    process.ask("go_around", 1500)
    around = idle_seconds()
    valid = found > 0 and through < 1 <= around
    verdict = "valid" if valid else "INVALID: disregard the rows for one process"
    measure = f"Check: idle time that the shim sees in a busy process ({found:,} pointers swapped)"
    return row(measure, f"{around:.1f} s", f"{through:.1f} s", "", "", "", verdict)
