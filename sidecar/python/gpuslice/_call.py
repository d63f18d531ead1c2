"""One call, as its caller sees it: the arguments, the model's questions meanwhile, and the outcome."""

from __future__ import annotations

import functools
import json
import pickle
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from gpuslice import _callbacks, _draws, _layout, _scope, _warned
from gpuslice._errors import InvalidCall
from gpuslice._exchange import LEAF, OBJECT, Outcome, Received, Sent, argument_with
from gpuslice._layout import Leaf, Placement
from gpuslice._operators import operators_of
from gpuslice._ownership import is_own_class
from gpuslice._parcel import Parcel
from gpuslice._raised import Raised
from gpuslice._structure import Filler, Flat, Flattener
from gpuslice._tensors import describe, loaded_torch, to_array, to_numbers, to_tensor
from gpuslice._wire import NESTED, RESTORES

_MASK = "attention_mask"
# A member that begins with this is one of the executor's operations, and with the second one whose
# arguments the model keeps.
OPERATION, LASTING = "?", "?!"
# With `strict`, these replace all weights, so a model whose changes were lost takes them.
LOADS = ("?load", "?!assign")
# In a reference: a class by its key, and an object that stays with the caller.
CLASS, REMOTE = "class", "remote"
INFERENCE = "inference"

_SCOPE = _scope.of_this_process
_UNPICKLABLE = (pickle.PickleError, TypeError, AttributeError, RuntimeError, ValueError)
_has_warned = False


class Owner(Protocol):
    """The model that is called."""

    hooks: dict[int, tuple[Any, ...]]

    def refer(self, value: Any, is_kept: bool) -> Any: ...
    def resolve(self, reference: tuple[Any, ...]) -> Any: ...


def modes() -> tuple[tuple[str, str], ...]:
    """The type of each device's autocast, and inference mode."""
    torch = loaded_torch()
    if torch is None:
        return ()
    found = ((INFERENCE, ""),) if torch.is_inference_mode_enabled() else ()
    return found + _autocast(torch) if torch._C._is_any_autocast_enabled() else found


def _autocast(torch: Any) -> tuple[tuple[str, str], ...]:
    if not hasattr(torch, "get_autocast_dtype"):
        raise InvalidCall("autocast around a shared model needs PyTorch 2.4 or later")
    enabled = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
    return tuple((device, str(torch.get_autocast_dtype(device)).removeprefix("torch.")) for device in enabled)


def _header(*fields: Any) -> bytes:
    """The target, its member, the keywords or None for a pickle, the modes, and the leaves on a card."""
    return json.dumps(fields).encode() + b"\n"


@functools.lru_cache(maxsize=1024)
def _prepare(leaves: tuple[Leaf, ...], *fields: Any) -> tuple[bytes, Placement]:
    """Most calls have nothing but tensors, and need no pickle."""
    placement = Placement(leaves)
    _layout.check_size(placement.size, "the call's tensors")
    return _layout.encode(leaves, _header(*fields), _MASK in fields[2]), placement


class Call:
    """A call of `member` of the model's object `number`. The model itself is 0, and "" calls the object."""

    __slots__ = (
        "_device",
        "_errors",
        "_outcome",
        "_owner",
        "_remote",
        "_sent",
        "flags",
        "is_pickled",
        "parcel",
    )

    def __init__(
        self, owner: Owner, number: int, member: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._owner = owner
        self._device: Any = None
        self._remote: list[Any] = []
        self._errors: list[BaseException] = []
        self.flags = NESTED if _callbacks.running.depth else 0
        values: Sequence[Any] = (*args, *kwargs.values()) if kwargs else args
        leaves: Any = tuple(map(describe, values))
        has_twins = len(values) > 1 and len(set(map(id, values))) < len(values)
        self.is_pickled = (
            None in leaves or has_twins or bool(owner.hooks) or member[:1] == OPERATION or len(values) > 64
        )
        if self.is_pickled:
            self._pickle(number, member, args, kwargs)
            return
        self._sent = Sent(args, kwargs, values, None)
        tail, placement = _prepare(
            leaves, number, member, tuple(kwargs), modes(), self._on_card(values, leaves)
        )
        self.parcel = Parcel(tail, placement, list(map(to_array, values, leaves)))

    def _pickle(self, number: int, member: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        is_operation, is_kept = member.startswith(OPERATION), member.startswith(LASTING)
        # A hook that calls the model would be added a second time.
        hooks = () if is_operation or self.flags & NESTED else tuple(self._owner.hooks.values())
        refer = functools.partial(self._refer, is_kept=is_kept, naming=(args, kwargs))
        flattener = Flattener(_SCOPE, refer)
        try:
            flat = flattener.flatten((args, kwargs, hooks))
        except _UNPICKLABLE as error:
            stuck = list(_callbacks.unpicklable((*args, *kwargs.values())))
            if is_kept or not stuck:
                where = argument_with(stuck[0], args, kwargs) if stuck else "an argument"
                raise InvalidCall(
                    f"{'the value' if is_kept else where} cannot be sent to the engine: {error}"
                ) from error
            self._remote, flattener = stuck, Flattener(_SCOPE, refer)
            flat = flattener.flatten((args, kwargs, hooks))
        self._sent = Sent(args, kwargs, flattener.originals, flattener)
        self.flags |= RESTORES if member in LOADS and number == 0 and args[1] else 0
        context = ((), ()) if is_operation else (modes(), self._on_card(flat.values, flat.leaves))
        masked = _MASK in kwargs or any(isinstance(value, Mapping) and _MASK in value for value in args)
        header = _header(number, member, None, *context)
        self.parcel = Parcel.of(flat, "the call's tensors", header, masked, whole=is_operation)

    def _refer(self, value: Any, is_kept: bool = False, naming: Any = ((), {})) -> Any:
        reference = self._owner.refer(value, is_kept)
        if reference is not None or is_kept:
            return reference
        if isinstance(value, type):
            return (CLASS, _SCOPE.key_of(value)) if is_own_class(value) else None
        stays = type(value) is _callbacks.Stays
        value = value.value if stays else value
        number = next((number for number, each in enumerate(self._remote) if each is value), None)
        if number is None:
            if not (stays or _callbacks.is_callback(value)):
                return None
            number = len(self._remote)
            self._remote.append(value)
        named = (
            f"argument {name}"
            for name, each in (*enumerate(naming[0], 1), *naming[1].items())
            if each is value
        )
        name = next(named, f"a {type(value).__name__} in the arguments")
        return REMOTE, number, name, operators_of(type(value))

    def _on_card(self, values: Sequence[Any], leaves: Sequence[Leaf]) -> tuple[int, ...]:
        global _has_warned
        found: tuple[int, ...] = ()
        for number, value in enumerate(values):
            if leaves[number].kind != "tensor":
                continue
            if value.requires_grad and loaded_torch().is_grad_enabled():
                raise InvalidCall(
                    "no gradient flows through a shared model; detach its inputs, or use torch.no_grad()"
                )
            if value.is_cuda:
                self._device, found = value.device, (*found, number)
        if found and not _has_warned:
            _has_warned = True
            warnings.warn(
                "gpuslice: a CUDA tensor was passed to a shared model. That works, but it costs this "
                "process a context of about 600 MiB, and two copies. Keep the inputs on the CPU.",
                stacklevel=5,
            )
        return found

    def _resolve(self, reference: tuple[Any, ...]) -> Any:
        word = reference[0]
        if word in (OBJECT, LEAF):
            return self._sent.resolve(reference)
        if word == CLASS:
            cls = _SCOPE.find_class(reference[1])
            if cls is None:
                raise _scope.missing_class(reference[1])
            return cls
        return self._remote[reference[1]] if word == REMOTE else self._owner.resolve(reference)

    def _values(self, flat: Flat) -> list[Any]:
        """In memory of their own. A process that has no PyTorch gets arrays."""
        values = []
        for leaf, view in zip(flat.leaves, flat.values):
            value = view.copy()
            if leaf.kind == "tensor" and loaded_torch() is not None:
                value = to_tensor(value, leaf)
                values.append(value if self._device is None else value.to(self._device))
            else:
                values.append(to_numbers(value, leaf))
        return values

    def answer(self, question: Flat) -> Parcel:
        """Runs what the model asks for here, where its side effects belong."""
        values = self._values(question)
        received = Received(
            values,
            list(map(to_numbers, question.values, question.leaves))
            if loaded_torch() is None
            else question.values,
        )
        _callbacks.running.depth += 1
        try:
            function, received.args, received.kwargs, draws = received.fill(
                question.structure, _SCOPE, self._resolve
            )
            _draws.take_back(draws)
            outcome = Outcome(function(*received.args, **received.kwargs), None, *received.changes())
            refer = lambda value: received.refer(value) or self._refer(value)  # noqa: E731
            try:
                flat = Flattener(_SCOPE, refer).flatten(outcome)
            except _UNPICKLABLE:
                self._remote += _callbacks.unpicklable([outcome.value])
                flat = Flattener(_SCOPE, refer).flatten(outcome)
            return Parcel.of(flat, "a callback's results")
        except Exception as error:
            self._errors.append(error)
            raised = Raised.of(error, "It was raised in a callback.", _SCOPE, len(self._errors) - 1)
            return Parcel.of(Flattener(_SCOPE, self._refer).flatten(Outcome(raised=raised)), "an exception")
        finally:
            _callbacks.running.depth -= 1

    def finish(self, results: Flat) -> None:
        values = self._values(results)
        structure = results.structure
        self._outcome = Filler(structure, values, _SCOPE, self._resolve).load() if structure else values[0]

    def has_run(self) -> bool:
        return hasattr(self, "_outcome")

    def result(self) -> Any:
        outcome = self._outcome
        if type(outcome) is not Outcome:
            return outcome
        _draws.take_back(outcome.draws or {})
        self._sent.take(outcome)
        _warned.repeat(outcome.warned)
        if outcome.raised is None:
            return outcome.value
        token = outcome.raised.token
        raise outcome.raised.rebuild(_SCOPE) if token is None else self._errors[token]
