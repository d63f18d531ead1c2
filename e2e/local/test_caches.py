"""Step 1 of the ladder: idle caches go before anyone runs out."""

import pytest
from kit.hoarding import cached, hoarder, torch_worker
from kit.sizes import BUDGET, CONTEXT, GIB, MIB, PAGE, STACKS
from kit.stalls import Gate
from kit.takers import TAKERS, leave_idle_in_graphs, leave_idle_in_pool
from kit.waiting import FOREVER, wait_for, wait_until
from kit.worker import OUT, OUT_OF_MEMORY, OutOfMemory

# One such block fits beside two contexts, and two do not.
BLOCK = 768 * MIB


@pytest.fixture
def caches(machine):
    """A run in which only a cache can make room."""
    return machine.run(reclaim="caches", max_wait=FOREVER)


@pytest.mark.parametrize("kind", ["plain", "managed", "array", "created", "stream_ordered", "graph_node"])
def test_an_allocation_that_needs_a_siblings_cache_waits_for_it_and_succeeds(caches, kind):
    sibling, worker = hoarder(caches, BLOCK), caches.worker()
    TAKERS[kind](worker, BLOCK)
    assert (cached(sibling), caches.machine.held_by(sibling)) == (0, CONTEXT)
    assert caches.machine.peak() <= BUDGET
    assert worker.errors == sibling.errors == ""
    wait_for(lambda: caches.counters()["reclaims"]["caches"], {"count": 1, "bytes": BLOCK})
    assert (caches.counters()["waits_granted"], caches.counters()["refusals"]) == (1, 0)


def test_a_new_context_gets_room_from_a_siblings_cache(caches):
    hoarder(caches, 1400 * MIB)
    caches.worker()
    assert caches.machine.used() == 2 * CONTEXT


def test_the_cheapest_step_goes_first_and_live_memory_stays(run):
    sibling = hoarder(run, BLOCK)
    address = sibling.keep(100 * MIB, 7)
    worker = run.worker()
    run.await_idle(sibling, 0.3)
    worker.allocate(BLOCK)
    assert run.machine.held_by(sibling) == CONTEXT + 100 * MIB
    assert sibling.read(address) == 7


def test_the_cache_of_a_process_that_never_rests_is_taken_too(run):
    sibling = hoarder(run, BLOCK)
    sibling.do("repeat('cuCtxSynchronize')")
    run.worker().allocate(BLOCK)
    assert run.machine.held_by(sibling) == CONTEXT


def test_with_reclaim_off_the_allocation_fails_and_the_cache_stays(fenced):
    sibling = hoarder(fenced, BLOCK)
    with pytest.raises(OutOfMemory):
        fenced.worker().allocate(BLOCK)
    assert cached(sibling) == BLOCK


def test_with_reclaim_set_to_caches_nobody_is_shrunk_or_parked(caches):
    sibling = caches.worker()
    sibling.allocate(BLOCK)
    caches.await_idle(sibling, 0.3)
    with pytest.raises(OutOfMemory):
        caches.worker().allocate(BUDGET - 2 * CONTEXT - BLOCK + PAGE)
    assert caches.machine.held_by(sibling) == CONTEXT + BLOCK


@pytest.mark.parametrize("leave_idle", [leave_idle_in_pool, leave_idle_in_graphs])
@pytest.mark.parametrize("whose", ["a sibling's", "its own"])
def test_what_the_driver_keeps_idle_is_reclaimed_for_an_allocation(caches, leave_idle, whose):
    keeper, sibling = caches.worker(), caches.worker()
    leave_idle(keeper, BLOCK)
    assert caches.machine.held_by(keeper) >= CONTEXT + BLOCK
    (keeper if whose == "its own" else sibling).allocate(BLOCK)
    assert caches.await_exact() <= 2 * CONTEXT + BLOCK + PAGE
    assert caches.machine.peak() <= BUDGET


def test_idle_after_empties_an_idle_cache_with_no_pressure_and_spares_a_busy_one(machine, tmp_path):
    run = machine.run(idle_after="1s", memory=4 * GIB)
    gate = Gate("cuMemsetD32_v2", tmp_path)
    busy = run.python(env=gate.env)
    busy.do("import torch; torch.cuda.set_device(0)")
    gate.keep_busy(busy)
    busy.do(f"_ = torch.empty({BLOCK}); del _")
    idle = hoarder(run, BLOCK)
    wait_for(lambda: machine.held_by(idle), CONTEXT)
    assert run.entry(idle)["idle_seconds"] >= 1
    assert machine.held_by(busy) == CONTEXT + BLOCK
    wait_for(lambda: run.state(busy), "active")


def test_idle_after_takes_a_tensor_that_is_dropped_after_the_first_sweep(machine):
    run = machine.run(idle_after="100ms")
    worker = torch_worker(run)
    worker.do(f"tensor = torch.empty({BLOCK}); torch.empty({PAGE})")
    wait_for(machine.used, CONTEXT + BLOCK)
    worker.do("del tensor")
    wait_for(machine.used, CONTEXT)


def test_a_caller_that_retries_is_refused_once_and_uses_its_own_cache_before_anyone_is_parked(run):
    sibling, worker = run.worker(), hoarder(run, 900 * MIB)
    run.await_idle(sibling, 0.3)
    worker.do(f"tensor = torch.empty({BLOCK})")
    assert cached(worker) == BLOCK
    assert run.machine.held_by(sibling) >= CONTEXT - STACKS
    assert (worker.errors, run.counters()["refusals"]) == ("", 0)


def test_a_caller_that_retries_and_has_no_cache_gets_room_at_its_second_try(run):
    sibling, worker = run.worker(), torch_worker(run)
    sibling.allocate(BLOCK)
    worker.do(f"tensor = torch.empty({BLOCK})")
    run.await_state(sibling, "swapped")
    assert worker.errors == ""


def test_a_caller_that_does_not_retry_gets_its_own_pytorch_cache_before_anyone_is_parked(run):
    sibling, worker = run.worker(), hoarder(run, 700 * MIB)
    worker.allocate(BLOCK)
    assert (run.machine.held_by(sibling), cached(worker), worker.errors) == (CONTEXT, 0, "")


def test_an_on_pressure_callback_runs_first_so_that_what_it_drops_reaches_the_card(caches):
    sibling = torch_worker(caches)
    sibling.do(f"import gpuslice; table = [torch.empty({BLOCK})]; gpuslice.on_pressure(table.clear)")
    worker = caches.worker()
    assert sibling.do("len(table)") == 1
    worker.allocate(BLOCK)
    assert (sibling.do("len(table)"), caches.machine.held_by(sibling)) == (0, CONTEXT)


def test_a_callback_may_call_the_driver_itself(caches):
    sibling = caches.worker()
    address = sibling.allocate(BLOCK)
    sibling.do(f"import gpuslice; gpuslice.on_pressure(lambda: call('cuMemFree_v2', {address}))")
    caches.worker().allocate(BLOCK)
    assert caches.machine.held_by(sibling) == CONTEXT


@pytest.mark.parametrize("failure", ["1 / 0", "sys.exit(3)"])
def test_a_callback_that_raises_stops_neither_the_others_nor_the_program(caches, failure):
    sibling = torch_worker(caches)
    sibling.do(f"import gpuslice; table = [torch.empty({BLOCK})]; gpuslice.on_pressure(lambda: {failure})")
    sibling.do("_ = gpuslice.on_pressure(table.clear)")
    caches.worker().allocate(BLOCK)
    done = sibling.finish()
    assert done.returncode == 0
    assert "on_pressure callback" in done.stderr and "Traceback" in done.stderr


def test_a_sweep_imports_nothing(run):
    worker = hoarder(run, BLOCK)
    before = worker.do("sorted(sys.modules)")
    run.reclaim("caches")
    wait_until(lambda: cached(worker) == 0, "the sweep")
    assert worker.do("sorted(sys.modules)") == before


def capture_an_empty_graph(worker):
    stream = worker.cuStreamCreate(OUT, 1)
    worker.cuStreamBeginCapture_v2(stream, 0)
    worker.cuStreamEndCapture(stream, OUT)


def allocate_without_retrying(worker, size):
    """Asks from the allocator's library, as PyTorch does when it will not ask again."""
    return worker.do(f"torch.cuda.c10.allocate((c_uint64 * 1)(), c_uint64({size}))")


def test_an_allocator_that_has_captured_a_graph_may_not_retry_so_it_is_never_refused_early(run):
    sibling, worker = run.worker(), hoarder(run, 700 * MIB)
    capture_an_empty_graph(worker)
    assert (allocate_without_retrying(worker, BLOCK), run.machine.held_by(sibling)) == (0, 0)


def test_a_retry_that_takes_several_calls_and_parks_is_not_refused_again(machine):
    run = machine.run(memory=3 * GIB)
    siblings, worker = [run.worker(), run.worker()], torch_worker(run)
    worker.do(f"tensor = torch.empty({PAGE})")
    for sibling in siblings:
        sibling.allocate(700 * MIB)
    run.reclaim("shrink")
    run.await_idle(siblings[1], 0.3)
    # In one go, as a retry is: the shim takes a call that comes a second later for a new one.
    ask = f"torch.cuda.c10.allocate((c_uint64 * 1)(), c_uint64({1000 * MIB}))"
    assert worker.do(f"[{ask} for _ in range(3)]") == [OUT_OF_MEMORY, 0, 0]


@pytest.mark.parametrize("has_graph", [False, True])
def test_cupys_pool_is_emptied_unless_a_graph_may_use_its_blocks(run, has_graph):
    worker = run.worker()
    worker.do("from unittest.mock import Mock; sys.modules['cupy'] = cupy = Mock(__spec__=None)")
    if has_graph:
        capture_an_empty_graph(worker)
    run.reclaim("caches")
    assert worker.do("cupy.get_default_memory_pool().free_all_blocks.called") != has_graph
