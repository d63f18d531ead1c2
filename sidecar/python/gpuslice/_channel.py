"""The connections that calls go over. Each has a segment, and serves one call at a time."""

from __future__ import annotations

import asyncio
import os
import time
import weakref
from typing import Any

from gpuslice._call import Call
from gpuslice._connection import Connection, timed_out
from gpuslice._errors import Timeout
from gpuslice._hold import Hold
from gpuslice._layout import read_layout
from gpuslice._parcel import read
from gpuslice._segment import Segment, memory_file
from gpuslice._slots import CallSlots
from gpuslice._wire import ANSWER, ASK, CALL, CALL_SLOT, ENTRY, HEAD, SPIN, VERSION, WANTS_CALL_SLOT

# The most that are kept between calls, and the most that one event loop uses at once.
_MOST_IDLE = _MOST_OF_A_LOOP = 128
# A segment over this size is dropped after a call that used little of it.
_LARGE = 32 << 20


class Channel(Connection):
    def __init__(self, timeout: float | None) -> None:
        self.segment = Segment(memory_file())
        super().__init__(timeout)
        self.is_new = True
        self.spin = False
        _all.add(self)

    def close(self) -> None:
        super().close()
        self.segment.close()

    def begin(self, share: int, call: Call) -> None:
        call.parcel.write(self.segment, 0)
        head = HEAD.pack(VERSION, CALL, call.flags, 0, share)
        self.send(head + call.parcel.tail, self.segment.file if self.is_new else None)
        self.is_new = False

    def step(self, call: Call, slots: CallSlots | None = None) -> bool:
        """Reads a frame. Returns whether it was the reply, after which another call may have the channel."""
        frame, files = self.receive(1 if call.flags & WANTS_CALL_SLOT else 0)
        if frame[1] == CALL_SLOT:
            if files and slots is not None:
                slots.add(files[0], call)
            return False
        if frame[1] == ASK:
            start, layout = call.parcel.size, read_layout(frame[HEAD.size :])
            answer = call.answer(read(layout.structure, layout.placement(0, 0), self.segment, start))
            answer.write(self.segment, start)
            self.send(HEAD.pack(VERSION, ANSWER, 0, 0, 0) + answer.tail)
            return False
        self.spin = bool(frame[2] & SPIN)
        _, _, start, rows, length = ENTRY.unpack_from(frame, HEAD.size)
        layout = read_layout(frame[HEAD.size + ENTRY.size :])
        placement = layout.placement(rows, length)
        used = start + placement.size
        call.finish(read(layout.structure, placement, self.segment, start))
        if len(_idle) < _MOST_IDLE and self.segment.size <= max(_LARGE, 4 * used):
            _idle.append(self)
        else:
            self.close()
        return True


_idle: list[Channel] = []
_all: weakref.WeakSet[Channel] = weakref.WeakSet()
_loops: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = weakref.WeakKeyDictionary()


def _take_idle() -> Channel | None:
    try:
        # An idle channel has something to read only if the sidecar has ended.
        while (channel := _idle.pop()).is_readable():
            channel.close()
    except IndexError:
        return None
    return channel


def perform(hold: Hold, call: Call, timeout: float | None, began: float) -> Any:
    spent = time.monotonic() - began
    channel, began = _take_idle() or Channel(timeout), time.monotonic() - spent
    try:
        channel.begin(hold.id, call)
        channel.wait(timeout, channel.spin, spent)
        while not channel.step(call, hold.slots):
            channel.wait(timeout, spent=time.monotonic() - began)
    except BaseException:
        # Its answer may still come, and must reach no other call.
        channel.close()
        raise
    return call.result()


async def perform_async(share: int, call: Call, timeout: float | None) -> Any:
    loop = asyncio.get_running_loop()
    if loop not in _loops:
        # A semaphore refers to its loop, which is therefore never collected from here.
        # Other threads may add theirs meanwhile, so this goes through a copy.
        for other in [reference() for reference in _loops.keyrefs()]:
            if other is not None and other.is_closed():
                _loops.pop(other, None)
        _loops[loop] = asyncio.Semaphore(_MOST_OF_A_LOOP)

    async def exchange() -> None:
        async with _loops[loop]:
            channel = _take_idle() or await loop.run_in_executor(None, Channel, timeout)
            answered, descriptor = asyncio.Event(), channel.socket.fileno()
            try:
                channel.begin(share, call)
                while True:
                    answered.clear()
                    loop.add_reader(descriptor, answered.set)
                    try:
                        await answered.wait()
                    finally:
                        loop.remove_reader(descriptor)
                    if channel.step(call):
                        return
            except BaseException:
                channel.close()
                raise

    try:
        await asyncio.wait_for(exchange(), timeout)
    except asyncio.TimeoutError as error:
        raise error if isinstance(error, Timeout) else timed_out(timeout) from None
    return call.result()


def _after_fork() -> None:
    """A child that used its parent's channels would get its parent's answers."""
    _idle.clear()
    _loops.clear()
    for channel in list(_all):
        channel.close()


os.register_at_fork(after_in_child=_after_fork)
