"""Moving a job's tensors to the card and back, while the card computes another job."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import c_void_p, cast
from typing import Any

import numpy as np

from gpuslice._executor.driver import NOT_READY, Driver, address, check, spoils_the_context
from gpuslice._executor.jobs import Job
from gpuslice._executor.window import BATCH_BYTES, Window
from gpuslice._layout import Array, Placement
from gpuslice._tensors import import_torch

# Tensors of this size go straight from a caller's segment. Smaller ones are first packed together.
_DIRECT = 32 << 10
# Inputs of this size are worth a second stream, and a copy on the card.
_OVERLAPPED = 256 << 10
# So are results of these sizes. Larger ones would take too much of the card's memory.
_OVERLAPPED_RESULTS = range(1 << 20, 32 << 20)


def _roomy(size: int) -> int:
    return 1 << max(size - 1, 1 << 15).bit_length()


class _Pinned:
    """Host memory that the card can read and write by itself."""

    def __init__(self) -> None:
        self.memory: Array = np.empty(0, np.uint8)
        self.address = self.size = 0

    def reach(self, size: int) -> Array:
        if size > self.size:
            self.memory = Card.pinned(_roomy(size))
            self.address, self.size = address(self.memory), self.memory.size
        return self.memory


class Buffers:
    """What one job in flight needs. Two take turns."""

    def __init__(self, driver: Driver) -> None:
        self.inputs, self.outputs = _Pinned(), _Pinned()
        # On the card: its inputs while another job runs, and its results while the next one does.
        self.staged: Any = None
        self.leaving: Any = None
        self.uploaded, self.computed, self.landed = driver.event(), driver.event(), driver.event()


class Card:
    """One model's streams and buffers. A released model's go to the next, as cuBLAS keeps memory for each."""

    def __init__(self) -> None:
        self._torch = import_torch()
        _make_current()
        self._driver = Driver()
        self._stream, self._uploads, self._downloads = (self._driver.stream() for _ in range(3))
        self._window: Window | None = None
        self._buffers = [Buffers(self._driver), Buffers(self._driver)]

    @classmethod
    def take(cls) -> Card:
        """From now on, this thread's work goes to the card's stream."""
        _make_current()
        try:
            card = _spare.pop()
        except IndexError:
            card = cls()
        card._torch.cuda.set_stream(card._torch.cuda.ExternalStream(card._stream))
        return card

    def give_back(self) -> None:
        self._wait_for_all()
        for buffers in self._buffers:
            buffers.inputs, buffers.outputs, buffers.staged, buffers.leaving = (
                _Pinned(),
                _Pinned(),
                None,
                None,
            )
        self._window = None
        _spare.append(self)

    def next_buffers(self) -> Buffers:
        self._buffers.reverse()
        return self._buffers[0]

    @staticmethod
    def pinned(size: int) -> Array:
        torch = import_torch()
        memory: Array = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
        return memory

    def window(self) -> Window:
        """It lasts as long as the model, whose graphs have its addresses."""
        if self._window is None:
            self._window = Window(self._driver, self.pinned(2 * BATCH_BYTES))
        return self._window

    def for_native_code(self) -> list[int]:
        """The `Card` of `sidecar/steady/src/card.rs`. It may be used while nothing is in flight."""
        functions = self._driver.launch, self._driver.query_stream
        return [each or 0 for each in (*(cast(each, c_void_p).value for each in functions), self._stream)]

    def buffer(self, size: int) -> Any:
        return self._torch.empty(size, dtype=self._torch.uint8, device="cuda")

    def tensors(self, buffer: Any, placement: Placement) -> list[Any]:
        return [
            buffer[offset : offset + leaf.size].view(getattr(self._torch, leaf.dtype)).view(leaf.shape)
            for leaf, offset in zip(placement.leaves, placement.offsets)
        ]

    def upload(self, buffers: Buffers, job: Job, destination: int, is_busy: bool) -> None:
        """Queues the copy of the inputs to `destination`, which a job in flight may still be reading."""
        driver, blocks, requests = self._driver, job.shape.inputs, job.requests
        size = blocks.size
        if not size:
            return
        overlaps = is_busy and size >= _OVERLAPPED
        stream, target = (
            (self._uploads, self._staging(buffers, size)) if overlaps else (self._stream, destination)
        )
        is_large = size >= _DIRECT * len(requests) * len(blocks.leaves) and not job.shape.program.width
        if is_large and all([request.segment.pin(driver) for request in requests]):
            ends = [target + offset for offset in blocks.offsets]
            for request in requests:
                own = job.shape.route.placement(request.rows, request.length)
                for index, leaf in enumerate(own.leaves):
                    length = leaf.size
                    check(
                        driver.to_card(
                            ends[index], request.segment.address + own.offsets[index], length, stream
                        )
                    )
                    ends[index] += length
        else:
            job.gather(buffers.inputs.reach(size))
            check(driver.to_card(target, buffers.inputs.address, size, stream))
        if overlaps:
            check(driver.record(buffers.uploaded, stream))
            check(driver.make_stream_wait(self._stream, buffers.uploaded, 0))
            check(driver.on_card(destination, target, size, self._stream))

    def _staging(self, buffers: Buffers, size: int) -> int:
        if buffers.staged is None or buffers.staged.numel() < size:
            buffers.staged = None
            buffers.staged = self.buffer(size)
            # The allocator orders its blocks by the other stream, where this one may still be in use.
            check(self._driver.wait_for_stream(self._stream))
        found: int = buffers.staged.data_ptr()
        return found

    def download(
        self, buffers: Buffers, placement: Placement, pieces: Sequence[tuple[int, int, int]], is_busy: bool
    ) -> list[Array]:
        """Queues the copy of results, each an offset, an address and a size. Read them after landing."""
        driver, stream, memory = self._driver, self._stream, buffers.outputs.reach(placement.size)
        if is_busy and placement.size in _OVERLAPPED_RESULTS:
            # The next job may write where they are, so they are first put aside.
            if buffers.leaving is None or buffers.leaving.numel() < placement.size:
                buffers.leaving = None
                buffers.leaving = self.buffer(placement.size)
            aside = buffers.leaving.data_ptr()
            for offset, source, size in pieces:
                check(driver.on_card(aside + offset, source, size, stream))
            check(driver.record(buffers.computed, stream))
            stream, pieces = self._downloads, [(0, aside, placement.size)]
            check(driver.make_stream_wait(stream, buffers.computed, 0))
        for offset, source, size in pieces:
            check(driver.to_host(buffers.outputs.address + offset, source, size, stream))
        check(driver.record(buffers.landed, stream))
        return placement.views(memory)

    def has_landed(self, buffers: Buffers) -> bool:
        return bool(self._driver.query(buffers.landed) != NOT_READY)

    def await_landing(self, buffers: Buffers) -> None:
        check(self._driver.wait_for_event(buffers.landed))

    def is_spoiled(self) -> bool:
        """It also waits for all that was queued, so that a failed job leaves nothing in flight."""
        return spoils_the_context(self._wait_for_all())

    def _wait_for_all(self) -> int:
        self._driver.wait_for_stream(self._uploads)
        self._driver.wait_for_stream(self._downloads)
        return int(self._driver.wait_for_stream(self._stream))


_spare: list[Card] = []


def _make_current() -> None:
    """The driver's own calls need the context on this thread. This also ends what the thread had queued."""
    torch = import_torch()
    torch.zeros(1, device="cuda")
    torch.cuda.current_stream().synchronize()


def pieces_of(placement: Placement, tensors: Sequence[Any]) -> list[tuple[int, int, int]]:
    """For `download`. Each tensor is one block on the card."""
    triples = zip(placement.offsets, tensors, placement.leaves)
    return [(offset, tensor.data_ptr(), leaf.size) for offset, tensor, leaf in triples if leaf.size]
