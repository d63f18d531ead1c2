"""Holding launches changes no result, and hangs nothing."""

import sys

import pytest
from kit.paths import CLIENT, KIT_PROGRAMS
from kit.sizes import GIB
from kit.waiting import wait_until
from kit.watch import describe_counters
from kit.worker import Worker

# Every other run on the card would wait for the `high` one here.
pytestmark = pytest.mark.alone

STEPS = 6
# Busy for 2 ms in every 5, so that its neighbour is held often and still gets on.
PULSES = """
import torch
def pulse():
    while True:
        torch.cuda._sleep(4_000_000), torch.cuda.synchronize(), time.sleep(0.003)
threading.Thread(target=pulse, daemon=True).start()
"""


def with_packages(run):
    return run.start_as(Worker, sys.executable, KIT_PROGRAMS / "worker.py", env={"PYTHONPATH": str(CLIENT)})


@pytest.fixture
def low(machine):
    """A `low` run beside a `high` one that has work."""
    with (
        machine.run(memory=2 * GIB, priority="high") as high,
        machine.run(memory=4 * GIB, priority="low", swap="true") as run,
    ):
        with_packages(high).do(PULSES)
        yield run


def await_in_force(run):
    wait_until(lambda: run.status()["compute"]["in_force"], "priorities to be in force")


@pytest.mark.parametrize("name", ["training", "graph", "jax", "cupy"])
def test_holds_change_no_result(machine, low, name, figure):
    with machine.baseline() as plain:
        undisturbed, process = (
            side.workload(f"steps_{name}", XLA_PYTHON_CLIENT_PREALLOCATE="false") for side in (plain, low)
        )
        process.ready()
        await_in_force(low)
        process.send("dawdle", 1)
        for depth in ["swap", "park"] * (STEPS // 2):
            process.expect("step")
            low.reclaim(depth)
        wait_until(lambda: low.status()["compute"]["held_seconds"], "a hold")
        process.send("stop")
        actual = process.expect("result")
        undisturbed.ready().send("steps", actual["steps"])
        counters = low.counters()
        figure(f"{actual}, {low.status()['compute']}; {describe_counters(counters)}")
        assert counters["wakes"] or counters["swap_in"]["bytes"]
        assert actual == undisturbed.expect("result")


def test_a_kernel_that_waits_for_a_later_launch_and_a_capture_both_finish(low):
    worker = with_packages(low)
    source = """extern "C" __global__ void k(volatile int *flag) {
        for (long long start = clock64(); !*flag && clock64() - start < 20000000000LL;); flag[0] += 2; }"""
    worker.do("import cupy, torch; flag = torch.zeros(1, dtype=torch.int32, device='cuda')")
    worker.do(f"kernel, side = cupy.RawKernel({source!r}, 'k'), cupy.cuda.Stream(non_blocking=True)")
    launch = "kernel((1,), (1,), (cupy.uint64(flag.data_ptr()),), stream=side)"
    # Loading a kernel waits for the card too, so all are loaded first.
    worker.do(f"flag.fill_(1).add_(1); {launch}; torch.cuda.synchronize(); flag.fill_(0).item()")
    await_in_force(low)
    worker.do(f"[{launch} for _ in range(20)]; flag.fill_(1); side.synchronize()")
    assert worker.do("flag.item()") == 41
    worker.do("graph = torch.cuda.CUDAGraph(); flag.add_(1)")
    worker.do("with torch.cuda.graph(graph): [(flag.add_(1), time.sleep(0.001)) for _ in range(100)]")
    assert worker.do("graph.replay() or flag.item()") == 142


@pytest.mark.parametrize("wait", ["torch.cuda.synchronize()", "flag.item()"])
def test_a_process_that_waits_for_a_long_kernel_is_known_to_have_work(low, wait, figure):
    worker = with_packages(low)
    worker.do("import torch; flag = torch.zeros(1, device='cuda'); torch.cuda._sleep(1); flag.item()")
    await_in_force(low)
    before = low.status()["compute"]["on_card_seconds"]
    worker.do(f"start = time.monotonic(); torch.cuda._sleep(2_000_000_000); {wait}; end = time.monotonic()")
    counted, took = low.status()["compute"]["on_card_seconds"] - before, worker.do("end - start")
    figure(f"{counted:.2f} s on the card, of {took:.2f} s")
    assert counted > took / 4


def test_the_engines_executor_obeys_its_runs_priority(low):
    caller = with_packages(low)
    caller.do("import gpuslice, torch; torch.set_grad_enabled(False)")
    caller.do("model, rows = gpuslice.share(torch.nn.Linear(64, 8)), torch.randn(4, 64); first = model(rows)")
    await_in_force(low)
    assert caller.do("all(torch.allclose(model(rows), first, atol=1e-4) for _ in range(500))")
    assert low.status()["compute"]["held_seconds"] > 0 and not caller.do("torch.cuda.is_initialized()")
