"""A borrower is paused wherever it happens to be waiting, and is neither killed nor refused for it."""

import pytest
from kit.commands import OWN_MOUNTS
from kit.sizes import CONTEXT, GIB, MIB, STACKS
from kit.waiting import wait_for, wait_until
from kit.worker import OUT, OutOfMemory

STACK_LIMIT = 0


@pytest.fixture
def machine(simulate):
    return simulate(cards="4Gi")


def fill(worker, count=6):
    """Zeroes, which are quick to swap, but for a word in each block."""
    return [worker.keep(256 * MIB, 7) for _ in range(count)]


def forbid_a_park(worker):
    worker.cuIpcGetMemHandle([0] * 8, worker.allocate(2 * MIB))


def test_a_shrunk_borrower_whose_allocation_waits_for_its_stacks_gives_way(machine):
    lender, run = machine.run(memory="1280Mi", lend="true"), machine.run(memory="600Mi", memory_limit="4Gi")
    borrower = run.worker()
    fill(borrower)
    run.await_idle(borrower, 0.5)
    machine.run(memory="2200Mi")
    wait_for(lambda: machine.held_by(borrower), CONTEXT - STACKS + 6 * 256 * MIB)
    borrower.begin_allocating(2 * MIB)
    run.await_state(borrower, "waiting")
    owner = lender.worker()
    owner.allocate(512 * MIB)
    assert run.swapped() > 0 and borrower.process.poll() is None


@pytest.mark.parametrize("call", ["allocation", "limit"])
def test_a_call_that_waits_to_borrow_outlasts_a_pause(machine, call):
    lender, run = machine.run(memory="3Gi", lend="true"), machine.run(memory="1Gi", memory_limit="4Gi")
    borrower = run.worker()
    if call == "allocation":
        forbid_a_park(borrower)
    kept = fill(borrower)
    owner = lender.busy_worker(512 * MIB)
    borrower.read(kept[0])
    if call == "allocation":
        borrower.begin_allocating(GIB)
    else:
        borrower.begin_call("cuCtxSetLimit", STACK_LIMIT, 5120)
    run.await_state(borrower, "waiting")
    owner.allocate(GIB)
    owner.kill()
    borrower.end_call()
    assert list(map(borrower.read, kept)) == [7] * 6


def test_a_paused_borrower_needs_no_host_memory_for_what_it_already_has_there(machine, tmp_path):
    meminfo = tmp_path / "meminfo"

    def leave(size):
        with open(meminfo, "r+") as file:
            file.write(f"MemAvailable: {size // 1024:12} kB\n")

    meminfo.touch()
    leave(4 * GIB)
    lender, run = machine.run(memory="3400Mi", lend="true"), machine.run(memory="600Mi", memory_limit="4Gi")
    mounting = f'mount --bind {meminfo} /proc/meminfo && exec "$@"'
    borrower = run.worker(under=(*OWN_MOUNTS, "sh", "-c", mounting, "-"))
    kept = fill(borrower)
    owner = lender.busy_worker(512 * MIB)
    borrower.read(kept[0])
    borrower.begin_allocating(GIB)
    run.await_state(borrower, "waiting")
    for size in (1900 * MIB, 300 * MIB):
        owner.allocate(size)
        leave(4 * GIB - run.swapped())
    owner.kill()
    borrower.end_call()
    assert list(map(borrower.read, kept)) == [7] * 6


def test_a_process_that_has_given_all_it_can_waits_for_a_sibling_that_is_slow_to_leave(machine):
    lender, run = machine.run(memory="2560Mi", lend="true"), machine.run(memory="1536Mi", memory_limit="4Gi")
    small, large, owner = run.worker(), run.worker(), lender.worker()
    address = small.keep(64 * MIB, 7)
    forbid_a_park(small)
    fill(large, 7)
    # Longer than a process may keep memory that is owed.
    large.launch("sim_spin", 7500)
    owner.begin_allocating(1500 * MIB)
    wait_until(lambda: run.swapped(small), "the small one to be swapped")
    assert small.read(address) == 7
    owner.end_call()


def test_a_request_that_no_turn_could_meet_does_not_shorten_the_next_pause(machine):
    lender = machine.run(memory="3Gi", lend="true")
    run = machine.run(memory="1Gi", memory_limit="4Gi", max_wait="2s")
    borrower = run.worker()
    kept = fill(borrower)
    with pytest.raises(OutOfMemory):
        borrower.allocate(2000 * MIB)
    lender.set(lend="false")
    wait_until(run.swapped, "a pause")
    paused = run.counters()["paused_seconds"]
    borrower.begin_call("cuMemcpyDtoH_v2", OUT, kept[0], 4)
    wait_until(lambda: run.counters()["paused_seconds"] > paused + 2.5, "a pause longer than max-wait")
    lender.set(lend="true")
    assert borrower.end_call() == 7


def test_a_pause_gives_back_what_was_freed_in_a_stream(machine):
    lender, run = machine.run(memory="3Gi", lend="true"), machine.run(memory="1Gi", memory_limit="4Gi")
    borrower, owner = run.worker(), lender.worker()
    forbid_a_park(borrower)
    kept, freed = borrower.keep(256 * MIB, 7), borrower.allocate(1500 * MIB)
    borrower.launch("sim_spin", 1500)
    borrower.do(f"repeat('cuMemsetD32_v2', {kept}, 7, 1)")
    borrower.cuMemFreeAsync(freed, 0)
    owner.allocate(2400 * MIB)
    assert borrower.read(kept) == 7 and not borrower.do("any(code for code, _ in repeated)")
