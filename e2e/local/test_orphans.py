"""The driver keeps a dead process's memory while a child that it forked lives, and so does the ledger."""

import os
import signal

import pytest
from kit.sizes import BUDGET, CONTEXT, GIB, MIB
from kit.waiting import wait_for, wait_until
from kit.worker import OutOfMemory


def orphan_of_one_that_held(run, size):
    parent = run.worker()
    parent.allocate(size)
    child, _ = parent.do("fork('os.closerange(3, told) or os.closerange(told + 1, 1024)', linger=True)")
    parent.kill()
    wait_until(lambda: "children that it forked" in run.status_text(), "status to name the cause")
    return child


def test_the_charge_stays_until_the_child_ends(fenced):
    child = orphan_of_one_that_held(fenced, 800 * MIB)
    worker = fenced.worker()
    with pytest.raises(OutOfMemory):
        worker.allocate(GIB)
    assert fenced.charged() == fenced.machine.used() == 2 * CONTEXT + 800 * MIB
    os.kill(child, signal.SIGKILL)
    wait_for(fenced.machine.used, CONTEXT)
    assert fenced.await_exact() == CONTEXT
    worker.allocate(GIB)
    assert fenced.machine.peak() <= BUDGET


def test_idle_memory_is_reclaimed_and_the_orphan_is_not_counted_on(machine):
    run = machine.run(memory=3 * GIB)
    idle = run.worker()
    idle.allocate(500 * MIB)
    orphan_of_one_that_held(run, 500 * MIB)
    run.worker().allocate(GIB + 400 * MIB)
    run.await_state(idle, "parked")
    assert run.machine.peak() <= 3 * GIB


def test_a_child_that_has_called_exec_keeps_nothing(fenced):
    parent = fenced.worker()
    parent.do("import subprocess; child = subprocess.Popen(['cat'], preexec_fn=int)")
    parent.kill()
    wait_for(fenced.machine.used, 0)
    assert fenced.await_exact() == 0
