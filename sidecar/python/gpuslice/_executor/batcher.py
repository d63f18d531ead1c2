"""For each call of a batch: a replay if one is known to be right for it, or else the model's own code."""

from __future__ import annotations

import collections
import threading
import time
from typing import TYPE_CHECKING

from gpuslice._executor import doubts, models
from gpuslice._executor.cuts import packed_tokens
from gpuslice._executor.direct import Direct
from gpuslice._executor.failures import describe, is_out_of_memory
from gpuslice._executor.jobs import Job, Shape, Size
from gpuslice._executor.link import Link
from gpuslice._executor.requests import Request
from gpuslice._executor.route import Route
from gpuslice._executor.runner import Runner, Turn
from gpuslice._executor.served import Served
from gpuslice._raised import headline

if TYPE_CHECKING:
    from gpuslice._executor.batching.program import Program

# How long batches stay small after one ran out of memory, in seconds.
_CAUTION = 60.0


class Batcher:
    # The executor's own threads.
    threads = 1

    def __init__(self, link: Link, model: Served, runner: Runner) -> None:
        self._link, self._model, self._runner = link, model, runner
        self._direct = Direct(link, model, runner)
        # The count of started threads when it last looked, or None if one of them was running then.
        self._thread_starts: int | None = None

    def serve(self, key: bytes, requests: list[Request]) -> None:
        """Begins or answers every request."""
        model, runner = self._model, self._runner
        runner.unbegun, runner.is_leftover = len(requests), False
        with model.lock:
            try:
                route = model.route(key)
                if route.on_card or model.is_on_host:
                    _ = runner.card
                if model.is_on_host:
                    self._bring_back()
                if self._was_exposed() and model.has_programs():
                    self._check_all(requests[0].share)
                if route.width < route.layout.width:
                    self._widen(route, max([request.length for request in requests]))
            except Exception as error:
                runner.check_context(error)
                return self._direct.fail(requests, describe(error, f"preparing {model.name}"))
            if len(requests) > 1:
                route.has_company = True
            self._answer(route, requests)
            model.last_used = time.monotonic()

    def catch_up(self, share: int) -> None:
        """Before calls are served in slots: finds the changes that `serve` would find before a replay."""
        if self._was_exposed() or self._model.unchecked is not None:
            self._check_all(share)

    def _was_exposed(self) -> bool:
        """Whether another model, or a thread that may have ended, could have changed it since last time."""
        before, starts = self._thread_starts, doubts.thread_starts
        self._thread_starts = None if threading.active_count() > Batcher.threads else starts
        return self._direct.another_has_run() or before is None or before != self._thread_starts

    def _answer(self, route: Route, requests: list[Request]) -> None:
        model, pending = self._model, collections.deque(requests)
        groups: dict[Program, list[Request]] = {}
        joined: dict[int, list[Request]] = {}
        replays = (route.on_card and model.replays) or (model.batches and len(requests) > 1)
        while pending:
            request, epoch = pending.popleft(), model.epoch
            program = route.program_for(request) if replays else None
            if model.unchecked is not None and (program is not None or model.unchecked != request.share):
                self._check_all(request.share)
                pending.appendleft(request)
            elif model.owner is not None and model.owner != request.share:
                self._runner.unbegun -= 1
                self._link.again([request])
            elif program is not None:
                groups.setdefault(program, []).append(request)
            elif self._direct.may_join(route) and len(requests) > 1:
                joined.setdefault(request.length, []).append(request)
            else:
                self._direct.run_alone(route, request)
                self._runner.is_leftover = True
            if model.epoch != epoch or (model.unchecked is not None and groups):
                pending.extend(each for group in (*groups.values(), *joined.values()) for each in group)
                groups, joined = {}, {}
        epoch = model.epoch
        for program, group in groups.items():
            for part in [group] if model.batches else [[request] for request in group]:
                # A call that a replay handed back may have changed the model.
                self._replay(route, program, part) if model.epoch == epoch else self._answer(route, part)
        for group in joined.values():
            self._direct.run_joined(route, group)

    def _check_all(self, share: int) -> None:
        with Turn(self._model):
            self._model.check_all(share, before_dropping=self._runner.land_all)

    def _widen(self, route: Route, length: int) -> None:
        if dropped := route.widen(length):
            self._runner.land_all()
            self._model.graphs.drop(dropped)

    def _bring_back(self) -> None:
        with Turn(self._model):
            try:
                return self._model.move_to_card()
            except Exception as error:
                if not (is_out_of_memory(error) and models.move_idle_to_host(but=self._model)):
                    raise
            self._model.move_to_card()

    def _cut(self, program: Program, requests: list[Request]) -> list[Request]:
        """Those to run now. The others lead the next batch, which fills up only while the card is busy."""
        if not self._runner.flights or self._model.graphs.is_full():
            return requests
        count = program.cuts.count_to_run([request.length for request in requests], time.monotonic())
        if later := requests[count:]:
            self._runner.unbegun -= len(later)
            self._link.again(later)
        return requests[:count]

    def _replay(self, route: Route, program: Program, requests: list[Request]) -> None:
        """A replay has no effect but its results, so the calls of one that fails can still be run."""
        model, count, first = self._model, len(requests), requests[0]
        if count > 1 and count * first.rows > model.row_limit[0] and time.monotonic() < model.row_limit[1]:
            self._answer(route, requests[: count // 2])
            return self._answer(route, requests[count // 2 :])
        if count == 1 and not (route.on_card and model.replays):
            self._direct.run_alone(route, first, may_record=False)
            return None
        size = Size(count)
        if program.can_pack:
            requests = self._cut(program, requests)
            count, lengths = len(requests), [request.length for request in requests]
            size = Size(count, packed_tokens(lengths, program.width))
        shape = Shape.of(route, program, first.rows, first.length, size)
        try:
            return self._runner.begin(Job(shape, requests))
        except Exception as error:
            self._runner.check_context(error)
            lacks_memory, why = is_out_of_memory(error), f"a replay raised {headline(error)}"
        # The traceback has gone by here, and with it the tensors in its frames.
        if lacks_memory and models.move_idle_to_host(but=model):
            self._replay(route, program, requests)
        elif lacks_memory and count > 1:
            model.row_limit = count * first.rows // 2, time.monotonic() + _CAUTION
            model.report()
            self._replay(route, program, requests)
        elif (
            all([self._direct.run_alone(route, request, may_record=False) for request in requests])
            and not lacks_memory
        ):
            route.discard(program, why)
            model.graphs.drop({program})
            model.report()
