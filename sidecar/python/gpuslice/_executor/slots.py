"""The executor's ends of a model's call slots, and the native loop that serves them."""

from __future__ import annotations

import ctypes
import enum
import socket
from collections.abc import Iterator, Sequence

import numpy as np

from gpuslice import _native, _wire
from gpuslice._executor.card import Card
from gpuslice._executor.driver import address
from gpuslice._executor.graphs import Graph
from gpuslice._executor.jobs import Shape
from gpuslice._executor.window import BATCH_BYTES
from gpuslice._layout import Array, Placement
from gpuslice._native import words
from gpuslice._segment import memory_file
from gpuslice._wire import CALL_SLOT, HEAD, VERSION

# In place of a kind: all of them.
ANY = 0


class Event(enum.IntEnum):
    """Why the loop has returned. `sidecar/steady/src/server.rs` defines them."""

    FRAME, TIME, DOUBT, NO_LAYOUT, GATHERED, FAILED = range(6)


_EVENTS = list(Event)


class CallSlots:
    def __init__(self, link: int, doubt: ctypes.c_bool) -> None:
        self._library, self._board = _native.library(), memory_file()
        self._server = self._library.server_open(self._board.fileno(), link)
        if self._server is None:
            self._board.close()
            raise OSError("the memory for slots cannot be mapped")
        self._doubt, self._event = ctypes.byref(doubt), words(0, 0, 0)
        self._has_card = False
        self.inputs: Array = np.empty(BATCH_BYTES, np.uint8)
        self.results: Array = np.empty(BATCH_BYTES, np.uint8)

    def free(self) -> None:
        """It closes every slot."""
        self._library.server_free(self._server)
        self._board.close()

    def use(self, card: Card) -> None:
        """Any batch layout is then out of date."""
        if not self._has_card:
            self.inputs, self.results = card.window().inputs, card.window().results
            self._library.server_use_card(self._server, words(*card.for_native_code()))
            self._has_card = True

    def add(self, kind: int, share: int, most: int, size: int, results: bytes) -> socket.socket:
        """Returns the caller's end, on which all that it needs is waiting."""
        near, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with near, memory_file() as file:
            terms = words(kind, share, most, size)
            number = self._library.server_add(self._server, file.fileno(), near.dup().detach(), terms)
            if number < 0:
                raise OSError("a slot cannot be mapped")
            frame = HEAD.pack(VERSION, CALL_SLOT, 0, 0, number) + results
            _wire.send(near, frame, file.fileno(), self._board.fileno())
        return far

    def count(self, kind: int = ANY) -> int:
        return int(self._library.server_count(self._server, kind))

    def close(self, kind: int = ANY) -> None:
        self._library.server_close(self._server, kind)

    def keep_only(self, share: int) -> None:
        self._library.server_keep_only(self._server, share)

    def set_layout(
        self, kind: int, shape: Shape, own: tuple[Placement, Placement], graph: Graph | None
    ) -> None:
        """`own` has one call's inputs and results. The graph must be kept until `forget_layouts`."""
        inputs = _leaves(own[0], 0, shape.inputs, address(self.inputs))
        results = _leaves(own[1], own[0].size, shape.outputs, address(self.results))
        handle = graph.graph.raw_cuda_graph_exec() if graph else 0
        leaves = words(*(word for leaf in (*inputs, *results) for word in leaf))
        assert max(shape.inputs.size, shape.outputs.size) <= BATCH_BYTES
        self._library.server_set_layout(
            self._server, kind, shape.count, handle, leaves, len(inputs), len(results)
        )

    def forget_layouts(self) -> None:
        """A batch that is gathered then goes unanswered, and its slots close."""
        self._library.server_forget_layouts(self._server)

    def serve(self, seconds: float) -> tuple[Event, int, int]:
        event = self._event
        self._library.server_serve(self._server, seconds, self._doubt, event)
        return _EVENTS[event[0]], event[1], event[2]

    def sleep(self) -> bool:
        """Until anything happens. Returns whether the link has a frame."""
        return bool(self._library.server_sleep(self._server))

    def have_calls(self) -> bool:
        return bool(self._library.server_has_calls(self._server))

    def tallies(self) -> Iterator[dict[str, int]]:
        """Of the batches since this was last asked."""
        tally = words(0, 0, 0, 0)
        while self._library.server_tally(self._server, tally):
            yield dict(zip(("size", "batches", "waited", "computed"), tally))


def _leaves(own: Placement, start: int, blocks: Placement, on_host: int) -> list[Sequence[int]]:
    return [
        (start + offset, leaf.size, on_host + block)
        for leaf, offset, block in zip(own.leaves, own.offsets, blocks.offsets)
        if leaf.size
    ]
