"""Rebuilding a class of the user's, where cloudpickle's way would lose something or run code twice."""

from __future__ import annotations

import contextlib
import enum
import types
from collections.abc import Container
from typing import Any

from gpuslice._cloudpickle import library as cloudpickle


def reduce(cls: type, arguments: list[Any], attributes: dict[str, Any]) -> dict[str, Any]:
    """Mends the arguments and attributes in place. Returns the attributes of each member of an enum."""
    for name, value in list(attributes.items()):
        if type(value) is types.MemberDescriptorType and value.__objclass__ is cls:
            del attributes[name]
    if not isinstance(cls, enum.EnumMeta):
        if "__slots__" in vars(cls) and not issubclass(cls, tuple):
            arguments[3]["__slots__"] = vars(cls)["__slots__"]
        return {}
    members: dict[str, Any] = dict(cls.__members__)
    arguments[3] = {name: member._value_ for name, member in members.items()}
    for name in members:
        attributes.pop(name, None)
    return {name: dict(vars(member)) for name, member in members.items()}


def fill(cls: Any, state: tuple[Any, dict[str, Any]]) -> None:
    cloudpickle._class_setstate(cls, state[0])
    for name, attributes in state[1].items():
        vars(cls.__members__[name]).update(attributes)


def empty(make: Any, arguments: tuple[Any, ...], rebuilt: Container[type]) -> Any:
    """The user's metaclasses and `__init_subclass__` have had their say, and expect a class with a body."""
    if make is not cloudpickle._make_skeleton_class:
        return make(*arguments)
    meta, name, bases, *rest = arguments
    ancestors = {each for base in types.resolve_bases(bases) for each in base.__mro__}
    hooks = [(each, "__init_subclass__") for each in ancestors]
    hooks += [(each, hook) for each in meta.__mro__ for hook in ("__prepare__", "__new__", "__init__")]
    with contextlib.ExitStack() as stack:
        for owner, hook in hooks:
            if owner in rebuilt and hook in vars(owner):
                stack.callback(type.__setattr__, owner, hook, vars(owner)[hook])
                type.__delattr__(owner, hook)
        return make(meta, name, bases, *rest)
