"""The model's own objects in a result. The caller gets proxies of them, so that its changes arrive."""

from __future__ import annotations

import collections
import copy
import enum
import inspect
from typing import Any

import numpy as np

from gpuslice._call import CLASS
from gpuslice._errors import Gone
from gpuslice._executor.state import State
from gpuslice._operators import operators_of
from gpuslice._scope import Scope
from gpuslice._tensors import is_dense, is_module, is_tensor, loaded_torch, plain

CONTAINERS = (list, dict, set, collections.OrderedDict)


class Parts:
    """For one call. What that call has added to the model is a result like any other, and is copied."""

    def __init__(self, state: State, scope: Scope) -> None:
        self._state, self.scope = state, scope
        self.first_new = state.next_number
        # The copies that references hold, by their ids, each with what it is a copy of.
        self.copies: dict[int, tuple[Any, Any]] = {}

    def find(self, number: int) -> Any:
        if number not in self._state.objects:
            raise Gone("this object is no longer part of the shared model; get it from the proxy again")
        return self._state.objects[number]

    def resolve(self, reference: tuple[Any, ...]) -> Any:
        _, number, name, *otherwise = reference
        found = otherwise[0] if otherwise and number not in self._state.objects else self.find(number)
        return getattr(found, name) if name else found

    def is_part(self, value: Any) -> bool:
        if self._state.numbers.get(id(value), self.first_new) < self.first_new:
            # The caller has that member too, and tests for it with `is`.
            return not issubclass(type(value), enum.Enum)
        return is_tensor(value) and self._holder(value) is not None

    def _holder(self, tensor: Any) -> Any:
        """The model's tensor in whose storage this one lies."""
        if not self._state.by_storage or not is_dense(tensor):
            return None
        number, tensors = self._state.by_storage.get(
            tensor.untyped_storage()._cdata, (self.first_new, [None])
        )
        return tensors[0] if number < self.first_new else None

    def refer(self, value: Any) -> Any:
        cls = type(value)
        if issubclass(cls, type):
            return (CLASS, self.scope.key_of(value)) if self.scope.knows(value) else None
        if id(value) in self.copies or not self.is_part(value):
            return None
        number = self._state.numbers.get(id(value))
        if is_tensor(value):
            return self._tensor(value, number)
        if issubclass(cls, np.ndarray):
            return "array", self._copy(value, value[...])
        if cls in CONTAINERS:
            return "container", number, self._copy(value, copy.copy(value))
        if is_module(value) or number == 0:
            return "module", number, is_module(value), self.scope.name_of(cls)
        is_frozen = getattr(getattr(cls, "__dataclass_params__", None), "frozen", False)
        if is_frozen or issubclass(cls, tuple) or inspect.isroutine(value) or inspect.ismodule(value):
            return None
        return "object", number, self.scope.name_of(cls), operators_of(cls)

    def _tensor(self, tensor: Any, number: int | None) -> Any:
        if not is_dense(tensor):
            return None
        elements = self._copy(tensor, plain(tensor))
        if number is not None and number < self.first_new:
            is_parameter = isinstance(tensor, loaded_torch().nn.Parameter)
            return "tensor", elements, number, None, is_parameter, tensor.requires_grad
        view = str(tensor.dtype), tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return "tensor", elements, self._state.numbers[id(self._holder(tensor))], view, False, False

    def _copy(self, original: Any, made: Any) -> Any:
        self.copies[id(made)] = made, original
        return made
