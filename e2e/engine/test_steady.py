"""Calls that keep being repeated are answered in slots, and no fault there reaches another caller.

KILLS=N kills the executor that many times, and twenty workers for each, for a longer run.
"""

from __future__ import annotations

import contextlib
import copy
import ctypes
import itertools
import multiprocessing
import os
import random
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gpuslice
import numpy as np
import pytest
import torch
from nets import Apply, mlp
from tools import assert_close, command, entry, executor, status, together, wait_until
from torch import nn

KILLS = int(os.environ.get("KILLS", 1))
fork = multiprocessing.get_context("fork")
ROW = np.ones((1, 300), np.float32)


def settle(shared: Any, name: str, *args: Any) -> None:
    """Until this process makes such calls in a slot. On the CPU, a model must have had batches first."""
    before = entry(name)["steady"]

    def is_steady() -> bool:
        # One of them must also have been quick, which the first few may not be.
        together(shared, [args] * 6)
        for _ in range(70):
            shared(*args)
        return bool(entry(name)["steady"] >= before + 70)

    wait_until(is_steady)


def doubling(name: str) -> Any:
    shared = gpuslice.share(Apply(lambda self, x: (x * 2, x.sum(1))), name=name)
    settle(shared, name, ROW)
    return shared


class Workers:
    """Each stamps its calls, and counts the right answers. Any other answer ends it."""

    def __init__(self, shared: Any, excused: tuple[type[Exception], ...] = ()) -> None:
        self._shared, self._excused = shared, excused
        self._counts = fork.RawArray("q", 64)
        self.processes: dict[int, Any] = {}

    def _work(self, number: int) -> None:
        for call in itertools.count():
            stamp = number * 500 + call % 500
            with contextlib.suppress(*self._excused):
                doubled, total = self._shared(ROW * stamp)
                assert (doubled == 2 * stamp).all() and total == ROW.size * stamp, (stamp, doubled, total)
                self._counts[number] += 1

    def start(self, work: Callable[[], None] | None = None) -> int:
        number = next(each for each in range(64) if each not in self.processes)
        self._counts[number] = 0
        self.processes[number] = fork.Process(target=work or (lambda: self._work(number)), daemon=True)
        self.processes[number].start()
        return number

    def await_answers(self, numbers: list[int], count: int = 100) -> None:
        goals = {number: self._counts[number] + count for number in numbers}

        def have_come() -> bool:
            assert all(self.processes[number].is_alive() for number in numbers)
            return all(self._counts[number] >= goal for number, goal in goals.items())

        wait_until(have_come)

    def kill(self, number: int) -> None:
        process = self.processes.pop(number)
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL


@contextlib.contextmanager
def load(name: str, *excused: type[Exception]) -> Iterator[tuple[Workers, Callable[[], None]]]:
    """Gives three workers, and a function that waits until they have had more answers in their slots."""
    workers = Workers(doubling(name), excused)
    witnesses = [workers.start() for _ in range(3)]

    def go_on() -> None:
        before = entry(name)["steady"]
        wait_until(lambda: entry(name)["steady"] >= before + 300)
        workers.await_answers(witnesses)

    try:
        go_on()
        yield workers, go_on
        go_on()
    finally:
        for number in list(workers.processes):
            workers.kill(number)


def test_every_change_to_the_model_counts_in_the_next_steady_call() -> None:
    local, x = Apply(lambda self, x: self.net(x) * self.scale, net=mlp(), scale=1), torch.randn(1, 8)
    shared = gpuslice.share(local, name="changing")
    weights = {name: value + 1 for name, value in local.state_dict().items()}
    for change in [
        lambda model: model.load_state_dict(weights),
        lambda model: setattr(model, "scale", 3),
        lambda model: model.net[2].bias.zero_(),
        lambda model: model.net.register_forward_hook(lambda module, inputs, output: -output),
    ]:
        settle(shared, "changing", x)
        kept = shared(x)
        before = kept.clone()
        change(shared), change(local)
        assert_close(shared(x), local(x))
        assert torch.equal(kept, before) and not torch.allclose(kept, local(x))


def test_a_call_that_only_resembles_a_steady_one_gets_its_own_answer() -> None:
    local = Apply(lambda self, x, y: (x @ y.T, x * (x is y)))
    shared = gpuslice.share(local, name="resembling")
    x, y, z = torch.randn(3, 2, 2)
    settle(shared, "resembling", x, y)
    assert_close(shared(x, z.T), local(x, z.T))
    assert_close(shared(x, x), local(x, x))
    assert_close(shared(x.double(), y.double()), local(x.double(), y.double()))
    assert [type(each) for each in shared(x.numpy(), y.numpy())] == [np.ndarray] * 2
    with torch.autocast("cpu", torch.bfloat16):
        assert shared(x, y)[0].dtype == torch.bfloat16
    with torch.enable_grad(), pytest.raises(gpuslice.InvalidCall, match="no gradient"):
        shared(x.clone().requires_grad_(), y)


@pytest.mark.parametrize("dtype", [str, object, "datetime64[D]", ">f4"])
def test_an_array_that_is_not_of_plain_numbers_counts_in_each_steady_call(dtype: Any) -> None:
    shared = gpuslice.share(Apply(lambda self, count, x: x * int(count.astype(int)[0])), name="odd")
    two, three = (np.array([count]).astype(dtype) for count in (2, 3))
    x = torch.randn(1, 8)
    settle(shared, "odd", two, x)
    assert_close(shared(three, x), x * 3)
    assert_close(shared(two, x + 1), (x + 1) * 2)


def test_a_change_to_an_equal_model_does_not_reach_this_ones_slot() -> None:
    local, x = mlp(), torch.randn(1, 8)
    first, second = (gpuslice.share(copy.deepcopy(local), name="equal") for _ in range(2))
    settle(first, "equal", x)
    second.load_state_dict({name: value * 0 for name, value in local.state_dict().items()})
    assert_close(first(x), local(x))
    assert not second(x).any()


def test_a_change_by_the_models_own_thread_counts_also_once_that_has_ended(tmp_path: Path) -> None:
    class Reloading(nn.Module):
        scale = 1

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return x * self.scale

        def watch(self, folder: Path) -> None:
            def reload() -> None:
                (folder / "order").read_text()
                self.scale = 2

            threading.Thread(target=reload, name="reloader").start()

    os.mkfifo(tmp_path / "order")
    has_ended = gpuslice.share(lambda: "reloader" not in [each.name for each in threading.enumerate()])
    shared = gpuslice.share(Reloading().eval(), name="reloading")
    settle(shared, "reloading", ROW)
    shared.watch(tmp_path)
    assert all(shared(ROW)[0, 0] == 1 for _ in range(20))
    (tmp_path / "order").write_text("")
    wait_until(has_ended)
    assert [result[0, 0] for result in together(shared, [ROW] * 6, 1)[0]] == [2] * 6


def test_workers_that_are_killed_or_stopped_at_any_point_harm_no_other() -> None:
    choose = random.Random(1)
    with load("killed") as (workers, go_on):
        for _ in range(2 * KILLS):
            victims = [workers.start() for _ in range(10)]
            # Some have a slot by then, and some are still asking for one.
            workers.await_answers(victims[:3], 10)
            for number in victims:
                time.sleep(choose.random() / 500)
                os.kill(workers.processes[number].pid, choose.choice([signal.SIGKILL, signal.SIGSTOP]))
            go_on()
            for number in victims:
                workers.kill(number)


def test_a_worker_that_scribbles_on_its_slot_harms_no_other() -> None:
    def writable() -> set[str]:
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {line.split()[0] for line in lines if "memfd:gpuslice" in line and " rw-s " in line}

    def scribble() -> None:
        shared, inherited, choose = gpuslice.model("scribbled"), writable(), random.Random(1)
        settle(shared, "scribbled", ROW)
        spans = [[int(end, 16) for end in span.split("-")] for span in writable() - inherited]
        # A slot is one page here, and a channel's segment many.
        (start,) = [start for start, end in spans if end - start == 4096]
        while True:
            ctypes.memmove(start, choose.randbytes(4096), 4096)
            scribbles.value += 1

    scribbles, restarts = fork.RawValue("q"), status()["engine"]["restarts"]
    with load("scribbled") as (workers, go_on):
        workers.start(scribble)
        wait_until(lambda: scribbles.value > 1000)
        go_on()
    assert status()["engine"]["restarts"] == restarts


def test_an_executor_that_is_stopped_or_killed_at_any_point_gives_no_wrong_answer() -> None:
    # `status` may not list an executor that has no card.
    choose, find_pid = random.Random(1), gpuslice.share(os.getpid)
    # A call that was going through the sidecar at that moment is lost.
    with load("restarted", gpuslice.Unavailable) as (_, go_on):
        impatient = gpuslice.model("restarted").with_timeout(0.1)
        settle(impatient.with_timeout(None), "restarted", ROW)
        pid = find_pid()
        os.kill(pid, signal.SIGSTOP)
        try:
            with pytest.raises(gpuslice.Timeout):
                while True:
                    impatient(ROW)
            # The workers give up on their slots, and call the sidecar.
            wait_until(lambda: entry("restarted")["queued"])
        finally:
            os.kill(pid, signal.SIGCONT)
        assert (impatient.with_timeout(None)(ROW * 3)[0] == 6).all()
        for _ in range(KILLS):
            go_on()
            pid, restarts = find_pid(), status()["engine"]["restarts"]
            time.sleep(choose.random() / 100)
            os.kill(pid, signal.SIGKILL)
            wait_until(lambda restarts=restarts: status()["engine"]["restarts"] > restarts)


def test_a_bad_index_in_a_slot_fails_only_its_own_call() -> None:
    local = nn.Embedding(10, 4).eval()
    shared, good, failed = gpuslice.share(local, name="indices"), torch.tensor([[3]]), threading.Event()
    settle(shared, "indices", good)
    results = []

    def call_until_failed() -> None:
        while not failed.is_set():
            results.append(shared(good))
        results.append(None)

    neighbour = threading.Thread(target=call_until_failed)
    neighbour.start()
    try:
        settle(shared, "indices", good)
        with pytest.raises(gpuslice.ModelError):
            shared(torch.tensor([[99]]))
    finally:
        failed.set()
        neighbour.join()
    assert results.pop() is None
    assert_close(torch.cat(results), local(good).expand(len(results), 1, 4))


@pytest.mark.card
def test_steady_calls_go_on_while_the_executor_is_taken_off_the_card() -> None:
    restarts = status()["engine"]["restarts"]
    with load("parked") as (workers, go_on):
        for _ in range(2):
            for process in workers.processes.values():
                os.kill(process.pid, signal.SIGSTOP)
            wait_until(lambda: command("reclaim", "--force") and executor()["state"] == "parked")
            for process in workers.processes.values():
                os.kill(process.pid, signal.SIGCONT)
            go_on()
            # This one meets the calls wherever they are.
            command("reclaim", "--force")
            go_on()
    assert status()["engine"]["restarts"] == restarts
