"""The few driver calls that move a batch. PyTorch's own cost five times as much, and need a tensor each."""

from __future__ import annotations

import ctypes
from ctypes import c_size_t, c_uint, c_void_p
from typing import Any

from gpuslice._layout import Array

NOT_READY = 600
_OUT_OF_MEMORY = 2
_NO_TIMING = 2
_NON_BLOCKING = 1


class DriverError(RuntimeError):
    def __init__(self, code: int) -> None:
        super().__init__(f"CUDA error {code}{': out of memory' if code == _OUT_OF_MEMORY else ''}")


def check(code: int) -> None:
    if code:
        raise DriverError(code)


def spoils_the_context(code: int) -> bool:
    """Whether it is one of the errors of a kernel, which every later call returns too."""
    return code in (214, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 999)


def address(memory: Array) -> int:
    found: int = memory.__array_interface__["data"][0]
    return found


class Driver:
    """Each function returns a result code."""

    def __init__(self) -> None:
        library = ctypes.CDLL("libcuda.so.1")

        def bind(name: str, *parameters: Any) -> Any:
            function = getattr(library, name)
            function.argtypes = parameters
            return function

        copy = c_void_p, c_void_p, c_size_t, c_void_p
        self.to_card = bind("cuMemcpyHtoDAsync_v2", *copy)
        self.to_host = bind("cuMemcpyDtoHAsync_v2", *copy)
        self.on_card = bind("cuMemcpyDtoDAsync_v2", *copy)
        self.launch = bind("cuGraphLaunch", c_void_p, c_void_p)
        self.record = bind("cuEventRecord", c_void_p, c_void_p)
        self.query = bind("cuEventQuery", c_void_p)
        self.query_stream = bind("cuStreamQuery", c_void_p)
        self.wait_for_event = bind("cuEventSynchronize", c_void_p)
        self.make_stream_wait = bind("cuStreamWaitEvent", c_void_p, c_void_p, c_uint)
        self.wait_for_stream = bind("cuStreamSynchronize", c_void_p)
        self._make_stream = bind("cuStreamCreate", c_void_p, c_uint)
        self.pin = bind("cuMemHostRegister_v2", c_void_p, c_size_t, c_uint)
        self.unpin = bind("cuMemHostUnregister", c_void_p)
        self._make_event = bind("cuEventCreate", c_void_p, c_uint)
        self._find_on_card = bind("cuMemHostGetDevicePointer_v2", c_void_p, c_void_p, c_uint)

    def address_on_card(self, pinned: Array) -> int:
        found = c_void_p()
        check(self._find_on_card(ctypes.byref(found), address(pinned), 0))
        return found.value or 0

    def event(self) -> int | None:
        event = c_void_p()
        check(self._make_event(ctypes.byref(event), _NO_TIMING))
        return event.value

    def stream(self) -> int | None:
        """PyTorch deals its own streams out again, and a capture must not take in another model's work."""
        stream = c_void_p()
        check(self._make_stream(ctypes.byref(stream), _NON_BLOCKING))
        return stream.value
