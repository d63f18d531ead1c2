"""Compiles and runs a Numba kernel."""

from typing import Any

import numpy
from numba import cuda
from talk import conclude, digest

# numba-cuda 0.30 looks up this alias, which numpy 2.5 removed.
if not hasattr(numpy, "row_stack"):
    numpy.row_stack = numpy.vstack


@cuda.jit
def scramble(cells: Any) -> None:
    index = cuda.grid(1)
    cells[index] = (cells[index] * 7919 + index) % 65521


start = numpy.arange(1 << 20)
cells = cuda.to_device(start)
scramble[start.size // 256, 256](cells)
output = cells.copy_to_host()
assert (output == start * 7920 % 65521).all()
conclude(digest=digest(output))
