"""The driver in use, real or simulated, and the C programs that link to it."""

import ctypes
import functools
import os
from pathlib import Path

from kit.compiler import SHARED, compiled

PROGRAMS = Path(__file__).parent / "programs"


def is_simulated() -> bool:
    return "GPU_SIMULATOR_STATE" in os.environ


def describe() -> str:
    return "The simulator" if is_simulated() else f"The real driver ({_library().name})"


def linked_program(name: str) -> Path:
    return compiled("cc", PROGRAMS / f"{name}.c", "-O2", "-pthread", _library())


def plain_program(name: str) -> Path:
    return compiled("cc", PROGRAMS / f"{name}.c", "-O2")


def shared_library(name: str) -> Path:
    return compiled("cc", PROGRAMS / f"{name}.c", "-O2", *SHARED, "-ldl")


@functools.cache
def _library() -> Path:
    """The file that the loader chooses, which the linker would not find by itself."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise SystemExit(f"{error}: without a card, use e2e/simulate -- e2e/benchmarks/run") from None
    mappings = Path("/proc/self/maps").read_text().splitlines()
    return next(Path(line.split(maxsplit=5)[5]) for line in mappings if "/libcuda.so" in line)
