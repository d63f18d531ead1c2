"""What keeps a process from being parked. It stays on the card and works, and `status` says why."""

import re
import shutil
from pathlib import Path

import pytest
from kit.compiler import SHARED
from kit.sharing import by_descriptor, by_ipc
from kit.sizes import BUDGET, CONTEXT, GIB, MIB, STACKS
from kit.takers import GLOBAL_CAPTURE, managed
from kit.waiting import FOREVER, wait_for
from kit.worker import OUT, OutOfMemory


def assert_stays(run, worker, reason, words):
    said = run.reclaim()
    assert run.machine.held_by(worker) >= CONTEXT - STACKS
    wait_for(lambda: run.entry(worker)["cannot_park"], [reason])
    assert re.search(f"pid {worker.pid} cannot be parked: .*{words}", run.status_text())
    assert f"pid {worker.pid} stays on the card" in said


def test_a_capture_keeps_a_process_on_the_card_until_it_ends(run):
    worker = run.worker()
    stream = worker.cuStreamCreate(OUT, 1)
    worker.cuStreamBeginCapture_v2(stream, GLOBAL_CAPTURE)
    assert_stays(run, worker, "graph-capture", "capturing a graph")
    worker.cuStreamEndCapture(stream, OUT)
    run.park(worker)
    worker.launch("sim_nop")


def test_managed_memory_keeps_a_process_on_the_card_and_working(run):
    worker = run.worker()
    give_back = managed(worker, 64 * MIB)
    assert_stays(run, worker, "managed-memory", "managed memory")
    give_back()
    # The driver refuses a checkpoint of a process that has ever had any.
    assert f"pid {worker.pid} stays on the card" in run.reclaim()
    worker.launch("sim_nop")
    assert run.await_exact() == CONTEXT


STREAMS = {
    "legacy": lambda worker: 0,
    "per-thread": lambda worker: 2,
    "non-blocking": lambda worker: worker.cuStreamCreate(OUT, 1),
}


@pytest.mark.parametrize("make", STREAMS.values(), ids=STREAMS)
def test_memory_does_not_go_away_under_queued_work(run, make):
    worker = run.worker()
    worker.launch("sim_spin", 600_000, stream=make(worker))
    before = run.machine.used()
    assert_stays(run, worker, "work-in-flight", "work in flight")
    assert run.machine.used() == before


def test_the_work_of_a_destroyed_stream_still_counts(run):
    worker = run.worker()
    stream = worker.cuStreamCreate(OUT, 1)
    worker.launch("sim_spin", 600_000, stream=stream)
    worker.cuStreamDestroy_v2(stream)
    assert_stays(run, worker, "work-in-flight", "work in flight")


@pytest.mark.parametrize("is_destroyed", [False, True])
def test_a_waiter_gets_the_memory_once_the_queued_work_has_ended(run, is_destroyed):
    busy = run.worker()
    address, stream = busy.keep(GIB, 7), busy.cuStreamCreate(OUT, 1) if is_destroyed else 0
    busy.launch("sim_spin", 700, stream=stream)
    if is_destroyed:
        busy.cuStreamDestroy_v2(stream)
    run.worker().allocate(GIB)
    assert run.machine.held_by(busy) < GIB
    assert busy.read(address) == 7


def test_work_from_before_a_capture_is_waited_for_if_its_stream_is_destroyed_in_it(run):
    busy = run.worker()
    address, stream, end = busy.keep(GIB, 7), busy.cuStreamCreate(OUT, 1), busy.cuEventCreate(OUT, 0)
    # With no stacks there is nothing to shrink, which would wait too.
    busy.cuCtxSetLimit(0, 0)
    busy.launch("sim_spin", 2000, stream=stream)
    busy.cuEventRecord(end, stream)
    busy.cuStreamBeginCapture_v2(stream, GLOBAL_CAPTURE)
    busy.cuStreamDestroy_v2(stream)
    waiter = run.worker()
    waiter.free(waiter.allocate(GIB))
    # It raises if the work has yet to end.
    busy.cuEventQuery(end)
    assert busy.read(address) == 7


@pytest.mark.parametrize("share", [by_ipc, by_descriptor])
def test_neither_side_of_shared_memory_is_parked(parking, share):
    owner, importer = parking.worker(), parking.worker()
    share(owner, importer, 64 * MIB)
    assert_stays(parking, owner, "exported-memory", "shared memory")
    assert_stays(parking, importer, "imported-memory", "another process's memory")


def test_both_sides_can_be_parked_and_woken_once_they_have_let_go(run):
    owner, importer = run.worker(), run.worker()
    for let_go in reversed(by_ipc(owner, importer, 64 * MIB)):
        let_go()
    for worker in (owner, importer):
        run.park(worker)
        worker.launch("sim_nop")


def test_a_process_that_uses_nccl_is_not_parked(run, build):
    worker = run.worker()
    nccl = build("named", *SHARED, "-DNUMBER=1", name="libnccl.so.2")
    assert worker.do(f"library('{nccl}').find_in(c_uint64(library('libcuda.so.1')._handle), b'cuInit')")
    assert_stays(run, worker, "nccl-or-rdma", "NCCL")


def test_a_process_with_a_second_copy_of_the_driver_is_reported_and_not_parked(run, tmp_path):
    worker = run.worker()
    copy = shutil.copy(run.machine.driver / "libcuda.so.1", tmp_path)
    assert worker.do(f"library('{copy}').cuDriverGetVersion((c_uint64 * 1)())") == 0
    assert "second copy of the driver" in worker.errors
    assert_stays(run, worker, "ungated-calls", "bypass gpuslice")


def test_a_process_that_the_host_has_no_room_for_is_not_parked(simulate):
    host_memory = int(re.search(r"MemTotal: *(\d+)", Path("/proc/meminfo").read_text())[1]) << 10
    blocks = host_memory // GIB + 1
    run = simulate(cards=f"{blocks + 2}Gi").run(memory=f"{blocks + 1}Gi", swap="false")
    worker = run.worker()
    addresses = [worker.allocate(GIB) for _ in range(blocks)]
    assert_stays(run, worker, "host-memory", "too little host memory")
    for address in addresses:
        worker.free(address)
    run.park(worker)


def refusing_driver(simulate):
    return simulate(checkpoint="off")


def old_driver(simulate):
    """The machine's own copy of the driver loses the checkpoint API, by a change of its names."""
    machine = simulate()
    library = machine.driver / "libcuda.so.1"
    library.write_bytes(library.read_bytes().replace(b"cuCheckpoint", b"xxCheckpoint"))
    return machine


@pytest.mark.parametrize(
    ("make", "reason"), [(refusing_driver, "checkpoint-failed"), (old_driver, "no-checkpoint-api")]
)
def test_without_checkpoints_the_ladder_ends_at_shrinking(simulate, make, reason):
    run = make(simulate).run(max_wait=FOREVER, swap="false")
    idle, worker = run.worker(), run.worker()
    address = idle.keep(100 * MIB, 7)
    room = BUDGET - 2 * CONTEXT - 100 * MIB + STACKS
    with pytest.raises(OutOfMemory):
        worker.allocate(room + MIB)
    worker.free(worker.allocate(room))
    assert_stays(run, idle, reason, "the ladder ends at shrinking")
    assert idle.read(address) == 7
    assert run.machine.peak() == BUDGET
