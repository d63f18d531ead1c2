"""Fills the card with JAX arrays. Its default allocator stops at a share of the card, so pick another."""

from __future__ import annotations

import gc

import jax.numpy as jnp
from filling import serve_filler


def array(size: int) -> object | None:
    try:
        return jnp.ones(size, jnp.uint8).block_until_ready()
    except (RuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None


serve_filler(array, gc.collect)
