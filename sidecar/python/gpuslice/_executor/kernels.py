"""Python in the way of chosen PyTorch operations, on the threads that ask for it and no others.

PyTorch has two dispatch keys that it leaves unused. Both come before autograd and autocast, and, unlike a
dispatch mode, they cost nothing for the other operations and are never switched off by PyTorch itself.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, Callable

from gpuslice._tensors import import_torch

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
_HOLDERS = frozenset((list, tuple, dict))


class Interception:
    def __init__(self, key: str, operations: Iterable[Any], handler: Handler) -> None:
        self._torch = torch = import_torch()
        self._key = torch._C._parse_dispatch_key(key)
        self._keys = torch._C.DispatchKeySet(self._key)
        self._others = torch._C._dispatch_library("IMPL", "_", key)
        self._others.fallback_fallthrough()
        self._chosen = torch.library.Library("aten", "IMPL")
        for operation in operations:
            self._chosen.impl(operation, self._kernel(operation, handler), key)

    def _kernel(self, operation: Any, handler: Handler) -> Callable[..., Any]:
        def kernel(*args: Any, **kwargs: Any) -> Any:
            with self._torch._C._ExcludeDispatchKeyGuard(self._keys), self._torch._C.DisableTorchFunction():
                return handler(operation, args, kwargs)

        return kernel

    def switch(self, on: bool) -> None:
        self._torch._C._dispatch_tls_set_dispatch_key_included(self._key, on)


def operation(name: str) -> Any:
    """By a name such as `add.Tensor`, or None if this PyTorch lacks it."""
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(import_torch().ops.aten, packet, None), overload or "default", None)


def out_of_place(op: Any) -> Any:
    """For `add_`, the `add` with the same arguments. None if there is none."""
    name = op._schema.name.removeprefix("aten::")
    packet = getattr(import_torch().ops.aten, name[:-1], None) if name.endswith("_") else None
    wanted = [(each.name, each.type) for each in op._schema.arguments]
    for other in (getattr(packet, overload) for overload in (packet.overloads() if packet else ())):
        if [(each.name, each.type) for each in other._schema.arguments] == wanted:
            return other
    return None


@functools.cache
def _defaults(op: Any) -> dict[str, Any]:
    return {each.name: each.default_value for each in op._schema.arguments}


def named_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """With the defaults of those that were left out."""
    defaults = _defaults(op)
    return {**defaults, **dict(zip(defaults, args)), **kwargs}


def mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """An operation's arguments or results, with `function` applied to all that is no container."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([mapped(each, function) if type(each) in _HOLDERS else function(each) for each in value])
    if kind is dict:
        return {name: mapped(each, function) for name, each in value.items()}
    return function(value)


def items(value: Any) -> list[Any]:
    if type(value) not in _HOLDERS:
        return [value]
    found: list[Any] = []
    for each in value.values() if type(value) is dict else value:
        if type(each) in _HOLDERS:
            found += items(each)
        else:
            found.append(each)
    return found
