"""The caching allocator, and as much of the CUDA runtime's behaviour as it relies on."""

from __future__ import annotations

import atexit  # noqa: F401  (PyTorch has it loaded too)
import ctypes
import threading
from typing import NamedTuple

OUT_OF_MEMORY = 2

driver = ctypes.CDLL("libcuda.so.1")
c10 = ctypes.CDLL("libc10_cuda.so")


class OutOfMemoryError(RuntimeError):
    pass


class Block(NamedTuple):
    address: int
    size: int
    device: int


def check(code: int) -> None:
    if code:
        raise (OutOfMemoryError if code == OUT_OF_MEMORY else RuntimeError)(f"CUDA error {code}")


def set_device(device: int) -> None:
    context = ctypes.c_void_p()
    check(driver.cuInit(0))
    check(driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device))
    check(driver.cuCtxSetCurrent(context))
    allocator.initialized = True


def current_device() -> int:
    """As in the runtime, a thread that has no context gets one on device 0."""
    device = ctypes.c_int()
    code = driver.cuCtxGetDevice(ctypes.byref(device))
    if code == OUT_OF_MEMORY:
        check(code)
    elif code:
        set_device(0)
    return device.value


class Allocator:
    def __init__(self) -> None:
        self.initialized = False
        self.reserved = 0
        self._cached: list[Block] = []
        self.lock = threading.RLock()

    def take(self, size: int) -> Block:
        device = current_device()
        with self.lock:
            for block in self._cached:
                if (block.size, block.device) == (size, device):
                    self._cached.remove(block)
                    return block
            address = ctypes.c_uint64()
            code = c10.allocate(ctypes.byref(address), ctypes.c_size_t(size))
            if code == OUT_OF_MEMORY:
                self.release()
                code = c10.allocate(ctypes.byref(address), ctypes.c_size_t(size))
            check(code)
            self.reserved += size
            return Block(address.value, size, device)

    def keep(self, block: Block) -> None:
        with self.lock:
            self._cached.append(block)

    def release(self) -> None:
        with self.lock:
            while self._cached:
                current_device()
                block = self._cached.pop()
                check(driver.cuMemFree_v2(ctypes.c_uint64(block.address)))
                self.reserved -= block.size


allocator = Allocator()


def is_initialized() -> bool:
    return allocator.initialized


def ipc_collect() -> None:
    """No tensor here is ever sent to another process."""


def empty_cache() -> None:
    allocator.release()


def mem_get_info() -> tuple[int, int]:
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    current_device()
    check(driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)))
    return free.value, total.value


def memory_reserved() -> int:
    with allocator.lock:
        return allocator.reserved
