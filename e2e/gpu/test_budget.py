"""Unmodified PyTorch under a 4 GiB budget."""

from kit.sizes import GIB, MIB, mib
from kit.watch import Peak, describe_counters

BUDGET = 4 * GIB


def test_filling_the_budget_raises_out_of_memory_just_below_it(machine, figure):
    with machine.run(memory=BUDGET) as run:
        with Peak(run, every=0.005) as peak:
            filler = run.workload("fill_torch").ready()
            refused = filler.ask("fill", 2 * BUDGET)["refused"]
            held = sum(run.held().values())
        figure(f"NVML counts {mib(held)} at the refusal and {mib(peak.size)} at most, of {mib(BUDGET)}")
        assert refused
        assert held >= 3.8 * GIB
        assert peak.size <= BUDGET
        assert "gpuslice" in filler.errors, "a refusal says who holds what"


def test_the_card_looks_no_larger_than_the_budget_and_mostly_free(machine, figure):
    with machine.run(memory=BUDGET) as run:
        card = run.workload("notebook").ready().ask("card")
        figure(f"{mib(card['free'])} free of {mib(card['total'])}; total_memory is {mib(card['property'])}")
        assert 3 * GIB <= card["total"] <= BUDGET
        assert 3 * GIB <= card["property"] <= BUDGET
        assert 0.9 * card["total"] <= card["free"] <= card["total"]


def allocate_beside_an_idle_cache(run, figure):
    sleeper, taker = run.workload("notebook"), run.workload("notebook")
    sleeper.ready().ask("hoard", 2560 * MIB)
    taker.ready().ask("synchronize")
    assert run.held()[sleeper.pid] >= 2560 * MIB
    with Peak(run, every=0.005) as peak:
        answer = taker.ask("allocate", 2 * GIB)
    figure(f"answered in {answer['seconds'] * 1000:.0f} ms; NVML peak {mib(peak.size)}")
    figure(describe_counters(run.counters()))
    assert peak.size <= BUDGET
    return answer["granted"]


def test_an_allocation_succeeds_because_a_sleepers_cache_is_reclaimed(machine, figure):
    with machine.run(memory=BUDGET) as run:
        assert allocate_beside_an_idle_cache(run, figure)


def test_the_same_allocation_is_refused_with_reclaim_off(machine, figure):
    with machine.run(memory=BUDGET, reclaim="off") as run:
        assert not allocate_beside_an_idle_cache(run, figure)
