"""Urgent work computes first, busy runs get their shares, and no hold lasts."""

import mmap
import os
import random
import signal
import socket
from pathlib import Path

import pytest
from kit import proc
from kit.run import servants
from kit.sizes import GIB, MIB
from kit.stalls import slowed
from kit.terminal import Terminal
from kit.waiting import wait_for, wait_until
from kit.worker import OUT

FOREVER_MS = 600_000
PER_THREAD = 2


def compute(run):
    return run.status()["compute"]


def await_in_force(*runs, in_force=True):
    for run in runs:
        wait_for(lambda run=run: compute(run)["in_force"], in_force)


def kernel(worker, name):
    return worker.cuModuleGetFunction(OUT, worker.cuModuleLoadData(OUT, "no globals"), name)


class Pair:
    """A `high` run and a `low` one, with a worker each."""

    def __init__(self, machine, high=(), low=()):
        self.high = machine.run(**{"memory": "2Gi", "priority": "high", **dict(high)})
        self.low = machine.run(**{"memory": "2Gi", "priority": "low", "swap": "true", **dict(low)})
        self.urgent, self.trainer = self.high.worker(), self.low.worker()
        self.nop = kernel(self.trainer, "sim_nop")
        await_in_force(self.high, self.low)

    def is_held(self, source=None):
        """Whether the trainer is held while it runs this a few times."""
        before = compute(self.low)["held_seconds"]
        call = source or f"launch({self.nop}, 0, ())"
        assert self.trainer.do(f"[({call}, time.sleep(0.001))[0][0] for _ in range(3)]") == [0] * 3
        return compute(self.low)["held_seconds"] > before

    def await_held(self, source=None):
        wait_until(lambda: not self.is_held("[0]") and self.is_held(source), f"{source} to be held")

    def await_free(self):
        wait_until(lambda: not self.is_held(), "the trainer to go freely")


@pytest.fixture
def pair(machine):
    return Pair(machine)


@pytest.fixture
def busy(pair):
    pair.urgent.launch("sim_spin", FOREVER_MS)
    pair.await_held()
    return pair


def test_every_way_to_queue_work_is_held_and_still_gets_its_turn(busy):
    trainer, nop = busy.trainer, busy.nop
    data, stream = trainer.keep(MIB, 0), trainer.cuStreamCreate(OUT, 1)
    trainer.cuStreamBeginCapture_v2(stream, 0)
    trainer.launch("sim_add", data, 1, 1, stream=stream)
    graph = trainer.cuGraphInstantiateWithFlags(OUT, trainer.cuStreamEndCapture(stream, OUT), 0)
    assert trainer.read(data) == 0
    one = 1 << 32 | 1
    for call in [
        ("cuLaunchKernel_ptsz", nop, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0),
        ("cuLaunchKernelEx", [one, one, one, 0, stream, 0, 0], nop, 0, 0),
        ("cuGraphLaunch", graph, stream),
        ("cuMemcpyDtoDAsync_v2", data + 8, data, 4, stream),
        ("cuMemcpyHtoD_v2", data + 16, [7], 4),
        ("cuMemsetD32Async", data + 24, 9, 1, stream),
    ]:
        busy.await_held(f"call(*{call})")
    replays, *others = (trainer.read(data + offset) for offset in (0, 8, 16, 24))
    assert replays > 0 and replays % 3 == 0 and others == [replays, 7, 9]
    wait_until(lambda: compute(busy.high)["on_card_seconds"] > 0, "the urgent work to be counted")
    assert compute(busy.high)["held_seconds"] == 0


@pytest.mark.parametrize("stream", [0, PER_THREAD])
def test_holds_end_when_the_urgent_process_stops_or_dies(pair, stream):
    assert not pair.is_held()
    pair.urgent.launch("sim_spin", FOREVER_MS, stream=stream)
    for change in (signal.SIGSTOP, signal.SIGKILL):
        os.kill(pair.urgent.pid, signal.SIGCONT)
        wait_until(lambda: pair.is_held() and pair.is_held(), "the trainer to be held")
        os.kill(pair.urgent.pid, change)
        pair.await_free()


def test_little_work_is_queued_and_status_names_the_longest(pair):
    trainer, spin = pair.trainer, kernel(pair.trainer, "sim_spin")
    events = [trainer.cuEventCreate(OUT, 2) for _ in range(10)]
    step = f"launch({spin}, 0, [20]), call('cuEventRecord', event, 0), call('cuEventQuery', earlier)[0]"
    answers = trainer.do(f"[({step})[2] for event, earlier in zip({events}, {events[-3:] + events})]")
    assert answers == [0] * 10
    wait_until(lambda: compute(pair.high)["longest_below_seconds"] >= 0.019, "the kernel's length")
    named = "the longest kernel or graph of a lower priority takes"
    wait_until(lambda: named in pair.high.status_text(), "status to name it")
    assert "priority low: on the card" in pair.low.status_text()


def test_a_kernel_that_does_not_end_keeps_no_later_launch_from_being_queued(pair):
    pair.trainer.launch("sim_spin", FOREVER_MS)
    assert pair.trainer.do(f"sum(launch({pair.nop}, 0, ())[0] for _ in range(1000))") == 0


def keep_adding(worker, size, spin_ms=0):
    """Has a thread add to a word for ever. Returns a check that no addition has failed or been lost."""
    data, add = worker.keep(size, 0), kernel(worker, "sim_add")
    worker.do(f"add, data, codes, alone = {add}, {data}, [], threading.Lock()")
    worker.do(f"spin, spin_ms = {kernel(worker, 'sim_spin')}, {spin_ms}")
    worker.do(ADD)

    def goes_on():
        before = worker.do("len(codes)")
        wait_until(lambda: worker.do("len(codes)") > before, "another addition")
        worker.do(
            "with alone: seen = [len(codes), set(codes) == {0}, call('cuMemcpyDtoH_v2', None, data, 4)]"
        )
        count, *found = worker.do("seen")
        assert found == [True, [0, count]]

    return goes_on


ADD = """
def adding(context=call("cuCtxGetCurrent", None)[1]):
    call("cuCtxSetCurrent", context)
    while not time.sleep(0.001):
        with alone:
            codes.append(launch(add, 0, [data, 1, 1])[0])
        if spin_ms:
            launch(spin, 0, [spin_ms])
threading.Thread(target=adding, daemon=True).start()
"""


@pytest.mark.parametrize("depth", ["swap", "park"])
def test_a_process_can_leave_the_card_while_it_is_held(busy, depth):
    # Long kernels are held for long. A short hold would end during the swap, and the park find it waking.
    goes_on = keep_adding(busy.trainer, 8 * MIB, spin_ms=30)
    said = []

    def has_left():
        said.append(busy.low.reclaim(depth))
        return busy.low.counters()["reclaims"][depth]["count"]

    wait_until(has_left, lambda: f"a {depth}, after {len(said)} tries:\n{said[-1]}{busy.low.status_text()}")
    goes_on()


def test_a_borrower_can_be_paused_while_it_is_held(simulate):
    owner = {"memory": "6Gi", "lend": "true"}
    pair = Pair(simulate(cards="8Gi"), owner, {"memory": "1Gi", "memory_limit": "7Gi", "swap": "false"})
    goes_on = keep_adding(pair.trainer, 5 * GIB)
    pair.urgent.launch("sim_spin", FOREVER_MS)
    wait_until(lambda: compute(pair.low)["held_seconds"], "a hold")
    pair.urgent.allocate(5 * GIB)
    assert pair.low.machine.held_by(pair.trainer) < 2 * GIB
    pair.high.close()
    goes_on()


def test_a_process_that_is_held_can_fork_and_end_its_streams_and_contexts(busy):
    trainer = busy.trainer
    assert trainer.do("fork('1')")[1] == 1
    for _ in range(2):
        context, stream = trainer.cuCtxCreate_v2(OUT, 0, 0), trainer.cuStreamCreate(OUT, 1)
        trainer.launch("sim_spin", 5, stream=stream)
        trainer.cuStreamDestroy_v2(stream)
        trainer.launch("sim_spin", 5)
        trainer.cuCtxDestroy_v2(context)
    busy.await_held()


def test_top_shows_the_parts_of_the_time_on_the_card_and_held(busy):
    keep_adding(busy.trainer, MIB)
    for run, parts in ((busy.high, r"[1-9]\d*%, held 0%"), (busy.low, r"\d+%, held [1-9]\d*%")):
        terminal = Terminal(run.machine, env={"GPUSLICE_DIR": str(run.folder)})
        terminal.enter("gpuslice top")
        terminal.await_match(f"on the card {parts}")


def test_rubbish_on_the_board_hurts_nobody_and_wears_off(pair):
    with socket.socket(socket.AF_UNIX) as asker:
        asker.connect(str(pair.low.folder / "grant/compute-0.sock"))
        _, (board,), *_ = socket.recv_fds(asker, 4096, 1)
    with open(board, "r+b") as file, mmap.mmap(board, 0) as memory:
        with pytest.raises(PermissionError):
            file.truncate(0)
        for rubbish in (b"\xff" * len(memory), random.Random(1).randbytes(len(memory))):
            # The heartbeat stays, or the board would just be put aside.
            memory[8:] = rubbish[8:]
            pair.urgent.launch("sim_nop")
            pair.await_free()

    def is_held_again():
        pair.urgent.launch("sim_spin", FOREVER_MS)
        return pair.is_held()

    wait_until(is_held_again, "priorities to work again")


def test_with_no_sidecar_the_drivers_time_slices_decide_until_one_is_back(busy):
    with busy.high.sidecar_stopped(), busy.low.sidecar_stopped():
        await_in_force(busy.low, in_force=False)
        # Status says the same of a process whose agent is only late.
        wait_until(lambda: not busy.is_held() and "time slices decide" in busy.low.status_text(), "no holds")
    for run in (busy.high, busy.low):
        os.kill(*servants(run.folder, "sidecar"), signal.SIGKILL)
    await_in_force(busy.low)
    busy.await_held()


def test_equals_pay_nothing_until_they_are_given_weights_and_then_get_their_shares(machine):
    runs = [machine.run(memory=GIB, priority="low") for _ in range(2)]
    workers = [run.worker() for run in runs]
    # One launches short kernels and one long ones, so counting launches would not do.
    for worker, micros in zip(workers, (2000, 12000)):
        worker.do(f"work, micros, done = {kernel(worker, 'sim_work')}, {micros}, [0]")
        worker.do(TRAIN)

    def has_share(least, most):
        before = [worker.do("done[0]") for worker in workers]
        wait_until(
            lambda: sum(worker.do("done[0]") for worker in workers) > sum(before) + 1e6, "a second of work"
        )
        first, second = (worker.do("done[0]") - start for worker, start in zip(workers, before))
        return least < first / (first + second) < most

    wait_until(lambda: has_share(0.42, 0.58), "equal time slices")
    assert not any(list(run.folder.glob("grant/*.sock")) or compute(run)["on_card_seconds"] for run in runs)
    threads = os.listdir(f"/proc/{workers[0].pid}/task")
    assert not any("watch" in proc.read(workers[0].pid, f"task/{thread}/comm") for thread in threads)
    for run, weight in zip(runs, (75, 25)):
        run.set(compute_weight=weight)
    await_in_force(*runs)
    wait_until(lambda: has_share(0.7, 0.8), "shares of 75 and 25")


TRAIN = """
def train(context=call("cuCtxGetCurrent", None)[1]):
    call("cuCtxSetCurrent", context)
    while all(launch(work, 0, [micros])[0] == 0 for _ in range(24000 // micros)):
        call("cuCtxSynchronize")
        done[0] += 24000
threading.Thread(target=train, daemon=True).start()
"""


def test_urgent_work_is_still_seen_after_a_capture(machine):
    pair = Pair(machine)
    stream = pair.urgent.cuStreamCreate(OUT, 1)
    pair.urgent.launch("sim_spin", FOREVER_MS)
    pair.urgent.cuStreamBeginCapture_v2(stream, 2)
    wait_until(lambda: not pair.is_held(), "the claim to lapse")
    pair.urgent.cuStreamEndCapture(stream, OUT)
    wait_until(pair.is_held, "the claim to come back")


def test_an_event_of_the_shims_spoils_no_capture_of_another_thread(machine):
    pair = Pair(machine)
    worker = pair.low.worker(env=slowed("cuEventRecord", 50))
    stream, context = worker.cuStreamCreate(OUT, 0), worker.cuCtxGetCurrent(OUT)
    worker.do("word = (c_uint64 * 1)()")
    read = f"call('cuMemcpyDtoH_v2', word, {worker.keep(MIB, 7)}, 4)"
    worker.do(f"thread = threading.Thread(target=lambda: (call('cuCtxSetCurrent', {context}), {read}))")
    threads = Path(f"/proc/{worker.pid}/task")
    wait_until(lambda: any("watch" in name.read_text() for name in threads.glob("*/comm")), "a place")
    # The shim times new work, with an event before it and one after. The capture begins during the second.
    copy = "thread.start()\nwhile not word[0]: time.sleep(0.001)"
    worker.do(f"{copy}\ntime.sleep(0.025); call('cuStreamBeginCapture_v2', {stream}, 2)")
    worker.do("thread.join()")
    worker.cuStreamEndCapture(stream, OUT)
