"""Fills the card with CuPy arrays."""

from __future__ import annotations

import cupy
from filling import serve_filler


def array(size: int) -> object | None:
    try:
        return cupy.zeros(size, cupy.uint8)
    except cupy.cuda.memory.OutOfMemoryError:
        return None


serve_filler(array, cupy.get_default_memory_pool().free_all_blocks)
