"""A call, and the memory that it came in."""

from __future__ import annotations

from typing import BinaryIO

from gpuslice._executor.driver import Driver, address
from gpuslice._layout import Array
from gpuslice._segment import Segment


class CallerSegment(Segment):
    """A caller's segment, which the card can read directly once it is pinned."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.address = 0
        self._pinned_by: Driver | None = None
        self._has_tried = False

    def pin(self, driver: Driver) -> bool:
        if not self._has_tried:
            self._has_tried, self.address = True, address(self.memory)
            self._pinned_by = None if driver.pin(self.address, self.size, 0) else driver
        return self._pinned_by is not None

    def _unpin(self) -> None:
        if self._pinned_by is not None and self._pinned_by.unpin(self.address):
            # The driver would take a later mapping at this address for these pages.
            _still_pinned.append(self.memory)
        self._pinned_by, self._has_tried = None, False

    def _map(self, size: int) -> None:
        self._unpin()
        super()._map(size)

    def close(self) -> None:
        self._unpin()
        super().close()


_still_pinned: list[Array] = []


class Request:
    __slots__ = ("caller", "length", "rows", "segment", "share", "size")

    def __init__(
        self, segment: CallerSegment, caller: int, share: int, size: int, rows: int, length: int
    ) -> None:
        self.segment, self.caller, self.share = segment, caller, share
        self.size, self.rows, self.length = size, rows, length
