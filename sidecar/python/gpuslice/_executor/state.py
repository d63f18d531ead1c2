"""All that a model holds, and what its calls change in that.

Each object and each storage has a number. Those that the model had when it was loaded get the same numbers
in every executor, so proxies and the journal can name them.
"""

from __future__ import annotations

import enum
import functools
import itertools
import operator
import weakref
import zlib
from typing import Any

from gpuslice._executor.caches import Caches
from gpuslice._objects import Change, Graph, Node
from gpuslice._scope import Scope
from gpuslice._tensors import bytes_of, is_dense, is_lazy, loaded_torch, numpy_of

# Up to this many bytes of buffers, and of other objects with hidden contents, are compared after every call.
_COMPARED = 1 << 20

_version = operator.attrgetter("_version")


class Changed(enum.IntEnum):
    NOTHING = 0
    # Only the elements of tensors, which are where they were.
    ELEMENTS = 1
    MORE = 2


class Rebindings:
    """Counts assignments to `.data`, which leave no trace in a tensor's version."""

    count = 0


def _geometry(tensor: Any) -> tuple[Any, ...]:
    return (
        tensor.untyped_storage()._cdata,
        tensor.storage_offset(),
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
    )


def _checksum(storage: Any) -> int:
    return zlib.crc32(numpy_of(bytes_of(storage)).data)


# For each storage on the host, the state that last had it.
_holders: weakref.WeakValueDictionary[int, State] = weakref.WeakValueDictionary()


class State:
    def __init__(self, root: Any, scope: Scope) -> None:
        self._root, self._scope = root, scope
        self.objects: dict[int, Any] = {0: root}
        self.numbers: dict[int, int] = {}
        self.storages: dict[int, Any] = {}
        self.next_number = 1
        # How each of the first objects differs from how it was loaded, and the storages not yet saved.
        self.changes: dict[int, Change] = {}
        self.unsaved: set[int] = set()
        # The checksum of each storage that numpy has seen. A write through an array leaves no other trace.
        self._exposed: dict[int, int] = {}
        self.caches = Caches([])
        self.scan()
        self.caches = Caches(self.graph.caches)
        self.unsaved.clear()
        self.first_new = self.next_number
        self.signature = zlib.crc32(" ".join(type(each).__name__ for each in self.objects.values()).encode())

    def scan(self) -> None:
        self.graph = Graph((self._root, *self._scope.modules.values(), *self._scope.kept), code=True)
        self.caches.follow(self.graph.caches)
        known = {id(value): number for number, value in self.objects.items()}
        self.objects = {0: self._root}
        for key, node in self.graph.nodes.items():
            self.objects[known[key] if key in known else self.new_number()] = node.value
        self.numbers = {id(value): number for number, value in self.objects.items()}
        self._small: list[Node] = []
        self._large: list[Node] = []
        budget = _COMPARED
        for node in sorted(
            self.graph.opaque, key=lambda node: node.fingerprint[0] if node.fingerprint else 0
        ):
            budget -= node.fingerprint[0] if node.fingerprint else 0
            (self._small if budget >= 0 else self._large).append(node)
        self._scan_tensors()

    @property
    def has_large(self) -> bool:
        """Whether some of it is too large to compare after every call."""
        return bool(self._large) or (bool(self._exposed) and self._exposes_much())

    def _exposes_much(self) -> bool:
        return sum(self.storages[number].nbytes() for number in list(self._exposed)) > _COMPARED

    def expose(self, storage: Any) -> None:
        number, _ = self.by_storage.get(storage._cdata, (None, None))
        if number is not None and number not in self._exposed:
            self._exposed[number] = _checksum(storage)

    def _check_exposed(self) -> set[int]:
        before = self._exposed.copy()
        now = {number: _checksum(self.storages[number]) for number in before}
        self._exposed.update(now)
        return {number for number in now if now[number] != before[number]}

    def new_number(self) -> int:
        self.next_number += 1
        return self.next_number - 1

    def _scan_tensors(self) -> None:
        tensors = [node.value for node in self.graph.tensors]
        self._dense = [tensor for tensor in tensors if is_dense(tensor)]
        self._lazy = list(filter(is_lazy, tensors))
        self._counted = [tensor for tensor in tensors if not (is_lazy(tensor) or tensor.is_inference())]
        known = {storage._cdata: number for number, storage in self.storages.items()}
        # For each storage, its number and the tensors in it.
        self.by_storage: dict[int, tuple[int, list[Any]]] = {}
        self.storages = {}
        for tensor in self._dense:
            storage = tensor.untyped_storage()
            if storage._cdata not in self.by_storage:
                number = known[storage._cdata] if storage._cdata in known else self.new_number()
                self.by_storage[storage._cdata], self.storages[number] = (number, []), storage
                if storage._cdata not in known:
                    self.unsaved.add(number)
            self.by_storage[storage._cdata][1].append(tensor)
        self._exposed = {number: was for number, was in self._exposed.items() if number in self.storages}
        _holders.update({each._cdata: self for each in self.storages.values() if each.device.type == "cpu"})
        self._geometries = list(map(_geometry, self._dense))
        self.note_tensors()

    def note_tensors(self) -> None:
        """Takes the tensors' elements and addresses as they are."""
        self._marks = self._mark()
        self._compared: dict[str, list[tuple[int, Any]]] = {}
        budget, torch = _COMPARED, loaded_torch()
        # Some kernels write to a buffer without saying so, and an inference tensor has no version.
        for number, tensors in sorted(
            self.by_storage.values(), key=lambda each: self.storages[each[0]].nbytes()
        ):
            storage, is_uncounted = self.storages[number], tensors[0].is_inference()
            if is_uncounted or (
                storage.nbytes() <= budget and not isinstance(tensors[0], torch.nn.Parameter)
            ):
                budget -= storage.nbytes()
                self._compared.setdefault(str(storage.device), []).append((number, bytes_of(storage)))
        self._elements = self._read_elements()

    def _mark(self) -> tuple[Any, ...]:
        if not self.graph.tensors:
            return ()
        address = loaded_torch().Tensor.data_ptr
        return list(map(_version, self._counted)), list(map(address, self._dense)), Rebindings.count

    def _read_elements(self) -> list[Any]:
        return [loaded_torch().cat([view for _, view in group]) for group in self._compared.values()]

    def check(self, large_too: bool, buffers_too: bool = True) -> Changed:
        """What has changed since the last check. Comparing buffers waits for the card."""
        changes = self.graph.changes(self._small + self._large if large_too else self._small)
        written = self._check_tensors(changes, buffers_too) if self.graph.tensors else set()
        if self._exposed and (large_too or not self._exposes_much()):
            written |= self._check_exposed()
        is_more = self.caches.have_changed() or bool(changes)
        if not is_more and not written:
            return Changed.NOTHING
        self.unsaved |= written
        for node, change in changes.items():
            number = self.numbers[id(node.value)]
            if number < self.first_new:
                self.changes.setdefault(number, Change()).add(change)
        is_rebound = any(change.hidden and node.fingerprint is None for node, change in changes.items())
        if is_rebound or (changes and not self.graph.note_again(changes)):
            self.scan()
        elif written:
            self.note_tensors()
        return Changed.MORE if is_more else Changed.ELEMENTS

    def _check_tensors(self, changes: dict[Node, Change], buffers_too: bool) -> set[int]:
        """The storages that were written. Tensors that now lie elsewhere are added to `changes`."""
        written, marks = set(), self._mark()
        for tensor in itertools.filterfalse(is_lazy, self._lazy):
            changes.setdefault(self.graph.nodes[id(tensor)], Change()).hidden = True
        if marks != self._marks:
            moved = [each for each, was in zip(self._dense, self._geometries) if _geometry(each) != was]
            for tensor, was, now in zip(self._counted, self._marks[0], marks[0]):
                if was != now and not is_dense(tensor):
                    moved.append(tensor)
                elif was != now and tensor.untyped_storage()._cdata in self.by_storage:
                    written.add(self.by_storage[tensor.untyped_storage()._cdata][0])
            for tensor in moved:
                changes.setdefault(self.graph.nodes[id(tensor)], Change()).hidden = True
            self._marks = marks
        for group, was, now in zip(
            self._compared.values(), self._elements, self._read_elements() if buffers_too else ()
        ):
            if not loaded_torch().equal(was, now):
                written.update(number for number, _ in group)
        return written

    def forget_elements(self) -> None:
        """Lets go of its views of the storages, until `note_tensors`."""
        self._compared, self._elements = {}, []


def _exposing(usual: Any) -> Any:
    @functools.wraps(usual)
    def expose(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        array = usual(tensor, *args, **kwargs)
        storage = tensor.untyped_storage()
        if (state := _holders.get(storage._cdata)) is not None:
            state.expose(storage)
        return array

    return expose


def prepare_torch(torch: Any) -> None:
    """A write through `.data`, `.numpy()` or DLPack then counts as one to the tensor."""
    usual = torch.Tensor.data

    def assign(tensor: Any, value: Any) -> None:
        Rebindings.count += 1
        usual.__set__(tensor, value)

    torch.Tensor.numpy, torch.Tensor.__dlpack__ = map(
        _exposing, (torch.Tensor.numpy, torch.Tensor.__dlpack__)
    )
    torch.Tensor.data = property(torch.Tensor.detach, assign)
    torch.nn.parameter.UninitializedTensorMixin.data = property(usual.__get__, assign)
