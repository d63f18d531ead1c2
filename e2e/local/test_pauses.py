"""A borrower is paused wherever it happens to be waiting, and is neither killed nor refused for it."""

import pytest
from kit.commands import OWN_MOUNTS
from kit.sizes import CONTEXT, GIB, MIB, STACKS
from kit.waiting import wait_for, wait_until

STACK_LIMIT = 0


@pytest.fixture
def machine(simulate):
    return simulate(cards="4Gi")


def fill(worker, count=6):
    """Zeroes, which are quick to swap, but for a word in each block."""
    return [worker.keep(256 * MIB, 7) for _ in range(count)]


def forbid_a_park(worker):
    worker.cuIpcGetMemHandle([0] * 8, worker.allocate(2 * MIB))


def swapped(run):
    return run.status()["cards"][0]["swapped"]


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
    assert swapped(run) > 0 and borrower.process.poll() is None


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
        leave(4 * GIB - swapped(run))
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
    wait_until(lambda: run.entry(small)["cards"][0]["swapped"], "the small one to be swapped")
    assert small.read(address) == 7
    owner.end_call()
