"""A stand-in for PyTorch's caching allocator, for machines with no GPU. It knows nothing of gpuslice."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

from torch import cuda
from torch.cuda import OutOfMemoryError

__all__ = ["OutOfMemoryError", "Tensor", "cuda", "empty", "uint8"]

uint8 = "uint8"


class Byte(NamedTuple):
    address: int

    def item(self) -> int:
        byte = ctypes.c_uint8()
        cuda.check(cuda.driver.cuMemcpyDtoH_v2(ctypes.byref(byte), ctypes.c_uint64(self.address), 1))
        return byte.value


class Tensor:
    """Bytes on a card. Their block goes back to the cache, not to the driver, when this is dropped."""

    def __init__(self, block: cuda.Block) -> None:
        self._block = block
        self._cache = cuda.allocator

    def data_ptr(self) -> int:
        return self._block.address

    def fill_(self, value: int) -> Tensor:
        address, size = ctypes.c_uint64(self._block.address), ctypes.c_size_t(self._block.size)
        cuda.check(cuda.driver.cuMemsetD8_v2(address, value, size))
        return self

    def __getitem__(self, index: int) -> Byte:
        return Byte(self._block.address + range(self._block.size)[index])

    def __del__(self) -> None:
        self._cache.keep(self._block)


def empty(size: int, dtype: str = uint8, device: str = "cuda") -> Tensor:
    if (dtype, device) != (uint8, "cuda"):
        raise ValueError(f"the stand-in has only uint8 on cuda, not {dtype} on {device}")
    return Tensor(cuda.allocator.take(size))
