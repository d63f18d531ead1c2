"""Runs that lend each other memory. The cluster's test_lending.py does the same with pods."""

import os
import signal

import pytest
from kit.paths import GPUSLICE, KIT_PROGRAMS
from kit.run import run_command
from kit.sharing import by_ipc
from kit.sizes import CONTEXT, GIB, MIB
from kit.stalls import Gate
from kit.waiting import FOREVER, PATIENCE, wait_for, wait_until
from kit.worker import OUT, OUT_OF_MEMORY, OutOfMemory

# The simulator copies every byte in a swap and none in a park, so most of these park.
OWNER = {"memory": "6Gi", "lend": "true", "swap": "false"}
BORROWER = {"memory": "1Gi", "memory_limit": "7Gi", "swap": "false"}


@pytest.fixture
def machine(simulate):
    return simulate(cards="8Gi")


def card(run):
    return run.status()["cards"][0]


def borrow(machine, **settings):
    """A run, its process with 5 GiB of which most is borrowed, and their address."""
    run = machine.run(**BORROWER | settings)
    worker = run.worker()
    return run, worker, worker.keep(5 * GIB, 7)


def keep_working(worker, address):
    worker.do(f"repeat('cuMemcpyDtoH_v2', None, {address}, 4)")


def rounds(worker):
    """How often `keep_working` has read its word, which was right every time."""
    count, answers = worker.do("[len(repeated), list(set(repeated))]")
    assert answers in ([], [[0, 7]])
    return count


def goes_on(worker):
    before = rounds(worker)
    wait_until(lambda: rounds(worker) > before + 2, "it to go on")


def test_a_run_sees_its_limit_and_borrows_up_to_it(machine):
    run, worker, _ = borrow(machine, max_wait=FOREVER)
    assert worker.nvml_memory()["total"] == 7 * GIB > worker.free_and_total()[1] > 6 * GIB
    assert card(run)["borrowed"] == 4 * GIB + CONTEXT
    assert "borrowed" in run.status_text()
    with pytest.raises(OutOfMemory):
        worker.allocate(2 * GIB)


def test_a_budget_that_is_not_lent_is_never_borrowed(machine):
    machine.run(memory="6Gi")
    worker = machine.run(**BORROWER, max_wait="200ms").worker()
    worker.allocate(GIB)
    with pytest.raises(OutOfMemory):
        worker.allocate(GIB)
    assert "none to borrow" in worker.errors


def test_an_idle_borrower_gives_way_and_comes_back_whole(simulate):
    # A return counts only if the owner had to wait for it.
    machine = simulate(cards="8Gi", checkpoint_ms=500)
    owner = machine.run(**OWNER)
    _, borrower, borrowed = borrow(machine)
    assert card(owner)["lent"] > 3 * GIB
    worker = owner.worker()
    own = worker.keep(5 * GIB, 8)
    assert machine.held_by(borrower) < 2 * GIB and owner.counters()["returns"] > 0
    assert (borrower.read(borrowed), worker.read(own), machine.card()["refusals"]) == (7, 8, 0)


def test_a_busy_borrower_is_paused_for_as_long_as_the_owner_works(machine):
    owner = machine.run(**OWNER)
    run, borrower, borrowed = borrow(machine)
    keep_working(borrower, borrowed)
    worker = owner.busy_worker(5 * GIB)
    run.await_state(borrower, "waiting")
    before, paused = rounds(borrower), run.counters()["paused_seconds"]
    wait_until(lambda: run.counters()["paused_seconds"] > paused + 1, "the pause to be counted")
    assert rounds(borrower) == before
    wait_until(lambda: "waits" in machine.output(GPUSLICE, "status"), "the overview to show it")
    assert str(owner.folder) in machine.output(GPUSLICE, "status")
    worker.kill()
    goes_on(borrower)
    assert machine.card()["refusals"] == 0


def test_a_swap_takes_only_what_the_owner_needs(simulate):
    machine = simulate(cards="2Gi")
    owner = machine.run(memory="1280Mi", lend="true")
    run = machine.run(memory="768Mi", memory_limit="2Gi", swap="true")
    borrower = run.worker()
    addresses = [borrower.keep(128 * MIB, 7) for _ in range(6)]
    keep_working(borrower, addresses[0])
    worker = owner.busy_worker(512 * MIB)
    assert 0 < run.swapped() < 768 * MIB and run.counters()["reclaims"]["park"]["count"] == 0
    worker.kill()
    goes_on(borrower)
    assert list(map(borrower.read, addresses)) == [7] * 6


def test_a_pause_past_max_pause_is_out_of_memory_and_loses_nothing(machine):
    owner = machine.run(**OWNER)
    run, borrower, borrowed = borrow(machine)
    run.set(max_pause="300ms")
    worker = owner.busy_worker(5 * GIB)
    assert borrower.code("cuMemcpyDtoH_v2", OUT, borrowed, 4) == OUT_OF_MEMORY
    worker.kill()
    assert wait_until(lambda: borrower.read(borrowed), "room", despite=OutOfMemory) == 7


def test_the_call_after_a_pause_has_run_out_waits_only_for_max_wait_so_a_program_can_end(machine):
    owner = machine.run(**OWNER)
    run, borrower, borrowed = borrow(machine, max_wait="6s")
    run.set(max_pause="300ms")
    owner.busy_worker(5 * GIB)
    assert borrower.code("cuMemcpyDtoH_v2", OUT, borrowed, 4) == OUT_OF_MEMORY
    run.set(max_pause=FOREVER)
    assert borrower.code("cuMemcpyDtoH_v2", OUT, borrowed, 4) == OUT_OF_MEMORY


def test_busy_borrowers_that_do_not_fit_together_take_turns(machine):
    workers = []
    for _ in range(2):
        _, worker, address = borrow(machine)
        keep_working(worker, address)
        workers.append(worker)
    for worker in 2 * workers:
        goes_on(worker)
    assert machine.card()["refusals"] == 0


def test_a_higher_priority_keeps_borrowed_memory_and_may_be_set_meanwhile(machine):
    first, one, address = borrow(machine, priority="low")
    keep_working(one, address)
    second, other, address = borrow(machine)
    keep_working(other, address)

    def keeps_it():
        wakes, paused = second.counters()["wakes"], first.counters()["paused_seconds"]
        # That is longer than a turn.
        wait_until(lambda: first.counters()["paused_seconds"] > paused + 3, "a long pause")
        return second.counters()["wakes"] == wakes

    # While it is off the CPU it is idle, and so it rightly gives way.
    wait_until(keeps_it, "a long pause with no turn")
    first.output(GPUSLICE, "set", "--priority", "high")
    goes_on(one)
    second.await_state(other, "waiting")


def test_a_limit_is_raised_and_lowered_under_a_running_program(machine):
    run = machine.run(memory="1Gi", swap="false")
    worker = run.worker()
    with pytest.raises(OutOfMemory):
        worker.allocate(3 * GIB)
    run.output(GPUSLICE, "set", "--memory-limit", "4Gi")
    keep_working(worker, worker.keep(3 * GIB, 7))
    run.output(GPUSLICE, "set", "--memory-limit", "2Gi")
    wait_until(lambda: machine.held_by(worker) <= 2 * GIB, "it to leave")
    run.output(GPUSLICE, "set", "--memory-limit", "4 GiB")
    goes_on(worker)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--memory-limit", "1Gi"], "less than the budget"),
        (["--memory-limit", "9Gi"], "8192 MiB"),
        (["--priority", "high", "--max-pause", "soon"], "not a duration"),
        ([], "nothing to set"),
    ],
)
def test_a_bad_change_is_refused_whole(run, flags, cause):
    before = run.grant.read_text()
    done = run.gpuslice("set", *flags)
    assert done.returncode != 0 and cause in done.stderr and run.grant.read_text() == before


def test_a_run_that_stops_lending_has_its_budget_kept_free(machine):
    owner = machine.run(**OWNER)
    _, borrower, borrowed = borrow(machine)
    keep_working(borrower, borrowed)
    owner.output(GPUSLICE, "set", "--lend", "false")
    wait_for(lambda: card(owner)["allowance"], 6 * GIB)
    assert machine.held_by(borrower) <= 2 * GIB


def test_managed_memory_is_not_borrowed(machine):
    worker = machine.run(**BORROWER).worker()
    assert worker.code("cuMemAllocManaged", OUT, 2 * GIB, 1) == OUT_OF_MEMORY
    assert "neither swapped nor parked" in worker.errors
    worker.cuMemAllocManaged(OUT, 128 * MIB, 1)


def test_a_run_that_overbooks_the_card_is_told(machine):
    with machine.run(memory="6Gi"):
        assert "cannot honour" in machine.execute(*run_command("3Gi"), "true").stderr
        assert machine.execute(*run_command("2Gi", memory_limit="8Gi"), "true").stderr == ""
    wait_for(lambda: machine.execute(*run_command("3Gi"), "true").stderr, "")


def test_with_no_arbiter_the_lease_ends_and_the_owner_has_its_memory(machine):
    owner = machine.run(**OWNER)
    run, borrower, borrowed = borrow(machine)
    keep_working(borrower, borrowed)
    with owner.sidecar_stopped(), run.sidecar_stopped():
        worker = owner.worker()
        worker.keep(5 * GIB, 8)
    worker.kill()
    goes_on(borrower)


def test_another_run_takes_over_when_the_arbiter_ends(machine):
    with machine.run(**OWNER):
        _, borrower, borrowed = borrow(machine)
    borrower.allocate(GIB)
    assert borrower.read(borrowed) == 7


def test_a_stopped_borrower_is_passed_over_while_others_can_give(machine):
    owner = machine.run(memory="5Gi", lend="true", swap="false")
    stopped, other = (machine.run(**BORROWER).worker() for _ in range(2))
    address = stopped.keep(2 * GIB, 7)
    keep_working(other, other.keep(4 * GIB, 7))
    stopped.stop()
    owner.worker().allocate(4 * GIB)
    os.kill(stopped.pid, signal.SIGCONT)
    assert stopped.read(address) == 7


def test_a_borrower_with_seconds_of_work_queued_is_paused_and_not_killed(machine):
    owner = machine.run(**OWNER).worker()
    borrower = machine.worker(under=run_command(**BORROWER))
    borrower.keep(5 * GIB, 7)
    kernel = borrower.cuModuleGetFunction(OUT, borrower.cuModuleLoadData(OUT, "no globals"), "sim_spin")
    # It tops its queue up to 10 s whenever it may.
    borrower.do(f"""
def feed(context=call('cuCtxGetCurrent', None)[1], until=time.monotonic()):
    call('cuCtxSetCurrent', context)
    while True:
        while until < time.monotonic() + 10:
            launch({kernel}, 0, [100])
            until = max(until, time.monotonic()) + 0.1
        time.sleep(0.002)
threading.Thread(target=feed, daemon=True).start()""")
    owner.allocate(5 * GIB)
    assert borrower.do("'alive'") == "alive"


def test_a_stopped_borrower_is_killed_with_the_child_that_would_keep_its_memory(machine):
    owner = machine.run(**OWNER).worker()
    borrower = machine.worker(under=run_command(**BORROWER))
    borrower.allocate(5 * GIB)
    borrower.do("fork(linger=True)")
    borrower.stop()
    owner.begin_allocating(5 * GIB)
    assert borrower.wait(2 * PATIENCE) == -signal.SIGKILL and "did not give back" in borrower.errors
    owner.end_call()


def test_a_worker_that_waits_for_a_turn_does_not_hold_up_its_sibling(machine):
    owner, run = machine.run(**OWNER), machine.run(**BORROWER)
    owner.busy_worker(3 * GIB)
    running, waiting = run.busy_worker(2 * GIB), run.worker()
    waiting.begin_allocating(3 * GIB)
    run.await_state(waiting, "waiting")
    running.allocate(200 * MIB)


def test_pytorch_empties_its_cache_and_keeps_its_budget_rather_than_wait_to_borrow(machine, tmp_path):
    gate = Gate("cuMemsetD32_v2", tmp_path)
    owner = machine.run(**OWNER | {"memory": "4Gi"}, memory_limit="7Gi", priority="low").python(env=gate.env)
    owner.do("import torch; torch.cuda.set_device(0)")
    gate.keep_busy(owner)
    owner.do("small, cached = torch.empty(2 << 20), torch.empty(3 << 30)")
    run = machine.run(**BORROWER)
    rival = run.worker()
    rival.begin_allocating(5 * GIB)
    run.await_state(rival, "waiting")
    owner.do("del cached; large = torch.empty(2 << 30)")


def test_beside_a_stranger_a_slow_wake_is_not_taken_for_more_room(simulate):
    machine = simulate(cards="32Gi", restore_ms=300)
    machine.baseline().worker().allocate(24 * GIB - CONTEXT)
    borrowers = [borrow(machine) for _ in range(2)]
    run = borrowers[1][0]
    run.park(borrowers[1][1])
    for _, worker, address in borrowers:
        worker.begin_call("cuMemcpyDtoH_v2", OUT, address, 4)
    assert [worker.end_call() for _, worker, _ in borrowers] == [7, 7]
    assert machine.card()["refusals"] == 0


def test_tenants_of_every_kind_keep_their_data_and_their_budgets(simulate):
    machine = simulate(cards="10Gi")
    kinds = [
        ({"memory": "3Gi", "lend": "true", "swap": "false"}, 2400, 2400),
        ({"memory": "1Gi", "memory_limit": "2Gi"}, 256, 512),
        (BORROWER, 384, 4400),
        (BORROWER, 384, 4000),
        (BORROWER | {"lend": "false"}, 384, 3000),
    ]
    tenants = [
        machine.run(**settings).workload(KIT_PROGRAMS / "tenant.py", seed, *sizes)
        for seed, (settings, *sizes) in enumerate(kinds)
    ]
    for number in range(1, 1 + int(os.environ.get("LENDING_ROUNDS", "5"))):
        for tenant in tenants:
            report = tenant.expect("round")
            assert (report["number"], report["refusals"]) == (number, 0)
    assert machine.card()["refusals"] == 0


def test_a_process_that_can_only_be_swapped_borrows_only_memory_that_a_swap_moves(machine):
    run = machine.run(memory="1536Mi", memory_limit="7Gi", max_wait="300ms")
    exporter, importer = run.worker(), run.worker()
    by_ipc(exporter, importer, 2 * MIB)
    assert exporter.code("cuMemAllocAsync", OUT, 3 * GIB, 0) == OUT_OF_MEMORY
    wait_for(lambda: exporter.code("cuMemAlloc_v2", OUT, 3 * GIB), 0)


def test_a_borrower_does_not_owe_shared_memory_that_it_freed_beside_a_stopped_importer(machine):
    lender, run = machine.run(**OWNER).worker(), machine.run(**BORROWER | {"memory": "2Gi"})
    freer, exporter, importer = (run.worker() for _ in range(3))
    by_ipc(exporter, importer, 2 * MIB)
    address = freer.allocate(3 * GIB)
    freer.cuIpcGetMemHandle([0] * 8, address)
    importer.stop()
    freer.free(address)
    wait_until(lambda: run.charged() <= 3 * CONTEXT + 2 * MIB, "the credit")
    lender.allocate(5 * GIB)


def test_a_lender_that_is_busy_on_one_card_lends_the_other(simulate):
    machine = simulate(cards="8Gi,8Gi")
    lender = machine.run(cards=2, memory="6Gi", lend="true")
    busy, idle = lender.worker(0), lender.worker(1)
    keep_working(busy, busy.keep(GIB, 7))
    address = idle.keep(5 * GIB, 3)
    _, borrower, _ = borrow(machine, card=1)
    borrower.kill()
    assert idle.read(address) == 3
