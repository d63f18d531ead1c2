"""Host memory that a graph reads its inputs from and writes its results to, with kernels of its own.

A small batch then takes one driver call, and does not wait for the card's copy engines.
"""

from __future__ import annotations

import types
from collections.abc import Sequence
from typing import Any

from gpuslice._executor.driver import Driver
from gpuslice._layout import Array, Placement
from gpuslice._tensors import import_torch

# The most bytes of such a batch's inputs, and of its results.
BATCH_BYTES = 1 << 20


class Window:
    def __init__(self, driver: Driver, pinned: Array) -> None:
        self.inputs, self.results = pinned[:BATCH_BYTES], pinned[BATCH_BYTES:]
        described = {"shape": pinned.shape, "typestr": "|u1", "version": 2}
        described["data"] = driver.address_on_card(pinned), False
        whole = import_torch().as_tensor(types.SimpleNamespace(__cuda_array_interface__=described))
        self._inputs, self._results = whole[:BATCH_BYTES], whole[BATCH_BYTES:]

    def read(self, buffer: Any, size: int) -> None:
        _copy(self._inputs[:size], buffer[:size])

    def write(self, placement: Placement, tensors: Sequence[Any]) -> None:
        """Each tensor is one block on the card."""
        for offset, tensor, leaf in zip(placement.offsets, tensors, placement.leaves):
            if leaf.size:
                elements = tensor.as_strided((tensor.numel(),), (1,))
                _copy(elements.view(self._results.dtype), self._results[offset : offset + leaf.size])


def _copy(source: Any, target: Any) -> None:
    """Of bytes. `copy_` would use a copy engine."""
    import_torch().add(source, 0, out=target)
