"""A limit that falls holds for every call, and what the driver will take later is charged at once."""

import pytest
from kit.sizes import BUDGET, CONTEXT, GIB, MIB
from kit.waiting import wait_for
from kit.worker import OUT, OutOfMemory

HEAP, PENDING_LAUNCHES = 2, 4
RELEASE_THRESHOLD = 4
DEFAULT_HEAP = 8 * MIB


def test_a_parked_process_stays_off_the_card_while_its_grant_is_too_small(run):
    sleeper = run.worker()
    address = sleeper.keep(GIB, 7)
    run.park(sleeper)
    run.set_budget(GIB)
    with pytest.raises(OutOfMemory):
        sleeper.read(address)
    assert run.machine.used() == 0
    run.set_budget(BUDGET)
    assert sleeper.read(address) == 7


@pytest.mark.parametrize(("swap", "state"), [("true", "swapped"), ("false", "parked")])
def test_a_process_that_a_lower_grant_took_off_the_card_does_not_wake_past_it(machine, swap, state):
    run = machine.run(swap=swap)
    sleeper = run.worker()
    address = sleeper.keep(GIB, 7)
    run.set_budget(GIB)
    run.await_state(sleeper, state)
    with pytest.raises(OutOfMemory):
        sleeper.read(address)


def test_a_process_with_no_descriptor_to_spare_follows_its_grant_down_and_up(fenced):
    worker = fenced.worker()
    worker.do("import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))")
    for budget in (GIB, 4 * GIB):
        fenced.set_budget(budget)
        assert worker.free_and_total()[0] in range(budget - CONTEXT - 2 * MIB, budget - CONTEXT + 1)
    worker.allocate(3 * GIB)


@pytest.mark.parametrize(("limit", "too_much"), [(HEAP, GIB), (PENDING_LAUNCHES, 128 << 10)])
def test_a_context_limit_that_would_not_fit_is_refused(fenced, limit, too_much):
    worker = fenced.worker()
    worker.allocate(GIB)
    before = worker.cuCtxGetLimit(OUT, limit)
    with pytest.raises(OutOfMemory):
        worker.cuCtxSetLimit(limit, too_much)
    assert worker.cuCtxGetLimit(OUT, limit) == before


def test_the_device_heap_is_charged_from_when_it_is_set_and_only_once(fenced):
    worker = fenced.worker()
    out = worker.allocate(2 * MIB)
    worker.cuCtxSetLimit(HEAP, 1200 * MIB)
    worker.cuCtxSetLimit(HEAP, GIB)
    assert fenced.charged() == fenced.machine.used() + GIB - DEFAULT_HEAP
    with pytest.raises(OutOfMemory):
        worker.allocate(GIB)
    worker.launch("sim_malloc", out)
    assert fenced.await_exact() == CONTEXT + GIB + 2 * MIB


def test_a_managed_pool_is_charged_the_most_that_it_held_until_it_is_destroyed(fenced):
    worker = fenced.worker()
    pool = worker.cuMemPoolCreate(OUT, [2, 1, *[0] * 9])
    worker.cuMemPoolSetAttribute(pool, RELEASE_THRESHOLD, [BUDGET])
    for _ in range(2):
        address = worker.cuMemAllocFromPoolAsync(OUT, 1000 * MIB, pool, 0)
        with pytest.raises(OutOfMemory):
            worker.cuMemAllocFromPoolAsync(OUT, 600 * MIB, pool, 0)
        worker.cuMemFreeAsync(address, 0)
        worker.cuCtxSynchronize()
        assert fenced.charged() == fenced.machine.used() == CONTEXT + GIB
    worker.cuMemPoolDestroy(pool)
    wait_for(fenced.charged, CONTEXT)
    assert fenced.machine.peak() <= BUDGET
