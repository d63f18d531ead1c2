"""Making the change that one object has had to a copy of it."""

from __future__ import annotations

import collections
import types
from typing import Any, NamedTuple

from gpuslice._hidden import set_hidden_state
from gpuslice._kinds import CONTAINERS, OF_A_LEAF, slot_names
from gpuslice._tensors import is_tensor


class Patch(NamedTuple):
    """Makes a copy of an object hold what that now holds."""

    target: Any
    attributes: dict[str, Any]
    deleted: list[str]
    items: list[Any] | None
    hidden: tuple[Any, ...]

    def apply(self, may_unlock: bool = False) -> None:
        target = self.target
        is_direct = isinstance(target, (type, types.CellType))
        of_a_leaf = OF_A_LEAF if is_tensor(target) else ()
        # A gradient is checked against the new elements, and those must be floats while one is required.
        if self.hidden and of_a_leaf:
            if "requires_grad" in self.attributes:
                target.requires_grad = False
            set_hidden_state(target, self.hidden[0], may_unlock)
        for name in self.deleted:
            if name not in of_a_leaf:
                (delattr if is_direct else object.__delattr__)(target, name)
        for name, value in self.attributes.items():
            if name == "grad" and of_a_leaf:
                _set_gradient(target, value)
            elif is_direct or name in of_a_leaf:
                setattr(target, name, value)
            elif name == "__class__" or name in slot_names(type(target)):
                object.__setattr__(target, name, value)
            else:
                vars(target)[name] = value
        if self.items is not None:
            _set_items(target, self.items)
        if self.hidden and not of_a_leaf:
            set_hidden_state(target, self.hidden[0], may_unlock)


def _set_gradient(tensor: Any, gradient: Any) -> None:
    """One from before an assignment to `.data` may no longer fit, and can get there only in the same way."""
    try:
        tensor.grad = gradient
    except RuntimeError:
        tensor.grad = tensor.new_empty(tensor.shape)
        tensor.grad.data = gradient


def _set_items(target: Any, items: list[Any]) -> None:
    """Past a subclass's own methods, which have already had their say."""
    base: Any = next(each for each in (collections.OrderedDict, *CONTAINERS) if isinstance(target, each))
    base.clear(target)
    if isinstance(target, dict):
        for key, value in zip(items[::2], items[1::2]):
            base.__setitem__(target, key, value)
    else:
        (base.update if base is set else base.extend)(target, items)
