"""A stand-in for PyTorch's caching allocator, for machines with no GPU. It knows nothing of gpuslice."""

from __future__ import annotations

from torch import cuda
from torch.cuda import OutOfMemoryError

__all__ = ["OutOfMemoryError", "Tensor", "cuda", "empty", "uint8"]

uint8 = "uint8"


class Tensor:
    """Bytes on a card. Their block goes back to the cache, not to the driver, when this is dropped."""

    def __init__(self, block: cuda.Block) -> None:
        self._block = block
        self._cache = cuda.allocator

    def data_ptr(self) -> int:
        return self._block.address

    def __del__(self) -> None:
        self._cache.keep(self._block)


def empty(size: int, dtype: str = uint8, device: str = "cuda") -> Tensor:
    if (dtype, device) != (uint8, "cuda"):
        raise ValueError(f"the stand-in has only uint8 on cuda, not {dtype} on {device}")
    return Tensor(cuda.allocator.take(size))
