"""Copies of a model's lists, dicts and sets. A change to one is made to the original too."""

from __future__ import annotations

import collections
import contextlib
import operator
from typing import Any

from gpuslice._errors import Gone
from gpuslice._handle import PART, Handle

_CHANGING = (
    *("__setitem__", "__delitem__", "__iadd__", "__imul__", "__ior__", "__iand__", "__isub__", "__ixor__"),
    *("append", "extend", "insert", "remove", "pop", "popitem", "clear", "sort", "reverse", "move_to_end"),
    *("update", "setdefault", "add", "discard"),
    *("difference_update", "intersection_update", "symmetric_difference_update"),
)


def _changing(base: Any, name: str) -> Any:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        place = vars(self).get("_gpuslice")
        if place is None:
            return getattr(base, name)(self, *args, **kwargs)
        handle, number, _ = place
        args = tuple(list(each) if hasattr(each, "__next__") else each for each in args)
        with contextlib.suppress(Gone):
            result, items = handle.operate(number, "?!change", name, *args, **kwargs)
            # The items come back as proxies, so that a later change to one of them arrives too.
            _fill(self, base, items)
            return self if name.startswith("__i") else result
        return getattr(base, name)(self, *args, **kwargs)

    return method


def _fill(copy: Any, base: Any, items: Any) -> None:
    base.clear(copy)
    if issubclass(base, dict):
        for key, value in items.items():
            base.__setitem__(copy, key, value)
    else:
        (base.extend if base is list else base.update)(copy, items)


def _bound(base: Any) -> type:
    def as_plain(self: Any) -> Any:
        return base(self.items() if isinstance(self, dict) else self)

    def refer(self: Any, handle: Handle, is_kept: bool) -> Any:
        mine, number, name = self._gpuslice
        return (PART, number, name, as_plain(self)) if mine.key == handle.key else None

    methods = {name: _changing(base, name) for name in _CHANGING if hasattr(base, name)}
    methods.update(
        copy=as_plain,
        __copy__=as_plain,
        __reduce_ex__=lambda self, protocol: (operator.getitem, ((as_plain(self),), 0)),
        _gpuslice_refer=refer,
    )
    return type(base.__name__, (base,), methods)


BOUND = {base: _bound(base) for base in (list, dict, set, collections.OrderedDict)}


def bind(handle: Handle, number: int, items: Any, name: str = "") -> Any:
    made = BOUND[type(items)]()
    _fill(made, type(items), items)
    made._gpuslice = handle, number, name
    return made
