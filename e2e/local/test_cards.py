"""Several cards: accounts are kept by UUID, whatever number a process gives a card."""

import pytest
from kit.sizes import BUDGET, CONTEXT, GIB, MIB, STACKS
from kit.takers import ON_CARD
from kit.waiting import FOREVER
from kit.worker import OUT, OutOfMemory


@pytest.fixture
def machine(simulate):
    return simulate(cards="16Gi,16Gi")


def test_each_card_has_a_budget_of_its_own(machine):
    run = machine.run(cards=2, reclaim="off")
    worker = run.python()
    for card, size in enumerate([1200 * MIB, 1400 * MIB]):
        worker.use(card)
        worker.allocate(size)
        with pytest.raises(OutOfMemory):
            worker.allocate(400 * MIB)
        assert run.await_exact(card) == CONTEXT + size


@pytest.mark.parametrize("by", ["index", "uuid"])
def test_a_reordered_cuda_visible_devices_charges_the_card_that_is_used(machine, by):
    run = machine.run(cards=2, reclaim="off")
    order = ",".join(str(machine.card(card)[by]) for card in (1, 0))
    run.worker(1).allocate(700 * MIB)
    reordered = run.worker(0, env={"CUDA_VISIBLE_DEVICES": order})
    with pytest.raises(OutOfMemory):
        reordered.allocate(GIB)
    reordered.allocate(200 * MIB)
    assert [run.await_exact(card) for card in (0, 1)] == [0, 2 * CONTEXT + 900 * MIB]


@pytest.mark.parametrize("choice", [{"card": 1}, {"env": {"CUDA_VISIBLE_DEVICES": "1,0"}}], ids=str)
def test_a_run_sees_only_its_card(machine, choice):
    run = machine.run(**choice)
    worker = run.worker()
    assert worker.cuDeviceGetCount(OUT) == 1
    assert (machine.peak(0), machine.used(1), run.charged()) == (0, CONTEXT, CONTEXT)
    assert worker.nvml_memory(1)["total"] == BUDGET


def test_making_every_card_visible_gives_no_memory_on_one_that_was_not_granted(machine):
    worker = machine.run(card=1).python(env={"CUDA_VISIBLE_DEVICES": "0,1", "NVIDIA_VISIBLE_DEVICES": "all"})
    with pytest.raises(OutOfMemory):
        worker.use(0)
    (line,) = worker.errors.splitlines()
    assert machine.card(0)["uuid"] in line
    worker.use(1)
    with pytest.raises(OutOfMemory):
        worker.cuMemCreate(OUT, GIB, ON_CARD, 0)
    assert machine.peak(0) == 0


def test_a_run_with_no_cards_gets_no_memory(machine):
    worker = machine.run(memory=None, cards=0).python(env={"CUDA_VISIBLE_DEVICES": "0"})
    with pytest.raises(OutOfMemory):
        worker.use(0)
    assert machine.peak() == 0


def test_memory_for_another_device_is_charged_there_and_not_to_the_current_one(machine):
    run = machine.run(cards=2, reclaim="off")
    run.worker(1).cuMemCreate(OUT, GIB, ON_CARD, 0)
    assert [run.await_exact(card) for card in (0, 1)] == [GIB, CONTEXT]


def test_a_stray_context_is_named_in_status_and_shrunk_when_its_card_runs_short(machine):
    run = machine.run(cards=2)
    worker = run.worker(0)
    worker.use(1)
    address = worker.keep(GIB, 7)
    assert [card["stray"] for card in run.entry(worker)["cards"]] == [True, False]
    assert f"pid {worker.pid} has a stray context of {CONTEXT // MIB} MiB on card 0" in run.status_text()
    run.worker(0).allocate(BUDGET - 2 * CONTEXT + 100 * MIB)
    assert machine.held_by(worker, 0) == CONTEXT - STACKS
    assert worker.read(address) == 7
    assert machine.peak(0) <= BUDGET


def test_reclaim_of_a_process_on_card_1_never_creates_a_context_on_card_0(machine):
    run = machine.run(cards=2)
    worker = run.python()
    worker.do(f"import torch; torch.cuda.set_device(1); torch.empty({GIB})")
    worker.do("import gpuslice; gpuslice.on_pressure(lambda: call('cuDevicePrimaryCtxRetain', None, 0))")
    for depth, left in (("caches", CONTEXT), ("shrink", CONTEXT - STACKS), ("park", 0)):
        run.reclaim(depth)
        assert machine.used(1) == left
    worker.do(f"tensor = torch.empty({GIB})")
    assert (machine.peak(0), machine.used(1)) == (0, CONTEXT + GIB)


def test_a_busy_workers_stray_context_is_shrunk_and_stays_so_until_it_is_used(machine):
    run = machine.run(cards=2, max_wait=FOREVER)
    worker = run.worker(0)
    worker.use(1)
    address = worker.allocate(GIB)
    worker.launch("sim_spin", 600_000, stream=worker.cuStreamCreate(OUT, 1))
    neighbour = run.busy_worker(BUDGET - 2 * CONTEXT + 100 * MIB)
    worker.launch("sim_recurse", address, 20)
    assert (worker.read(address), machine.held_by(worker, 0)) == (6765, CONTEXT - STACKS)

    neighbour.kill()
    worker.use(0)
    assert (worker.cuCtxGetLimit(OUT, 0), machine.held_by(worker, 0)) == (1024, CONTEXT)
    assert machine.peak(0) <= BUDGET
