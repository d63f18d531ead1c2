"""A flat value on its way through a segment: its elements there, and their description in a frame."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuslice import _layout
from gpuslice._layout import Array, Leaf, Placement
from gpuslice._segment import Segment
from gpuslice._structure import Flat
from gpuslice._tensors import to_array

# Past either of these, the description too goes in the segment, after the elements.
_LONGEST_STRUCTURE, _MOST_LEAVES = 16 << 10, 256
# Descriptions up to these sizes tend to come again, and are kept.
_SHORT_STRUCTURE, _FEW_LEAVES = 512, 8

_short_tail = functools.lru_cache(maxsize=1024)(_layout.encode)


def fits_a_frame(flat: Flat) -> bool:
    return len(flat.structure) <= _LONGEST_STRUCTURE and len(flat.leaves) <= _MOST_LEAVES


class Parcel:
    __slots__ = ("arrays", "placement", "size", "tail")

    def __init__(self, tail: bytes, placement: Placement, arrays: Sequence[Array]) -> None:
        self.tail, self.placement, self.arrays, self.size = tail, placement, arrays, placement.size

    @classmethod
    def of(
        cls, flat: Flat, what: str, header: bytes = b"", masked: bool = False, whole: bool = False
    ) -> Parcel:
        """`what` names it in an error. With `whole`, it is a model's weights, and has no limit."""
        structure, leaves = flat.structure, flat.leaves
        placement = _layout.place(leaves)
        _layout.check_size(0 if whole else placement.size, what)
        arrays = list(map(to_array, flat.values, leaves))
        if len(structure) <= _SHORT_STRUCTURE and len(leaves) <= _FEW_LEAVES:
            return cls(_short_tail(leaves, header + structure, masked, whole), placement, arrays)
        if not fits_a_frame(flat) and not any(leaf.name for leaf in leaves):
            described = pickle.dumps((structure, [tuple(leaf) for leaf in leaves]), 4)
            last = Leaf("pickle", "uint8", 1, (len(described),))
            arrays.append(np.frombuffer(described, np.uint8))
            structure, leaves = b"", (Leaf("elements", "uint8", 1, (placement.size,)), last)
            placement = Placement([*flat.leaves, last])
        return cls(_layout.encode(leaves, header + structure, masked, whole), placement, arrays)

    def write(self, segment: Segment, start: int) -> None:
        for view, array in zip(self.placement.views(segment.reach(start + self.size), start), self.arrays):
            view[...] = array


def read(structure: bytes, placement: Placement, segment: Segment, start: int) -> Flat:
    """Its values are views of the segment."""
    memory = segment.reach(start + placement.size)
    views: list[Any] = placement.views(memory, start)
    if views and placement.leaves[-1].kind == "pickle":
        structure, leaves = pickle.loads(views[-1])
        placement = Placement([Leaf(*leaf) for leaf in leaves])
        views = placement.views(memory, start)
    return Flat(structure, placement.leaves, views)
