"""200 reclaims forced at random moments, 50 on each of four workloads, change no result and hang nothing."""

import random
import time

import pytest
from kit.sizes import GIB
from kit.watch import describe_counters

DEPTHS = ["caches"] * 10 + ["shrink"] * 15 + ["park"] * 25
# A forced reclaim skips a process with a call or work in flight, so not every one lands.
FEWEST_LANDED = 10


@pytest.mark.parks
@pytest.mark.timeout(180)
@pytest.mark.parametrize("name", ["training", "graph", "jax", "cupy"])
def test_forced_reclaims_change_no_result(machine, name, figure):
    seed = random.randrange(1 << 32)
    chance = random.Random(seed)
    with machine.baseline() as plain, machine.run(memory=4 * GIB) as run:
        # Preallocated, JAX would spend the whole check copying gigabytes of nothing to the host.
        undisturbed, process = (
            side.workload(f"steps_{name}", XLA_PYTHON_CLIENT_PREALLOCATE="false") for side in (plain, run)
        )
        process.ready().send("dawdle", seed)
        for depth in chance.sample(DEPTHS, len(DEPTHS)):
            time.sleep(chance.uniform(0, 0.1))
            run.reclaim(depth)
            process.drop_events()
            process.expect("step")
        process.send("stop")
        actual = process.expect("result")
        undisturbed.ready().send("steps", actual["steps"])
        expected = undisturbed.expect("result")
        counters = run.counters()
        figure(f"digest {actual['digest']}, undisturbed {expected['digest']}")
        figure(f"seed {seed}, {actual['steps']} steps; {describe_counters(counters)}")
        assert actual == expected
        assert counters["reclaims"]["shrink"]["count"] >= FEWEST_LANDED
        assert counters["reclaims"]["park"]["count"] >= FEWEST_LANDED
        assert counters["wakes"] >= FEWEST_LANDED
        process.quit()
