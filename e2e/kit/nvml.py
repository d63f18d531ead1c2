"""What the driver counts for each process on a card. True only when asked from outside any run."""

from __future__ import annotations

import ctypes
import functools

MAX_PROCESSES = 1024
NOT_AVAILABLE = 2**64 - 1


class _ProcessInfo(ctypes.Structure):
    _fields_ = [
        ("pid", ctypes.c_uint),
        ("used", ctypes.c_ulonglong),
        ("gpu_instance", ctypes.c_uint),
        ("compute_instance", ctypes.c_uint),
    ]


def _call(library: ctypes.CDLL, name: str, *arguments: object) -> None:
    result = library[name](*arguments)
    if result != 0:
        raise RuntimeError(f"{name} returned {result}")


@functools.cache
def _open(index: int) -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    library = ctypes.CDLL("libnvidia-ml.so.1")
    card = ctypes.c_void_p()
    _call(library, "nvmlInit_v2")
    _call(library, "nvmlDeviceGetHandleByIndex_v2", index, ctypes.byref(card))
    return library, card


def bytes_by_pid(index: int) -> dict[int, int]:
    library, card = _open(index)
    count = ctypes.c_uint(MAX_PROCESSES)
    rows = (_ProcessInfo * MAX_PROCESSES)()
    _call(library, "nvmlDeviceGetComputeRunningProcesses_v3", card, ctypes.byref(count), rows)
    return {row.pid: row.used for row in rows[: count.value] if row.used != NOT_AVAILABLE}
