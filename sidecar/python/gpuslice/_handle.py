"""What the proxies of a model and of its parts have in common."""

from __future__ import annotations

import collections
import contextlib
import time
import weakref
from typing import Any, Callable, ClassVar

from gpuslice._call import Call
from gpuslice._channel import perform, perform_async
from gpuslice._errors import Error, Gone, UnknownModel
from gpuslice._hold import Hold
from gpuslice._slots import outline

# In a reference: an object of the model's, by its number, and what to use if the model no longer has it.
PART = "part"


def checked_timeout(seconds: float | None) -> float | None:
    if seconds is not None and not seconds > 0:
        raise ValueError(f"the timeout is {seconds}; give seconds above 0, or None for no limit")
    return seconds


class Handle:
    __slots__ = ("_hold", "hooks", "key", "methods", "objects", "tensors", "timeout", "trainable")

    # For each word that the executor refers to a part with, what makes its proxy.
    makers: ClassVar[dict[str, Callable[..., Any]]] = {}

    def __init__(self, key: int | str, timeout: float | None, hold: Hold | None) -> None:
        self.key, self.timeout, self._hold = key, timeout, hold
        # The objects' numbers and names that are known to be methods.
        self.methods: set[tuple[int, str]] = set()
        # Each is a module's number, a method that adds a hook, and its arguments. They go with every call.
        self.hooks: dict[int, tuple[Any, ...]] = collections.OrderedDict()
        # One proxy for each, so that tied weights are seen to be one.
        self.tensors: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.objects: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        # What this process has set `requires_grad` of a tensor to. It means nothing in the engine.
        self.trainable: dict[int, bool] = {}

    def hold(self) -> Hold:
        if self._hold is None:
            self._hold = Hold.take(self.key, self.timeout)
        return self._hold

    def renew(self, error: UnknownModel) -> Hold:
        """A sidecar that has restarted has the declared models again, under other numbers."""
        if not self.hold().is_declared:
            raise error
        self._hold = None
        return self.hold()

    def call(self, number: int, member: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hold, timeout, began = self._hold or self.hold(), self.timeout, time.monotonic()
        key, arrays = (None, []) if kwargs or self.hooks else outline(number, member, args)
        if (
            key is not None
            and (results := hold.slots.answer_plainly(key, arrays, timeout, began)) is not None
        ):
            return results
        spent = time.monotonic() - began
        call = Call(self, number, member, args, kwargs)
        # The time that its arguments take to pickle does not count.
        began = time.monotonic() - spent
        try:
            is_answered = hold.slots.answer(call, key, timeout, began)
            return call.result() if is_answered else perform(hold, call, timeout, began)
        except UnknownModel as error:
            if call.has_run():
                raise
            return perform(self.renew(error), call, timeout, time.monotonic())

    async def call_async(
        self, number: int, member: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        call = Call(self, number, member, args, kwargs)
        try:
            return await perform_async(self.hold().id, call, self.timeout)
        except UnknownModel as error:
            if call.has_run():
                raise
            return await perform_async(self.renew(error).id, call, self.timeout)

    def operate(self, number: int, operation: str, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(number, operation, args, kwargs)

    def refresh_parameters(self) -> None:
        """The copies that this process still has. Fetching one again fills it."""
        for number in list(self.tensors):
            with contextlib.suppress(Gone):
                self.operate(number, "?fetch")

    def refer(self, value: Any, is_kept: bool) -> Any:
        return value._gpuslice_refer(self, is_kept) if hasattr(type(value), "_gpuslice_refer") else None

    def resolve(self, reference: tuple[Any, ...]) -> Any:
        return self.makers[reference[0]](self, *reference[1:])

    def __reduce__(self) -> tuple[Any, ...]:
        if self._hold is not None:
            self._hold.keep_alive()
        return _arrive, (self.key, self.timeout, self.hooks)


def _arrive(key: int | str, timeout: float | None, hooks: dict[int, tuple[Any, ...]]) -> Handle:
    handle = Handle(key, timeout, None)
    # The numbers of this process's own hooks count up from 0.
    handle.hooks.update({-1 - place: hook for place, hook in enumerate(hooks.values())})
    # An error in unpickling would hang a pool. The first call raises it again.
    with contextlib.suppress(Error):
        handle.hold()
    return handle
