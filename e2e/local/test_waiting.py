"""Nobody gets out-of-memory while idle memory is there, or on its way."""

import shutil
import time

import pytest
from kit.hoarding import cached, hoarder, torch_worker
from kit.paths import DRIVER
from kit.sizes import BUDGET, CONTEXT, GIB, MIB
from kit.stalls import slowed
from kit.waiting import FOREVER, wait_for, wait_until
from kit.worker import OUT, OUT_OF_MEMORY, OutOfMemory

MEMORY = 4 * GIB
# Only one process fits with this much.
LARGE = 2560 * MIB


def test_a_waiter_outlasts_max_wait_while_its_victim_is_being_parked(simulate):
    run = simulate(checkpoint_ms=5000).run(memory=MEMORY, max_wait="4s", swap="false")
    idle, waiter = run.worker(), run.worker()
    idle.allocate(LARGE)
    waiter.allocate(LARGE)
    assert run.counters()["wait_seconds"] > 4


def test_a_waiter_outlasts_max_wait_while_the_queue_ahead_of_it_moves(simulate):
    run = simulate(checkpoint_ms=1000).run(memory=MEMORY, max_wait="4s", swap="false")
    sleepers = {}
    for _ in range(5):
        sleeper = run.worker()
        sleepers[sleeper] = sleeper.keep(LARGE, 7)
        run.park(sleeper)
    for sleeper, address in sleepers.items():
        sleeper.begin_call("cuMemcpyDtoH_v2", OUT, address, 4)
    assert [sleeper.end_call() for sleeper in sleepers] == [7] * 5
    assert run.machine.peak() <= MEMORY


def test_waiters_whose_contexts_fill_the_budget_are_served_in_turn(machine):
    run = machine.run(memory=MEMORY, max_wait=FOREVER)
    workers = {worker: worker.keep(2 * MIB, 7) for worker in (run.worker() for _ in range(6))}
    with run.sidecar_stopped():
        for worker in workers:
            worker.begin_allocating(LARGE)
            run.await_state(worker, "waiting")
    for worker in workers:
        worker.end_call()
    assert [worker.read(address) for worker, address in workers.items()] == [7] * 6
    assert (machine.peak() <= MEMORY, run.counters()["refusals"]) == (True, 0)


def test_a_waiter_can_park_itself_while_its_agent_reads_nvml(simulate):
    run = simulate(checkpoint_ms=5, restore_ms=5).run(memory=3 * CONTEXT + 256 * MIB, swap="false")
    workers = [run.worker(env=slowed("nvmlDeviceGetComputeRunningProcesses_v3", 60)) for _ in range(3)]
    for worker in workers:
        worker.cuMemFreeAsync(worker.cuMemAllocAsync(OUT, MIB, 0), 0)
    for _ in range(5):
        for worker in workers:
            worker.begin(f"call('cuMemFree_v2', call('cuMemAlloc_v2', None, {512 * MIB})[1])[0]")
        assert [worker.result() for worker in workers] == [0] * 3
        for worker in workers:
            worker.cuCtxSynchronize()


def test_a_waiter_outlasts_a_stall_of_the_sidecar(machine):
    run = machine.run(memory=MEMORY, max_wait=FOREVER)
    idle, waiter = run.worker(), run.worker()
    idle.allocate(LARGE)
    with run.sidecar_stopped():
        wait_for(lambda: run.status()["sidecar"], "down")
        waiter.begin_allocating(LARGE)
        run.await_state(waiter, "waiting")
    waiter.end_call()


def test_time_that_a_waiter_is_stopped_is_not_waiting_time(machine):
    run = machine.run(memory=MEMORY, max_wait="6s")
    holder, waiter = run.busy_worker(LARGE), run.worker()
    waiter.begin_allocating(LARGE)
    run.await_state(waiter, "waiting")
    waiter.stop()
    time.sleep(6.1)
    waiter.resume()
    run.await_state(waiter, "waiting")
    holder.kill()
    waiter.end_call()


def test_a_capture_that_ended_with_its_stream_does_not_prevent_a_park(run):
    worker = run.worker()
    stream = worker.cuStreamCreate(OUT, 1)
    worker.cuStreamBeginCapture_v2(stream, 2)
    worker.cuStreamDestroy_v2(stream)
    run.park(worker)


def test_an_allocation_inside_a_private_pool_is_not_refused_early(run):
    sibling, worker = run.worker(), hoarder(run, 700 * MIB)
    worker.do("import contextlib; torch.cuda.use_mem_pool = contextlib.contextmanager(lambda: (yield))")
    ask_once = f"torch.cuda.c10.allocate((c_uint64 * 1)(), c_uint64({768 * MIB}))"
    worker.do(f"with torch.cuda.use_mem_pool(): code = {ask_once}")
    assert (worker.do("code"), run.machine.held_by(sibling)) == (0, 0)


def test_tensors_that_were_sent_away_and_dropped_are_collected(run):
    sender = torch_worker(run)
    sender.do(f"sent = [torch.empty({GIB})]; torch.cuda.ipc_collect = sent.clear")
    run.reclaim("caches")
    assert cached(sender) == 0


def test_an_idle_siblings_memory_is_shown_as_free_and_an_allocation_only_lowers_that(machine):
    run = machine.run(memory=MEMORY)
    idle, worker = run.worker(), run.worker()
    idle.allocate(LARGE)
    run.await_idle(idle, 1)
    # The idle one's agent may notice its last call late.
    wait_until(lambda: worker.free_and_total()[0] >= MEMORY - CONTEXT - 2 * MIB, "its memory to be free")
    before, _ = worker.free_and_total()
    worker.allocate(LARGE)
    assert worker.free_and_total()[0] == before - LARGE


def test_free_memory_does_not_grow_across_an_allocation_that_took_a_busy_siblings_cache(machine):
    run = machine.run(memory=MEMORY)
    hoarder(run, LARGE).do("repeat('cuCtxSynchronize')")
    worker = run.worker()
    before = MEMORY - 2 * CONTEXT - LARGE
    # A sibling that has been off the CPU for a second looks idle until it runs again.
    wait_for(lambda: worker.cuMemGetInfo_v2(OUT, [0]), before)
    worker.allocate(GIB)
    assert worker.cuMemGetInfo_v2(OUT, [0]) <= before


def test_memory_that_cannot_be_reclaimed_is_not_shown_as_free(machine):
    run = machine.run(memory=MEMORY, reclaim="caches")
    idle, worker = run.worker(), run.worker()
    idle.allocate(LARGE)
    run.await_idle(idle, 1)
    assert worker.free_and_total()[0] == MEMORY - 2 * CONTEXT - LARGE


@pytest.fixture
def arena(fenced, tmp_path):
    """A worker, and its way to ask for several sizes in a row as ONNX Runtime does."""
    library = shutil.copy(DRIVER / "libc10_cuda.so", tmp_path / "libonnxruntime_providers_cuda.so")
    worker = fenced.worker()
    worker.do(f"import ctypes; arena = ctypes.CDLL({str(library)!r})")
    return worker, lambda *sizes: worker.do(
        f"[arena.allocate((c_uint64 * 1)(), c_uint64(n)) for n in {sizes}]"
    )


def test_an_arena_that_backs_off_until_it_fits_has_suffered_no_refusal(fenced, arena):
    worker, ask = arena
    assert ask(BUDGET, 1800 * MIB, GIB) == [OUT_OF_MEMORY, OUT_OF_MEMORY, 0]
    assert (worker.finish().stderr, fenced.counters()["refusals"]) == ("", 0)


@pytest.mark.parametrize("exits", [False, True])
def test_an_arena_that_gives_up_has_suffered_one(fenced, arena, exits):
    worker, ask = arena
    ask(BUDGET, 1800 * MIB)
    if exits:
        worker.finish()
    wait_until(lambda: "out of memory: 1800 MiB" in worker.errors, "the message")
    assert fenced.counters()["refusals"] == 1


def test_a_waiter_is_refused_once_the_sidecar_has_been_away_for_max_wait(machine):
    run = machine.run(memory=MEMORY, max_wait="1s")
    run.worker().allocate(LARGE)
    waiter = run.worker()
    run.take_sidecar_down()
    with pytest.raises(OutOfMemory):
        waiter.allocate(LARGE)
