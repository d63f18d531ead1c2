"""A pool of 40 workers, two tasks at a time, finishes under a budget that holds about five of them."""

import importlib.util

import pytest
from kit.sizes import GIB, mib
from kit.watch import MODULE_OVERSHOOT, Peak, describe_counters, verdict
from kit.workload import START_PATIENCE

BUDGET = 4 * GIB
WORKERS = 40
ROUNDS = 30
TIMEOUT = 100


def run_pool(run, figure, workload, *arguments):
    with Peak(run, every=0.05) as peak:
        result = run.workload(workload, WORKERS, ROUNDS, *arguments).expect("result", TIMEOUT)
    side = "without gpuslice" if run.budget is None else f"under {mib(run.budget)}"
    figure(f"{side}: NVML peak {mib(peak.size)}, {result['workers_used']} workers ran")
    figure(f"{result['seconds']:.1f} s, of which {result['first_round']:.1f} s to start and do one round")
    if run.budget is not None:
        figure(describe_counters(run.counters()))
    assert result["right"] == 2 * ROUNDS
    assert result["workers_used"] >= WORKERS // 2, "too few workers ran to need the ladder"
    return result, peak.size


@pytest.mark.timed
@pytest.mark.timeout(START_PATIENCE + 2 * TIMEOUT)
def test_the_pool_finishes_unchanged_in_a_fraction_of_the_memory(machine, figure):
    with machine.baseline() as plain:
        # Read the libraries from disk now, or the side that goes first would pay for it.
        plain.workload("steps_graph").ready()
    with machine.baseline() as plain:
        baseline, baseline_peak = run_pool(plain, figure, "pool_spawn")
    with machine.run(memory=BUDGET) as run:
        result, peak = run_pool(run, figure, "pool_spawn")
        ratio = result["seconds"] / baseline["seconds"]
        figure(f"{ratio:.2f} x the time, target 1.5: {verdict(ratio, 1.5)}")
        assert baseline_peak > 2 * BUDGET
        assert peak <= BUDGET + MODULE_OVERSHOOT


@pytest.mark.crowded
def test_the_pool_finishes_when_workers_call_empty_cache(machine, figure):
    with machine.run(memory=BUDGET) as run:
        _, peak = run_pool(run, figure, "pool_spawn", "empty-cache")
        assert peak <= BUDGET + MODULE_OVERSHOOT


@pytest.mark.crowded
@pytest.mark.skipif(not importlib.util.find_spec("distributed"), reason="Dask's distributed is not installed")
def test_the_pool_finishes_on_dask_workers_that_poll_nvml(machine, figure):
    with machine.run(memory=BUDGET) as run:
        result, peak = run_pool(run, figure, "pool_dask")
        figure(f"every worker polled NVML at least {result['fewest_polls']} times")
        assert result["fewest_polls"] >= 5
        assert peak <= BUDGET + MODULE_OVERSHOOT
