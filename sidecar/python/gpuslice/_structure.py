"""Taking the tensors out of any value, and putting them back. What is left is a pickle: the structure.

Where the structure has a reference, it has the number of a leaf, or a tuple that begins with a word.
"""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any, Callable, NamedTuple

import numpy as np

from gpuslice._kinds import per_class
from gpuslice._layout import Leaf
from gpuslice._ownership import is_own_class
from gpuslice._pickling import Pickler, Unpickler, dumps, loads
from gpuslice._scope import Scope
from gpuslice._tensors import describe, is_dense, is_tensor, loaded_torch, plain

# Gives the reference that stands for a value, or None to pickle it. `Resolve` is the way back.
Refer = Callable[[Any], Any]
Resolve = Callable[[Any], Any]

_ATOMS = frozenset((type(None), bool, int, float, str, bytes, tuple))


class Flat(NamedTuple):
    """One bare tensor has no structure."""

    structure: bytes
    leaves: tuple[Leaf, ...]
    values: Sequence[Any]


def as_numpy(value: Any) -> Any:
    """An array of CuPy or JAX as numpy's, since unpickling it would cost the caller a context."""
    if (
        is_tensor(value)
        or isinstance(value, (np.ndarray, np.generic))
        or not hasattr(type(value), "__dlpack__")
    ):
        return value
    return np.asarray(value.get() if hasattr(value, "get") else value)


def as_leaf(value: Any) -> Any:
    """Without the tensor subclasses that this package adds."""
    return plain(value) if hasattr(type(value), "_is_transparent") else as_numpy(value)


class Flattener(Pickler):
    def __init__(self, scope: Scope, refer: Refer) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, scope)
        self._refer = refer
        self._leaves: list[Leaf] = []
        self._values: list[Any] = []
        self._numbers: dict[int, int] = {}
        # For each leaf, the object that the value held.
        self.originals: list[Any] = []
        # It met a tensor that can be no leaf, such as a sparse one.
        self.has_other_tensors = False

    def flatten(self, value: Any) -> Flat:
        try:
            self.dump(value)
        finally:
            del self._refer
        return Flat(self._file.getvalue(), tuple(self._leaves), self._values)

    def persistent_id(self, value: Any) -> Any:
        if type(value) in _ATOMS:
            return None
        reference = self._numbers.get(id(value))
        if reference is None:
            reference = self._refer(value)
        if reference is not None:
            return reference
        if not hasattr(type(value), "__dlpack__"):
            return super().persistent_id(value)
        elements = as_leaf(value)
        leaf = describe(elements)
        if leaf is None:
            return None
        self._leaves.append(leaf)
        self._values.append(elements)
        self.originals.append(value)
        return self._numbers.setdefault(id(value), len(self._numbers))

    def reducer_override(self, value: Any) -> Any:
        if is_tensor(value):
            if is_dense(value):
                return _subclassed, (plain(value), type(value), value.requires_grad), vars(value) or None
            self.has_other_tensors = True
        elif _is_table(type(value)):
            return loads, (dumps(value, self.scope), self.scope)
        return super().reducer_override(value)


@per_class
def _is_table(cls: type) -> bool:
    """A data frame or a sparse matrix. Its arrays must stay arrays, and another may share them."""
    is_arraylike = hasattr(cls, "__array__") or hasattr(cls, "toarray")
    return is_arraylike and not issubclass(cls, (np.ndarray, np.generic)) and not is_own_class(cls)


def _subclassed(elements: Any, cls: type, requires_grad: bool) -> Any:
    torch = loaded_torch()
    if not is_tensor(elements):
        return elements
    return torch.Tensor._make_subclass(cls, elements, requires_grad and issubclass(cls, torch.nn.Parameter))


class Filler(Unpickler):
    def __init__(self, structure: bytes, values: Sequence[Any], scope: Scope, resolve: Resolve) -> None:
        super().__init__(io.BytesIO(structure), scope)
        self._values, self._resolve = values, resolve

    def persistent_load(self, reference: Any) -> Any:
        if type(reference) is int:
            return self._values[reference]
        return self._resolve(reference) if type(reference) is tuple else super().persistent_load(reference)
