"""`gpuslice reclaim` gives back all that is idle, and reports what the card really lost."""

import re

import pytest
from kit.hoarding import hoarder
from kit.sizes import CONTEXT, MIB, STACKS
from kit.waiting import wait_for

CACHE = 600 * MIB
LIVE = 100 * MIB


@pytest.fixture
def worker(run):
    worker = hoarder(run, CACHE)
    worker.allocate(LIVE)
    return worker


def reported(output):
    """The bytes of card memory that it says were freed."""
    return sum(
        int(size) * MIB for size in re.findall(r"^(?:caches|shrink|swap|park) +(\d+) MiB", output, re.M)
    )


@pytest.mark.parametrize(
    ("depth", "left"), [("caches", CONTEXT + LIVE), ("shrink", CONTEXT + LIVE - STACKS), ("park", 0)]
)
def test_it_goes_as_deep_as_it_is_told_and_reports_what_left_the_card(run, worker, depth, left):
    assert reported(run.reclaim(depth)) == CONTEXT + LIVE + CACHE - left
    assert run.await_exact() == left
    assert reported(run.reclaim(depth)) == 0


def test_with_no_flags_it_parks_the_idle_and_names_the_busy(run, worker):
    busy = run.busy_worker(LIVE)
    # An agent that has yet to notice a call leaves an older one's time in `status`. An order makes it look.
    run.reclaim("caches")
    run.await_idle(worker, 0.2)
    assert f"pid {busy.pid} stays on the card" in run.gpuslice("reclaim").stdout
    assert (run.machine.held_by(worker), run.machine.held_by(busy)) == (0, CONTEXT + LIVE)


def test_it_needs_no_sidecar(run, worker):
    run.take_sidecar_down()
    run.reclaim()
    assert run.machine.used() == 0


@pytest.mark.parametrize(("setting", "flags"), [("off", []), ("caches", ["--depth", "park"])])
def test_it_refuses_to_go_past_the_setting(machine, setting, flags):
    run = machine.run(reclaim=setting)
    hoarder(run, CACHE)
    done = run.gpuslice("reclaim", "--force", *flags)
    assert done.returncode == 1 and setting in done.stderr
    assert machine.used() == CONTEXT + CACHE


def test_it_names_a_stopped_process_and_claims_nothing_of_it(machine):
    run = machine.run(step_timeout="100ms")
    worker = hoarder(run, CACHE)
    worker.stop()
    output = run.reclaim()
    assert f"pid {worker.pid} did not answer" in output and reported(output) == 0
    assert run.await_exact() == CONTEXT + CACHE
    worker.resume()
    wait_for(machine.used, CONTEXT)
