"""The executor's end of one model's link to the sidecar. Any thread may report."""

from __future__ import annotations

import select
import socket
import time
from collections.abc import Sequence
from typing import Any, BinaryIO

from gpuslice import _wire
from gpuslice._executor.requests import CallerSegment, Request
from gpuslice._wire import AGAIN, ASK, ATTACH, CALL_SLOT, DETACH, DONE, ENTRY, FAILED, HEAD, ROOM, VERSION


class Closed(BaseException):
    """The sidecar has released the model, or has ended."""


def receive(link: socket.socket) -> tuple[bytes, int | None]:
    """A frame, and the descriptor that came with it."""
    try:
        frame, files = _wire.receive(link, 1)
    except ConnectionError:
        frame = b""
    if not frame:
        raise Closed
    return frame, files[0] if files else None


class Link:
    def __init__(self, link: socket.socket) -> None:
        link.setblocking(True)
        self._socket = link
        self._poll = select.poll()
        self._poll.register(link, select.POLLIN)
        self._segments: dict[int, CallerSegment] = {}
        # The sidecar may send a batch.
        self.has_offered_room = True
        # The sidecar takes no more calls, so no slot may either.
        self.is_draining = False

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()
        while self._segments:
            self._segments.popitem()[1].close()

    def wait(self, seconds: float) -> bool:
        """Whether a frame comes within this time."""
        if seconds >= 0.002 or seconds <= 0:
            return bool(self._poll.poll(max(int(seconds * 1000), 0)))
        # `poll` counts in milliseconds, and `select` takes only low descriptors.
        if self._socket.fileno() < 1024:
            return bool(select.select([self._socket], [], [], seconds)[0])
        time.sleep(min(seconds, 0.000_1))
        return bool(self._poll.poll(0))

    def spin(self) -> None:
        poll, until = self._poll.poll, time.monotonic() + _wire.SPIN_TIME
        while not poll(0) and time.monotonic() < until:
            pass

    def receive(self) -> tuple[bytes, BinaryIO | None]:
        """A frame. One that brings or takes a caller's segment, or ends the slots, has been acted on."""
        frame, descriptor = receive(self._socket)
        file = None if descriptor is None else open(descriptor, "r+b")  # noqa: SIM115
        if frame[1] == ATTACH and file is not None:
            self._segments[HEAD.unpack_from(frame)[4]] = CallerSegment(file)
        elif frame[1] == DETACH and (segment := self._segments.pop(HEAD.unpack_from(frame)[4], None)):
            segment.close()
        elif frame[1] == CALL_SLOT and len(frame) == HEAD.size:
            self.is_draining = True
        return frame, file

    def batch(self, frame: bytes) -> tuple[bytes, list[Request]]:
        """The layout of a batch's calls, and those calls."""
        end = HEAD.size + HEAD.unpack_from(frame)[3] * ENTRY.size
        entries = ENTRY.iter_unpack(frame[HEAD.size : end])
        requests = [Request(self._segments[entry[0]], *entry) for entry in entries]
        for request in requests:
            request.segment.reach(request.size)
        return frame[end:], requests

    def report(self, file: BinaryIO | None = None, **report: Any) -> None:
        self._send(_wire.control(**report), file)

    def done(
        self, requests: Sequence[Request], tail: bytes, seconds: float, room: bool, flags: int = 0
    ) -> None:
        room = room and not self.has_offered_room
        self.has_offered_room |= room
        self._send(_about(requests, DONE, flags | (ROOM if room else 0), int(seconds * 1e9)) + tail)

    def offer_room(self) -> None:
        if not self.has_offered_room:
            self.done((), b"", 0, room=True)

    def failed(self, requests: Sequence[Request], failure: dict[str, Any]) -> None:
        self._send(_about(requests, FAILED, 0, 0) + _wire.control(**failure)[HEAD.size :])

    def again(self, requests: Sequence[Request]) -> None:
        self._send(_about(requests, AGAIN, 0, 0))

    def ask(self, request: Request, tail: bytes) -> None:
        self._send(HEAD.pack(VERSION, ASK, 0, 0, request.caller) + tail)

    def give_slot(self, request: Request, link: socket.socket) -> None:
        self._send(HEAD.pack(VERSION, CALL_SLOT, 0, 0, request.caller), link)

    def _send(self, frame: bytes, file: BinaryIO | socket.socket | None = None) -> None:
        try:
            _wire.send(self._socket, frame, *([file.fileno()] if file else ()))
        except OSError as error:
            # A closed link shows when it is next read.
            if not isinstance(error, ConnectionError) and self._socket.fileno() >= 0:
                raise


def _about(requests: Sequence[Request], kind: int, flags: int, number: int) -> bytes:
    entries = [ENTRY.pack(request.caller, 0, 0, 0, 0) for request in requests]
    return HEAD.pack(VERSION, kind, flags, len(entries), number) + b"".join(entries)
