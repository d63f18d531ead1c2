"""A CuPy process with live data and a cache of freed blocks. The commands are those of notebook.py."""

import cupy
from talk import Reply, serve

live = []


def hold(size: int) -> Reply:
    live.append(cupy.arange(size // 8, dtype=cupy.int64))
    return checksum()


def checksum() -> Reply:
    return {"sum": sum(int(block.sum()) for block in live)}


def hoard(size: int) -> None:
    cupy.empty(size, cupy.uint8)


serve(hold, checksum, hoard)
