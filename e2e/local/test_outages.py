"""Whoever is killed or stopped at whatever point of a reclaim, the others go on working."""

import contextlib
import os
import signal
from functools import partial

import pytest
from kit.hoarding import slow_sweeper
from kit.sizes import BUDGET, CONTEXT, GIB, MIB
from kit.stalls import Gate
from kit.waiting import wait_for
from kit.worker import OutOfMemory


class Scene:
    """A reclaim that is under way until `proceed`. The victim holds 1 GiB, and the waiter needs it."""

    def __init__(self, machine, folder, point, **settings):
        self.run = machine.run(swap="false", **settings)
        self.point = point
        self.waiter = self.run.worker()
        if point == "sweep":
            self.victim = slow_sweeper(self.run, 900 * MIB)
        else:
            self.gate = Gate("cuCheckpointProcessCheckpoint", folder)
            self.victim = self.run.worker(env=self.gate.env)
        self.address = self.victim.keep(2 * MIB if point == "sweep" else 900 * MIB, 7)
        self.waiter.begin_allocating(900 * MIB)
        if point == "sweep":
            assert self.victim.result() == "sweeping"
        else:
            self.gate.await_entry()
            assert self.run.state(self.victim) == "parking"

    def proceed(self):
        if self.point == "sweep":
            self.victim.do("proceed.set()")
        else:
            self.gate.open()

    def assert_victim_works(self):
        self.proceed()
        assert self.victim.read(self.address) == 7

    def assert_all_comes_back(self):
        self.waiter.kill()
        self.victim.kill()
        self.run.worker().allocate(BUDGET - CONTEXT)
        assert self.run.await_exact() == self.run.machine.peak() == BUDGET


@pytest.fixture(params=["sweep", "park"])
def stage(request, machine, tmp_path):
    """Makes a scene at each point."""
    return partial(Scene, machine, tmp_path, request.param)


def test_with_the_victim_killed_the_waiter_gets_its_memory(stage):
    scene = stage()
    scene.victim.kill()
    scene.waiter.end_call()
    scene.assert_all_comes_back()


@pytest.mark.parametrize("fate", ["kill", "stop"])
def test_with_the_waiter_killed_or_stopped_the_victim_works(stage, fate):
    scene = stage()
    getattr(scene.waiter, fate)()
    scene.assert_victim_works()
    scene.assert_all_comes_back()


def test_with_the_sidecar_killed_the_waiter_gets_its_memory_and_the_victim_works(stage):
    scene = stage()
    os.kill(scene.run.sidecar(), signal.SIGKILL)
    scene.proceed()
    scene.waiter.end_call()
    scene.assert_victim_works()
    scene.assert_all_comes_back()


@pytest.mark.parametrize("who", ["victim", "sidecar"])
def test_with_the_victim_or_the_sidecar_stopped_the_waiter_is_answered(stage, who):
    scene = stage(max_wait="2s")
    pid = scene.victim.pid if who == "victim" else scene.run.sidecar()
    os.kill(pid, signal.SIGSTOP)
    if scene.point == "park":
        scene.proceed()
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
