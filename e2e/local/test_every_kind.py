"""Every way to take card memory is held to the budget, and credited when it is given back."""

import pytest
from kit.sizes import BUDGET, CONTEXT, MIB, PAGE
from kit.takers import TAKERS, allocating_graph
from kit.waiting import wait_for
from kit.watch import await_estimates
from kit.worker import OUT, OutOfMemory

SIZE = 128 * MIB
every_kind = pytest.mark.parametrize("take", TAKERS.values(), ids=TAKERS)


def fill(worker, take):
    """Takes memory until it is refused. Returns the functions that give it back, last first."""
    taken = []
    with pytest.raises(OutOfMemory):
        for _ in range(2 * BUDGET // SIZE):
            taken.insert(0, take(worker, SIZE))
    return taken


@every_kind
def test_it_is_charged_as_the_card_counts_it_refused_at_the_budget_and_credited(fenced, take):
    worker = fenced.worker()
    taken = fill(worker, take)
    assert BUDGET - 2 * SIZE < fenced.await_exact() <= fenced.machine.peak() <= BUDGET
    for give_back in taken:
        give_back()
    # A context keeps a page for its executable graphs.
    assert fenced.await_exact() <= CONTEXT + PAGE
    assert len(fill(worker, take)) == len(taken)
    assert fenced.machine.peak() <= BUDGET


@every_kind
def test_with_no_figure_from_nvml_to_correct_it_the_charge_still_holds_and_is_credited(simulate, take):
    run = simulate(nvml_usage="off").run(reclaim="off")
    worker = run.worker()
    bare = await_estimates(run, worker)
    taken = fill(worker, take)
    assert BUDGET // 2 < run.machine.peak() <= run.charged() <= BUDGET
    for give_back in taken:
        give_back()
    wait_for(run.charged, bare)


@pytest.mark.parametrize("size", [MIB + 4096, PAGE + 1, 700_000])
@pytest.mark.parametrize("usage", ["on", "off"])
def test_page_rounding_does_not_carry_small_blocks_past_the_budget(simulate, usage, size):
    run = simulate(nvml_usage=usage).run(memory=800 * MIB, reclaim="off")
    worker = run.worker()
    room = 800 * MIB - (run.charged() if usage == "on" else await_estimates(run, worker))
    worker.do(f"while call('cuMemAlloc_v2', None, {size})[0] == 0: pass")
    assert room - 2 * PAGE <= run.machine.peak() - CONTEXT <= room


def test_tiny_blocks_are_charged_for_the_pages_that_they_share(fenced):
    worker = fenced.worker()
    worker.do("blocks = [call('cuMemAlloc_v2', None, 1000)[1] for _ in range(4096)]")
    assert fenced.await_exact() == CONTEXT + 2 * PAGE
    worker.do("for block in blocks: call('cuMemFree_v2', block)")
    assert fenced.await_exact() == CONTEXT


@pytest.mark.parametrize("suffix", ["", "_ptsz"])
def test_a_graph_that_does_not_fit_is_refused_at_either_kind_of_upload(fenced, suffix):
    worker, upload_at_once = fenced.worker(), 2
    graph, _ = allocating_graph(worker, BUDGET)
    with pytest.raises(OutOfMemory):
        worker.call(f"cuGraphUpload{suffix}", worker.cuGraphInstantiateWithFlags(OUT, graph, 0), 0)
    graph, _ = allocating_graph(worker, BUDGET)
    with pytest.raises(OutOfMemory):
        worker.call(f"cuGraphInstantiateWithParams{suffix}", OUT, graph, [upload_at_once, 0, 0, 0])
    assert fenced.machine.peak() <= CONTEXT + PAGE


@pytest.mark.parametrize("size", [2**63, 2**64 - 1])
@pytest.mark.parametrize("kind", ["plain", "managed", "stream_ordered"])
def test_a_size_that_overflows_when_rounded_is_refused(fenced, kind, size):
    with pytest.raises(OutOfMemory):
        TAKERS[kind](fenced.worker(), size)
    assert fenced.await_exact() == CONTEXT


def test_pinned_host_memory_is_not_charged(fenced):
    fenced.worker().cuMemAllocHost_v2(OUT, BUDGET)
    assert fenced.await_exact() == CONTEXT
