"""Reclaim, and the thread that does it, leave a program as it was."""

import subprocess

import pytest
from kit import proc
from kit.hoarding import cached, hoarder
from kit.sizes import CONTEXT, GIB, MIB
from kit.waiting import wait_until
from kit.worker import OUT

NEW_USER_NAMESPACE = 0x10000000
HEAP = """
import ctypes
libc = ctypes.CDLL(None)
libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
blocks = [libc.malloc(100 << 10) for _ in range(4000)]
"""
FILL = "for block in blocks: ctypes.memset(block, 1, 100 << 10)"


def test_a_cache_is_left_while_a_kernel_runs_which_may_be_waiting_for_a_later_launch(machine):
    run = machine.run(step_timeout="2s")
    worker = hoarder(run, GIB)
    worker.launch("sim_spin", 600_000, stream=worker.cuStreamCreate(OUT, 1))
    assert "did not answer" not in run.reclaim("caches")
    assert cached(worker) == GIB
    worker.launch("sim_nop")


def test_launches_wait_while_the_cache_of_a_process_that_always_has_work_queued_is_emptied(run):
    worker = hoarder(run, GIB)
    spin = worker.cuModuleGetFunction(OUT, worker.cuModuleLoadData(OUT, "no globals"), "sim_spin")
    worker.do(
        f"""
import time
def keep_busy():
    while torch.cuda.allocator.reserved:
        torch.cuda.current_device()
        launch({spin}, 0, [20])
        time.sleep(0.019)
threading.Thread(target=keep_busy, daemon=True).start()
"""
    )
    run.reclaim("caches")
    assert run.machine.held_by(worker) == CONTEXT


def test_pytorchs_cache_is_left_once_a_graph_may_use_its_blocks(run):
    worker = hoarder(run, GIB)
    stream = worker.cuStreamCreate(OUT, 1)
    worker.cuStreamBeginCapture_v2(stream, 0)
    worker.cuStreamEndCapture(stream, OUT)
    run.reclaim("caches")
    assert cached(worker) == GIB


def test_a_process_with_a_large_heap_can_enter_a_user_namespace(run):
    if subprocess.run(["unshare", "--user", "true"], check=False).returncode:
        pytest.skip("this machine has no user namespaces")
    worker = run.python()
    worker.do(HEAP)
    assert len(proc.threads(worker.pid)) == 2
    assert worker.do(f"libc.unshare({NEW_USER_NAMESPACE})") == 0


def test_under_a_limit_on_addresses_a_large_heap_gets_no_thread(run):
    worker = run.python()
    worker.do(f"import resource; resource.setrlimit(resource.RLIMIT_AS, ({GIB}, {GIB}))")
    worker.do(HEAP + FILL)
    assert len(proc.threads(worker.pid)) == 1


def test_a_heap_that_is_allocated_first_and_filled_later_is_trimmed(machine):
    worker = machine.run(idle_after="200ms").python()
    worker.do(HEAP + FILL + "\nfor block in blocks[:-1]: libc.free(block)")
    wait_until(lambda: proc.resident(worker.pid) < 100 * MIB, "the trim")


def test_doctor_leaves_the_peak_and_the_counters_alone(run):
    run.worker()
    before = run.status()["cards"][0]["peak"]
    run.gpuslice("doctor")
    status = run.status()
    assert run.machine.peak() == 2 * CONTEXT
    assert (status["cards"][0]["peak"], status["counters"]["wakes"]) == (before, 0)
