"""What a proxy asks of a model besides calls. Each takes the object that the proxy stands for."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

import numpy as np

from gpuslice._errors import InvalidCall
from gpuslice._executor.parts import CONTAINERS
from gpuslice._executor.state import State
from gpuslice._objects import Graph
from gpuslice._patches import Patch
from gpuslice._tensors import is_dense, is_module, loaded_torch, plain


class Copy(NamedTuple):
    """A result that is copied whole, and has no proxies in it."""

    value: Any


def _attribute(state: State, target: Any, name: str) -> tuple[Any, ...]:
    try:
        value = getattr(target, name)
    except AttributeError as error:
        return "absent", str(error)
    is_method = inspect.isroutine(value) or type(value).__name__ == "ScriptMethod"
    return ("method",) if is_method else ("value", value)


def _apply(state: State, target: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(target, *args, **kwargs)


def _change(state: State, container: Any, method: str, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """An object that is no container stands for its attributes."""
    container = container if type(container) in CONTAINERS else vars(container)
    result = getattr(container, method)(*args, **kwargs)
    return None if result is container else result, copy.copy(container)


def _view(tensor: Any, view: tuple[Any, ...] | None) -> Any:
    if view is None:
        return plain(tensor)
    dtype, offset, shape, strides = view
    if str(tensor.dtype) != dtype:
        raise InvalidCall("this copy of a model's tensor has its old type; get it again")
    return plain(tensor).as_strided(shape, strides, offset)


def _write(state: State, tensor: Any, view: tuple[Any, ...] | None, elements: Any) -> None:
    _view(tensor, view).copy_(elements)


def _mode(state: State, target: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
    """A function has no mode. An object of the user's may mean anything by these names."""
    result = getattr(target, method)(*args, **kwargs) if hasattr(target, method) else None
    return None if result is target else result


def _convert(state: State, target: Any, dtype: Any) -> None:
    if not hasattr(target, "to"):
        raise TypeError(f"a {type(target).__name__} is no torch.nn.Module, so it has no `to`")
    target.to(dtype)


def _overrides(state: State, target: Any, name: str) -> bool:
    """Whether it has something of its own in place of this method of `nn.Module`."""
    found = getattr(target, name, None)
    usual = getattr(loaded_torch().nn.Module, name) if is_module(target) else None
    return getattr(found, "__func__", found) is not usual


def _parameters(state: State, target: Any, *args: Any, **kwargs: Any) -> list[tuple[str, int]]:
    found = target.named_parameters(*args, **kwargs) if hasattr(target, "named_parameters") else ()
    return [(name, state.numbers[id(each)]) for name, each in found]


def _load(target: Any, weights: Any, **options: bool) -> tuple[list[str], list[str]]:
    with _undone_on_error(target):
        if not is_module(target):
            target.load_state_dict(weights)
            return [], []
        missing, unexpected = target.load_state_dict(weights, **options) or ([], [])
    return list(missing), list(unexpected)


@contextlib.contextmanager
def _undone_on_error(target: Any) -> Iterator[None]:
    """PyTorch copies what fits before it complains of the rest."""
    graph = Graph(target, code=False)
    dense = [node.value for node in graph.tensors if is_dense(node.value)]
    tensors = [(each, plain(each), plain(each).to("cpu", copy=True)) for each in dense]
    arrays = [(node.value, node.value.copy()) for node in graph.opaque if isinstance(node.value, np.ndarray)]
    try:
        yield
    except BaseException:
        for node, change in graph.changes(()).items():
            kept = {name: value for name, value in node.attributes.items() if name in change.names}
            Patch(node.value, kept, sorted(change.names - kept.keys()), node.items, ()).apply()
        for tensor, place, elements in tensors:
            if not loaded_torch().equal(place.cpu(), elements):
                place.copy_(elements)
            tensor.data = place
        for array, elements in arrays:
            if array.flags.writeable:
                array[...] = elements
        raise


OPERATIONS: dict[str, Callable[..., Any]] = {
    "?attribute": _attribute,
    "?apply": _apply,
    "?!apply": _apply,
    "?!call": lambda state, target, name, /, *args, **kwargs: getattr(target, name)(*args, **kwargs),
    "?!change": _change,
    "?is module": lambda state, target: is_module(target),
    "?overrides": _overrides,
    "?fetch": lambda state, target: target,
    "?copy": lambda state, target: Copy(target),
    "?read": lambda state, tensor, view: Copy(_view(tensor, view)),
    "?write": _write,
    "?mode": _mode,
    "?convert": _convert,
    "?parameters": _parameters,
    "?weights": lambda state, target, prefix, keep_vars: target.state_dict(
        prefix=prefix, keep_vars=keep_vars
    ),
    "?load": lambda state, target, weights, strict: _load(target, weights, strict=strict),
    "?!assign": lambda state, target, weights, strict: _load(target, weights, strict=strict, assign=True),
}
