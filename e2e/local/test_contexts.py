"""Contexts of every kind, and the memory that the driver adds to them by itself."""

from functools import partial

import pytest
from kit.sizes import BIG_FRAME, BUDGET, CONTEXT, GIB, MIB, PAGE
from kit.waiting import wait_for
from kit.worker import OUT, OutOfMemory


def primary(worker, end):
    worker.use(0)
    return partial(worker.call, end, 0)


def created(worker, function, *arguments, end="cuCtxDestroy_v2"):
    return partial(worker.call, end, worker.call(function, OUT, *arguments))


def green(worker):
    whole = worker.cuDeviceGetDevResource(0, [0] * 18, 1)
    context = worker.cuGreenCtxCreate(OUT, worker.cuDevResourceGenerateDesc(OUT, whole, 1), 0, 1)
    worker.cuCtxSetCurrent(worker.cuCtxFromGreenCtx(OUT, context))
    return partial(worker.cuGreenCtxDestroy, context)


# Each makes a context current, and returns the function that ends it.
KINDS = {
    "primary, released": lambda worker: primary(worker, "cuDevicePrimaryCtxRelease_v2"),
    "primary, reset": lambda worker: primary(worker, "cuDevicePrimaryCtxReset_v2"),
    "v2": lambda worker: created(worker, "cuCtxCreate_v2", 0, 0),
    "v2, detached": lambda worker: created(worker, "cuCtxCreate_v2", 0, 0, end="cuCtxDetach"),
    "v3": lambda worker: created(worker, "cuCtxCreate_v3", 0, 0, 0, 0),
    "v4": lambda worker: created(worker, "cuCtxCreate_v4", 0, 0, 0),
    "green": green,
}


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_a_context_needs_room_is_charged_and_takes_its_blocks_charge_with_it(fenced, make):
    neighbour, worker = fenced.worker(), fenced.python()
    worker.cuInit(0)
    block = neighbour.allocate(BUDGET - 2 * CONTEXT + PAGE)
    with pytest.raises(OutOfMemory):
        make(worker)
    neighbour.free(block)
    end = make(worker)
    worker.allocate(100 * MIB)
    assert fenced.await_exact() >= 2 * CONTEXT + 100 * MIB
    end()
    assert fenced.await_exact() == CONTEXT
    assert fenced.machine.peak() <= BUDGET


def test_a_primary_context_is_charged_once_and_until_its_last_release(fenced):
    worker = fenced.worker()
    worker.use(0)
    assert fenced.await_exact() == CONTEXT
    worker.cuDevicePrimaryCtxRelease_v2(0)
    assert fenced.await_exact() == CONTEXT
    worker.cuDevicePrimaryCtxRelease_v2(0)
    assert fenced.await_exact() == 0


@pytest.mark.parametrize("size", [200 * MIB, 700 * MIB])
def test_a_context_of_another_size_is_charged_what_it_takes(simulate, size):
    run = simulate(context_size=f"{size // MIB}Mi").run(reclaim="off")
    with pytest.raises(OutOfMemory):
        for _ in range(BUDGET // size + 1):
            run.worker()
    assert run.await_exact() == run.machine.peak() == BUDGET // size * size


def test_a_modules_globals_are_charged_until_it_is_unloaded(fenced):
    worker = fenced.worker()
    module = worker.cuModuleLoadData(OUT, f".global .b8 table[{GIB}];")
    with pytest.raises(OutOfMemory):
        worker.allocate(GIB)
    assert fenced.await_exact() == CONTEXT + GIB
    worker.cuModuleUnload(module)
    assert fenced.await_exact() == CONTEXT


def test_what_streams_add_to_a_context_is_charged(fenced):
    fenced.worker().do("for _ in range(300): call('cuStreamCreate', None, 1)")
    assert fenced.await_exact() > CONTEXT + 100 * MIB


@pytest.mark.parametrize("usage", ["on", "off"])
def test_stack_growth_past_the_budget_is_charged_and_blocks_allocations_until_it_fits(simulate, usage):
    run = simulate(nvml_usage=usage).run(memory=3 * GIB, reclaim="off")
    worker, neighbour = run.worker(), run.worker()
    block = worker.allocate(1400 * MIB)
    worker.launch("sim_big_frame", block)
    overshoot = run.machine.used()
    assert overshoot == 2 * CONTEXT + 1400 * MIB + BIG_FRAME > 3 * GIB
    wait_for(lambda: run.charged() >= overshoot, True)
    for process in (worker, neighbour):
        with pytest.raises(OutOfMemory):
            process.allocate(PAGE)
    assert neighbour.free_and_total()[0] == neighbour.nvml_memory()["free"] == 0
    worker.free(block)
    neighbour.allocate(PAGE)
    assert run.machine.peak() == overshoot


def test_an_allocation_straight_after_stack_growth_knows_of_it(fenced):
    worker = fenced.worker()
    worker.launch("sim_big_frame", worker.allocate(PAGE))
    with pytest.raises(OutOfMemory):
        worker.allocate(GIB)


def test_stack_growth_is_charged_though_its_process_makes_no_further_call(fenced):
    watcher, worker = fenced.python(), fenced.worker()
    worker.launch("sim_big_frame", worker.allocate(PAGE))
    wait_for(lambda: watcher.nvml_memory()["used"], CONTEXT + PAGE + BIG_FRAME)


def test_stack_growth_past_the_budget_starts_the_ladder(run):
    run.worker()
    worker = run.worker()
    worker.launch("sim_big_frame", worker.allocate(600 * MIB))
    assert run.machine.peak() > BUDGET
    wait_for(lambda: run.machine.used() <= BUDGET, True)
