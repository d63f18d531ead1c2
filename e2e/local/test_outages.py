"""Whoever is killed or stopped at whatever point of a reclaim, the others go on working."""

import contextlib
import os
import signal

import pytest
from kit.hoarding import slow_sweeper
from kit.sizes import BUDGET, CONTEXT, GIB, MIB
from kit.waiting import wait_for
from kit.worker import OutOfMemory

# Long enough to be seen in `status` on a loaded machine.
STEP_MS = 500


class Scene:
    """A reclaim that is under way. The victim holds 1 GiB, and the waiter needs it."""

    def __init__(self, simulate, point, **settings):
        machine = simulate(**({"checkpoint_ms": STEP_MS} if point == "park" else {}))
        self.run = machine.run(swap="false", **settings)
        self.point = point
        self.waiter = self.run.worker()
        self.victim = slow_sweeper(self.run, 900 * MIB) if point == "sweep" else self.run.worker()
        self.address = self.victim.keep(2 * MIB if point == "sweep" else 900 * MIB, 7)
        self.waiter.begin_allocating(900 * MIB)
        if point == "sweep":
            assert self.victim.result() == "sweeping"
        else:
            self.run.await_state(self.victim, "parking")

    def assert_victim_works(self):
        if self.point == "sweep":
            self.victim.do("proceed.set()")
        assert self.victim.read(self.address) == 7

    def assert_all_comes_back(self):
        self.waiter.kill()
        self.victim.kill()
        self.run.worker().allocate(BUDGET - CONTEXT)
        assert self.run.await_exact() == self.run.machine.peak() == BUDGET


at_each_point = pytest.mark.parametrize("point", ["sweep", "park"])


@at_each_point
def test_with_the_victim_killed_the_waiter_gets_its_memory(simulate, point):
    scene = Scene(simulate, point)
    scene.victim.kill()
    scene.waiter.end_call()
    scene.assert_all_comes_back()


@at_each_point
@pytest.mark.parametrize("fate", ["kill", "stop"])
def test_with_the_waiter_killed_or_stopped_the_victim_works(simulate, point, fate):
    scene = Scene(simulate, point, max_wait="2s")
    getattr(scene.waiter, fate)()
    scene.assert_victim_works()
    scene.assert_all_comes_back()


@at_each_point
def test_with_the_sidecar_killed_the_waiter_gets_its_memory_and_the_victim_works(simulate, point):
    scene = Scene(simulate, point)
    os.kill(scene.run.sidecar(), signal.SIGKILL)
    if point == "sweep":
        scene.victim.do("proceed.set()")
    scene.waiter.end_call()
    scene.assert_victim_works()
    scene.assert_all_comes_back()


@at_each_point
@pytest.mark.parametrize("who", ["victim", "sidecar"])
def test_with_the_victim_or_the_sidecar_stopped_the_waiter_is_answered(simulate, point, who):
    scene = Scene(simulate, point, max_wait="2s")
    pid = scene.victim.pid if who == "victim" else scene.run.sidecar()
    os.kill(pid, signal.SIGSTOP)
    with contextlib.suppress(OutOfMemory):
        scene.waiter.end_call()
    os.kill(pid, signal.SIGCONT)
    scene.waiter.kill()
    scene.assert_victim_works()
    scene.assert_all_comes_back()


def test_a_process_that_is_killed_while_it_wakes_gives_back_the_room_that_it_reserved(simulate):
    run = simulate(restore_ms=60_000).run(swap="false")
    worker = run.worker()
    worker.allocate(GIB)
    run.park(worker)
    worker.begin_call("cuCtxSynchronize")
    run.await_state(worker, "waking")
    assert run.charged() == CONTEXT + GIB
    worker.kill()
    wait_for(run.charged, 0)


@pytest.mark.parametrize("fate", ["down", "stopped"])
def test_a_parked_process_wakes_without_the_sidecar_if_there_is_room(parking, fate):
    worker = parking.worker()
    address = worker.keep(GIB, 7)
    parking.park(worker)
    if fate == "down":
        parking.take_sidecar_down()
    else:
        os.kill(parking.sidecar(), signal.SIGSTOP)
    assert worker.read(address) == 7
    assert parking.await_exact() == CONTEXT + GIB
