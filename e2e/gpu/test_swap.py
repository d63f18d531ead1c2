"""Swap changes no result and no answer of the driver's, and lets importers be parked."""

import random
import time

import pytest
from kit.compiler import cuda_program
from kit.sizes import GIB, mib
from kit.watch import MODULE_OVERSHOOT, Peak, describe_counters

ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"
WORKLOADS = {
    "training": ("training", {}),
    "training-expandable": ("training", {ALLOCATOR: "expandable_segments:True"}),
    "training-async": ("training", {ALLOCATOR: "backend:cudaMallocAsync"}),
    "graph": ("graph", {}),
    "compiled": ("compiled", {"TORCHINDUCTOR_COMPILE_THREADS": "1"}),
    "jax": ("jax", {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}),
    "cupy": ("cupy", {}),
    "linked": ("linked", {}),
}
SWAPS = 63


@pytest.mark.timeout(240)
@pytest.mark.parametrize("name", WORKLOADS)
def test_forced_swaps_change_no_result(machine, name, figure):
    seed = random.randrange(1 << 31)
    chance, (program, variables) = random.Random(seed), WORKLOADS[name]
    program = cuda_program("steps_linked") if program == "linked" else f"steps_{program}"
    with machine.baseline() as plain, machine.run(memory=4 * GIB) as run:
        undisturbed, process = (side.workload(program, **variables) for side in (plain, run))
        process.ready().send("dawdle", seed)
        # A forced reclaim skips a process with a call or work in flight, so not every one lands.
        tries = 0
        while tries < 4 * SWAPS and run.counters()["reclaims"]["swap"]["count"] < SWAPS:
            tries += 1
            time.sleep(chance.uniform(0, 0.05))
            run.reclaim("swap")
            process.drop_events()
            process.expect("step")
        process.send("stop")
        actual, counters = process.expect("result"), run.counters()
        undisturbed.ready().send("steps", actual["steps"])
        figure(f"seed {seed}, {actual['steps']} steps, {tries} tries; {describe_counters(counters)}")
        assert actual == undisturbed.expect("result")
        assert counters["reclaims"]["swap"]["count"] >= SWAPS and process.errors == undisturbed.errors
        process.quit()


@pytest.mark.parametrize("depth", [None, "swap", "park"])
def test_plain_memory_answers_as_it_does_without_gpuslice(machine, depth, figure):
    with machine.baseline() as plain, machine.run(memory=4 * GIB) as run:
        theirs, ours = (side.workload("pointer_queries").ready() for side in (plain, run))
        if depth:
            run.reclaim(depth)
            assert run.counters()["swap_out"]["bytes"] > 0
        expected, actual = (process.ask("ask")["answers"] for process in (theirs, ours))
        wrong = [
            f"{key}: {actual[key]}, not {value}" for key, value in expected.items() if actual[key] != value
        ]
        figure(f"{len(expected)} answers, {len(wrong)} differ")
        assert not wrong, "\n".join(wrong)


@pytest.mark.parks
@pytest.mark.timeout(240)
def test_twelve_workers_that_keep_a_shared_model_fit_in_4_gib(machine, figure):
    with machine.run(memory=4 * GIB) as run:
        with Peak(run) as peak:
            result = run.workload("shared_model").expect("result", 200)
        figure(f"NVML peak {mib(peak.size)}; {describe_counters(run.counters())}")
        assert (result["right"], result["exits"]) == (result["of"], [0] * 12)
        assert peak.size <= 4 * GIB + MODULE_OVERSHOOT
