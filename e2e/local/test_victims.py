"""A process that is asked for its caches at a bad moment harms neither itself nor the waiter."""

from functools import partial

import pytest
from kit.hoarding import cached, hoarder, slow_sweeper
from kit.paths import GPUSLICE
from kit.sizes import BUDGET, CONTEXT, GIB, MIB
from kit.waiting import FOREVER, wait_for, wait_until
from kit.worker import OutOfMemory

BLOCK = 768 * MIB


def test_a_victim_that_holds_the_gil_is_named_and_the_waiter_is_answered(machine):
    run = machine.run(reclaim="caches", step_timeout="200ms", max_wait=FOREVER)
    victim, waiter = hoarder(run, BLOCK), run.worker()
    victim.do("hold_the_gil()")
    with pytest.raises(OutOfMemory):
        waiter.allocate(BLOCK)
    wait_until(lambda: "holding the GIL" in run.status_text(), "status to name the cause")
    victim.ask()
    wait_for(lambda: cached(victim), 0)
    waiter.allocate(BLOCK)


def test_a_victim_that_holds_the_gil_is_passed_over_for_another_cache(machine):
    run = machine.run(reclaim="caches", memory=3500 * MIB)
    stuck, other = hoarder(run, BLOCK), hoarder(run, BLOCK)
    stuck.do("hold_the_gil()")
    run.worker().allocate(BLOCK)
    assert (machine.held_by(stuck), machine.held_by(other)) == (CONTEXT + BLOCK, CONTEXT)


def test_an_idle_victim_that_holds_the_gil_is_parked_instead(machine):
    """A long call into C that keeps the GIL makes no CUDA call, so its memory is idle."""
    run = machine.run(step_timeout="210ms")  # It ends between two rounds of the agent.
    victim = hoarder(run, BLOCK)
    address = victim.keep(MIB, 7)
    victim.do("hold_the_gil()")
    waiter = run.worker()
    waiter.allocate(GIB)
    waiter.finish()
    victim.ask()
    assert victim.read(address) == 7
    assert machine.peak() <= BUDGET


@pytest.fixture
def swept(run):
    """A victim in the middle of a sweep, and the waiter that caused it."""
    victim, waiter = slow_sweeper(run, BLOCK), run.worker()
    waiter.begin_allocating(BLOCK)
    assert victim.result() == "sweeping"
    return victim, waiter


def test_a_victim_that_exits_during_a_sweep_ends_cleanly(run, swept):
    victim, waiter = swept
    # The sweep goes on only once the interpreter has begun to shut down.
    victim.do("import atexit; atexit.register(proceed.set)")
    done = victim.finish()
    assert (done.returncode, done.stderr) == (0, "")
    waiter.end_call()
    assert run.await_exact() == CONTEXT + BLOCK


def test_a_victim_that_forks_during_a_sweep_gets_a_child_whose_allocator_is_not_locked(run):
    victim = hoarder(run, BLOCK)
    victim.do(
        """
import gpuslice
forking = threading.Event()

@gpuslice.on_pressure
def hold_the_allocator_until_a_fork_begins():
    with torch.cuda.allocator.lock:
        say("sweeping")
        forking.wait()
"""
    )
    reclaim = run.begin_reclaim("caches")
    assert victim.result() == "sweeping"
    victim.do("os.register_at_fork(before=forking.set)")
    assert victim.do("fork('torch.cuda.allocator.lock.acquire(timeout=1)')")[1]
    assert reclaim.wait() == 0
    assert run.await_exact() == CONTEXT


def cached_once_awake(victim):
    """A victim that was parked before its sweep keeps its cache until it is back."""
    victim.cuCtxSynchronize()
    return cached(victim)


def test_victims_that_exit_at_any_moment_of_constant_sweeps_end_cleanly(run):
    run.start("sh", "-c", 'while "$0" reclaim --force >/dev/null; do :; done', GPUSLICE)
    for turn in range(25):
        victim = hoarder(run, BLOCK)
        # A short life may fall between two sweeps, so some stay until they have met one.
        if turn % 2:
            wait_for(partial(cached_once_awake, victim), 0)
            victim.do(f"_ = torch.empty({BLOCK}); del _")
        victim.do("fork()")
        done = victim.finish()
        assert (done.returncode, done.stderr) == (0, "")
    wait_for(run.charged, 0)
    assert run.counters()["reclaims"]["caches"]["count"] > 0
