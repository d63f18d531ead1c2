"""Between tensors or arrays and leaves. PyTorch is used only if the program has it."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

import numpy as np

from gpuslice._layout import NUMPY_TYPES, Array, Leaf

_NAMES: dict[Any, str] = {dtype: name for name, dtype in NUMPY_TYPES.items()}
_torch: Any = None


def loaded_torch() -> Any:
    """None too while another thread is still importing it."""
    torch = None if _torch else sys.modules.get("torch")
    if torch is not None and not getattr(torch.__spec__, "_initializing", False):
        note_torch(torch)
    return _torch


def note_torch(torch: Any) -> None:
    global _torch
    _torch = torch


def import_torch() -> Any:
    return loaded_torch() or importlib.import_module("torch")


@functools.cache
def best_device() -> str:
    return "cuda" if import_torch().cuda.is_available() else "cpu"


def is_module(value: object) -> bool:
    torch = loaded_torch()
    return torch is not None and issubclass(type(value), torch.nn.Module)


def is_tensor(value: object) -> bool:
    torch = _torch or loaded_torch()
    return torch is not None and issubclass(type(value), torch.Tensor)


def is_lazy(tensor: Any) -> bool:
    """Whether it gets its shape in its module's first call."""
    return isinstance(tensor, loaded_torch().nn.parameter.UninitializedTensorMixin)


def is_dense(tensor: Any) -> bool:
    """Whether it is all in one storage of its own, which holds plain numbers."""
    torch = loaded_torch()
    if type(tensor) is not torch.Tensor and (
        type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or is_lazy(tensor)
    ):
        return False
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


def plain(tensor: Any) -> Any:
    """The same elements, in a tensor of no subclass."""
    torch = loaded_torch()
    with torch._C.DisableTorchFunctionSubclass():
        return torch.Tensor.as_subclass(tensor.detach(), torch.Tensor)


def bytes_of(storage: Any) -> Any:
    """A whole storage as one tensor."""
    torch = loaded_torch()
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def numpy_of(tensor: Any) -> Array:
    """Past the executor's watch on `numpy()`, which is for the model's own code."""
    array: Array = super((_torch or import_torch()).Tensor, tensor).numpy()
    return array


def describe(value: Any) -> Leaf | None:
    """None for all that is no plain, dense tensor or array of numbers. That travels in a pickle."""
    if type(value) is np.ndarray or type(value) is np.memmap:
        name = _NAMES.get(value.dtype)
        return None if name is None else Leaf("array", name, value.itemsize, value.shape)
    torch = _torch or loaded_torch()
    if torch is None or type(value) is not torch.Tensor or not is_dense(value):
        return None
    name = _NAMES.get(value.dtype) or _NAMES.setdefault(value.dtype, str(value.dtype).removeprefix("torch."))
    return Leaf("tensor", name, value.element_size(), tuple(value.shape))


def to_array(value: Any, leaf: Leaf) -> Array:
    """The elements in host memory, with no copy if they are there."""
    array: Array = value
    if not isinstance(value, np.ndarray):
        if leaf.dtype not in NUMPY_TYPES:
            value = value.detach().view(getattr(import_torch(), leaf.numpy_type.name))
        try:
            array = numpy_of(value)
        except (RuntimeError, TypeError):
            array = numpy_of(value.detach().cpu().resolve_conj().resolve_neg())
    return array


def to_tensor(array: Array, leaf: Leaf) -> Any:
    """A tensor in the array's memory."""
    torch = import_torch()
    tensor = torch.from_numpy(array)
    return tensor if leaf.dtype in NUMPY_TYPES else tensor.view(getattr(torch, leaf.dtype))


def to_numbers(array: Array, leaf: Leaf) -> Array:
    """The array, as float32 if numpy lacks its type."""
    if leaf.dtype in NUMPY_TYPES:
        return array
    if leaf.dtype == "bfloat16":
        return np.asarray(array.astype(np.int32) << 16).view(np.float32)
    numbers: Array = to_tensor(array, leaf).float().numpy()
    return numbers
