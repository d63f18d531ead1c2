"""Shortening a new executor's first load, most of which goes to importing PyTorch and making the context."""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import gc
import importlib
import os
import sys

from gpuslice._executor import models


def take(imports: list[str], wants_card: bool) -> None:
    """`imports` has installed modules that the model needs. What fails here fails again in its own place."""
    if "torch" in sys.modules or models.loaded or not imports:
        return
    if wants_card:
        # PyTorch sets this just before it makes a context.
        os.putenv("CUDA_MODULE_LOADING", os.environ.get("CUDA_MODULE_LOADING", "LAZY"))
        # A `threading.Thread` would be taken for one of a model's.
        _thread.start_new_thread(_make_context, ())
    collects = gc.isenabled()
    gc.disable()
    try:
        with contextlib.suppress(ImportError):
            for name in imports:
                importlib.import_module(name)
    finally:
        # No model is among these objects, and each full collection would walk a million of them.
        gc.freeze()
        if collects:
            gc.enable()


def _make_context() -> None:
    """The driver's calls let go of the interpreter, so the imports go on meanwhile."""
    with contextlib.suppress(OSError, AttributeError):
        driver, device, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
        if not (driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0)):
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
