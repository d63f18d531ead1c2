"""`libsteady.so`, whose functions `sidecar/steady/src/exports.rs` defines."""

from __future__ import annotations

import ctypes
import functools
import os
import types
from ctypes import c_bool, c_double, c_int, c_size_t, c_ssize_t, c_uint32, c_uint64, c_void_p
from typing import Any

# For each function, its result and its parameters.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "caller_open": (c_void_p, c_int, c_size_t, c_int, c_size_t),
    "caller_free": (None, c_void_p),
    "caller_memory": (c_void_p, c_void_p),
    "caller_call": (c_uint32, c_void_p, c_int),
    "caller_wait": (c_uint32, c_void_p, c_int),
    "server_open": (c_void_p, c_int, c_int),
    "server_free": (None, c_void_p),
    "server_add": (c_ssize_t, c_void_p, c_int, c_int, c_void_p),
    "server_count": (c_size_t, c_void_p, c_uint64),
    "server_close": (None, c_void_p, c_uint64),
    "server_keep_only": (None, c_void_p, c_uint64),
    "server_use_card": (None, c_void_p, c_void_p),
    "server_set_layout": (None, c_void_p, c_uint64, c_size_t, c_size_t, c_void_p, c_size_t, c_size_t),
    "server_forget_layouts": (None, c_void_p),
    "server_serve": (None, c_void_p, c_double, c_void_p, c_void_p),
    "server_sleep": (c_bool, c_void_p),
    "server_has_calls": (c_bool, c_void_p),
    "server_tally": (c_bool, c_void_p, c_void_p),
}


@functools.cache
def library() -> Any:
    """None in `gpuslice-client`, which is pure Python. All its calls go through the sidecar."""
    try:
        loaded = ctypes.CDLL(os.path.join(os.path.dirname(__file__), "_bundled", "libsteady.so"))
    except OSError:
        return None
    functions = {name: getattr(loaded, f"steady_{name}") for name in _FUNCTIONS}
    for name, function in functions.items():
        function.restype, *function.argtypes = _FUNCTIONS[name]
    return types.SimpleNamespace(**functions)


def words(*values: int) -> Any:
    """Every structure that the library takes or gives is made of 64-bit words."""
    return (c_uint64 * len(values))(*values)
