"""A run's descendants stay its own, whatever they do to their parentage and their environment."""

import sys
import time
from pathlib import Path

from kit.run import UNDER_BUDGET
from kit.sizes import BUDGET, CONTEXT, GIB
from kit.waiting import wait_for, wait_until

DAEMON = Path(__file__).with_name("programs") / "daemon.py"


def daemon(machine, kind):
    command = machine.start(*UNDER_BUDGET, sys.executable, DAEMON, kind)
    pid = int(command.line())
    assert command.wait() == 0
    return command, pid


def test_one_without_the_shim_is_warned_and_is_killed_only_once_it_passes_the_budget(machine):
    command, pid = daemon(machine, "bare")
    assert command.ask(str(GIB)) == "0"
    wait_until(lambda: "NOT held to the budget" in command.errors, "a warning")
    assert machine.held() == {pid: CONTEXT + GIB}
    # It may be killed before it can answer.
    command.send(BUDGET)
    wait_for(machine.used, 0)
    assert machine.peak() == CONTEXT + GIB + BUDGET
    assert f"process {pid} is killed" in command.errors


def test_one_that_has_rewritten_its_environment_keeps_its_run(machine):
    command, _ = daemon(machine, "retitled")
    time.sleep(1)  # A run that has lost sight of its processes ends within this time.
    assert [command.ask(str(size)) for size in (GIB, BUDGET)] == ["0", "2"]
