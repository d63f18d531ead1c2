"""The executor's loops: one that takes each model's link, and one on each model's thread."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import socket
import sys
import threading
import time
import traceback
from typing import Any, BinaryIO

from gpuslice import _scope
from gpuslice._executor import frameworks, link, loading, models, turns
from gpuslice._executor.batcher import Batcher
from gpuslice._executor.failures import Spoiled, describe, is_out_of_memory
from gpuslice._executor.journal import Unrestorable
from gpuslice._executor.link import Closed, Link
from gpuslice._executor.runner import Runner, Turn
from gpuslice._executor.served import Served
from gpuslice._executor.steady import Steady
from gpuslice._tensors import loaded_torch
from gpuslice._wire import BATCH, CALL_SLOT, CONTROL, HEAD, NESTED, SPIN

# What it takes to get the next batch onto the card: seconds, and seconds for each byte of its inputs.
_LEAD, _LEAD_A_BYTE = 0.000_25, 1 / 25e9
# How late a sleep may end, and so how long before an event this spins. In seconds.
_OVERSLEEP = 0.000_3
# A model's changes are saved after this long without a call, in seconds.
_IDLE = 0.1
# How long one model's Python may keep another's waiting, in seconds.
_SWITCH = 0.000_5

_counting = threading.Lock()


def run(first: socket.socket) -> None:
    """The process ends with this link, at once: the sidecar has all that it has saved."""
    sys.setswitchinterval(_SWITCH)
    _scope.serve_imports()
    frameworks.prepare()
    first.setblocking(True)
    with contextlib.suppress(Closed):
        while True:
            _, descriptor = link.receive(first)
            if descriptor is None:
                sys.exit("gpuslice: the executor has no descriptor left for another model")
            threading.Thread(
                target=_serve, args=(Link(socket.socket(fileno=descriptor)),), daemon=True
            ).start()
    os._exit(0)


def _serve(own: Link) -> None:
    with _counting:
        Batcher.threads += 1
    try:
        _load_and_serve(own)
    except Closed:
        pass
    except Spoiled as spoiled:
        doing = "running a model, one of whose kernels failed. It starts again with all of its models"
        own.report(
            op="spoiled",
            failure=describe(spoiled.__cause__ or spoiled, doing),
            begun=list(models.begun),
            has_slots=Steady.is_used,
        )
        os._exit(1)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    own.close()
    turns.card.enter(turns.SHARED)
    gc.collect()
    turns.card.leave()
    models.empty_cache()
    with _counting:
        Batcher.threads -= 1


def _load_and_serve(own: Link) -> None:
    saved: dict[int, BinaryIO] = {}
    with contextlib.ExitStack() as files:
        while True:
            frame, file = own.receive()
            assert frame[1] == CONTROL
            order = json.loads(frame[HEAD.size :])
            if file is not None:
                files.enter_context(file)
            if order["op"] == "load":
                break
            assert file is not None
            saved[order["number"]] = file
        model = _load(own, order, file, saved)
    if model is None:
        # Closing it first would be taken for the executor's end.
        while True:
            own.receive()
    server = Server(own, model)
    models.loaded.append(model)
    try:
        model.report()
        own.report(op="loaded", failure=None)
        server.run()
    finally:
        models.loaded.remove(model)
        server.close()


def _load(
    own: Link, order: dict[str, Any], file: BinaryIO | None, saved: dict[int, BinaryIO]
) -> Served | None:
    turns.card.enter(turns.SHARED)
    try:
        for may_retry in (True, False):
            try:
                model = Served(own, order, loading.load(order, file), saved)
                if loaded_torch() is not None and loaded_torch().cuda.is_initialized():
                    loaded_torch().cuda.current_stream().synchronize()
                return model
            except Unrestorable:
                own.report(op="unrestorable")
                return None
            except BaseException as error:
                if not (may_retry and is_out_of_memory(error) and models.move_idle_to_host()):
                    own.report(op="loaded", failure=describe(error, f"loading {order['name']}"))
                    return None
        return None
    finally:
        turns.card.leave()


class Server:
    def __init__(self, own: Link, model: Served) -> None:
        self._link, self._model = own, model
        self._runner = Runner(own, model)
        self._batcher = Batcher(own, model, self._runner)
        self._steady = Steady(own, model, self._runner, self._batcher)
        self._spin = False
        # About the longest that it has lately taken to queue a batch's graph, in seconds.
        self._preparing = 0.0

    def close(self) -> None:
        self._steady.close()
        self._runner.close()

    def run(self) -> None:
        while True:
            if self._wait():
                frame, _ = self._link.receive()
                if frame[1] == BATCH:
                    self._spin = bool(frame[2] & SPIN)
                    if not frame[2] & NESTED:
                        self._link.has_offered_room = False
                    self._serve_batch(frame)
                elif frame[1] == CALL_SLOT and not self._link.is_draining:
                    self._steady.offer(*self._link.batch(frame))

    def _serve_batch(self, frame: bytes) -> None:
        began, runner = time.monotonic(), self._runner
        flights, graphs = len(runner.flights), runner.graphs_in_a_row
        self._batcher.serve(*self._link.batch(frame))
        if len(runner.flights) > flights > 0 and runner.graphs_in_a_row > graphs:
            self._preparing = max(time.monotonic() - began, 0.9 * self._preparing)

    def _wait(self) -> bool:
        """Lands flights, and returns whether to read a frame.

        There is room for a batch only just before the card needs it. Asking sooner would split the callers
        into more and smaller batches, each with the same fixed cost.
        """
        own, runner = self._link, self._runner
        if not runner.flights:
            own.offer_room()
            if self._steady.is_open:
                return self._serve_slots()
            if self._spin:
                own.spin()
            if self._model.has_chores() and not own.wait(_IDLE):
                self._do_chores()
            return True
        # Batches that overlap without end would leave no moment for the slots.
        if runner.has_landed() or self._steady.have_calls():
            runner.land()
            return False
        shape, elapsed = runner.flights[0].job.shape, time.monotonic() - runner.since
        left = shape.expected - elapsed
        if not own.has_offered_room and len(runner.flights) == 1:
            left -= _LEAD + max(shape.inputs.size * _LEAD_A_BYTE, min(self._preparing, shape.expected / 2))
            if left <= 0:
                own.offer_room()
        is_long_overdue = elapsed > 2 * shape.expected + 10 * _OVERSLEEP
        return own.wait(elapsed / 50 if is_long_overdue else (left - _OVERSLEEP) / 2)

    def _serve_slots(self) -> bool:
        has_frame, is_idle = self._steady.serve(_IDLE)
        if not is_idle:
            return has_frame
        if self._model.has_chores():
            self._do_chores()
        return self._steady.sleep()

    def _do_chores(self) -> None:
        with self._model.lock, Turn(self._model):
            self._model.do_chores()
