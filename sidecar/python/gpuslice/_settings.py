"""What a program has set outside its own modules, which decides its model's answers all the same."""

from __future__ import annotations

import os
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from gpuslice._ownership import is_own
from gpuslice._tensors import loaded_torch

_PLAIN = (bool, int, float, str, type(None))
_STANDARD = os.path.dirname(os.__file__)
_SWITCHES = (
    "cuda.matmul.allow_tf32",
    "cudnn.allow_tf32",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cudnn.deterministic",
)


class Torch:
    """PyTorch's switches for the whole process, as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name == "dtype":
            return loaded_torch().get_default_dtype()
        if name not in _SWITCHES:
            raise AttributeError(name)
        return getattr(*self._place(name))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "dtype":
            loaded_torch().set_default_dtype(value)
        else:
            setattr(*self._place(name), value)

    def __reduce__(self) -> str:
        return "TORCH"

    def _place(self, name: str) -> tuple[Any, str]:
        *path, last = name.split(".")
        owner = loaded_torch().backends
        for step in path:
            owner = getattr(owner, step)
        return owner, last


TORCH = Torch()

# An owner, one of its attributes, and the value of that.
Setting = tuple[Any, str, Any]


def of_torch() -> Iterator[Setting]:
    for name in ("dtype", *_SWITCHES):
        try:
            yield TORCH, name, getattr(TORCH, name)
        except (AttributeError, RuntimeError):
            continue  # It was set through a newer interface, which hides it.


def of_packages(used: Iterable[Any]) -> list[Setting]:
    """The flags of the installed code that a model uses, and the user's patches to that code."""
    owners: dict[str, Any] = {}
    for thing in used:
        classes = thing.__mro__ if isinstance(thing, type) else ()
        owners.update({f"{cls.__module__}:{cls.__qualname__}": cls for cls in classes})
        names = [cls.__module__ for cls in classes] or [getattr(thing, "__module__", None) or thing.__name__]
        owners.update({name: sys.modules[name] for name in names if name in sys.modules})
    if "torch.nn.modules.module" in owners:
        owners.update({name: sys.modules[name] for name in ("torch", "torch.nn.functional")})
    found: list[Setting] = []
    for key, owner in sorted(owners.items(), key=lambda item: item[0]):
        module = key.partition(":")[0]
        if is_own(module) or "<locals>" in key or module.partition(".")[0] == "gpuslice":
            continue
        has_flags = ":" not in key and _may_have_flags(module)
        for name, value in list(vars(owner).items()):
            is_patch = type(value) is types.FunctionType and _is_own_code(value)
            if is_patch or (has_flags and type(value) in _PLAIN and not name.startswith("_")):
                found.append((owner, name, value))
    return found


def _is_own_code(function: types.FunctionType) -> bool:
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    return module is not None and vars(module) is function.__globals__ and is_own(module.__name__)


def _may_have_flags(name: str) -> bool:
    """Those of Python, numpy and PyTorch describe the process, and are not the user's to set."""
    path = vars(sys.modules[name]).get("__file__") or _STANDARD
    is_standard = path.startswith(_STANDARD) and "-packages/" not in path
    return not is_standard and name.partition(".")[0] not in ("torch", "numpy")
