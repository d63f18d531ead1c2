"""Iterates a matrix product modulo a prime in JAX. It is exact, whichever kernel the autotuner picks."""

from typing import Any

import jax
import numpy
from stepping import Pause, serve_steps

PRIME = 31

assert jax.default_backend() == "gpu", f"JAX chose the {jax.default_backend()} backend"
weights, state = map(jax.device_put, numpy.random.default_rng(0).integers(PRIME, size=(2, 512, 512)))


@jax.jit
def advance(state: Any, weights: Any, index: Any) -> Any:
    return ((state.astype("float32") @ weights.astype("float32")).astype("int32") + index) % PRIME


def step(index: int, pause: Pause) -> Any:
    global state
    state = advance(state, weights, index)
    pause()
    sums = state.sum(axis=1)
    pause()
    return numpy.array(sums)


serve_steps(step)
