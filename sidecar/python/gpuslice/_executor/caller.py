"""The caller of the call that is running, whose callbacks and generators the model reaches by asking."""

from __future__ import annotations

import functools
import operator
import threading
import time
from typing import Any, Callable

from gpuslice import _callbacks, _operators, _pickling
from gpuslice._call import CLASS, REMOTE
from gpuslice._errors import Gone, InvalidCall
from gpuslice._exchange import LEAF, OBJECT, Outcome, Sent, own_copy
from gpuslice._executor.link import Link
from gpuslice._executor.parts import Parts
from gpuslice._executor.requests import Request
from gpuslice._layout import read_layout
from gpuslice._parcel import Parcel, read
from gpuslice._scope import Scope
from gpuslice._structure import Filler, Flattener
from gpuslice._warned import Warned
from gpuslice._wire import ANSWER, BATCH, HEAD

# A model's other callers wait while it waits for a callback. In seconds.
_PATIENCE = 60.0
_MOST_WARNINGS = 100


class Current(threading.local):
    caller: Caller | None = None


current = Current()


class Caller:
    def __init__(
        self,
        link: Link,
        request: Request,
        parts: Parts,
        device: str,
        serve_nested: Callable[[bytes], None],
    ) -> None:
        self._link, self._request, self._parts, self._serve_nested = link, request, parts, serve_nested
        self._scope: Scope = parts.scope
        self._device = device
        self._lock = threading.RLock()
        self._remotes: dict[int, Remote] = {}
        self.has_left = False
        # What the call has warned of, or None if that cannot go back with its results.
        self.warned: list[Warned] | None = None
        self.has_called_back = self.has_drawn = False
        # The generators that it has handed over, by their kind, each with a function that gives its state.
        self.generators: dict[str, tuple[Any, Callable[[Any], Any] | None]] = {}

    def note_warning(self, text: str, category: type, file: str, line: int) -> bool:
        """Returns whether it will reach the caller."""
        if self.warned is None or self.has_left:
            return False
        warning = text, tuple(map(self._scope.name_of, category.__mro__[:-3])), file, line
        if len(self.warned) >= _MOST_WARNINGS:
            return warning in self.warned
        self.warned.append(warning)
        return True

    def returned_draws(self) -> dict[str, Any]:
        """The states of the generators that were handed over. They are the caller's again."""
        handed, self.generators = self.generators, {}
        return {kind: state_of(generator) for kind, (generator, state_of) in handed.items() if state_of}

    def resolve(self, reference: tuple[Any, ...]) -> Any:
        if reference[0] == CLASS:
            found = self._scope.find_class(reference[1])
            return found or _pickling.loads(self.ask(_callbacks.definition, reference[1]), self._scope)
        if reference[0] == REMOTE:
            _, number, name, operators = reference
            return self._remotes.setdefault(number, _remote_with(operators)(self, number, name))
        return self._parts.resolve(reference)

    def refer(self, value: Any) -> Any:
        if issubclass(type(value), Remote):
            caller, number, _ = value._gpuslice
            return (REMOTE, number) if caller is self else None
        return self._parts.refer(value)

    def call_back(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.has_called_back = True
        return self._exchange(function, args, kwargs, self.returned_draws())

    def ask(self, function: Any, *args: Any) -> Any:
        """Runs a function of this package's in the caller."""
        return self._exchange(function, args, {}, {})

    def _exchange(self, function: Any, args: Any, kwargs: dict[str, Any], draws: dict[str, Any]) -> Any:
        segment, start = self._request.segment, self._request.size
        with self._lock:
            flattener = Flattener(self._scope, self.refer)
            question = Parcel.of(flattener.flatten((function, args, kwargs, draws)), "a callback's arguments")
            sent = Sent(args, kwargs, flattener.originals, flattener)
            layout = read_layout(self._await_answer(question))
            answer = read(layout.structure, layout.placement(0, 0), segment, start)
            values = [
                own_copy(view, leaf, self._device if leaf.kind == "tensor" else None)
                for view, leaf in zip(answer.values, answer.leaves)
            ]

        def resolve(reference: tuple[Any, ...]) -> Any:
            return (sent.resolve if reference[0] in (OBJECT, LEAF) else self.resolve)(reference)

        outcome: Outcome = Filler(answer.structure, values, self._scope, resolve).load()
        sent.take(outcome)
        if outcome.raised is not None:
            raise outcome.raised.rebuild(self._scope)
        return outcome.value

    def _await_answer(self, question: Parcel) -> bytes:
        if not self.has_left:
            question.write(self._request.segment, self._request.size)
            self._link.ask(self._request, question.tail)
        deadline = time.monotonic() + _PATIENCE
        while not self.has_left and self._link.wait(deadline - time.monotonic()):
            frame, _ = self._link.receive()
            if frame[1] == BATCH:
                self._serve_nested(frame)
            elif frame[1] == ANSWER and HEAD.unpack_from(frame)[4] == self._request.caller:
                if frame[HEAD.size :]:
                    return frame[HEAD.size :]
                break
        # A late answer may still be written where the results would go, so this call can only fail.
        self.has_left = True
        raise CallerLeft


class CallerLeft(InvalidCall):
    def __init__(self) -> None:
        super().__init__(f"a callback took more than {_PATIENCE:g} s, or its caller has gone")


def _invoke(remote: Remote, function: Any, *args: Any, **kwargs: Any) -> Any:
    caller, _, name = remote._gpuslice
    if caller.has_left:
        raise Gone(
            f"the model uses {name} of a call that has ended, and that stayed with its caller; "
            "set it as an attribute of the proxy, or before gpuslice.share"
        )
    return caller.call_back(function, args, kwargs)


def _forwarded(function: Any) -> Any:
    return lambda self, *args: _invoke(self, function, self, *args)


class Remote:
    """An argument that stayed with the caller."""

    _is_outside = True
    _gpuslice: tuple[Caller, int, str]

    def __init__(self, caller: Caller, number: int, name: str) -> None:
        object.__setattr__(self, "_gpuslice", (caller, number, name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _invoke(self, self, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__name__", "__qualname__", "__signature__"):
            raise AttributeError(name)
        return _invoke(self, _callbacks.attribute, self, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        found: type = _invoke(self, _callbacks.class_of, self) or Remote
        return found

    def __reduce_ex__(self, protocol: object) -> Any:
        raise TypeError(f"{self._gpuslice[2]} stayed with its caller, and cannot be pickled")

    def __deepcopy__(self, memo: object) -> Remote:
        return self

    def __iter__(self) -> Any:
        return _invoke(self, _callbacks.iterate, self)

    def __next__(self) -> Any:
        for item in _invoke(self, _callbacks.advance, self):
            return item
        raise StopIteration

    __setattr__, __bool__, __len__ = _forwarded(setattr), _forwarded(bool), _forwarded(len)
    __getitem__, __setitem__ = _forwarded(operator.getitem), _forwarded(operator.setitem)
    __contains__, __delitem__ = _forwarded(operator.contains), _forwarded(operator.delitem)
    __repr__, __str__ = _forwarded(repr), _forwarded(str)
    __eq__, __hash__ = _forwarded(operator.eq), _forwarded(hash)

    def __enter__(self) -> Any:
        return _invoke(self, operator.methodcaller("__enter__"), self)

    def __exit__(self, *raised: object) -> Any:
        return _invoke(self, operator.methodcaller("__exit__", None, None, None), self)


@functools.lru_cache(maxsize=256)
def _remote_with(operators: tuple[str, ...]) -> type[Remote]:
    def send(remote: Remote, /, *args: Any, **kwargs: Any) -> Any:
        return _invoke(remote, _operators.apply, remote, *args, **kwargs)

    return type("Remote", (Remote,), _operators.methods(operators, send))
