"""Ordinary programs that a budget or a reclaim could break, with the real PyTorch and CuPy."""

import os
import signal
import sys
import time

import pytest
from kit.paths import KIT_PROGRAMS
from kit.sizes import GIB, MIB
from kit.waiting import wait_until
from kit.worker import OutOfMemory, Worker

BUDGET = 4 * GIB
START = """
import cupy, torch
def block(size): return torch.ones(size, dtype=torch.uint8, device="cuda")
flag = torch.ones(1, dtype=torch.int32, device="cuda")
torch.cuda.synchronize()
"""


@pytest.fixture
def run(machine):
    return machine.run(memory=BUDGET)


def with_torch(run, count=1):
    workers = [run.start_as(Worker, sys.executable, KIT_PROGRAMS / "worker.py") for _ in range(count)]
    for worker in workers:
        worker.begin(START)
    for worker in workers:
        worker.line(patience=90)
    return workers


def test_a_killed_trainers_memory_is_charged_until_its_forked_loader_ends(machine):
    run = machine.run(memory=BUDGET, reclaim="off")
    trainer = run.worker()
    trainer.allocate(2 * GIB)
    loader, _ = trainer.do("fork(linger=True)")
    trainer.kill()
    wait_until(lambda: "children that it forked" in run.status_text(), "status to name the cause")
    worker = run.worker()
    with pytest.raises(OutOfMemory):
        worker.allocate(2 * GIB)
    assert run.entry(worker)["measured"]
    os.kill(loader, signal.SIGKILL)
    wait_until(lambda: run.entry(trainer) is None, "the charge to come back")
    worker.allocate(2 * GIB)


def test_the_device_heap_is_charged_before_a_kernel_uses_it_and_only_once(run):
    (worker,) = with_torch(run)
    worker.cuCtxSetLimit(2, 2 * GIB)
    with pytest.raises(OutOfMemory):
        worker.allocate(2 * GIB)
    source = 'extern "C" __global__ void k(int *out) { *out = malloc(64) != 0; }'
    worker.do(f"cupy.RawKernel({source!r}, 'k')((1,), (1,), (cupy.uint64(flag.data_ptr()),)); flag.item()")
    wait_until(lambda: run.charged() == run.held()[worker.pid] > 2 * GIB, "the ledger to agree with NVML")


def test_pytorchs_cache_is_emptied_for_cupy_in_the_same_process(run):
    (worker,) = with_torch(run)
    worker.do(f"block({3 * GIB}); array = cupy.ones({2 * GIB}, 'u1')")
    assert run.counters()["refusals"] == 0


@pytest.mark.parks
def test_pytorch_uses_its_own_cache_before_anyone_is_parked_but_not_inside_a_private_pool(run):
    worker, sibling = with_torch(run, 2)
    sibling.do(f"held = block({GIB}); torch.cuda.synchronize()")
    worker.do(f"block({GIB}); block({GIB + 200 * MIB}); torch.cuda.synchronize()")
    assert [run.counters()["reclaims"][step]["count"] for step in ("swap", "park")] == [0, 0]
    worker.do("torch.cuda.empty_cache(); pool = torch.cuda.MemPool()")
    worker.do(f"with torch.cuda.use_mem_pool(pool): held = block({2500 * MIB})")
    assert run.swapped(sibling) > 0


def test_a_sweep_does_not_deadlock_a_kernel_that_waits_for_a_later_launch(run):
    (worker,) = with_torch(run)
    source = """extern "C" __global__ void k(volatile int *flag) {
        for (long long start = clock64(); !*flag && clock64() - start < 20000000000LL;); flag[0] += 2; }"""
    worker.do(f"kernel, side = cupy.RawKernel({source!r}, 'k'), cupy.cuda.Stream(non_blocking=True)")
    launch = "kernel((1,), (1,), (cupy.uint64(flag.data_ptr()),), stream=side)"
    release = "flag.copy_(torch.ones_like(flag)); side.synchronize()"
    # Loading a kernel waits for the card too, so all are loaded first.
    worker.do(f"{launch}; {release}; flag.zero_(); block({GIB}); torch.cuda.synchronize(); {launch}")
    reclaim = run.begin_reclaim("caches")
    time.sleep(0.5)
    worker.do(release)
    assert (worker.do("flag.item()"), reclaim.wait()) == (3, 0)


def test_a_graph_keeps_a_workspace_that_is_back_in_pytorchs_cache(run):
    (worker,) = with_torch(run)
    worker.do(f"workspace, graph = block({GIB}), torch.cuda.CUDAGraph()")
    worker.do("with torch.cuda.graph(graph): workspace.add_(1); flag.copy_(workspace[:1])")
    worker.do("del workspace; graph.replay(); torch.cuda.synchronize()")
    run.reclaim("caches")
    assert worker.do("graph.replay() or flag.item()") == 3


@pytest.mark.parks
def test_waiters_whose_contexts_fill_the_budget_are_served_in_turn(run):
    workers = with_torch(run, 5)
    for worker in workers:
        worker.begin(f"int(block({2800 * MIB})[-1])")
    assert [worker.result() for worker in workers] == [1] * 5
    assert run.counters()["refusals"] == 0
