"""A caller's slots, in which it makes a call that it keeps repeating. `sidecar/steady` describes them.

A call that a slot does not answer has had no effect, so it is simply made again, through the sidecar.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import socket
import time
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, Callable

import numpy as np

from gpuslice import _callbacks, _native, _scope, _wire
from gpuslice._call import Call, modes
from gpuslice._connection import timed_out
from gpuslice._layout import NUMPY_TYPES, Array, read_layout
from gpuslice._structure import Flat, Flattener
from gpuslice._tensors import loaded_torch, numpy_of
from gpuslice._wire import HEAD, MAX_IN_A_SLOT, NESTED, WANTS_CALL_SLOT

# A call that has waited this long goes to the sidecar, whose limits and supervision then apply. In seconds.
_PATIENCE = 1.0
# It asks for a slot at this repeat of a call. It asks again after twice as many, up to the longest gap.
_FIRST_WISH, _LONGEST_GAP = 4, 64
_MOST_OF_A_PROCESS = 128
_MOST_COUNTED = 256
_ANSWERED, _WAITING = range(2)

_all: weakref.WeakSet[CallSlot] = weakref.WeakSet()


def outline(number: int, member: str, args: Sequence[Any]) -> tuple[Hashable, list[Array]]:
    """For a call of nothing but plain tensors on the host: what decides its layout, and their elements.

    It takes a fraction of the time of a `Call`. Any other call's outline is None, or is never given a slot.
    """
    found: list[Any] = [number, member, modes()]
    arrays = []
    for value in args:
        kind = type(value)
        if kind is not np.ndarray:
            torch = loaded_torch()
            if torch is None or kind is not torch.Tensor:
                return None, []
            try:
                value = numpy_of(value)
            except (RuntimeError, TypeError):
                return None, []
        found += kind, value.dtype, value.shape
        arrays.append(value)
    if _callbacks.running.depth or (len(args) > 1 and len(set(map(id, args))) < len(args)):
        return None, []
    return tuple(found), arrays


@functools.cache
def _structure_of_a_tuple(count: int) -> bytes:
    arrays = tuple(np.empty(0) for _ in range(count))
    return Flattener(_scope.of_this_process, lambda _: None).flatten(arrays).structure


def _reader(results: Flat) -> Callable[[], Any] | None:
    """What copies results out that are one tensor or a tuple of them. Any others need a `Call`."""
    kinds, views = {leaf.kind for leaf in results.leaves}, results.values
    if not all(leaf.dtype in NUMPY_TYPES for leaf in results.leaves):
        return None
    if kinds == {"array"}:
        convert = np.asarray
    elif kinds == {"tensor"} and loaded_torch() is not None:
        convert = loaded_torch().from_numpy
    else:
        return None
    if not results.structure:
        return lambda: convert(views[0].copy())
    if results.structure == _structure_of_a_tuple(len(views)):
        return lambda: tuple([convert(view.copy()) for view in views])
    return None


class CallSlot:
    def __init__(self, link: socket.socket, call: Call) -> None:
        """The link's one message has the slot's number, its results' layout, its memory and the board."""
        self.link, self._library, self._caller = link, _native.library(), None
        frame, files = _wire.receive(link, 2)
        try:
            if len(files) < 2:
                raise OSError("no descriptor is left for a slot")
            inputs, layout = call.parcel.placement, read_layout(frame[HEAD.size :])
            results = layout.placement(0, 0)
            size = inputs.size + results.size
            self._caller = self._library.caller_open(files[0], size, files[1], HEAD.unpack_from(frame)[4])
        finally:
            for file in files:
                os.close(file)
        if self._caller is None:
            raise OSError("a slot cannot be mapped")
        # No view of this outlives the slot: results are copied out.
        start = self._library.caller_memory(self._caller)
        memory = np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(start)), np.uint8)
        self._inputs = inputs.views(memory)
        self.results = Flat(layout.structure, results.leaves, results.views(memory, inputs.size))
        self.read = _reader(self.results)
        _all.add(self)

    def __del__(self) -> None:
        self.link.close()
        if self._caller is not None:
            self._library.caller_free(self._caller)

    def call(self, arrays: Sequence[Array], timeout: float | None, began: float) -> bool:
        """Returns whether the results are in place. Unless they are, the slot must not be used again."""
        link = self.link.fileno()
        # After a fork, it is the parent's.
        if link < 0:
            return False
        for view, array in zip(self._inputs, arrays):
            view[...] = array
        outcome = self._library.caller_call(self._caller, link)
        while outcome == _WAITING and (waited := time.monotonic() - began) < _PATIENCE:
            if timeout is not None and waited > timeout:
                raise timed_out(timeout)
            outcome = self._library.caller_wait(self._caller, link)
        return bool(outcome == _ANSWERED)


class CallSlots:
    """Those that a process has for one model. A call has one to itself."""

    def __init__(self) -> None:
        # Both are by the layout of a call.
        self._idle: dict[bytes, list[CallSlot]] = {}
        self._repeats: dict[bytes, int] = {}
        # The same lists of idle slots, by a call's outline, for those slots that can `read`.
        self._outlined: dict[Hashable, list[CallSlot]] = {}

    def answer_plainly(self, key: Hashable, arrays: list[Array], timeout: float | None, began: float) -> Any:
        """The results of a call with this outline, or None if no slot has answered it."""
        try:
            idle = self._outlined[key]
            slot = idle.pop()
        except LookupError:
            return None
        if slot.read is None or not slot.call(arrays, timeout, began):
            return None
        results = slot.read()
        idle.append(slot)
        return results

    def answer(self, call: Call, key: Hashable, timeout: float | None, began: float) -> bool:
        """Returns whether a slot did. If not, the call may now ask for one."""
        # The model waits for the callback that makes such a call.
        if call.flags & NESTED:
            return False
        try:
            idle = self._idle[call.parcel.tail]
            slot = idle.pop()
        except LookupError:
            self._count(call)
            return False
        if not slot.call(call.parcel.arrays, timeout, began):
            return False
        call.finish(slot.results)
        # An array of strings or dates has an outline too, but its elements are in the pickle.
        if key is not None and slot.read is not None and not call.is_pickled:
            self._outlined[key] = idle
        idle.append(slot)
        return True

    def _count(self, call: Call) -> None:
        if not 0 < call.parcel.size <= MAX_IN_A_SLOT:
            return
        if len(self._repeats) >= _MOST_COUNTED:
            self._repeats.clear()
        repeats = self._repeats[call.parcel.tail] = self._repeats.get(call.parcel.tail, 0) + 1
        is_due = repeats >= _FIRST_WISH and (repeats % _LONGEST_GAP == 0 or _LONGEST_GAP % repeats == 0)
        if is_due and _native.library() is not None and self._make_room():
            call.flags |= WANTS_CALL_SLOT

    def _make_room(self) -> bool:
        """Slots that are no longer used must not keep out the rest, so at the limit all start anew."""
        if max(len(_all), len(self._idle)) >= _MOST_OF_A_PROCESS:
            self._idle.clear()
            self._outlined.clear()
        return len(_all) < _MOST_OF_A_PROCESS

    def add(self, descriptor: int, call: Call) -> None:
        with contextlib.suppress(OSError):
            slot = CallSlot(socket.socket(fileno=descriptor), call)
            self._idle.setdefault(call.parcel.tail, []).append(slot)
            self._repeats.pop(call.parcel.tail, None)


def _after_fork() -> None:
    for slot in list(_all):
        slot.link.close()
    _all.clear()


os.register_at_fork(after_in_child=_after_fork)
