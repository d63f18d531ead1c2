"""What lies in a segment. `sidecar/engine/src/layout.rs` defines it."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from gpuslice._errors import InvalidCall

Array = npt.NDArray[Any]

MAX_BYTES = 1 << 30
MAX_LAYOUT = 60 << 10
ALIGNMENT = 64
# In a template's shape: a call's rows, and the length of those rows.
ROWS, LENGTH = -1, -2

# The types that numpy has. Elements of any other, such as bfloat16, travel as integers of their size.
NUMPY_TYPES = {np.dtype(code).name: np.dtype(code) for code in "?bhilBHILefdFD"}


class Leaf(NamedTuple):
    kind: str
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    name: str | None = None
    strings: tuple[int, ...] | None = None

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def numpy_type(self) -> np.dtype[Any]:
        return NUMPY_TYPES.get(self.dtype, NUMPY_TYPES.get(f"int{8 * self.itemsize}", np.dtype("V16")))

    def filled(self, rows: int, length: int) -> Leaf:
        return self._replace(shape=tuple({ROWS: rows, LENGTH: length}.get(axis, axis) for axis in self.shape))


def _leaf(shape: list[int], strings: list[int] | None = None, **rest: Any) -> Leaf:
    return Leaf(shape=tuple(shape), strings=None if strings is None else tuple(strings), **rest)


class Placement:
    """Leaves, one after another in some memory."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self.leaves = tuple(leaves)
        self.offsets: list[int] = []
        self.size = 0
        for leaf in leaves:
            self.offsets.append(self.size)
            self.size += -(-leaf.size // ALIGNMENT) * ALIGNMENT
        self._views = [(leaf.shape, leaf.numpy_type, offset) for leaf, offset in zip(leaves, self.offsets)]

    def views(self, memory: Array, start: int = 0) -> list[Array]:
        return [np.ndarray(shape, dtype, memory, start + offset) for shape, dtype, offset in self._views]


@functools.lru_cache(maxsize=4096)
def place(leaves: tuple[Leaf, ...]) -> Placement:
    return Placement(leaves)


class Layout:
    """The tail of a frame, which may be a template."""

    def __init__(self, tail: bytes) -> None:
        line, _, self.structure = tail.partition(b"\n")
        fields = json.loads(line)
        self.leaves = tuple(_leaf(**leaf) for leaf in fields["leaves"])
        self.width: int = fields.get("width", 0)
        self.stacked: bool = fields.get("stacked", False)
        self._placements: dict[tuple[int, int], Placement] = {}

    def placement(self, rows: int, length: int) -> Placement:
        placement = self._placements.get((rows, length))
        if placement is None:
            if len(self._placements) >= 1024:
                self._placements.clear()
            placement = Placement([leaf.filled(rows, length) for leaf in self.leaves])
            self._placements[rows, length] = placement
        return placement


read_layout = functools.lru_cache(maxsize=512)(Layout)


def encode(leaves: Sequence[Leaf], structure: bytes, masked: bool = False, whole: bool = False) -> bytes:
    described = [
        {key: value for key, value in leaf._asdict().items() if value is not None} for leaf in leaves
    ]
    fields = {"leaves": described, "masked": masked, "whole": whole}
    tail = json.dumps(fields, separators=(",", ":")).encode() + b"\n" + structure
    if len(tail) > MAX_LAYOUT:
        raise InvalidCall(f"{len(leaves)} tensors are too many: their description passes {MAX_LAYOUT} bytes")
    return tail


def check_size(size: int, what: str) -> None:
    if size > MAX_BYTES:
        raise InvalidCall(
            f"{what} are {size >> 20} MiB, and the limit is {MAX_BYTES >> 20} MiB; send fewer rows"
        )
