"""The ways in which an account can come to differ from the card."""

import pytest
from kit.sharing import by_descriptor, by_ipc
from kit.sizes import BUDGET, CONTEXT, GIB, MIB, PAGE
from kit.stalls import slowed
from kit.takers import ON_CARD, map_handle, stream_ordered
from kit.waiting import wait_for
from kit.watch import await_estimates
from kit.worker import INVALID_VALUE, OUT, OUT_OF_MEMORY, OutOfMemory

both_ways = pytest.mark.parametrize("share", [by_ipc, by_descriptor])


@pytest.fixture
def unmeasured(simulate):
    """A run in which NVML corrects nothing, so that a slip in the books stays."""
    return simulate(nvml_usage="off").run(memory=3 * GIB, reclaim="off")


def test_a_released_handle_stays_charged_until_its_last_mapping_and_handle_go(unmeasured):
    worker = unmeasured.worker()
    bare = await_estimates(unmeasured, worker)
    handle = worker.cuMemCreate(OUT, GIB, ON_CARD, 0)
    first, second = (map_handle(worker, handle, GIB) for _ in range(2))
    retained = worker.cuMemRetainAllocationHandle(OUT, first)
    for function, *arguments in [
        ("cuMemRelease", handle),
        ("cuMemUnmap", first, GIB),
        ("cuMemUnmap", second, GIB),
        ("cuMemRelease", retained),
    ]:
        assert (unmeasured.charged() - bare, unmeasured.machine.used() - CONTEXT) == (GIB, GIB)
        worker.call(function, *arguments)
    assert (unmeasured.charged(), unmeasured.machine.used()) == (bare, CONTEXT)


@both_ways
def test_imported_memory_is_charged_once_to_its_owner(unmeasured, share):
    owner, importer = unmeasured.worker(), unmeasured.worker()
    bare = await_estimates(unmeasured, owner, importer)
    owner_lets_go, importer_lets_go = share(owner, importer, GIB)
    assert unmeasured.charged() - bare == unmeasured.machine.used() - 2 * CONTEXT == GIB
    assert unmeasured.entry(importer)["cards"][0]["total"] == bare // 2
    importer_lets_go()
    assert unmeasured.charged() - bare == GIB
    owner_lets_go()
    assert (unmeasured.charged(), unmeasured.machine.used()) == (bare, 2 * CONTEXT)


@both_ways
def test_an_import_that_outlives_its_owner_is_charged_to_the_importer(fenced, share):
    owner, importer = fenced.worker(), fenced.worker()
    _, importer_lets_go = share(owner, importer, 500 * MIB)
    owner.kill()
    assert fenced.await_exact() == CONTEXT + 500 * MIB
    importer_lets_go()
    assert fenced.await_exact() == CONTEXT


def test_memory_that_outlives_its_context_stays_charged(fenced):
    worker = fenced.worker()
    worker.cuMemCreate(OUT, 256 * MIB, ON_CARD, 0)
    stream_ordered(worker, 128 * MIB)
    worker.cuDevicePrimaryCtxReset_v2(0)
    assert fenced.await_exact() == 384 * MIB


def test_a_destroyed_pool_stays_charged_until_its_last_free(fenced):
    worker = fenced.worker()
    pool = worker.cuMemPoolCreate(OUT, ON_CARD)
    address = worker.cuMemAllocFromPoolAsync(OUT, GIB, pool, 0)
    worker.cuMemPoolDestroy(pool)
    with pytest.raises(OutOfMemory):
        worker.allocate(GIB)
    worker.cuMemFreeAsync(address, 0)
    worker.cuCtxSynchronize()
    assert fenced.await_exact() == CONTEXT


def test_a_destroyed_pool_that_is_in_use_stays_charged_where_nvml_cannot_tell(unmeasured):
    worker = unmeasured.worker()
    pool = worker.cuMemPoolCreate(OUT, ON_CARD)
    worker.cuMemAllocFromPoolAsync(OUT, 2 * GIB, pool, 0)
    worker.cuMemPoolDestroy(pool)
    with pytest.raises(OutOfMemory):
        worker.allocate(GIB)


def test_freeing_twice_or_inside_a_block_credits_nothing(unmeasured):
    worker = unmeasured.worker()
    kept, freed = worker.allocate(GIB), worker.allocate(GIB)
    worker.free(freed)
    before = await_estimates(unmeasured, worker)
    for address in (freed, freed, kept + PAGE):
        assert worker.code("cuMemFree_v2", address) == INVALID_VALUE
    assert (unmeasured.charged(), unmeasured.machine.used()) == (before, CONTEXT + GIB)


def test_an_allocation_that_the_driver_refuses_is_refunded(simulate):
    machine = simulate(cards="3Gi")
    machine.worker().allocate(GIB)
    run = machine.run(reclaim="off")
    with pytest.raises(OutOfMemory):
        run.worker().allocate(GIB)
    assert run.charged() == CONTEXT


def test_of_those_that_race_for_the_last_block_exactly_one_gets_it(fenced):
    workers = [fenced.worker() for _ in range(3)]
    for _ in range(200):
        for worker in workers:
            worker.begin_allocating(400 * MIB)
        results = {worker: worker.result() for worker in workers}
        assert sorted(code for code, _ in results.values()) == [0, OUT_OF_MEMORY, OUT_OF_MEMORY]
        for worker, (code, address) in results.items():
            if code == 0:
                worker.free(address)
    assert fenced.machine.peak() == 3 * CONTEXT + 400 * MIB


def test_threads_and_processes_that_race_without_pause_never_pass_the_budget(fenced, build):
    racers = [fenced.start(build("race", "-lcuda")) for _ in range(2)]
    for racer in racers:
        assert racer.line() == "ready"
    for racer in racers:
        racer.send()
    counts = [[int(count) for count in racer.line().split()] for racer in racers]
    granted, refused = map(sum, zip(*counts))
    assert granted > 0 and refused > 0
    assert fenced.machine.peak() <= BUDGET
    assert fenced.await_exact() == 2 * CONTEXT


def test_cuda_and_nvml_describe_the_same_slice(fenced):
    worker = fenced.worker()
    free, total = worker.free_and_total()
    assert 0.9 * total <= free <= total == worker.cuDeviceTotalMem_v2(OUT, 0) <= BUDGET - CONTEXT
    worker.allocate(500 * MIB)
    fenced.worker()
    used = fenced.machine.used()
    assert worker.nvml_memory() == {"total": BUDGET, "free": BUDGET - used, "used": used}
    assert worker.free_and_total() == (BUDGET - used, total)
    version = 40 | 2 << 24
    card = worker.nvmlDeviceGetHandleByIndex_v2(0, OUT)
    assert worker.nvmlDeviceGetMemoryInfo_v2(card, [version, 0, 0, 0, 0])[1:] == [
        BUDGET,
        0,
        BUDGET - used,
        used,
    ]


def test_all_that_is_said_to_be_free_can_be_had_and_no_more(fenced):
    worker = fenced.worker()
    worker.allocate(100 * MIB)
    worker.allocate(worker.free_and_total()[0])
    with pytest.raises(OutOfMemory):
        worker.allocate(1)
    assert fenced.machine.peak() == BUDGET


def test_a_neighbours_allocation_does_not_move_this_runs_figures(machine):
    worker = machine.run().worker()
    before = worker.free_and_total(), worker.nvml_memory()
    machine.run().worker().allocate(GIB)
    machine.worker().allocate(8 * GIB)
    assert (worker.free_and_total(), worker.nvml_memory()) == before


@pytest.mark.parametrize("setting", [{"nvml_pids": "host"}, {"nvml_usage": "off"}], ids=str)
def test_where_nvml_names_no_owner_the_charge_is_conservative_and_status_says_so(simulate, setting):
    machine = simulate(**setting)
    stranger = machine.worker()
    stranger.allocate(8 * GIB)
    run = machine.run(reclaim="off")
    worker = run.worker()
    worker.cuModuleLoadData(OUT, f".global .b8 table[{100 * MIB}];")
    worker.allocate(200 * MIB)
    wait_for(lambda: run.entry(worker)["measured"], False)
    assert machine.held_by(worker) <= run.charged() <= 1.5 * machine.held_by(worker)
    assert f"pid {worker.pid} is charged a conservative estimate" in run.status_text()


@both_ways
def test_an_owner_is_not_credited_for_freeing_what_an_importer_still_holds(fenced, share):
    owner, importer = fenced.worker(), fenced.worker()
    owner_lets_go, _ = share(owner, importer, 900 * MIB)
    owner_lets_go()
    with pytest.raises(OutOfMemory):
        owner.allocate(900 * MIB)
    assert fenced.machine.peak() <= BUDGET


@both_ways
@pytest.mark.parametrize("end", ["resume", "kill"])
def test_an_owner_stays_charged_until_a_stopped_importer_is_charged_or_gone(fenced, share, end):
    owner, importer = fenced.worker(), fenced.worker()
    owner_lets_go, _ = share(owner, importer, 900 * MIB)
    importer.stop()
    owner_lets_go()
    with pytest.raises(OutOfMemory):
        owner.allocate(900 * MIB)
    getattr(importer, end)()
    wait_for(lambda: fenced.entry(owner)["cards"][0]["total"], CONTEXT)
    assert fenced.await_exact() == (CONTEXT if end == "kill" else 2 * CONTEXT + 900 * MIB)
    assert fenced.machine.peak() <= BUDGET


def test_a_module_is_charged_though_nvml_is_slow_to_start(fenced):
    worker = fenced.worker(env=slowed("nvmlInit_v2", 600))
    worker.cuModuleLoadData(OUT, f".global .b8 table[{GIB}];")
    with pytest.raises(OutOfMemory):
        worker.allocate(GIB)


@pytest.mark.parametrize("importer_is", ["running", "stopped"])
def test_an_owner_is_not_credited_for_shared_memory_that_outlives_its_context(machine, importer_is):
    run = machine.run(reclaim="off", swap="false")
    owner, importer = run.worker(), run.worker()
    by_ipc(owner, importer, 900 * MIB)
    if importer_is == "stopped":
        importer.stop()
    again = "call('cuCtxSetCurrent', call('cuDevicePrimaryCtxRetain', None, 0)[1])"
    calls = f"call('cuDevicePrimaryCtxReset_v2', 0), {again}, call('cuMemAlloc_v2', None, {900 * MIB})"
    assert [answer[0] for answer in owner.do(f"[{calls}]")] == [0, 0, OUT_OF_MEMORY]
    assert machine.peak() <= BUDGET


def test_memory_that_was_never_shared_is_credited_beside_a_stopped_importer(fenced):
    owner, importer = fenced.worker(), fenced.worker()
    by_descriptor(owner, importer, 2 * MIB)
    importer.stop()
    for _ in range(10):
        owner.cuMemRelease(owner.cuMemCreate(OUT, 256 * MIB, ON_CARD, 0))
    assert fenced.await_exact() == 2 * CONTEXT + 2 * MIB
