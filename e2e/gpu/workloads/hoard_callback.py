"""A PyTorch process whose cache is a list of live tensors, which only its own callback can drop."""

import gpuslice
from notebook import checksum, empty, hold
from talk import serve

own_cache = []


def hoard(size: int) -> None:
    own_cache.append(empty(size))


gpuslice.on_pressure(own_cache.clear)
serve(hold, checksum, hoard)
