"""How the tensors of several calls come together for one replay, and how its results are dealt out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from gpuslice import _layout
from gpuslice._executor.requests import Request
from gpuslice._executor.route import Route
from gpuslice._layout import LENGTH, Array, Layout, Leaf, Placement

if TYPE_CHECKING:
    from gpuslice._executor.batching.program import Program


def _stacked(leaves: Sequence[Leaf], count: int) -> list[Leaf]:
    return [leaf._replace(shape=(count, *leaf.shape)) for leaf in leaves]


class Size(NamedTuple):
    calls: int
    # How many tokens they are packed into, if they are.
    tokens: int = 0
    # The calls are in slots, so their graph moves their tensors too.
    is_steady: bool = False


class Shape:
    """Every job of one program and size. Each may get a graph of its own."""

    def __init__(self, route: Route, program: Program, rows: int, length: int, size: Size) -> None:
        self.route, self.program = route, program
        count, self.tokens, self.is_steady = size
        self.count = count
        leaves = list(route.placement(rows, program.width or length).leaves)
        # A padded program's last input is each call's length.
        self.inputs = Placement(
            _stacked(leaves + [Leaf("tensor", "int64", 8, ())] * bool(program.width), count)
        )
        self.results = Layout(program.tail)
        self.outputs = Placement(_stacked(self.results.placement(0, program.width).leaves, count))
        self.cuts = [[axis == LENGTH for axis in leaf.shape] for leaf in self.results.leaves]
        self.runs = 0
        # How long it takes, in seconds.
        self.expected = 0.0

    @classmethod
    def of(cls, route: Route, program: Program, rows: int, length: int, size: Size) -> Shape:
        shape: Shape | None = program.shapes.get(size)
        if shape is None:
            shape = program.shapes[size] = cls(route, program, rows, length, size)
        return shape

    def replay(self, inputs: Sequence[Any]) -> list[Any]:
        return self.program.replay(inputs, self.count, self.tokens)

    def note_time(self, took: float) -> None:
        """The end of a job is often seen late and never early, so a shorter time is believed at once."""
        self.expected = min(took, 0.9 * self.expected + 0.1 * took) if self.expected else took


class Job:
    __slots__ = ("requests", "shape")

    def __init__(self, shape: Shape, requests: Sequence[Request]) -> None:
        self.shape, self.requests = shape, requests

    def gather(self, memory: Array) -> None:
        """Writes the inputs to `memory`."""
        shape, requests = self.shape, self.requests
        if shape.program.width:
            memory[: shape.inputs.size] = 0
            *blocks, lengths = shape.inputs.views(memory)
            for place, request in enumerate(requests):
                lengths[place] = length = request.length
                for block, own in zip(
                    blocks, shape.route.placement(request.rows, length).views(request.segment.memory)
                ):
                    block[place, :, :length] = own
            return
        own_leaves = shape.route.placement(requests[0].rows, requests[0].length)
        for start, own_start, leaf in zip(shape.inputs.offsets, own_leaves.offsets, own_leaves.leaves):
            size = leaf.size
            for request in requests:
                memory[start : start + size] = request.segment.memory[own_start : own_start + size]
                start += size

    def deal(self, arrays: Sequence[Array]) -> None:
        """Writes each call's results to its segment."""
        shape = self.shape
        for place, request in enumerate(self.requests):
            placement = shape.results.placement(0, request.length)
            _layout.check_size(placement.size, "the model's results")
            views = placement.views(request.segment.reach(request.size + placement.size), request.size)
            if not shape.program.width:
                for view, array in zip(views, arrays):
                    view[...] = array[place]
                continue
            for view, array, cuts in zip(views, arrays, shape.cuts):
                view[...] = array[(place, *[slice(request.length if cut else None) for cut in cuts])]
