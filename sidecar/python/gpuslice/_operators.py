"""Python looks operators up on a class, so a stand-in needs one that has those of its original."""

from __future__ import annotations

import functools
import operator
from typing import Any, Callable

import numpy as np

from gpuslice._kinds import per_class

_BINARY = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_OTHERS = ("lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "index")
_NAMES = (
    *(f"__{prefix}{name}__" for name in _BINARY for prefix in ("", "r", "i")),
    *(f"__{name}__" for name in (*_OTHERS, "int", "float", "round", "format", "array", "fspath")),
)


@per_class
def operators_of(cls: type) -> tuple[str, ...]:
    own = {name for each in cls.__mro__[:-1] for name in vars(each)}
    # A list has no `__radd__`, since the list on the left knows it.
    own |= {f"__r{name}__" for name in _BINARY if f"__{name}__" in own}
    return tuple(name for name in _NAMES if name in own)


def apply(target: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    if name == "__array__":
        return np.array(target, *(args or [kwargs.get("dtype")]))
    if name[3:-2] in _BINARY and name[2] == "r":
        return getattr(operator, f"__{name[3:]}")(*args, target)
    return getattr(operator, name)(target, *args) if hasattr(operator, name) else getattr(target, name)(*args)


def methods(names: tuple[str, ...], send: Callable[..., Any]) -> dict[str, Any]:
    """`send(stand_in, name, ...)` has `apply` run where the original is."""
    return {name: functools.partialmethod(send, name) for name in names}
