"""However the budget is filled, NVML's total stops just short of it and the ledger agrees with NVML."""

import pytest
from kit.compiler import cuda_program
from kit.sizes import GIB, mib
from kit.watch import LEDGER_TOLERANCE, Peak, at_rest

BUDGET = 4 * GIB
# Where a filler gives up if nothing refuses it.
CEILING = 2 * BUDGET

FRAMEWORKS = {
    "torch": (["fill_torch"], {}),
    "torch-expandable": (["fill_torch"], {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
    "torch-async": (["fill_torch"], {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}),
    "torch-graphs": (["fill_torch", "graphs"], {}),
    "jax": (["fill_jax"], {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}),
    "cupy": (["fill_cupy"], {}),
}
BUILDS = {
    "static": ("fill_runtime", "--cudart=static"),
    "per-thread": ("fill_runtime", "--cudart=static", "--default-stream=per-thread"),
    "driver": ("fill_driver", "-lcuda"),
}
KINDS = {
    "static": ["plain", "pitched", "array", "async", "pool", "graph", "stack-limit", "stack-growth"],
    "per-thread": ["async", "pool", "graph"],
    "driver": ["plain", "mipmap", "mapped", "contexts"],
}


def check_fill(run, fillers, figure):
    with Peak(run, every=0.005) as peak:
        for filler in fillers:
            filler.ready()
        start, start_error = at_rest(run)
        for filler in fillers:
            filler.send("fill", CEILING)
        refused = [filler.expect("fill")["refused"] for filler in fillers]
        full, full_error = at_rest(run)
        for filler in fillers:
            filler.ask("release")
        end, end_error = at_rest(run)
    figure(
        f"NVML {mib(start)}, full {mib(full)}, released {mib(end)}, peak {mib(peak.size)}; "
        f"ledger off by {mib(start_error)}, {mib(full_error)}, {mib(end_error)}"
    )
    assert all(refused)
    assert max(peak.size, full) <= BUDGET
    assert full >= 0.95 * BUDGET
    assert max(start_error, full_error, end_error) <= LEDGER_TOLERANCE
    for filler in fillers:
        filler.quit()


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_framework_fills_the_budget_and_no_more(machine, name, figure):
    command, environment = FRAMEWORKS[name]
    with machine.run(memory=BUDGET) as run:
        check_fill(run, [run.workload(*command, **environment)], figure)


@pytest.mark.parametrize(("build", "kind"), [(build, kind) for build in KINDS for kind in KINDS[build]])
def test_an_nvcc_program_fills_the_budget_and_no_more(machine, build, kind, figure):
    program = cuda_program(*BUILDS[build])
    with machine.run(memory=BUDGET) as run:
        check_fill(run, [run.workload(program, kind)], figure)


def test_processes_that_race_for_the_last_block_stay_within_the_budget(machine, figure):
    program = cuda_program(*BUILDS["driver"])
    with machine.run(memory=BUDGET, reclaim="off") as run:
        check_fill(
            run, [run.workload(program, kind) for kind in ("plain", "plain", "mapped", "mapped")], figure
        )
