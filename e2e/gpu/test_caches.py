"""The first step of the ladder: an idle process's cache goes to a sibling that needs the room."""

import statistics
import time

import pytest
from kit.paths import CLIENT
from kit.sizes import GIB, MIB, mib
from kit.waiting import wait_until
from kit.watch import describe_counters, verdict

HOARDERS = {
    "torch": ("notebook", {}),
    "torch-expandable": ("notebook", {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
    "torch-async": ("notebook", {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}),
    "cupy": ("hoard_cupy", {}),
    "on-pressure": ("hoard_callback", {"PYTHONPATH": str(CLIENT)}),
}
# How long the hoarder has been idle when a timed allocation starts.
IDLE_SECONDS = 0.05


@pytest.mark.parametrize("name", HOARDERS)
def test_the_cache_is_emptied_for_a_sibling_and_live_data_stays(machine, name, figure):
    workload, environment = HOARDERS[name]
    with machine.run(memory=4 * GIB, reclaim="caches") as run:
        hoarder, taker = run.workload(workload, **environment), run.workload("notebook")
        checksum = hoarder.ready().ask("hold", 32 * MIB)["sum"]
        taker.ready().ask("synchronize")
        hoarder.ask("hoard", 2560 * MIB)
        before = run.held()[hoarder.pid]
        answer = taker.ask("allocate", 2 * GIB)
        after = run.held()[hoarder.pid]
        figure(f"the hoarder went from {mib(before)} to {mib(after)} in {answer['seconds'] * 1000:.0f} ms")
        assert answer["granted"]
        assert before - after >= 1.5 * GIB
        assert hoarder.ask("checksum")["sum"] == checksum
        # The taker has its room before the sweep has ended and been counted.
        wait_until(lambda: run.counters()["reclaims"]["caches"]["count"], "the sweep to be counted")
        hoarder.quit()


def milliseconds_to_take_the_cache(run, hoarder, taker):
    hoarder.ask("hoard", 8 * GIB)
    time.sleep(IDLE_SECONDS)
    taker.ask("synchronize")
    assert run.held()[hoarder.pid] >= 8 * GIB
    by_hand = hoarder.ask("empty_cache")["seconds"] if run.budget is None else 0
    answer = taker.ask("allocate", 8 * GIB)
    assert answer["granted"]
    assert run.held().get(hoarder.pid, 0) < 2 * GIB
    taker.ask("empty_cache")
    return (by_hand + answer["seconds"]) * 1000


@pytest.mark.timed
def test_latency_of_an_allocation_that_needs_8_gib_of_idle_cache(machine, figure):
    with machine.baseline() as plain, machine.run(memory=10 * GIB) as run:
        pairs = {side: (side.workload("notebook"), side.workload("notebook")) for side in (plain, run)}
        for process in (*pairs[plain], *pairs[run]):
            process.ready().ask("synchronize")
        ours, baseline = [], []
        deadline = time.monotonic() + 25
        while len(ours) < 100 and (len(ours) < 2 or time.monotonic() < deadline):
            if len(ours) % 5 == 0:
                baseline.append(milliseconds_to_take_the_cache(plain, *pairs[plain]))
            ours.append(milliseconds_to_take_the_cache(run, *pairs[run]))
        median, p99 = statistics.median(ours), statistics.quantiles(ours, n=100, method="inclusive")[-1]
        figure(f"median {median:.1f} ms, target 25: {verdict(median, 25)}")
        figure(
            f"p99 {p99:.1f} ms, target 100: {verdict(p99, 100)}; slowest of {len(ours)}: {max(ours):.1f} ms"
        )
        figure(f"by hand, with empty_cache() and no gpuslice: median {statistics.median(baseline):.1f} ms")
        figure(describe_counters(run.counters()))
