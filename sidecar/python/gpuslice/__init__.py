"""The Python side of gpuslice. A program needs it only for what an annotation cannot say."""

from gpuslice._pressure import on_pressure

# The shim calls this name, and old pods keep their shim while this package is upgraded.
from gpuslice._pressure import relieve as _relieve_pressure  # noqa: F401

__all__ = ["on_pressure"]
