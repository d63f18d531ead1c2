"""Iterates a matrix product modulo a prime in CuPy, through a recursive kernel.

Recursion needs the stack that shrinking takes away, so it crashes unless the stack was put back.
"""

from typing import Any

import cupy
import numpy
from stepping import Pause, serve_steps

PRIME = 31
# Large enough to be swapped.
SIDE = 1024

add_fibonacci = cupy.RawKernel(
    """
    __device__ __noinline__ int fibonacci(int n) {
        volatile int kept = n;
        return kept < 2 ? kept : fibonacci(kept - 1) + fibonacci(kept - 2);
    }
    extern "C" __global__ void add_fibonacci(float *cells) {
        float *cell = cells + blockIdx.x * blockDim.x + threadIdx.x;
        *cell += fibonacci((int)*cell % 6);
    }
    """,
    "add_fibonacci",
)
weights, state = cupy.asarray(numpy.random.default_rng(0).integers(PRIME, size=(2, SIDE, SIDE)), "float32")


def step(index: int, pause: Pause) -> Any:
    global state
    state = (state @ weights + index) % PRIME
    pause()
    add_fibonacci((2 * SIDE,), (SIDE // 2,), (state,))
    pause()
    return state.sum(axis=1).get()


serve_steps(step)
