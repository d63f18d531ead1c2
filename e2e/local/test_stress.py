"""32 processes allocate, free, fork and exec while they and the sidecar are killed and stopped at random.

STRESS_SEED and STRESS_SECONDS choose the run. The seed fixes every choice, but not the scheduler's timing.
"""

import os
import random
import signal
import time

import pytest
from kit import proc
from kit.run import servants
from kit.sizes import CONTEXT, GIB
from kit.waiting import wait_for

SEED = int(os.environ.get("STRESS_SEED", "1"))
SECONDS = float(os.environ.get("STRESS_SECONDS", "10"))
PROCESSES = 32
# About half of what they would take, on a card with room for all of that.
BUDGET = 12 * GIB
# The mean time between two blows.
PACE = 0.04


class Crowd:
    def __init__(self, run, program):
        self.run, self.program, self.chance = run, program, random.Random(SEED)
        self.members = [self.newcomer() for _ in range(PROCESSES)]

    def newcomer(self):
        return self.run.start(self.program, self.chance.getrandbits(30))

    def strike(self):
        number = self.chance.choices([signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT], [1, 1, 4])[0]
        if self.chance.random() < 0.1:
            for pid in servants(self.run.folder, "sidecar"):
                proc.signal(pid, number)
            return
        at = self.chance.randrange(PROCESSES)
        member = self.members[at]
        assert member.process.poll() is None, member.errors
        if number == signal.SIGKILL:
            assert_sound(member.errors)
            member.dispose()
            self.members[at] = self.newcomer()
        else:
            os.killpg(member.pid, number)


def assert_sound(errors):
    """Refusals are expected, and nothing else."""
    assert [line for line in errors.splitlines() if not line.startswith("gpuslice: out of memory")] == []


@pytest.mark.alone
@pytest.mark.timeout(SECONDS + 300)
@pytest.mark.parametrize("swap", ["false", "true"])
def test_under_random_kills_and_stops_the_budget_holds_nobody_hangs_and_the_ledger_ends_at_zero(
    simulate, build, swap
):
    run = simulate(cards="80Gi", checkpoint_ms=5, restore_ms=5).run(
        memory=BUDGET, max_wait="500ms", step_timeout="2s", swap=swap
    )
    crowd = Crowd(run, build("churn", "-lcuda"))
    # Few swapped processes live to come back, so the blows go on until one has.
    for seconds in [SECONDS] + [3] * 40:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            crowd.strike()
            time.sleep(crowd.chance.expovariate(1 / PACE))
        if swap == "false" or run.counters()["swap_in"]["bytes"]:
            break

    for pid in proc.having("GPUSLICE_DIR", str(run.folder)):
        proc.signal(pid, signal.SIGCONT)
    for member in crowd.members:
        member.input.close()
    for member in crowd.members:
        assert member.wait() == 0, member.errors
        assert_sound(member.errors)

    assert BUDGET - CONTEXT < run.machine.peak() <= BUDGET
    wait_for(lambda: run.status()["processes"], [])
    assert (run.charged(), run.machine.used()) == (0, 0)
    counters = run.counters()
    assert counters["waits_granted"] > 0 and counters["reclaims"]["park"]["count"] > 0, counters
    assert (counters["swap_in"]["bytes"] > 0) == (swap == "true")
    run.worker().allocate(BUDGET - CONTEXT)
