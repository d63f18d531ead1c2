"""The test's end of programs/worker.py.

`worker.cuMemAlloc_v2(OUT, size)` calls the driver in the worker. Integers go as 64 bits, text as a C string,
and a list as an array of 64-bit words. `OUT` is a word for the driver to write, and is returned; without one,
the last array is.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from typing import Any

from .child import Child

OUT = None

INVALID_VALUE = 1
OUT_OF_MEMORY = 2


class DriverError(Exception):
    def __init__(self, code: int, function: str) -> None:
        super().__init__(f"{function} returned {code}")
        self.code = code


class OutOfMemory(DriverError):
    pass


class Worker(Child):
    def begin(self, source: str) -> None:
        """Sends Python to run, and does not wait for it."""
        self.send(json.dumps(source))

    def result(self) -> Any:
        return json.loads(self.line())

    def do(self, source: str) -> Any:
        """Runs statements, or returns an expression's value."""
        self.begin(source)
        return self.result()

    def begin_call(self, function: str, *arguments: object) -> None:
        self.begin(f"call({function!r}, *{arguments!r})")

    def code(self, function: str, *arguments: object) -> int:
        """A driver function's return code."""
        self.begin_call(function, *arguments)
        return int(self.result()[0])

    def end_call(self, function: str = "the call") -> Any:
        code, value = self.result()
        if code != 0:
            is_refusal = code == OUT_OF_MEMORY and not function.startswith("nvml")
            raise (OutOfMemory if is_refusal else DriverError)(code, function)
        return value

    def call(self, function: str, *arguments: object) -> Any:
        self.begin_call(function, *arguments)
        return self.end_call(function)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if not name.startswith(("cu", "nvml")):
            raise AttributeError(name)
        return functools.partial(self.call, name)

    def use(self, device: int) -> None:
        """Makes a device's primary context current."""
        self.cuInit(0)
        self.cuCtxSetCurrent(self.cuDevicePrimaryCtxRetain(OUT, device))

    def allocate(self, size: int) -> int:
        return int(self.cuMemAlloc_v2(OUT, size))

    def begin_allocating(self, size: int) -> None:
        self.begin_call("cuMemAlloc_v2", OUT, size)

    def free(self, address: int) -> None:
        self.cuMemFree_v2(address)

    def write(self, address: int, word: int) -> None:
        self.cuMemsetD32_v2(address, word, 1)

    def read(self, address: int) -> int:
        return int(self.cuMemcpyDtoH_v2(OUT, address, 4))

    def keep(self, size: int, word: int) -> int:
        """Allocates memory that begins with `word`."""
        address = self.allocate(size)
        self.write(address, word)
        return address

    def launch(self, kernel: str, *arguments: int, stream: int = 0) -> None:
        function = self.cuModuleGetFunction(OUT, self.cuModuleLoadData(OUT, "no globals"), kernel)
        self.begin(f"launch({function}, {stream}, {arguments})")
        self.end_call(kernel)

    def free_and_total(self) -> tuple[int, int]:
        return self.cuMemGetInfo_v2(OUT, [0]), self.cuMemGetInfo_v2([0], OUT)

    def nvml_memory(self, index: int = 0) -> dict[str, int]:
        self.nvmlInit_v2()
        card = self.nvmlDeviceGetHandleByIndex_v2(index, OUT)
        return dict(zip(("total", "free", "used"), self.nvmlDeviceGetMemoryInfo(card, [0, 0, 0])))

    def poll_nvml(self) -> None:
        """Has a thread poll from now on, as Dask's monitor does."""
        self.nvmlInit_v2()
        card = self.nvmlDeviceGetHandleByIndex_v2(0, OUT)
        for poll in (
            ("nvmlDeviceGetMemoryInfo", card, [0, 0, 0]),
            ("nvmlDeviceGetUtilizationRates", card, OUT),
        ):
            self.call(*poll)
            self.do(f"repeat(*{poll})")
