"""Arrays that a module gets as tensors. A few methods mean one thing for each, and those are refused."""

from __future__ import annotations

from typing import Any, Callable

from gpuslice._errors import InvalidCall
from gpuslice._tensors import import_torch

torch = import_torch()

_AMBIGUOUS: dict[str, Callable[..., bool]] = {
    # These divide by another count.
    "std": lambda x, *args, **kwargs: len(args) < 2 and not kwargs.keys() - {"axis", "keepdims"},
    "var": lambda x, *args, **kwargs: len(args) < 2 and not kwargs.keys() - {"axis", "keepdims"},
    # With an axis, these give indices too.
    "max": lambda x, *args, **kwargs: [*map(type, args)] == [int] and not kwargs or "axis" in kwargs,
    "min": lambda x, *args, **kwargs: [*map(type, args)] == [int] and not kwargs or "axis" in kwargs,
    "sort": lambda x, *args, **kwargs: not kwargs.keys() - {"axis"},
    "nonzero": lambda x, **kwargs: not kwargs,
    "repeat": lambda x, *args, **kwargs: x.dim() == 1 and [*map(type, args)] == [int],
    "transpose": lambda x, *args, **kwargs: x.dim() == 2 and args == (0, 1),
}
# What an array does as a tensor does, so that the result might still be meant as an array.
_COMMON = {
    "reshape",
    "flatten",
    "ravel",
    "squeeze",
    "swapaxes",
    "transpose",
    "sum",
    "mean",
    "prod",
    "clip",
    "round",
}
_COMMON |= {
    "add",
    "sub",
    "mul",
    "div",
    "pow",
    "neg",
    "abs",
    "add_",
    "sub_",
    "mul_",
    "div_",
    "cumsum",
    "max",
    "min",
}
_COMMON |= {"gt", "ge", "lt", "le", "eq", "ne", "std", "var"}


class FromArray(torch.Tensor):  # type: ignore[misc, name-defined]
    _is_transparent = True

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        with torch._C.DisableTorchFunctionSubclass():
            is_method = getattr(torch.Tensor, name, None) is function and type(args[0]) is cls
            if is_method and name in _AMBIGUOUS and _AMBIGUOUS[name](*args, **kwargs):
                raise InvalidCall(
                    f"the model calls .{name}() on an argument that was sent as a numpy array, and that "
                    "means something else for a tensor; share or declare it with arrays=True or tensors=True"
                )
            result = function(*args, **kwargs)
            is_common = is_method and (name in _COMMON or name.startswith("__"))
            if is_common and type(result) is torch.Tensor and torch.Tensor not in map(type, args):
                # Not by `as_subclass`, whose new tensor no recording would know.
                result.__class__ = cls
            return result
