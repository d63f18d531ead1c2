"""What can change in an object of each class."""

from __future__ import annotations

import collections
import enum
import functools
import logging
import re
import types
import weakref
from typing import Callable, TypeVar

import numpy as np

Fact = TypeVar("Fact")

VALUES = (type(None), bool, int, float, complex, str, bytes, range, type(Ellipsis))
_CONSTANTS = (
    *VALUES,
    *(slice, enum.Enum, re.Pattern, np.generic, np.dtype, np.ufunc, logging.Logger, weakref.ref),
    *(weakref.ProxyType, weakref.CallableProxyType),
    *(types.CodeType, types.GetSetDescriptorType, types.MemberDescriptorType, types.WrapperDescriptorType),
    *(types.MethodDescriptorType, types.GenericAlias),
)
_CONSTANT_HOMES = {"typing", "datetime", "decimal", "fractions", "pathlib", "_abc", "uuid", "torch._ops"}
# Arrays of JAX cannot be written.
_CONSTANT_HOMES |= {"jaxlib._jax", "jaxlib.xla_extension"}
_CONSTANT_NAMES = {
    *("torch.dtype", "torch.device", "torch.layout", "torch.memory_format", "torch.qscheme"),
    *("builtins.object", "_thread.lock", "_thread.RLock", "collections._tuplegetter", "types.UnionType"),
    *("os._Environ", "gpuslice._scope.Scope", "numpy._ArrayFunctionDispatcher", "torch._C.ScriptMethod"),
    *("torch.ScriptMethod", "_contextvars.ContextVar"),
}
CACHED = type(functools.cache(len))
CONTAINERS = (dict, list, set, collections.deque)
_WITH_ONLY_ATTRIBUTES = (
    object,
    tuple,
    frozenset,
    types.SimpleNamespace,
    collections.OrderedDict,
    *CONTAINERS,
)
# Python keeps its own books under these names.
BOOKS = {"__warningregistry__", "__slotnames__", "__annotations__", "__builtins__", "__loader__", "__spec__"}
# What a tensor that no operation has made holds outside its `__dict__`.
OF_A_LEAF = ("requires_grad", "grad")
PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    collections.defaultdict: ("default_factory",),
}


def per_class(function: Callable[[type], Fact]) -> Callable[[type], Fact]:
    """A cache that keeps no class alive, since a model's classes refer to its globals."""
    known: dict[int, Fact] = {}

    @functools.wraps(function)
    def cached(cls: type) -> Fact:
        if id(cls) not in known:
            known[id(cls)] = function(cls)
            weakref.finalize(cls, known.pop, id(cls), None).atexit = False
        return known[id(cls)]

    return cached


@per_class
def is_constant(cls: type) -> bool:
    home = cls.__module__ if isinstance(cls.__module__, str) else ""
    is_known = (
        home in _CONSTANT_HOMES or home.startswith("pathlib.") or f"{home}.{cls.__name__}" in _CONSTANT_NAMES
    )
    return is_known or issubclass(cls, _CONSTANTS) or hasattr(cls, "_is_outside")


@per_class
def slot_names(cls: type) -> tuple[str, ...]:
    if cls is types.CellType:
        return ("cell_contents",)
    owners = [vars(each) for each in cls.__mro__ if "__slots__" in vars(each)]
    return tuple(name for own in owners for name in own if isinstance(own[name], types.MemberDescriptorType))


@per_class
def is_opaque(cls: type) -> bool:
    """Whether its instances hold more than their attributes and items show."""
    if issubclass(cls, (type, types.ModuleType, types.FunctionType, types.CellType, *PARTS)):
        return False
    if cls.__module__ == "_thread" or cls is types.MappingProxyType:
        return False
    for each in set(cls.__mro__).difference(_WITH_ONLY_ATTRIBUTES):
        own = vars(each)
        is_native = not each.__flags__ & (1 << 9) or isinstance(own.get("__new__"), types.BuiltinMethodType)
        if is_native or each.__flags__ & (1 << 8):
            return True
    return False
