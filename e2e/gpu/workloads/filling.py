"""What every Python filler does: take memory in one way until it is refused, then give it back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable

from talk import MIB, Reply, serve

SIZES = (256 * MIB, 32 * MIB, 2 * MIB)


def serve_filler(
    take: Callable[[int], object | None], empty_cache: Callable[[], object], sizes: Sequence[int] = SIZES
) -> None:
    """`take` returns what keeps the memory alive, or None when it is refused."""
    blocks: list[object] = []

    def fill(ceiling: int) -> Reply:
        taken = 0
        for size in sizes:
            while taken < ceiling and (block := take(size)) is not None:
                blocks.append(block)
                taken += size
        return {"refused": taken < ceiling}

    def release() -> None:
        blocks.clear()
        empty_cache()

    # Load every kernel now. At a full budget the driver would load it past the limit.
    blocks.extend(take(size) for size in sizes)
    release()
    serve(fill, release)
