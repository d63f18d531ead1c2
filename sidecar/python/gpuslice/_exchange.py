"""Arguments that behave as in a local call: what the receiver changes in its copies is done to the originals.

A call sends them to the executor, and a callback sends them the other way.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuslice._errors import InvalidCall
from gpuslice._hidden import fingerprint
from gpuslice._layout import Array, Leaf
from gpuslice._objects import Change, Graph, Node
from gpuslice._patches import Patch
from gpuslice._raised import Raised
from gpuslice._scope import Scope
from gpuslice._structure import Filler, Flattener, Resolve, as_leaf
from gpuslice._tensors import describe, is_dense, is_tensor, loaded_torch, to_array, to_tensor
from gpuslice._warned import Warned

# In a reference: an object that the sender has, by its place in the pickle or among the leaves.
OBJECT, LEAF = "sent object", "sent leaf"


class Outcome(NamedTuple):
    """Takes the place of a result, unless that is all there is to tell."""

    value: Any = None
    raised: Raised | None = None
    patches: Sequence[Patch] = ()
    # The number of each leaf that has changed, and what it now holds.
    rewritten: Sequence[tuple[int, Any]] = ()
    draws: dict[str, Any] | None = None
    warned: Sequence[Warned] = ()


class Reshaped(NamedTuple):
    """A tensor that now shows its memory in another way, as after `t_()`."""

    # In the shape that it came in, or None if they are as they were.
    elements: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Rebound(NamedTuple):
    """A tensor that now has other memory, as after `set_()`."""

    elements: Any


def argument_with(target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    """Names the argument that holds an object."""
    for name, value in (*enumerate(args, 1), *kwargs.items()):
        if id(target) in Graph(value, code=False).nodes:
            return f"argument {name}"
    return "an argument"


class Sent:
    """The sender's side."""

    __slots__ = ("_flattener", "_objects", "args", "kwargs", "originals")

    def __init__(
        self, args: Sequence[Any], kwargs: dict[str, Any], originals: Sequence[Any], by: Flattener | None
    ) -> None:
        self.args, self.kwargs, self.originals, self._flattener = args, kwargs, originals, by
        self._objects: dict[int, Any] = {}

    def resolve(self, reference: tuple[Any, ...]) -> Any:
        if reference[0] == LEAF:
            return self.originals[reference[1]]
        if not self._objects and self._flattener is not None:
            self._objects = dict(self._flattener.memo.copy().values())
        return self._objects[reference[1]]

    def take(self, outcome: Outcome) -> None:
        for number, value in outcome.rewritten:
            self._check_writable(self.originals[number], value)
        for patch in outcome.patches:
            if is_tensor(patch.target) and "grad" in patch.attributes and patch.target.grad is not None:
                where = argument_with(patch.target, self.args, self.kwargs)
                raise InvalidCall(
                    f"the call set a gradient in {where}, whose own was not sent; clear that first"
                )
        for number, value in outcome.rewritten:
            _overwrite(self.originals[number], value)
        for patch in outcome.patches:
            patch.apply()

    def _check_writable(self, target: Any, value: Any) -> None:
        if any(other is not target and _overlap(target, other) for other in self.originals):
            problem = "shares its memory with another argument; pass a copy"
        elif not is_tensor(target) and not (isinstance(target, np.ndarray) and target.flags.writeable):
            problem = "cannot be written here; pass a writable numpy array or a tensor"
        elif type(value) is Reshaped and is_tensor(target) and _strides(target, value) is None:
            problem = "cannot take its new shape where it lies; pass a contiguous tensor"
        else:
            return
        where = argument_with(target, self.args, self.kwargs)
        raise InvalidCall(f"the call changed {where} in place, which {problem}")


def _overlap(first: Any, second: Any) -> bool:
    one, other = _addresses(first), _addresses(second)
    return one is not None and other is not None and bool(np.shares_memory(one, other))


def _addresses(value: Any) -> Array | None:
    """An array that lies where the value does. It must not be read, as that may be on a card."""
    if not is_tensor(value):
        return value if isinstance(value, np.ndarray) else None
    size = value.element_size()
    interface = {
        "data": (value.data_ptr(), True),
        "shape": tuple(value.shape),
        "strides": tuple(step * size for step in value.stride()),
        "typestr": f"|V{size}",
    }
    return np.asarray(type("Place", (), {"__array_interface__": interface})()) if value.numel() else None


def _strides(target: Any, new: Reshaped) -> Sequence[int] | None:
    """The receiver's copy was contiguous. Any other tensor can follow it only by moving whole axes."""
    if target.is_contiguous():
        return new.strides
    copied = target.new_empty(target.shape, device="meta").stride()
    own = dict(zip(zip(target.shape, copied), target.stride()))
    axes = list(zip(new.shape, new.strides))
    if new.offset or any(size > 1 and (size, step) not in own for size, step in axes):
        return None
    return [own.get(axis, 1) for axis in axes]


def _overwrite(target: Any, change: Any) -> None:
    value = change.elements if type(change) in (Reshaped, Rebound) else change
    if not is_tensor(target):
        if value is not None:
            target[...] = value.cpu().numpy() if is_tensor(value) else value
        return
    torch = loaded_torch()
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        if type(change) is Rebound:
            target.data = target.new_empty(value.shape, dtype=value.dtype)
        if value is not None:
            target.copy_(torch.as_tensor(value))
        if type(change) is Reshaped:
            offset = target.storage_offset() + change.offset
            target.as_strided_(change.shape, _strides(target, change), offset)


def own_copy(view: Array, leaf: Leaf, device: Any) -> Any:
    """A leaf in memory of its own: a tensor on `device`, or with none an array."""
    if device is None:
        return view.copy()
    return to_tensor(view, leaf).to(device, copy=True)


def _differs(value: Any, before: Any) -> bool:
    if value.shape != before.shape or value.dtype != before.dtype:
        return True
    if isinstance(value, np.ndarray):
        if value.nbytes < 1 << 16:
            return bool(value.tobytes() != before.tobytes())
        bits = f"u{min(value.itemsize, 8)}"
        return not np.array_equal(np.ravel(value).view(bits), np.ravel(before).view(bits))
    torch = loaded_torch()
    return not torch.equal(*(each.contiguous().view(-1).view(torch.uint8) for each in (value, before)))


def _array_change(array: Array, before: Array) -> Array | None:
    return array[...] if _differs(array, before) else None


def _change(tensor: Any, twin: Any, before: Any) -> Any:
    storage = tensor.untyped_storage()
    is_in_place = storage._cdata == twin.untyped_storage()._cdata and storage.nbytes() <= twin.nbytes
    if not is_in_place or tensor.dtype != twin.dtype:
        return Rebound(tensor.detach())
    now = twin if is_tensor(before) else to_array(twin, describe(twin))  # type: ignore[arg-type]
    elements = twin if _differs(now, before) else None
    if tensor.shape == twin.shape and tensor.stride() == twin.stride() and not tensor.storage_offset():
        return elements
    return Reshaped(elements, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())


class Received:
    """The receiver's side. `values` are its own copies of the leaves, and `views` show them as they came."""

    def __init__(self, values: Sequence[Any], views: Sequence[Array]) -> None:
        self._values = values
        # Each tensor's twin keeps the shape and the memory that it came with.
        self._twins = [
            as_leaf(value).detach() if is_tensor(value) else None for value in values[: len(views)]
        ]
        self._before = [
            twin.clone() if twin is not None and twin.is_cuda else view
            for twin, view in zip(self._twins, views)
        ]
        self._graph: Graph | None = None
        self._places: dict[int, int] = {}
        self._leaves = {id(values[number]): (LEAF, number) for number in range(len(self._twins))}
        self.args: Sequence[Any] = ()
        self.kwargs: dict[str, Any] = {}

    def fill(self, structure: bytes, scope: Scope, resolve: Resolve, is_watched: bool = True) -> Any:
        """The value. What `resolve` gives is no copy, so changes to that are not written back."""
        skipped = list(self._values)

        def noted(reference: Any) -> Any:
            skipped.append(resolve(reference))
            return skipped[-1]

        filler = Filler(structure, self._values, scope, noted)
        value = filler.load()
        if not is_watched:
            return value
        self._graph = Graph(value, code=False, skipped=skipped)
        # Only its own pickle shows what is in an object with a native part, such as an image.
        self._sealed = {
            node.parent
            for node in self._graph.opaque
            if node.fingerprint is None and node.parent and hasattr(node.parent.value, "__setstate__")
        }
        for node in self._sealed:
            node.fingerprint = fingerprint(node.value)
        self._filled = filler.memo.copy()
        self._places = {
            id(each): place for place, each in self._filled.items() if id(each) in self._graph.nodes
        }
        self._marks = [(node, _mark(node.value)) for node in self._graph.tensors]
        return value

    def changes(self) -> tuple[list[Patch], list[tuple[int, Any]]]:
        rewritten = []
        for number, (value, twin, before) in enumerate(zip(self._values, self._twins, self._before)):
            change = _array_change(value, before) if twin is None else _change(as_leaf(value), twin, before)
            if change is not None:
                rewritten.append((number, change))
        return [] if self._graph is None else self._patches(self._graph), rewritten

    def _patches(self, graph: Graph) -> list[Patch]:
        changes = graph.changes((*graph.opaque, *self._sealed))
        for node, was in self._marks:
            if _mark(node.value) != was:
                changes.setdefault(node, Change()).hidden = True
        # The sender may have pickled a stand-in for an object, so each holder is pointed at it again.
        for node in list(changes):
            while node.parent is not None:
                is_item = node.key is None and node.parent.items is not None
                changes.setdefault(node.parent, Change()).add(Change([node.key] if node.key else (), is_item))
                node = node.parent
        return [
            self._patch(node, change) for node, change in changes.items() if id(node.value) in self._places
        ]

    def _patch(self, node: Node, change: Change) -> Patch:
        try:
            if change.hidden and is_tensor(node.value) and not is_dense(node.value):
                raise TypeError("it is not a dense tensor")
            return (Change(hidden=True) if node in self._sealed else change).patch(node.value)
        except Exception as error:
            raise self.cannot_write_back(node.value, error) from None

    def cannot_write_back(self, target: Any, cause: object) -> InvalidCall:
        where = argument_with(target, self.args, self.kwargs)
        return InvalidCall(f"the call changed {where} in place, and that cannot be written back ({cause})")

    def refer(self, value: Any) -> tuple[str, int] | None:
        place = self._places.get(id(value))
        return self._leaves.get(id(value)) if place is None else (OBJECT, place)


def _mark(tensor: Any) -> int:
    """A parameter's elements are in a leaf, which is watched, until its `.data` is assigned."""
    if is_dense(tensor):
        return int(tensor.untyped_storage()._cdata)
    return 0 if tensor.is_inference() else int(tensor._version)
