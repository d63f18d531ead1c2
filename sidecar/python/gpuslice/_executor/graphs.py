"""A model's CUDA graphs. They run one at a time, so they share their memory and their inputs' buffer."""

from __future__ import annotations

import contextlib
import gc
import time
import warnings
from collections.abc import Collection
from typing import Any

from gpuslice._executor.card import Card, pieces_of
from gpuslice._executor.jobs import Shape
from gpuslice._tensors import import_torch

_MOST = 96
# With that many, one makes way for another after this long without use, in seconds.
_STALE = 30.0


class Graph:
    def __init__(self, graph: Any, inputs: Any, pieces: list[tuple[int, int, int]]) -> None:
        self.graph, self.replay = graph, graph.replay
        self._inputs = inputs
        self.address: int = inputs.data_ptr()
        # Only the addresses are kept. The next graph may use that memory, as results leave before it runs.
        self.pieces = pieces
        self.last_used = time.monotonic()


def have_handles() -> bool:
    """Whether native code can launch a graph. An older PyTorch does not give its handle."""
    return hasattr(import_torch()._C._CUDAGraph, "raw_cuda_graph_exec")


class Graphs(dict[Shape, Graph]):
    _inputs: Any = None

    def clear(self) -> None:
        super().clear()
        self._inputs = None

    def drop(self, programs: Collection[Any]) -> None:
        for shape in [shape for shape in self if shape.program in programs] if programs else ():
            del self[shape]
        for program in programs:
            program.shapes.clear()

    def is_full(self) -> bool:
        return len(self) >= _MOST

    def make_room(self) -> bool:
        if self.is_full():
            oldest = min(self, key=lambda shape: self[shape].last_used)
            if time.monotonic() - self[oldest].last_used > _STALE:
                del self[oldest]
        return not self.is_full()

    def capture(self, card: Card, shape: Shape) -> None:
        """Raises whatever keeps the program from being captured."""
        torch = import_torch()
        if self._inputs is None or self._inputs.numel() < shape.inputs.size:
            self._inputs = card.buffer(2 * shape.inputs.size)
        inputs, graph = self._inputs, torch.cuda.CUDAGraph()
        pool = next(iter(self.values())).graph.pool() if self else torch.cuda.graph_pool_handle()
        collects = gc.isenabled()
        # Collecting an old graph would break the capture.
        gc.disable()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    # A wait for the card then raises before the driver sees it, and the capture stays whole.
                    torch.cuda.set_sync_debug_mode("error")
                    pieces = _replay(card, shape, inputs)
                finally:
                    torch.cuda.set_sync_debug_mode("default")
                    _end_capture(graph, pool)
        finally:
            if collects:
                gc.enable()
        self[shape] = Graph(graph, inputs, pieces)


def _replay(card: Card, shape: Shape, inputs: Any) -> list[tuple[int, int, int]]:
    if shape.is_steady:
        card.window().read(inputs, shape.inputs.size)
    outputs = shape.replay(card.tensors(inputs, shape.inputs))
    if shape.is_steady:
        card.window().write(shape.outputs, outputs)
    return pieces_of(shape.outputs, outputs)


def _end_capture(graph: Any, pool: Any) -> None:
    try:
        graph.capture_end()
    except RuntimeError as error:
        _leave_pool(graph, pool)
        raise BrokenCapture(str(error)) from error


def _leave_pool(graph: Any, pool: Any) -> None:
    """PyTorch's allocator may think that a broken capture goes on. It would never empty its cache again."""
    torch = import_torch()
    device = torch.cuda.current_device()
    leave = (
        getattr(torch._C, "_cuda_endAllocateToPool", None) or torch._C._cuda_endAllocateCurrentStreamToPool
    )
    with contextlib.suppress(RuntimeError):
        leave(device, pool)
        torch._C._cuda_releasePool(device, pool)
        _broken.append(graph)


# PyTorch keeps pointers to these.
_broken: list[Any] = []


class BrokenCapture(Exception):
    """The driver refused a call during a capture. PyTorch's generator then thinks that it goes on."""


def mend_after_broken_capture() -> None:
    torch = import_torch()
    empty = torch.cuda.CUDAGraph()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        empty.capture_begin(capture_error_mode="thread_local")
        empty.capture_end()
