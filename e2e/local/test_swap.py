"""Swap: data leaves the card while its addresses stay, and the program cannot tell."""

import os
import signal

import pytest
from kit import proc, takers
from kit.commands import OWN_MOUNTS
from kit.paths import GPUSLICE
from kit.sharing import open_in
from kit.sizes import CONTEXT, GIB, MIB, PAGE, STACKS, SWAP_STREAMS
from kit.waiting import wait_for, wait_until
from kit.worker import INVALID_VALUE, OUT, DriverError, OutOfMemory

SIZE = 64 * MIB
# A `CUmemAccessDesc`: device 0 may read and write.
READ_WRITE = [1, 3]
# What the webhook gives the sidecar of a pod with `hostIPC` or `hostPID`.
IN_HOSTS_NAMESPACES = {"GPUSLICE_SHARES_WITH_HOST": "1"}
# FOLDER NAME COMMAND...: runs the command with a /dev that has NAME too.
WITH_DEVICE = """
mkdir -p "$1/shm" "$(dirname "$1/$2")" && touch "$1/null" "$1/urandom" "$1/$2"
for kept in shm null urandom; do mount --rbind "/dev/$kept" "$1/$kept"; done
mount --rbind "$1" /dev && shift 2 && exec "$@"
"""


@pytest.fixture
def run(machine):
    return machine.run(memory=2 * GIB)


def marks(size):
    return [0, 4 * MIB - 4, 4 * MIB, size // 8 * 4, size - 4]


def mark(worker, address, size):
    for offset in marks(size):
        worker.write(address + offset, offset // 4 + 1)
    return address


def is_marked(worker, address, size):
    return [worker.read(address + offset) for offset in marks(size)] == [at // 4 + 1 for at in marks(size)]


def map_own(worker, size=SIZE):
    handle = worker.cuMemCreate(OUT, size, takers.ON_CARD, 0)
    address = takers.map_handle(worker, handle, size)
    worker.cuMemSetAccess(address, size, READ_WRITE, 1)
    return handle, mark(worker, address, size)


@pytest.mark.parametrize("size", [SIZE, 5 * MIB + 4, 600 * MIB])
@pytest.mark.parametrize("depth", ["swap", "park"])
def test_plain_memory_comes_back_whole_and_is_charged_exactly(machine, run, size, depth):
    worker = run.worker()
    address, pages = mark(worker, worker.allocate(size), size), -(-size // PAGE) * PAGE
    run.reclaim(depth)
    assert (run.state(worker), run.swapped(worker)) == ({"swap": "swapped", "park": "parked"}[depth], pages)
    assert run.await_exact() < CONTEXT
    assert is_marked(worker, address, size)
    context = run.await_exact() - pages
    assert CONTEXT <= context <= CONTEXT + SWAP_STREAMS and run.swapped(worker) == 0
    counters = run.counters()
    assert counters["swap_out"]["bytes"] == counters["swap_in"]["bytes"] == pages
    assert "GB/s" in run.status_text() and "GB/s" in run.gpuslice("doctor").stdout
    worker.free(address)
    assert machine.held_by(worker) == context


def test_a_waiter_gets_only_as_much_swapped_as_it_needs_and_nobody_is_parked(machine, run):
    idle, waiter = run.worker(), run.worker()
    blocks = [mark(idle, idle.allocate(SIZE), SIZE) for _ in range(12)]
    wanted = waiter.allocate(GIB - 4 * SIZE)
    assert 0 < run.swapped(idle) <= 5 * SIZE
    assert run.counters()["reclaims"]["park"]["count"] == 0
    mark(waiter, wanted, SIZE)
    assert all(is_marked(idle, block, SIZE) for block in blocks) and is_marked(waiter, wanted, SIZE)
    assert machine.peak() <= 2 * GIB


def test_a_swap_takes_nothing_from_a_budget_that_is_full(machine, run):
    worker = run.worker()
    address = mark(worker, worker.allocate(2 * GIB - CONTEXT), SIZE)
    run.set_budget(CONTEXT // 2)
    run.reclaim("swap")
    # The command does not wait for a swap that the sidecar has begun.
    wait_for(lambda: run.swapped(worker), 2 * GIB - CONTEXT)
    run.set_budget(2 * GIB)
    assert is_marked(worker, address, SIZE) and machine.peak() == 2 * GIB


def test_a_process_that_fills_its_budget_fits_again_after_a_swap(machine, run):
    worker = run.worker()
    address = mark(worker, worker.allocate(2 * GIB - CONTEXT), SIZE)
    run.reclaim("swap")
    assert is_marked(worker, address, SIZE) and machine.peak() == 2 * GIB


def test_the_streams_of_a_swap_are_charged_at_once(machine, run):
    run.worker().allocate(SIZE)
    run.reclaim("swap")
    assert run.charged() == machine.used() > CONTEXT - STACKS


def test_it_needs_no_checkpoint(simulate):
    run = simulate(checkpoint="off").run(memory=2 * GIB)
    idle, waiter = run.worker(), run.worker()
    address = mark(idle, idle.allocate(900 * MIB), SIZE)
    waiter.free(waiter.allocate(900 * MIB))
    assert is_marked(idle, address, SIZE)


def test_small_allocations_share_pages(machine, run):
    worker = run.worker()
    for _ in range(100):
        worker.allocate(4096)
    assert machine.held_by(worker) == CONTEXT + PAGE


def test_the_programs_own_mappings_move_and_its_handles_stay_good(machine, run):
    worker = run.worker()
    (kept, first), (released, second) = map_own(worker), map_own(worker)
    worker.cuMemRelease(released)
    run.reclaim("swap")
    assert run.swapped(worker) == 2 * SIZE
    assert is_marked(worker, first, SIZE) and is_marked(worker, second, SIZE)
    again = takers.map_handle(worker, kept, SIZE)
    worker.cuMemSetAccess(again, SIZE, READ_WRITE, 1)
    run.reclaim("swap")
    assert is_marked(worker, again, SIZE)
    assert worker.cuMemRetainAllocationHandle(OUT, second + 8) == released
    for handle in (kept, released):
        worker.cuMemRelease(handle)
    assert worker.code("cuMemRelease", kept) == INVALID_VALUE
    for address in (first, second, again):
        worker.cuMemUnmap(address, SIZE)
    assert CONTEXT <= machine.held_by(worker) == run.await_exact() <= CONTEXT + SWAP_STREAMS


def test_what_is_exported_or_cannot_be_read_stays(run):
    worker = run.worker()
    worker.cuIpcGetMemHandle([0] * 8, worker.allocate(SIZE))
    takers.created(worker, SIZE), takers.mapped(worker, SIZE)
    worker.allocate(PAGE)
    run.reclaim("park")
    assert (run.state(worker), run.swapped(worker)) == ("swapped", PAGE)


def test_plain_memory_does_not_pass_for_a_mapping(run):
    worker, size = run.worker(), 513 * MIB + 8
    address = worker.allocate(size)
    assert worker.cuMemGetAddressRange_v2(OUT, [0], address + size - 1) == address
    assert worker.cuMemGetAddressRange_v2([0], OUT, address) == size
    assert worker.code("cuMemGetAddressRange_v2", OUT, [0], address + size) != 0
    calls = [("cuMemRetainAllocationHandle", OUT, address), ("cuMemUnmap", address, 512 * MIB)]
    calls += [("cuMemSetAccess", address, 512 * MIB, [1, 0], 1), ("cuMemFree_v2", address + PAGE)]
    assert [worker.code(*call) for call in calls] == [INVALID_VALUE] * 4


def test_a_freed_address_is_unknown_until_it_is_used_again(machine, run):
    worker = run.worker()
    address = worker.allocate(SIZE)
    worker.free(address)
    calls = [
        ("cuMemFree_v2", address),
        ("cuMemsetD32_v2", address, 0, 1),
        ("cuMemAddressFree", address, SIZE + PAGE),
    ]
    assert [worker.code(*call) for call in calls] == [INVALID_VALUE] * 3
    assert worker.code("cuMemGetAddressRange_v2", OUT, [0], address) != 0
    assert machine.held_by(worker) == CONTEXT
    assert worker.allocate(SIZE) == address and is_marked(worker, mark(worker, address, SIZE), SIZE)


def test_memory_goes_with_its_context(machine, run):
    worker = run.worker()
    context = worker.cuCtxCreate_v2(OUT, 0, 0)
    worker.allocate(SIZE)
    worker.cuCtxDestroy_v2(context)
    assert (machine.held_by(worker), run.await_exact()) == (CONTEXT, CONTEXT)


def test_memory_that_is_freed_in_a_stream_outlasts_the_queued_work(machine, run):
    worker = run.worker()
    address = worker.allocate(SIZE)
    worker.launch("sim_spin", 2000)
    worker.cuMemFreeAsync(address, 0)
    wait_until(lambda: machine.held_by(worker) < CONTEXT + SIZE, "the memory to go")
    assert worker.code("cuStreamQuery", 0) == 0
    run.await_exact()


def test_a_free_during_another_streams_capture_leaves_the_capture_whole(machine, run):
    worker = run.worker()
    address, stream = worker.allocate(SIZE), worker.cuStreamCreate(OUT, 1)
    worker.cuStreamBeginCapture_v2(stream, 2)
    worker.free(address)
    assert worker.cuStreamEndCapture(stream, OUT)
    wait_for(lambda: machine.held_by(worker), CONTEXT)


def test_on_a_card_that_others_have_filled_a_process_stays_whole(simulate):
    machine = simulate(cards="3Gi")
    run, outside = machine.run(memory=2 * GIB), machine.baseline().worker()
    worker = run.worker()
    address = mark(worker, worker.allocate(GIB), SIZE)
    run.reclaim("swap")
    filling = outside.allocate(outside.free_and_total()[0] // PAGE * PAGE - 900 * MIB)
    with pytest.raises(OutOfMemory):
        worker.read(address)
    assert "stays swapped" in worker.errors
    outside.free(filling)
    assert is_marked(worker, address, SIZE)


def test_with_no_host_memory_a_process_stays_on_the_card(run):
    worker = run.worker()
    address = mark(worker, worker.allocate(512 * MIB), SIZE)
    worker.do("import resource; size = int(open('/proc/self/statm').read().split()[0]) * 4096")
    worker.do(f"resource.setrlimit(resource.RLIMIT_AS, (size + {256 * MIB}, -1))")
    run.reclaim("swap")
    assert run.swapped(worker) == 0 and is_marked(worker, address, SIZE)


def test_a_partly_swapped_waiter_lets_go_of_the_rest_for_one_that_is_working(machine):
    run = machine.run(memory=2 * GIB, max_wait="20s")
    first, second = run.worker(), run.worker()
    blocks = [mark(first, first.allocate(SIZE), SIZE) for _ in range(14)]
    second.allocate(600 * MIB)
    second.launch("sim_spin", 600_000)
    assert 0 < run.swapped(first) < 14 * SIZE
    first.begin_call("cuMemcpyDtoH_v2", OUT, blocks[0], 4)
    run.await_state(first, "waiting")
    second.allocate(500 * MIB)
    second.kill()
    assert first.end_call() == 1


@pytest.mark.parametrize("fate", [signal.SIGCONT, signal.SIGKILL])
def test_a_waiter_comes_in_while_its_victim_goes_out_but_for_one_piece(machine, run, faulty, fate):
    waiter = run.worker()
    blocks = [mark(waiter, waiter.allocate(SIZE), SIZE) for _ in range(14)]
    run.reclaim("swap")
    # It stops when there is room for the waiter's data, but not yet for its stacks.
    victim = faulty(unmaps=7)
    theirs = [mark(victim, victim.allocate(SIZE), SIZE) for _ in range(16)]
    waiter.begin_call("cuMemcpyDtoH_v2", OUT, blocks[-1], 4)
    wait_for(lambda: (run.swapped(waiter), run.swapped(victim)), (SIZE, 7 * SIZE))
    wait_until(lambda: "State:\tT" in proc.read(victim.pid, "status"), "the victim to stop")
    os.kill(victim.pid, fate)
    assert waiter.end_call() == 1 and all(is_marked(waiter, block, SIZE) for block in blocks)
    if fate == signal.SIGCONT:
        assert run.swapped(victim) < 14 * SIZE and all(is_marked(victim, block, SIZE) for block in theirs)
    assert machine.peak() <= 2 * GIB and run.counters()["refusals"] == 0
    run.await_exact()


def test_after_a_failed_copy_out_a_process_is_still_on_the_card(run, faulty):
    worker = faulty(copy="cuMemcpyDtoHAsync_v2")
    address = mark(worker, worker.allocate(SIZE), SIZE)
    run.reclaim("swap")
    assert run.swapped(worker) == 0 and is_marked(worker, address, SIZE)


def test_a_failed_copy_in_fails_one_call_and_loses_nothing(run, faulty):
    worker = faulty(copy="cuMemcpyHtoDAsync_v2")
    address = mark(worker, worker.allocate(SIZE), SIZE)
    run.reclaim("swap")
    with pytest.raises(DriverError):
        worker.read(address)
    assert run.swapped(worker) == SIZE and is_marked(worker, address, SIZE)
    run.await_exact()


def test_a_process_swaps_again_after_its_context_has_been_reset(run):
    worker = run.worker()
    for _ in range(2):
        address = mark(worker, worker.allocate(SIZE), SIZE)
        run.reclaim("swap")
        assert run.swapped(worker) == SIZE and is_marked(worker, address, SIZE)
        worker.cuDevicePrimaryCtxReset_v2(0)
        worker.use(0)


@pytest.mark.parametrize("apart", [False, True], ids=["one run", "two runs"])
def test_an_importer_is_parked_and_then_sees_its_owners_writes(machine, run, apart):
    theirs = machine.run(memory=2 * GIB) if apart else run
    owner, importer = run.worker(), theirs.worker()
    address = mark(owner, owner.allocate(600 * MIB), 600 * MIB)
    opened = open_in(importer, owner, address)
    assert open_in(importer, owner, address) == opened
    theirs.park(importer)
    owner.write(address + 8, 77)
    assert importer.read(opened + 8) == 77 and is_marked(importer, opened, 600 * MIB)
    importer.write(opened + 12, 78)
    assert owner.read(address + 12) == 78
    assert "exported-memory" in run.entry(owner)["cannot_park"]


@pytest.mark.parametrize(("end", "forks"), [("close", False), ("kill", False), ("close", True)])
def test_an_owner_keeps_and_pays_for_what_it_has_freed_until_its_importer_lets_go(machine, run, end, forks):
    owner, importer = run.worker(), run.worker()
    address = mark(owner, owner.allocate(SIZE), SIZE)
    opened = open_in(importer, owner, address)
    if forks:
        importer.do("fork(linger=True)")
    owner.free(address)
    run.park(importer)
    assert run.await_exact() >= SIZE and run.state(owner) != "parked"
    assert is_marked(importer, opened, SIZE)
    importer.cuIpcCloseMemHandle(opened) if end == "close" else importer.kill()
    wait_for(lambda: run.entry(owner)["cannot_park"], [])
    run.park(owner)


def test_an_import_whose_owner_has_died_stays_and_is_charged_to_its_importer(machine, run):
    owner, importer = run.worker(), run.worker()
    opened = open_in(importer, owner, mark(owner, owner.allocate(SIZE), SIZE))
    owner.kill()
    wait_for(run.charged, CONTEXT + SIZE)
    assert "stays on the card" in run.reclaim("park")
    assert is_marked(importer, opened, SIZE)


def test_an_owner_that_was_stopped_hears_of_more_closes_than_its_socket_holds(machine, run):
    owner, importer = run.worker(), run.worker()
    addresses = [owner.allocate(PAGE) for _ in range(400)]
    opened = [open_in(importer, owner, address) for address in addresses]
    last = owner.cuIpcGetMemHandle([0] * 8, addresses[-1])
    owner.stop()
    for address in opened[1:]:
        importer.cuIpcCloseMemHandle(address)
    importer.begin(f"open_ipc({last})")
    assert not importer.has_spoken(0.2)
    owner.resume()
    importer.end_call()
    for address in addresses[1:]:
        owner.free(address)
    wait_for(lambda: machine.held_by(owner), CONTEXT + 2 * PAGE)


@pytest.mark.parametrize("forks", [False, True])
def test_a_parked_importer_keeps_its_own_data_when_the_owner_dies(run, forks):
    owner, importer = run.worker(), run.worker()
    opened, own = open_in(importer, owner, owner.allocate(SIZE)), importer.keep(SIZE, 5)
    if forks:
        owner.do("fork(linger=True)")
    run.park(importer)
    os.kill(owner.pid, signal.SIGKILL)
    owner.process.wait()
    assert importer.read(own) == 5 and "the process that shared it has ended" in importer.errors
    assert importer.code("cuMemcpyDtoH_v2", OUT, opened, 4) == INVALID_VALUE


def test_an_importer_that_cannot_reach_the_owner_is_told_the_way_out(run):
    owner, importer = run.worker(), run.worker()
    ticket = owner.cuIpcGetMemHandle([0] * 8, owner.allocate(SIZE))
    owner.kill()
    importer.begin(f"open_ipc({ticket})")
    assert importer.result()[0] == INVALID_VALUE and 'swap: "false"' in importer.errors


@pytest.mark.parametrize(
    ("settings", "swaps"),
    [
        ({}, True),
        ({"swap": "false"}, False),
        ({"cards": 2}, False),
        ({"reclaim": "caches"}, False),
        ({"env": IN_HOSTS_NAMESPACES}, False),
        ({"env": IN_HOSTS_NAMESPACES, "swap": "true"}, True),
    ],
)
def test_it_is_on_by_default_only_where_it_is_safe(simulate, settings, swaps):
    run = simulate(cards="8Gi,8Gi").run(**settings)
    worker = run.worker()
    worker.allocate(SIZE)
    run.gpuslice("reclaim", "--force")
    assert (run.status()["swap"], run.swapped(worker)) == (swaps, SIZE * swaps)


@pytest.mark.parametrize(
    ("device", "swap", "swaps"),
    [
        ("infiniband/uverbs0", None, False),
        ("infiniband/uverbs0", "true", True),
        ("gdrdrv", None, False),
        ("infiniband/rdma_cm", None, True),
    ],
)
def test_a_container_with_an_rdma_adapter_swaps_only_if_asked_to(machine, tmp_path, device, swap, swaps):
    run = machine.run(swap=swap)
    under = (*OWN_MOUNTS, "sh", "-c", WITH_DEVICE, "sh", tmp_path, device)
    worker = run.worker(under=under)
    worker.allocate(SIZE)
    run.park(worker)
    assert run.swapped(worker) == SIZE * swaps
    assert ("RDMA or GDRCopy device" in run.execute(*under, GPUSLICE, "doctor").stdout) != swaps


def test_zeroes_take_no_host_memory(run):
    worker = run.worker()
    address = mark(worker, worker.allocate(GIB), GIB)
    run.reclaim("swap")
    resident = int(proc.read(worker.pid, "statm").split()[1]) * 4096
    assert run.swapped(worker) == GIB and resident < GIB // 4 and is_marked(worker, address, GIB)


@pytest.mark.parametrize("flag", ["--cards=2", "--reclaim=caches"])
def test_it_is_refused_where_it_could_not_work(machine, flag):
    done = machine.gpuslice("run", "--memory=1Gi", "--swap=true", flag, "--", "true")
    assert done.returncode == 125 and "--swap" in done.stderr and "exactly one card" in done.stderr
