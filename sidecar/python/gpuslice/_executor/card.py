"""Moving a job's tensors to the card and back, while the card computes another job."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuslice._executor.driver import NOT_READY, Driver, address, check, spoils_the_context
from gpuslice._executor.jobs import Job
from gpuslice._layout import Array, Placement
from gpuslice._tensors import import_torch

# Tensors of this size go straight from a caller's segment. Smaller ones are first packed together.
_DIRECT = 32 << 10
# Inputs of this size are worth a second stream, and a copy on the card.
_OVERLAPPED = 256 << 10


def _roomy(size: int) -> int:
    return 1 << max(size - 1, 1 << 15).bit_length()


class _Pinned:
    """Host memory that the card can read and write by itself."""

    def __init__(self) -> None:
        self.memory: Array = np.empty(0, np.uint8)
        self.address = self.size = 0

    def reach(self, size: int) -> Array:
        if size > self.size:
            torch = import_torch()
            self.memory = torch.empty(_roomy(size), dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
            self.address, self.size = address(self.memory), self.memory.size
        return self.memory


class Slot:
    """What one job in flight needs. Two take turns."""

    def __init__(self, driver: Driver) -> None:
        self.inputs, self.outputs = _Pinned(), _Pinned()
        self.staged: Any = None
        self.uploaded, self.landed = driver.event(), driver.event()


class Card:
    """One model's streams and buffers. A released model's go to the next, as cuBLAS keeps memory for each."""

    def __init__(self) -> None:
        self._torch = import_torch()
        _make_current()
        self._driver = Driver()
        self._stream, self._copies = self._driver.stream(), self._driver.stream()
        self._slots = [Slot(self._driver), Slot(self._driver)]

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
        self._driver.wait_for_stream(self._stream)
        for slot in self._slots:
            slot.inputs, slot.outputs, slot.staged = _Pinned(), _Pinned(), None
        _spare.append(self)

    def next_slot(self) -> Slot:
        self._slots.reverse()
        return self._slots[0]

    def buffer(self, size: int) -> Any:
        return self._torch.empty(size, dtype=self._torch.uint8, device="cuda")

    def tensors(self, buffer: Any, placement: Placement) -> list[Any]:
        return [
            buffer[offset : offset + leaf.size].view(getattr(self._torch, leaf.dtype)).view(leaf.shape)
            for leaf, offset in zip(placement.leaves, placement.offsets)
        ]

    def upload(self, slot: Slot, job: Job, destination: int, is_busy: bool) -> None:
        """Queues the copy of the inputs to `destination`, which a job in flight may still be reading."""
        driver, blocks, requests = self._driver, job.shape.inputs, job.requests
        size = blocks.size
        if not size:
            return
        overlaps = is_busy and size >= _OVERLAPPED
        stream, target = (
            (self._copies, self._staging(slot, size)) if overlaps else (self._stream, destination)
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
            job.gather(slot.inputs.reach(size))
            check(driver.to_card(target, slot.inputs.address, size, stream))
        if overlaps:
            check(driver.record(slot.uploaded, stream))
            check(driver.make_stream_wait(self._stream, slot.uploaded, 0))
            check(driver.on_card(destination, target, size, self._stream))

    def _staging(self, slot: Slot, size: int) -> int:
        if slot.staged is None or slot.staged.numel() < size:
            slot.staged = None
            slot.staged = self.buffer(size)
            # The allocator orders its blocks by the other stream, where this one may still be in use.
            check(self._driver.wait_for_stream(self._stream))
        found: int = slot.staged.data_ptr()
        return found

    def download(
        self, slot: Slot, placement: Placement, pieces: Sequence[tuple[int, int, int]]
    ) -> list[Array]:
        """Queues the copy of results, each an offset, an address and a size. Read them after landing."""
        memory = slot.outputs.reach(placement.size)
        for offset, source, size in pieces:
            check(self._driver.to_host(slot.outputs.address + offset, source, size, self._stream))
        check(self._driver.record(slot.landed, self._stream))
        return placement.views(memory)

    def has_landed(self, slot: Slot) -> bool:
        return bool(self._driver.query(slot.landed) != NOT_READY)

    def await_landing(self, slot: Slot) -> None:
        check(self._driver.wait_for_event(slot.landed))

    def is_spoiled(self) -> bool:
        """It also waits for all that was queued, so that a failed job leaves nothing in flight."""
        self._driver.wait_for_stream(self._copies)
        return spoils_the_context(self._driver.wait_for_stream(self._stream))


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
