"""Kills, forks and execs: a charge lasts exactly as long as its process's memory does."""

import pytest
from kit.sizes import BUDGET, CONTEXT, GIB, MIB
from kit.stalls import slowed
from kit.waiting import PATIENCE, wait_for
from kit.worker import OUT, OutOfMemory

PROCESS_LIMIT = 1024


@pytest.mark.parametrize("sidecar", ["up", "down"])
def test_a_killed_processes_bytes_come_back_though_nobody_asks_for_them(run, sidecar):
    survivor = run.worker()
    if sidecar == "down":
        run.take_sidecar_down()
    for _ in range(3):
        doomed = run.worker()
        doomed.allocate(500 * MIB)
        assert survivor.nvml_memory()["used"] == 2 * CONTEXT + 500 * MIB
        doomed.kill()
        wait_for(lambda: survivor.nvml_memory()["used"], CONTEXT)


def test_an_allocation_straight_after_a_death_gets_the_dead_processes_room_even_with_reclaim_off(fenced):
    survivor, doomed = fenced.worker(), fenced.worker()
    doomed.allocate(900 * MIB)
    doomed.kill()
    survivor.allocate(BUDGET - CONTEXT)
    assert fenced.await_exact() == BUDGET


def test_a_forked_childs_exit_leaves_its_parents_charge(fenced):
    parent = fenced.worker()
    parent.allocate(GIB)
    parent.do("""fork("call('cuInit', 0)")""")
    parent.do("fork()")
    wait_for(lambda: [entry["pid"] for entry in fenced.status()["processes"]], [parent.pid])
    with pytest.raises(OutOfMemory):
        parent.allocate(GIB)
    assert fenced.await_exact() == CONTEXT + GIB


def test_a_fork_waits_until_the_shim_has_started_nvml(fenced):
    """NVML takes glibc's lock on the exit handlers as it starts. A child that inherited it could not exit."""
    parent = fenced.worker(env=slowed("nvmlInit_v2", 3000, "-DTELLS"))
    parent.do("""fork("os.write(2, b'forked' + bytes([10]))")""")
    wait_for(lambda: parent.errors, "nvmlInit_v2 returned\nforked\n")


def test_a_child_that_is_forked_before_cuda_starts_is_charged_in_its_own_name(fenced):
    parent = fenced.python()
    parent.nvml_memory()
    work = "[call('cuInit', 0)[0], call('cuDevicePrimaryCtxRetain', None, 0)[0]]"
    child, codes = parent.do(f"fork({work!r}, linger=True)")
    parent.use(0)
    assert (codes, fenced.await_exact()) == ([0, 0], 2 * CONTEXT)
    assert {entry["pid"] for entry in fenced.status()["processes"]} == {parent.pid, child}


def test_a_parked_processes_child_gets_the_drivers_answer_and_does_not_block(run):
    parent, question = run.worker(), """fork("call('cuMemAlloc_v2', None, 1)[0]")[1]"""
    run.park(parent)
    assert parent.do(question) == run.machine.worker().do(question)
    assert run.state(parent) == "parked"


def test_exec_gives_back_the_old_programs_charge(fenced):
    worker = fenced.worker()
    worker.allocate(GIB)
    worker.do("say(True) or os.execv(sys.executable, [sys.executable, '-S', *sys.argv])")
    worker.use(0)
    assert fenced.await_exact() == CONTEXT


def test_closing_every_descriptor_or_ending_the_first_cuda_thread_does_not_drop_the_charge(fenced):
    worker = fenced.python()
    worker.do("thread = threading.Thread(target=call, args=('cuInit', 0)); thread.start(); thread.join()")
    worker.use(0)
    worker.allocate(500 * MIB)
    worker.do("os.closerange(3, 4096)")
    # A process that was taken for dead would have been reaped by the time that this later one is.
    fenced.worker().kill()
    assert fenced.await_exact() == CONTEXT + 500 * MIB
    assert fenced.state(worker) in ("active", "idle")


def test_processes_that_are_stopped_in_the_middle_of_allocating_hold_nobody_up(fenced):
    churner, worker = fenced.worker(), fenced.worker()
    churner.do("say(True)\nwhile True: call('cuMemFree_v2', call('cuMemAlloc_v2', None, 2 << 20)[1])")
    for _ in range(200):
        churner.stop()
        worker.free(worker.allocate(500 * MIB))
        churner.resume()
    churner.kill()
    assert fenced.await_exact() == CONTEXT


@pytest.mark.alone
def test_1024_processes_get_a_seat_and_the_next_is_refused_until_one_ends(run, build):
    last = run.python()
    last.cuInit(0)
    crowd = run.start(build("crowd", "-lcuda"), PROCESS_LIMIT - 1)
    assert crowd.line(4 * PATIENCE) == "seated"
    assert len(run.status()["processes"]) == PROCESS_LIMIT

    extra = run.python()
    assert extra.code("cuInit", 0) != 0 and extra.code("cuDevicePrimaryCtxRetain", OUT, 0) != 0
    (line,) = extra.errors.splitlines()
    assert str(PROCESS_LIMIT) in line and run.machine.peak() == 0

    last.kill()
    wait_for(lambda: extra.code("cuInit", 0), 0)
    extra.use(0)
    assert run.await_exact() == CONTEXT
