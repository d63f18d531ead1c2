"""All that can change in a value: finding it, and noticing a change."""

from __future__ import annotations

import collections
import enum
import itertools
import operator
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from gpuslice._hidden import fingerprint, hidden_state, script_attributes
from gpuslice._kinds import (
    BOOKS,
    CACHED,
    CONTAINERS,
    OF_A_LEAF,
    PARTS,
    VALUES,
    is_constant,
    is_opaque,
    slot_names,
)
from gpuslice._ownership import is_own, is_own_class, is_own_module
from gpuslice._patches import Patch
from gpuslice._scope import SCOPE
from gpuslice._tensors import is_tensor


class _Slots:
    """An object's slots, as a live mapping."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def copy(self) -> dict[str, Any]:
        found = {}
        for name in slot_names(type(self._owner)):
            try:
                found[name] = object.__getattribute__(self._owner, name)
            except (AttributeError, ValueError):
                continue
        return found

    def __iter__(self) -> Iterator[Any]:
        return iter(self.copy().values())

    def __len__(self) -> int:
        return len(self.copy())


def _same(old: Any, new: Any) -> bool:
    if type(old) is type(new) is tuple:
        return len(old) == len(new) and all(map(_same, old, new))
    return old is new or (type(old) is type(new) and type(old) in VALUES and repr(old) == repr(new))


class Node:
    """One object, and what it held when it was last noted."""

    __slots__ = ("attributes", "fingerprint", "items", "key", "mappings", "parent", "value")

    def __init__(self, value: Any, parent: Node | None, key: str | None) -> None:
        # `key` is the parent's attribute that has it.
        self.value, self.parent, self.key = value, parent, key
        self.mappings: list[Any] = [_Slots(value)] if slot_names(type(value)) else []
        if type(value).__dictoffset__ or type(value).__module__ == "_thread":
            self.mappings.append(
                object.__getattribute__(value, "__dict__") if _is_plain(value) else vars(value)
            )
        self.attributes, self.items = self.read()
        self.fingerprint: tuple[int, object] | None = None

    def read(self) -> tuple[dict[str, Any], list[Any] | None]:
        value, attributes = self.value, {}
        for mapping in self.mappings:
            attributes.update(mapping.copy())
        if isinstance(value, (type, types.ModuleType)):
            attributes = {name: held for name, held in attributes.items() if name not in BOOKS}
        elif _may_change_class(value):
            attributes["__class__"] = type(value)
        if is_tensor(value) and _is_leaf(value):
            attributes.update({name: getattr(value, name) for name in OF_A_LEAF})
        if isinstance(value, dict):
            base = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
            return attributes, list(itertools.chain.from_iterable(base.items(value)))
        return attributes, list(_live_items(value)) if isinstance(value, CONTAINERS) else None

    def views(self) -> Iterator[Any]:
        """Live iterables, which give other objects as soon as this one has changed."""
        for mapping in self.mappings:
            yield from (mapping,) if isinstance(mapping, _Slots) else (mapping.keys(), mapping.values())
        if isinstance(self.value, dict):
            base: Any = collections.OrderedDict if isinstance(self.value, collections.OrderedDict) else dict
            yield from (base.keys(self.value), dict.values(self.value))
        elif isinstance(self.value, CONTAINERS):
            yield self.value

    def change(self) -> Change | None:
        attributes, items = self.read()
        old, old_items = self.attributes, self.items or []
        names = {
            name
            for name in old.keys() | attributes.keys()
            if name not in old or name not in attributes or not _same(old[name], attributes[name])
        }
        has_other_items = items is not None and not _same(tuple(old_items), tuple(items))
        return Change(names, has_other_items) if names or has_other_items else None


def _is_leaf(tensor: Any) -> bool:
    """A view is left out, since asking it may raise once its base has been written."""
    return tensor._base is None and bool(tensor.is_leaf)


def _may_change_class(value: Any) -> bool:
    """Its class is on the heap, and not immutable."""
    return type(value).__flags__ & (3 << 8) == 1 << 9


def _is_plain(value: Any) -> bool:
    return not isinstance(value, type) and type(value).__module__ != "_thread"


def _live_items(value: Any) -> Iterable[Any]:
    base: Any = next(each for each in CONTAINERS if isinstance(value, each))
    found: Iterable[Any] = base.__iter__(value)
    return found


class Change:
    """Which parts of an object have changed."""

    def __init__(self, names: Iterable[str] = (), items: bool = False, hidden: bool = False) -> None:
        self.names, self.items, self.hidden = set(names), items, hidden

    def add(self, other: Change) -> None:
        self.names |= other.names
        self.items, self.hidden = self.items or other.items, self.hidden or other.hidden

    def patch(self, value: Any) -> Patch:
        attributes, items = Node(value, None, None).read()
        hidden = (hidden_state(value),) if self.hidden else ()
        kept = {name: held for name, held in attributes.items() if name in self.names}
        return Patch(value, kept, sorted(self.names - kept.keys()), items if self.items else None, hidden)


class Graph:
    """The objects that can be reached from a root, in an order that is the same for an equal root.

    With `code`, that includes the user's classes, and the globals and closures of the user's functions.
    """

    def __init__(self, root: Any, code: bool, skipped: Iterable[Any] = ()) -> None:
        self._code = code
        self.nodes: dict[int, Node] = {}
        self.tensors: list[Node] = []
        self.opaque: list[Node] = []
        self.native_functions: list[Any] = []
        # The user's cached functions.
        self.caches: list[Any] = []
        seen = {id(value): value for value in skipped}
        queue: collections.deque[tuple[Any, Node | None, str | None]] = collections.deque(
            [(root, None, None)]
        )
        while queue:
            value, parent, key = queue.popleft()
            if id(value) not in seen:
                seen[id(value)] = value
                queue.extend(
                    each for each in self._visit(value, parent, key) if not self._is_constant(type(each[0]))
                )
        for node in self.opaque:
            node.fingerprint = fingerprint(node.value)
        self._watch()

    def _visit(self, value: Any, parent: Node | None, key: str | None) -> Iterator[tuple[Any, Any, Any]]:
        cls = type(value)
        if self._is_constant(cls) or (
            issubclass(cls, (type, types.ModuleType)) and not self._is_followed(value)
        ):
            return
        if cls is CACHED:
            if self._code and is_own(getattr(value, "__module__", "")):
                self.caches.append(value)
                yield value.__wrapped__, parent, key
            return
        if cls is types.BuiltinMethodType:
            self.native_functions.append(value)
        parts = [
            getattr(value, name) for each, names in PARTS.items() if issubclass(cls, each) for name in names
        ]
        if cls is types.FunctionType:
            if not self._code:
                return
            parts += [value.__closure__, value.__defaults__, value.__kwdefaults__, _home(value)]
        elif issubclass(cls, (tuple, frozenset)):
            parts += (tuple if issubclass(cls, tuple) else frozenset).__iter__(value)
        elif cls is types.MappingProxyType:
            parts += value.values()
        elif issubclass(cls, type):
            parts += value.__bases__
        elif issubclass(cls, np.ndarray) and value.dtype.hasobject:
            parts += value.flat
        elif cls.__name__ == "ScriptModule" and cls.__module__ in ("torch", "torch._C"):
            parts += script_attributes(value)
        if cls not in (tuple, frozenset, types.MappingProxyType, *PARTS) or cls is collections.defaultdict:
            parent, key = Node(value, parent, key), None
            self.nodes[id(value)] = parent
            if is_tensor(value):
                self.tensors.append(parent)
            elif is_opaque(cls) and not issubclass(cls, enum.Enum):
                self.opaque.append(parent)
            yield from ((held, parent, name) for name, held in parent.attributes.items())
            parts += [cls, *(parent.items or ())]
        yield from ((part, parent, key) for part in parts)

    def _is_constant(self, cls: type) -> bool:
        """A member of an enum is part of its class, and can be given attributes like any object."""
        return is_constant(cls) and not (issubclass(cls, enum.Enum) and self._is_followed(cls))

    def _is_followed(self, code: Any) -> bool:
        return self._code and (is_own_class(code) if isinstance(code, type) else is_own_module(code))

    def _watch(self) -> None:
        views = [view for node in self.nodes.values() for view in node.views()]
        self._empty = [view for view in views if not len(view)]
        self._views = [view for view in views if len(view)]
        self._lengths = list(map(len, self._views))
        self._instances = [node.value for node in self.nodes.values() if "__class__" in node.attributes]
        self._classes = list(map(type, self._instances))
        self._held = list(itertools.chain.from_iterable(self._views))
        self._leaves = [node.value for node in self.tensors if _is_leaf(node.value)]
        self._of_leaves = list(self._read_leaves())

    def _read_leaves(self) -> Iterator[Any]:
        """Lazily, since asking for the gradient of a tensor that is no longer a leaf gives a warning."""
        for name in ("is_leaf", *OF_A_LEAF):
            yield from map(operator.attrgetter(name), self._leaves)

    def changes(self, opaque: Iterable[Node]) -> dict[Node, Change]:
        """What has changed since it was noted, but for tensors' elements and other opaque objects."""
        found: dict[Node, Change] = {}
        if (
            any(map(len, self._empty))
            or list(map(len, self._views)) != self._lengths
            or list(map(type, self._instances)) != self._classes
            or not all(map(operator.is_, itertools.chain.from_iterable(self._views), self._held))
            or (self._leaves and not all(map(operator.is_, self._read_leaves(), self._of_leaves)))
        ):
            found = {node: change for node in self.nodes.values() if (change := node.change())}
            if not found:
                self._watch()
        for node in opaque:
            if node.fingerprint is not None and fingerprint(node.value) != node.fingerprint:
                found.setdefault(node, Change()).hidden = True
        return found

    def _is_object(self, held: Any) -> bool:
        """Going from one known member of an enum to another adds and removes nothing."""
        return not self._is_constant(type(held)) and not (is_constant(type(held)) and id(held) in self.nodes)

    def note_again(self, changed: Iterable[Node]) -> bool:
        """Takes the changes as seen, unless they added or removed objects. Returns whether it did."""
        for node in changed:
            attributes, items = node.read()
            before, after = (
                {id(held) for held in (*names.values(), *(rest or ())) if self._is_object(held)}
                for names, rest in ((node.attributes, node.items), (attributes, items))
            )
            if before != after:
                return False
            node.attributes, node.items = attributes, items
            node.fingerprint = node.fingerprint and fingerprint(node.value)
        self._watch()
        return True


def _home(function: types.FunctionType) -> Any:
    """The module that has this function's globals, or else those globals if they are the user's."""
    names = function.__globals__
    scope, name = names.get(SCOPE), names.get("__name__", "")
    module = (sys.modules if scope is None else scope.modules).get(name)
    if module is not None and vars(module) is names:
        return module
    return tuple(held for key, held in names.items() if key not in BOOKS) if is_own(name) else None
