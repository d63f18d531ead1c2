"""Answering calls with the model's own code, and learning from that what may stand in for it."""

from __future__ import annotations

import importlib
import time
from collections.abc import Sequence
from typing import Any

from gpuslice._executor import doubts, models, promised
from gpuslice._executor.eager import Run
from gpuslice._executor.failures import Refused, describe, is_out_of_memory
from gpuslice._executor.link import Link
from gpuslice._executor.requests import Request
from gpuslice._executor.route import Route
from gpuslice._executor.runner import Runner, Turn
from gpuslice._executor.served import Served
from gpuslice._executor.watch import Watch
from gpuslice._parcel import Parcel, read
from gpuslice._structure import Flat
from gpuslice._wire import RAISED


class Direct:
    # Counts the runs of all declared models, which may have modules in common.
    declared_runs = 0

    def __init__(self, link: Link, model: Served, runner: Runner) -> None:
        self._link, self._model, self._runner = link, model, runner
        self._seen_runs = Direct.declared_runs

    def another_has_run(self) -> bool:
        """Whether another declared model's code has, since this was last asked."""
        seen, self._seen_runs = self._seen_runs, Direct.declared_runs
        return self._model.is_declared and seen != self._seen_runs

    def run_alone(
        self, route: Route, request: Request, may_record: bool = True, may_retry: bool = True
    ) -> bool:
        """Returns whether the model raised nothing."""
        model, runner, began = self._model, self._runner, time.monotonic()
        if model.owner not in (None, request.share):
            runner.unbegun -= 1
            self._link.again([request])
            return False
        runner.land_all()
        runner.graphs_in_a_row = 0
        is_wanted = (route.on_card and model.replays) or (model.batches and route.has_company)
        is_due = may_record and not route.is_operation and route.is_worth_recording(request) and is_wanted
        run = Run(self._link, model, route, request, self._serve_nested)
        try:
            with Turn(model):
                run.receive(self._inputs(route, request))
                observer = self._observer(route, run, is_due)
                self._call(route, run, [request], observer)
                if run.error is not None:
                    runner.check_context(run.error)
                    if may_retry and is_out_of_memory(run.error) and self._make_room(route, run, observer):
                        observer = None
                        return self.run_alone(route, request, may_record=False, may_retry=False)
                results = run.results()
                parcel = Parcel.of(results, "the model's results", whole=route.is_operation)
                parcel.write(request.segment, request.size)
                if run.error is None and not route.is_operation:
                    self._learn(route, request, run, results, observer)
        except Exception as error:
            runner.check_context(error)
            self.fail([request], describe(error, run.doing()))
            return False
        finally:
            # Its traceback refers to the run, so the tensors in its frames would wait for the collector.
            has_raised, run.error = run.error is not None, None
        self._answer(request, parcel, began, RAISED if has_raised else 0)
        return not has_raised

    def _inputs(self, route: Route, request: Request) -> Flat:
        return read(route.structure, route.placement(request.rows, request.length), request.segment, 0)

    def _observer(self, route: Route, run: Run, is_due: bool) -> Any:
        if is_due and (None in route.devices or not route.devices):
            has_arrays = any(
                leaf.kind != "pickle" and leaf.kind != "elements" for leaf in route.layout.leaves
            )
            route.refuse(
                "it does not compute with PyTorch tensors alone"
                if has_arrays
                else "its calls have no tensors"
            )
            self._model.report()
        elif is_due:
            return importlib.import_module("gpuslice._executor.batching.recording").Recorder(
                self._model.state, run.values
            )
        return Watch() if route.on_card and not route.calls and not route.is_operation else None

    def _call(self, route: Route, run: Run, requests: Sequence[Request], observer: Any) -> None:
        models.begun.update([request.caller for request in requests])
        run.call(observer)
        route.calls += 1
        route.changing_calls = route.changing_calls + 1 if run.changed and not route.is_operation else 0
        if self._model.is_declared:
            self._seen_runs += 1
            Direct.declared_runs += 1
            doubts.note_declared_run()
        if observer is not None:
            route.is_quiet = observer.is_quiet
        if run.changed or (route.calls == 1 and route.batch_refusal):
            self._model.report()

    def _make_room(self, route: Route, run: Run, observer: Any) -> bool:
        """After running out of memory. Returns whether a second try may succeed and would go unseen."""
        model = self._model
        has_room = models.move_idle_to_host(but=model) or bool(model.graphs)
        model.graphs.clear()
        if has_room and route.is_quiet and run.is_plain():
            run.error = None
            return True
        return False

    def _learn(self, route: Route, request: Request, run: Run, results: Flat, observer: Any) -> None:
        model = self._model
        if model.options["batch"] and not route.promise_failure:
            if run.patches or run.rewritten or run.caller.has_called_back:
                route.promise_failure = "it changes its arguments, or calls back"
            # The caller's generators and warnings have gone back with the first of these.
            own = run.results() if run.caller.has_drawn or run.has_warned else results
            route.lone = request.rows, own.structure, own.leaves
        if hasattr(observer, "program"):
            if model.unchecked is not None:
                epoch = model.epoch
                model.check_all(request.share, before_dropping=self._runner.land_all)
                route.changing_calls += model.epoch != epoch
            if not route.changing_calls:
                observer.program(route, request, run, results)
            model.report()

    def may_join(self, route: Route) -> bool:
        is_unproven = route.refusal or route.changing_calls
        return bool(self._model.options["batch"] and is_unproven and route.lone and not route.promise_failure)

    def run_joined(self, route: Route, requests: list[Request]) -> None:
        """If that fails, the calls run again one by one, unless it has changed the model."""
        model, began = self._model, time.monotonic()
        if len(requests) > 1 and self.may_join(route) and len({request.share for request in requests}) == 1:
            self._runner.land_all()
            run = Run(self._link, model, route, requests[0], self._serve_nested)
            try:
                with Turn(model):
                    run.may_ask = False
                    run.receive(promised.join(route, requests))
                    self._call(route, run, requests, None)
                    parcels = self._split(route, run, requests)
            except Refused as refused:
                route.promise_failure = str(refused)
            except Exception as error:
                self._runner.check_context(error)
                if run.changed:
                    return self.fail(requests, describe(run.error or error, run.doing()))
            else:
                route.is_concatenated = True
                model.report()
                return self._answer_joined(requests, parcels, began)
            del run
            model.report()
        for request in requests:
            self.run_alone(route, request, may_record=False)

    def _split(self, route: Route, run: Run, requests: list[Request]) -> list[Parcel]:
        if run.error is not None:
            raise RuntimeError from run.error
        if run.patches or run.rewritten or run.caller.has_called_back:
            raise Refused("it changes its arguments, or calls back")
        parts = promised.split(route, run.results(), requests)
        return [Parcel.of(part, "the model's results") for part in parts]

    def _answer_joined(self, requests: list[Request], parcels: list[Parcel], began: float) -> None:
        by_tail: dict[bytes, list[Request]] = {}
        for request, parcel in zip(requests, parcels):
            parcel.write(request.segment, request.size)
            by_tail.setdefault(parcel.tail, []).append(request)
        for tail, group in by_tail.items():
            models.begun.difference_update([request.caller for request in group])
            self._runner.unbegun -= len(group)
            self._link.done(group, tail, time.monotonic() - began, self._runner.has_room())

    def _serve_nested(self, frame: bytes) -> None:
        """A callback has called the model that waits for it."""
        key, (request,) = self._link.batch(frame)
        began = time.monotonic()
        try:
            route = self._model.route(key)
            run = Run(self._link, self._model, route, request, self._serve_nested)
            run.receive(self._inputs(route, request))
            run.call(None, is_nested=True)
            parcel = Parcel.of(run.results(), "the model's results", whole=route.is_operation)
            parcel.write(request.segment, request.size)
        except Exception as error:
            return self._link.failed([request], describe(error, f"calling {self._model.name}"))
        self._link.done(
            [request], parcel.tail, time.monotonic() - began, False, 0 if run.error is None else RAISED
        )

    def _answer(self, request: Request, parcel: Parcel, began: float, flags: int) -> None:
        models.begun.discard(request.caller)
        self._runner.unbegun -= 1
        self._link.done([request], parcel.tail, time.monotonic() - began, self._runner.has_room(), flags)

    def fail(self, requests: Sequence[Request], failure: dict[str, object]) -> None:
        models.begun.difference_update([request.caller for request in requests])
        self._runner.unbegun -= len(requests)
        self._link.failed(requests, failure)
