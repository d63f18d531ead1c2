"""Steady calls: which may have a slot, and for how long.

The native loop runs only inside `Steady.serve`, on the model's thread and under its lock. Each time, it
starts with no batch layout. Slots whose program no longer stands in for the model have been closed by then.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from typing import TYPE_CHECKING, NamedTuple

from gpuslice import _native
from gpuslice._executor import doubts
from gpuslice._executor.batcher import Batcher
from gpuslice._executor.driver import DriverError
from gpuslice._executor.graphs import have_handles
from gpuslice._executor.jobs import Shape, Size
from gpuslice._executor.link import Link
from gpuslice._executor.requests import Request
from gpuslice._executor.route import Route
from gpuslice._executor.runner import Runner, Turn
from gpuslice._executor.served import Served
from gpuslice._executor.slots import CallSlots, Event
from gpuslice._executor.window import BATCH_BYTES
from gpuslice._layout import Placement, read_layout
from gpuslice._wire import MAX_IN_A_SLOT

if TYPE_CHECKING:
    from gpuslice._executor.batching.program import Program

# A batch that takes longer gains nothing here, in seconds.
_QUICK = 0.01
_MOST_KINDS = 32


class Kind(NamedTuple):
    """Calls that can share a batch."""

    route: Route
    program: Program
    rows: int
    length: int

    def placements(self) -> tuple[Placement, Placement]:
        """One call's inputs and results."""
        return self.route.placement(self.rows, self.length), read_layout(self.program.tail).placement(0, 0)

    def shape(self, count: int) -> Shape:
        return Shape.of(*self, Size(count, is_steady=True))


class Steady:
    # Whether any model of this executor has given a slot.
    is_used = False

    def __init__(self, link: Link, model: Served, runner: Runner, batcher: Batcher) -> None:
        self._link, self._model, self._runner, self._batcher = link, model, runner, batcher
        self._slots: CallSlots | None = None
        self._kinds: dict[int, Kind] = {}
        self._numbers = itertools.count(1)
        self._doubt = doubts.Doubt(model.is_declared)
        self._share = 0

    @property
    def is_open(self) -> bool:
        return self._slots is not None

    def close(self) -> None:
        if self._slots is not None:
            self._report(self._slots)
            self._slots.free()
            self._slots, self._kinds = None, {}

    def offer(self, key: bytes, requests: list[Request]) -> None:
        """A caller that gets none loses nothing but time."""
        route = self._model.known_route(key)
        if self._slots is None:
            self._doubt.has_seen_a_thread = False
        if route is None or _native.library() is None or threading.active_count() > Batcher.threads:
            return
        with self._model.lock:
            for request in requests:
                program = route.program_for_all(request.rows, request.length)
                if program is not None and any(
                    0 < each.expected < _QUICK for each in program.shapes.values()
                ):
                    with contextlib.suppress(OSError, RuntimeError):
                        self._offer(Kind(route, program, request.rows, request.length), request)

    def _offer(self, kind: Kind, request: Request) -> None:
        model, sizes = self._model, [placement.size for placement in kind.placements()]
        if max(sizes) > MAX_IN_A_SLOT or not self._stands(kind) or model.owner not in (None, request.share):
            return
        slots = self._slots = self._slots or CallSlots(self._link.fileno(), self._doubt.flag)
        self._kinds = {number: each for number, each in self._kinds.items() if slots.count(number)}
        number = next((number for number, each in self._kinds.items() if each == kind), None)
        if slots.count() >= model.options["max-queue"] or (
            number is None and len(self._kinds) >= _MOST_KINDS
        ):
            return
        if kind.route.on_card:
            card = self._runner.card
            with Turn(model):
                slots.use(card)
        number = number or next(self._numbers)
        self._kinds[number], self._share, Steady.is_used = kind, request.share, True
        most = model.options["max-batch"] // kind.rows if kind.rows and model.batches else 1
        most = max(1, min(most, BATCH_BYTES // max(sizes)))
        with slots.add(number, request.share, most, sum(sizes), kind.program.tail) as far:
            self._link.give_slot(request, far)

    def _stands(self, kind: Kind) -> bool:
        """Whether its program is right for all such calls, and is what the batcher would replay."""
        model, route, program = self._model, kind.route, kind.program
        if route.on_card:
            replays = program.stays_on_card and not route.graph_refusal and have_handles()
        else:
            replays = model.batches
        return (
            replays
            and model.replays
            and not model.is_on_host
            and time.monotonic() >= model.row_limit[1]
            and model.known_route(route.key) is route
            and route.program_for_all(kind.rows, kind.length) is program
        )

    def have_calls(self) -> bool:
        return self._slots is not None and self._slots.have_calls()

    def sleep(self) -> bool:
        """Until anything happens. Returns whether the link has a frame."""
        return self._slots is not None and self._slots.sleep()

    def serve(self, seconds: float) -> tuple[bool, bool]:
        """For at most this long. Returns whether the link has a frame, and whether it was idle throughout."""
        slots, event, deadline = self._slots, Event.DOUBT, time.monotonic() + seconds
        assert slots is not None and not self._runner.flights
        with self._model.lock:
            try:
                while event is Event.DOUBT and self._review(slots):
                    event = self._run(slots, deadline)
            except Exception as error:
                # The same calls now come through the sidecar, where only the faulty one fails.
                slots.forget_layouts()
                self._runner.check_context(error)
            has_served = self._report(slots)
        if event is Event.DOUBT and not slots.count():
            self.close()
        return event is Event.FRAME, event is Event.TIME and not has_served

    def _review(self, slots: CallSlots) -> bool:
        """Closes the slots that must close, and returns whether any is left."""
        slots.forget_layouts()
        if self._doubt.has_seen_a_thread or self._link.is_draining or self._model.is_on_host:
            slots.close()
            return False
        try:
            self._batcher.catch_up(self._share)
        except Exception:
            slots.close()
            raise
        if self._model.owner is not None:
            slots.keep_only(self._model.owner)
        for number in [number for number, kind in self._kinds.items() if not self._stands(kind)]:
            slots.close(number)
            del self._kinds[number]
        return slots.count() > 0

    def _run(self, slots: CallSlots, deadline: float) -> Event:
        while True:
            event, number, count = slots.serve(deadline - time.monotonic())
            if event is Event.NO_LAYOUT:
                self._lay_out(slots, number, count)
            elif event is Event.GATHERED:
                shape = self._kinds[number].shape(count)
                arrays = self._runner.replay_from_host(shape, slots.inputs)
                for view, array in zip(shape.outputs.views(slots.results), arrays):
                    view[...] = array
                # Its next batch layout may have a graph.
                deadline = 0 if shape.route.on_card else deadline
            elif event is Event.FAILED:
                raise DriverError(number)
            else:
                return event

    def _lay_out(self, slots: CallSlots, number: int, count: int) -> None:
        kind = self._kinds[number]
        try:
            shape = kind.shape(count)
            graph = self._model.graphs.get(shape)
            if graph is None and kind.route.on_card:
                # Another graph may have to make way.
                slots.forget_layouts()
                graph = self._runner.capture(shape)
            if graph is not None:
                graph.last_used = time.monotonic()
            slots.set_layout(number, shape, kind.placements(), graph)
        except Exception:
            slots.close(number)
            raise

    def _report(self, slots: CallSlots) -> bool:
        tallies = list(slots.tallies())
        if tallies:
            self._link.report(op="steady", tallies=tallies)
            self._model.last_used = time.monotonic()
            if self._model.graphs:
                self._runner.count_graphs(sum(tally["batches"] for tally in tallies))
        return bool(tallies)
