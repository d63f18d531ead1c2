"""One program for rows of many lengths, made from each length's own recording.

It follows the axis of the length through every step, and the model's mask plays no part in the proof. Where a
step would mix the padding into the rest, the padding is first set to a value that adds nothing. A tensor that
depends only on the length, such as position embeddings, comes from a table with a row for each length. A step
with no rule here ends the attempt. Lengths share a program only if the same steps come out for each.
"""

from __future__ import annotations

from typing import Any

from gpuslice._executor.batching.packing import Packing
from gpuslice._executor.batching.padded_steps import Builder
from gpuslice._executor.batching.padding_rules import follow
from gpuslice._executor.batching.program import Program
from gpuslice._executor.batching.steps import Recording
from gpuslice._executor.failures import Refused
from gpuslice._executor.route import Route
from gpuslice._layout import LENGTH
from gpuslice._structure import Flat
from gpuslice._tensors import import_torch

torch = import_torch()

_MOST_PROGRAMS = 6
_MOST_TABLE_BYTES = 256 << 20


class Padded:
    """A program, and what tells whether another length's recording comes to the same."""

    def __init__(self, builder: Builder, results: Flat, leaves: Any) -> None:
        self.key, self.constants = (builder.key, results.structure, leaves), builder.constants
        self.lengths: set[int] = set()
        size = sum(row.numel() * row.element_size() for row in builder.rows.values()) * builder.span
        if size > _MOST_TABLE_BYTES:
            raise Refused("too much of it depends on the length")
        self.tables = [row.new_zeros(builder.span, *row.shape) for row in builder.rows.values()]
        given = {**builder.constants, **dict(zip(builder.rows, self.tables))}
        recording = Recording(builder.inputs, given, builder.steps, builder.outputs)
        packing = Packing(builder.padded_axes, builder.fillings, builder.inputs[-1], builder.width)
        self.program = Program(recording, results.structure, leaves, packing)

    def matches(self, builder: Builder, results: Flat, leaves: Any) -> bool:
        pairs = zip(self.constants.values(), builder.constants.values())
        return self.key == (builder.key, results.structure, leaves) and all(
            (old.data_ptr(), old.stride()) == (new.data_ptr(), new.stride()) or torch.equal(old, new)
            for old, new in pairs
        )


def program_for(route: Route, recording: Recording, length: int, results: Flat) -> Program:
    """The padded program, which from now on is right for this length too."""
    with torch.no_grad(), torch._C.DisableTorchFunction():
        builder = Builder(recording, length, route.width, follow)
        leaves = tuple(
            leaf._replace(shape=tuple(LENGTH if axis else size for size, axis in zip(leaf.shape, axes)))
            for leaf, axes in zip(results.leaves, builder.output_axes)
        )
        row = length - builder.shortest
        for padded in route.padded:
            # Another way of the same length may have other tables.
            if padded.matches(builder, results, leaves) and length not in padded.lengths:
                break
        else:
            if len(route.padded) >= _MOST_PROGRAMS:
                raise Refused("its steps differ from length to length")
            padded = Padded(builder, results, leaves)
            route.padded.append(padded)
        padded.lengths.add(length)
        for table, values in zip(padded.tables, builder.rows.values()):
            table[row] = values
    return padded.program
