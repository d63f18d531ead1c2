"""The conformance program on the simulator, and what only the simulator promises."""

import os
import random
import re
import shutil
import signal
import time
from pathlib import Path

import pytest
from kit import proc
from kit.compiler import SHARED, compiled
from kit.paths import DRIVER, SIMULATE
from kit.sizes import CONTEXT, GIB, MIB, PAGE
from kit.takers import managed
from kit.waiting import PATIENCE, wait_for, wait_until
from kit.worker import OUT, OUT_OF_MEMORY, OutOfMemory

OWN_NAMESPACE = ("unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc")
NO_DEVICE, DRIVER_NOT_LOADED, NOT_SUPPORTED = 100, 9, 801
# Allocates and frees until it is killed.
CHURN = """
import random
chance, held = random.Random({seed}), []
while True:
    code, address = call("cuMemAlloc_v2", None, chance.randrange(1, 200 << 20))
    assert code in (0, 2), code
    held.append(address if code == 0 else 0)
    if len(held) > 3:
        assert call("cuMemFree_v2", held.pop(chance.randrange(len(held))))[0] == 0
"""


def listed(worker):
    """NVML's pid and bytes for each process."""
    worker.nvmlInit_v2()
    card = worker.nvmlDeviceGetHandleByIndex_v2(0, OUT)
    worker.do("count, rows = ctypes.c_uint(16), (c_uint64 * 3 * 16)()")
    assert (
        worker.do(f"call('nvmlDeviceGetComputeRunningProcesses_v3', {card}, ctypes.byref(count), rows)[0]")
        == 0
    )
    return worker.do("[[row[0] & 0xFFFFFFFF, row[1]] for row in rows[: count.value]]")


def conformance(machine, *words):
    return machine.start(DRIVER / "conformance", *words).finish(4 * PATIENCE)


@pytest.mark.parametrize("settings", [{}, {"cards": "8Gi,4Gi", "reserved": "480Mi"}], ids=str)
def test_the_simulator_conforms(simulate, settings):
    done = conformance(simulate(**settings))
    assert re.search(r"^[1-9]\d* passed, 0 failed\n\Z", done.stdout, re.MULTILINE), done.stdout
    assert done.returncode == 0


def test_conformance_notices_a_driver_that_differs(simulate):
    done = conformance(simulate(context_size="300Mi"), "a_primary_context")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "0 passed, 1 failed")
    assert "(true, 300, 0), not (true, 518, 0)" in done.stdout


@pytest.mark.parametrize(("ending", "status"), [("exit 7", 7), ("kill -KILL $$", -signal.SIGKILL)])
def test_simulate_keeps_streams_and_status_and_cleans_up(host, tmp_path, ending, status):
    script = f'cat; test -f "$GPU_SIMULATOR_STATE" && echo "$1" >&2; {ending}'
    child = host.start(SIMULATE, "--", "sh", "-c", script, "sh", "two  words", env={"TMPDIR": str(tmp_path)})
    child.send("in")
    done = child.finish()
    assert (done.stdout, done.stderr, done.returncode) == ("in\n", "two  words\n", status)
    wait_until(lambda: not any(tmp_path.iterdir()), "the folder to go")


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("--cards 16 --", "like 16Gi"),
        ("--nvml-pids x --", "local or host"),
        ("--fast 1 --", "one of"),
        ("", "usage"),
    ],
)
def test_simulate_refuses_bad_options(host, options, advice):
    done = host.execute(SIMULATE, *options.split(), "true")
    assert done.returncode == 125
    assert advice in done.stderr


def test_with_no_variable_the_cards_are_found_by_a_link_beside_the_libraries_as_in_a_container(
    host, machine, tmp_path
):
    driver = shutil.copytree(DRIVER, tmp_path / "driver", symlinks=True)
    (driver / "simulator.state").symlink_to(machine.state)
    host.worker(env={"LD_LIBRARY_PATH": str(driver)})
    assert machine.used() == CONTEXT
    assert host.output(driver / "simctl", "status") == machine.output("simctl", "status")


def test_without_cards_the_driver_does_not_start(machine):
    machine.state.write_bytes(b"not a state file")
    worker = machine.python()
    assert (worker.code("cuInit", 0), worker.code("nvmlInit_v2")) == (NO_DEVICE, DRIVER_NOT_LOADED)


def test_visible_devices_reorder_the_cards(simulate):
    machine = simulate(cards="1Gi,2Gi,3Gi")
    worker = machine.worker(env={"CUDA_VISIBLE_DEVICES": f"2,{machine.card()['uuid']}"})
    devices = range(worker.cuDeviceGetCount(OUT))
    assert [worker.cuDeviceTotalMem_v2(OUT, device) for device in devices] == [3 * GIB, GIB]
    assert [card["used"] for card in machine.cards()] == [0, 0, CONTEXT]


def test_a_killed_process_is_free_once_its_forked_child_has_ended(machine):
    first = machine.worker()
    first.allocate(GIB)
    child, _ = first.do("fork(linger=True)")
    first.kill()
    assert machine.held() == {first.pid: CONTEXT + GIB}
    os.kill(child, signal.SIGKILL)
    wait_for(machine.used, 0)
    second = machine.worker()
    assert (machine.held(), machine.peak()) == ({second.pid: CONTEXT}, CONTEXT + GIB)


def test_exec_frees_the_memory(machine):
    worker = machine.worker()
    assert worker.do("os.execv('/bin/sh', ['sh', '-c', 'echo 1; read line'])") == 1
    assert (machine.used(), worker.process.poll()) == (0, None)


def test_a_stopped_process_keeps_its_memory(simulate):
    machine = simulate(cards="2Gi")
    stopped, other = machine.worker(), machine.worker()
    stopped.allocate(1000 * MIB)
    stopped.stop()
    assert [other.code("cuMemAlloc_v2", OUT, size * MIB) for size in (14, 12)] == [OUT_OF_MEMORY, 0]


def test_kills_and_stops_at_any_point_harm_nobody(simulate):
    machine = simulate(cards="1Gi", context_size="0Mi")
    chance, witness = random.Random(1), machine.worker()
    witness.do(
        """
def cycle():
    code, address = call("cuMemAlloc_v2", None, 2 << 20)
    return code or call("cuMemFree_v2", address)[0]
"""
    )
    for seed in range(0, 40, 4):
        victims = [machine.worker() for _ in range(4)]
        for offset, victim in enumerate(victims):
            victim.begin(CHURN.format(seed=seed + offset))
        for _ in range(50):
            blow = chance.choice([signal.SIGSTOP, signal.SIGCONT, signal.SIGCONT])
            os.kill(chance.choice(victims).pid, blow)
            assert set(witness.do("[*{cycle() for _ in range(200)}]")) <= {0, OUT_OF_MEMORY}
        for victim in victims:
            assert victim.process.poll() is None
            victim.kill()
        assert machine.used() == 0
    assert 900 * MIB < machine.peak() <= GIB
    witness.allocate(GIB)


def test_racing_processes_get_each_page_once(simulate):
    machine = simulate(cards="64Gi", context_size="0Mi")
    racers = [machine.worker() for _ in range(4)]
    for racer in racers:
        racer.begin(f"list(iter(lambda: call('cuMemAlloc_v2', None, {PAGE})[0], {OUT_OF_MEMORY})).count(0)")
    assert sum(racer.result() for racer in racers) == 64 * GIB // PAGE


@pytest.mark.alone
def test_1100_processes_share_a_card(simulate):
    machine = simulate(context_size="2Mi")
    parent = machine.python()
    work = "[call('cuInit', 0)[0], call('cuDevicePrimaryCtxRetain', None, 0)[0]]"
    children = dict(parent.do(f"fork({work!r}, linger=True)") for _ in range(1100))
    assert all(codes == [0, 0] for codes in children.values())
    assert (machine.held(), machine.used()) == (dict.fromkeys(children, PAGE), 1100 * PAGE)


def test_an_importer_keeps_a_dead_exporters_block_on_the_card(machine):
    exporter, importers = machine.worker(), [machine.worker(), machine.worker()]
    handle = exporter.cuIpcGetMemHandle([0] * 8, exporter.allocate(100 * MIB))
    for importer in importers:
        assert importer.do(f"open_ipc({handle})[0]") == 0
    for left, victim in zip((3, 2, 1), [exporter, *importers]):
        assert machine.used() == left * CONTEXT + 100 * MIB
        victim.kill()
    assert (machine.used(), machine.peak()) == (0, 3 * CONTEXT + 100 * MIB)


def test_pid_namespaces_share_the_card_but_list_only_their_own_and_inner_ones(machine):
    if machine.execute(*OWN_NAMESPACE, "true").returncode != 0:
        pytest.skip("this machine does not allow user namespaces")
    first, second = (machine.worker(under=OWN_NAMESPACE) for _ in range(2))
    second.allocate(PAGE)
    assert (listed(first), listed(second)) == ([[1, CONTEXT]], [[1, CONTEXT + PAGE]])
    assert machine.used() == 2 * CONTEXT + PAGE
    inner = [int(proc.read(one.pid, f"task/{one.pid}/children")) for one in (first, second)]
    outer = machine.worker()
    assert listed(outer) == [[inner[0], CONTEXT], [inner[1], CONTEXT + PAGE], [outer.pid, CONTEXT]]
    outer.kill()
    second.kill()
    wait_for(machine.used, CONTEXT)


def test_100_000_small_blocks_each_get_a_place_and_a_freed_place_is_used_again(machine):
    """e2e/benchmarks/delays.py shows that they do not slow the next allocation."""
    worker = machine.worker()
    worker.do("blocks = [call('cuMemAlloc_v2', None, 512 + n % 7 * 512) for n in range(100_000)]")
    assert worker.do("len({address for code, address in blocks if code == 0})") == 100_000
    address, used = worker.allocate(4096), machine.used()
    worker.free(address)
    assert (worker.allocate(4096), machine.used()) == (address, used)


def test_large_allocations_take_no_host_memory(machine):
    worker = machine.worker()
    before = proc.resident(worker.pid)
    worker.cuMemsetD8_v2(worker.allocate(15 * GIB), 1, GIB)
    assert proc.resident(worker.pid) - before < 8 * MIB


def test_managed_memory_leaves_the_card_when_freed(machine):
    worker = machine.worker()
    worker.cuMemAllocManaged(OUT, 64 * MIB, 1)
    assert machine.used() == CONTEXT
    give_back = managed(worker, 64 * MIB)
    assert (listed(worker), machine.used()) == ([[worker.pid, CONTEXT]], CONTEXT + 64 * MIB)
    give_back()
    assert (listed(worker), machine.used()) == ([[worker.pid, CONTEXT]], CONTEXT)


def test_nvml_can_list_host_pids(simulate):
    machine = simulate(nvml_pids="host")
    worker = machine.worker()
    (process,) = machine.card()["processes"]
    assert listed(worker) == [[process["host_pid"], CONTEXT]]
    assert not Path(f"/proc/{process['host_pid']}").exists()


def test_a_variable_can_withhold_nvmls_figure_from_one_process(machine):
    worker = machine.worker(env={"GPU_SIMULATOR_NVML_USAGE": "off"})
    assert listed(worker) == [[worker.pid, 2**64 - 1]]
    assert listed(machine.python()) == [[worker.pid, CONTEXT]]


def test_a_small_context_has_a_small_stack(simulate):
    machine = simulate(context_size="64Mi")
    worker = machine.worker()
    assert machine.used() == 64 * MIB
    worker.cuCtxSetLimit(0, 0)
    assert machine.used() == 32 * MIB


def test_a_stack_that_does_not_fit_is_refused(machine):
    worker = machine.worker()
    with pytest.raises(OutOfMemory):
        worker.cuCtxSetLimit(0, 500 << 10)
    assert worker.cuCtxGetLimit(OUT, 0) == 1024


def test_checkpoints_can_be_unsupported(simulate):
    worker = simulate(checkpoint="off").worker()
    assert worker.code("cuCheckpointProcessLock", worker.pid, 0) == NOT_SUPPORTED
    worker.allocate(1)


def test_checkpoints_can_take_time(simulate):
    machine = simulate(checkpoint_ms=200, restore_ms=100)
    worker = machine.worker()
    # Load only adds to a time, so a least time is safe to assert.
    for step, least, used in [("Lock", 0, CONTEXT), ("Checkpoint", 0.2, 0), ("Restore", 0.1, CONTEXT)]:
        began = time.monotonic()
        worker.call(f"cuCheckpointProcess{step}", worker.pid, 0)
        assert time.monotonic() - began >= least
        assert machine.used() == used


def test_functions_from_the_future_work(machine):
    worker = machine.worker()
    for find in ["library('libcuda.so.1')['{}']", "look_up('{}', 13000)"]:
        worker.do(f"echo, out = {find.format('cuEchoFuture')}, (ctypes.c_double * 11)()")
        assert worker.do("echo(out, *map(ctypes.c_int64, range(0, -10, -1)), ctypes.c_float(0.5))") == 0
        assert worker.do("list(out)") == [*range(0, -10, -1), 0.5]
        assert worker.do(f"{find.format('cuMemAllocFuture')}(out, c_uint64({PAGE}))") == 0
    assert worker.do(f"look_up('cuMemAlloc', 99000)(None, c_uint64({4 * PAGE}), out)") == 0
    assert machine.used() == CONTEXT + 6 * PAGE


def test_a_preloaded_library_cannot_capture_the_drivers_own_references(machine, tmp_path):
    source = tmp_path / "interposer.c"
    source.write_text("int cuMemAlloc_v2(void) { return 999; }")
    worker = machine.worker(env={"LD_PRELOAD": str(compiled("cc", source, *SHARED))})
    assert worker.do("library(None).cuMemAlloc_v2()") == 999
    assert worker.do(f"look_up('cuMemAlloc', 13000)((c_uint64 * 1)(), c_uint64({PAGE}))") == 0
    assert machine.used() == CONTEXT + PAGE
