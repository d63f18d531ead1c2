"""Running the model's own code for one call."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import AsyncGenerator, Coroutine, Generator, Iterator, Sequence
from typing import Any, Callable

from gpuslice._call import INFERENCE
from gpuslice._errors import InvalidCall
from gpuslice._exchange import Outcome, Received, own_copy
from gpuslice._executor import draws, frameworks, named, operations
from gpuslice._executor.caller import Caller, CallerLeft, current
from gpuslice._executor.link import Closed, Link
from gpuslice._executor.parts import Parts
from gpuslice._executor.requests import Request
from gpuslice._executor.route import Route
from gpuslice._executor.served import Served
from gpuslice._executor.state import Changed
from gpuslice._patches import Patch
from gpuslice._pickling import can_pickle
from gpuslice._raised import Raised
from gpuslice._structure import Flat, Flattener, as_leaf
from gpuslice._tensors import describe, import_torch, is_tensor

_NOTHING = contextlib.nullcontext()
_UNFINISHED: dict[str, Any] = {
    "a generator": (Generator, AsyncGenerator),
    "a coroutine": Coroutine,
    "a context manager": contextlib.AbstractContextManager,
}
_ARRAYS_HINT = " A module gets arrays as tensors, unless it is shared or declared with arrays=True."


class Run:
    def __init__(
        self, link: Link, model: Served, route: Route, request: Request, serve_nested: Callable[[bytes], None]
    ) -> None:
        self._model, self._route, self._request = model, route, request
        self._parts = Parts(model.state, model.scope)
        self.caller = Caller(link, request, self._parts, "cuda" if route.on_card else "cpu", serve_nested)
        self.value: Any = None
        self.error: BaseException | None = None
        self.changed = Changed.NOTHING
        self.patches: Sequence[Patch] = ()
        self.rewritten: Sequence[tuple[int, Any]] = ()
        # For each leaf of the results, the tensor that the model returned.
        self.outputs: list[Any] = []
        self.has_other_tensors = self.has_warned = False
        # Whether there is one caller, which has generators to hand over.
        self.may_ask = not route.is_named
        self._inputs = Flat(b"", (), ())
        # What watches the pickles of a call that is being recorded.
        self._pickling: Any = _NOTHING

    def receive(self, inputs: Flat) -> None:
        route, self._inputs = self._route, inputs
        self.values = []
        for number, (leaf, view) in enumerate(zip(inputs.leaves, inputs.values)):
            device = route.device_of(number, leaf)
            value = own_copy(view, leaf, device)
            if leaf.strings is not None:
                value = named.read_strings(value, leaf.strings)
            elif device and leaf.kind == "array" and route.guesses:
                value = value.as_subclass(importlib.import_module("gpuslice._executor.arrays").FromArray)
            self.values.append(value)
        # gRPC has no way to write an argument back, and the caller has no use for an operation's.
        is_watched = not (route.is_named or route.is_operation)
        self._received = Received(self.values, inputs.values if is_watched else ())

    def call(self, observer: Any, is_nested: bool = False) -> None:
        """Whatever the model raises is kept in `error`."""
        route, model, received = self._route, self._model, self._received
        outer, current.caller = current.caller, self.caller
        draws.thread.draws_on_host, draws.thread.may_ask = model.came_from_host, self.may_ask
        self.caller.warned = [] if self.may_ask and not route.is_operation else None
        frameworks.prepare_thread()
        self._pickling = getattr(observer, "pickling", _NOTHING)
        try:
            hooks: Sequence[Any] = ()
            if route.places is None:
                with self._pickling:
                    received.args, received.kwargs, hooks = received.fill(
                        self._inputs.structure,
                        model.scope,
                        self.caller.resolve,
                        is_watched=not route.is_operation,
                    )
            else:
                received.args, received.kwargs = route.arguments(self.values)
            target = self._parts.find(route.number)
            if route.is_operation:
                operate = operations.OPERATIONS[route.member]
                self.value = operate(model.state, target, *received.args, **received.kwargs)
            else:
                is_itself = not route.member or (route.member == "forward" and not hasattr(target, "forward"))
                function = target if is_itself else getattr(target, route.member)
                with self._set_up(hooks) if hooks or route.modes else _NOTHING, observer or _NOTHING:
                    self.value = function(*received.args, **received.kwargs)
        except Closed:
            raise
        except BaseException as error:  # Even SystemExit: it is one call's failure.
            self.error = error
        finally:
            current.caller = outer
        self._has_lost_caller, self.caller.has_left = self.caller.has_left, True
        # The call that waits for this one will find the changes of both.
        if not is_nested:
            self.changed = model.note_changes(self._request.share, is_deliberate=route.is_operation)
        if route.is_operation:
            self._parts.first_new = model.state.next_number
        self.patches, self.rewritten = received.changes()

    @contextlib.contextmanager
    def _set_up(self, hooks: Sequence[Any]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for number, method, hook, options in hooks:
                if number in self._model.state.objects:
                    stack.enter_context(getattr(self._parts.find(number), method)(hook, **options))
            torch, wanted = import_torch(), dict(self._route.modes)
            if wanted.pop(INFERENCE, None) is not None:
                stack.enter_context(torch.inference_mode())
            if wanted and self._model.is_module and self._route.on_card:
                # The caller's is for the device where the plain model would be.
                home = "cpu" if self._model.came_from_host else "cuda"
                wanted["cuda"] = wanted.get(home) or next(iter(wanted.values()))
            for device, dtype in wanted.items():
                if device == "cpu" or torch.cuda.is_available():
                    stack.enter_context(torch.autocast(device, getattr(torch, dtype)))
            yield

    def is_plain(self) -> bool:
        """Whether its result is all that came of it."""
        caller = self.caller
        return not (
            self.changed or self.patches or self.rewritten or caller.has_called_back or caller.has_drawn
        )

    def doing(self) -> str:
        if self._route.is_operation:
            return f"working on {self._model.name}"
        return f"calling {self._model.name} with {', '.join(map(str, self._inputs.leaves)) or 'no tensors'}"

    def results(self) -> Flat:
        """Raises what cannot be told in an outcome."""
        route, value = self._route, self.value
        if self._has_lost_caller:
            raise CallerLeft
        if route.is_named:
            if self.error is not None:
                raise self.error
            flat, self.outputs = named.flatten(
                value, [spec.split()[0] for spec in self._model.options["outputs"]]
            )
            return flat
        drawn = self.caller.returned_draws()
        warned, self.caller.warned = self.caller.warned or (), None
        self.has_warned |= bool(warned)
        if self.error is not None or self.patches or self.rewritten or drawn or warned:
            value = Outcome(value, self._raised(), self.patches, self.rewritten, drawn, warned)
        elements = as_leaf(value)
        leaf = describe(elements)
        if leaf is not None and not self._parts.is_part(value) and not self._received.refer(value):
            flat, self.outputs = Flat(b"", (leaf,), [elements]), [value]
        else:
            flat = self._flatten(value)
        if route.returns_arrays:
            return flat._replace(leaves=tuple(leaf._replace(kind="array") for leaf in flat.leaves))
        return flat

    def _flatten(self, value: Any) -> Flat:
        scope, copies = self._model.scope, self._parts.copies

        def refer(each: Any) -> Any:
            if type(self.value) is operations.Copy:
                return self._parts.refer(each) if issubclass(type(each), type) else None
            return self._received.refer(each) or self.caller.refer(each)

        flattener = Flattener(scope, refer)
        try:
            with self._pickling:
                flat = flattener.flatten(value.value if type(value) is operations.Copy else value)
        except Exception as error:
            for patch in self.patches:
                if not can_pickle(patch, scope):
                    raise self._received.cannot_write_back(patch.target, error) from None
            if kind := next((name for name, cls in _UNFINISHED.items() if isinstance(self.value, cls)), None):
                raise InvalidCall(
                    f"the model returned {kind}, which cannot leave the engine; finish it in a method of "
                    "the model's, and return the results or hand them to a callback"
                ) from None
            raise
        self.outputs = [copies[id(each)][1] if id(each) in copies else each for each in flattener.originals]
        self.has_other_tensors = flattener.has_other_tensors
        return flat

    def _raised(self) -> Raised | None:
        if self.error is None:
            return None
        was_converted = any(
            is_tensor(v) and leaf.kind == "array" for v, leaf in zip(self.values, self._inputs.leaves)
        )
        hint = _ARRAYS_HINT if was_converted and isinstance(self.error, (TypeError, AttributeError)) else ""
        return Raised.of(self.error, f"The engine was {self.doing()[:500]}.{hint}", self._model.scope)
