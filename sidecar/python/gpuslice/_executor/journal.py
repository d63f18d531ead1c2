"""What calls have changed in a model, as files that the sidecar keeps for the next executor.

The latest file says how the model's objects differ from those that it was loaded with. Each storage that has
changed is in the file that was saved after its last change.
"""

from __future__ import annotations

import io
import types
from typing import Any, BinaryIO

import numpy as np

from gpuslice import _archive, _held
from gpuslice._archive import STORAGE, Archive
from gpuslice._executor.state import State
from gpuslice._objects import Change
from gpuslice._pickling import Pickler, Unpickler
from gpuslice._reducers import Made
from gpuslice._scope import SCOPE, Scope
from gpuslice._tensors import best_device, bytes_of
from gpuslice._views import Views

_KEPT = "kept"
_MOST_FILES = 32


class Unrestorable(Exception):
    """The model is not the one whose changes were saved."""


class _Pickler(Pickler):
    def __init__(self, file: Any, scope: Scope, state: State) -> None:
        super().__init__(file, scope)
        self._state = state
        # Those that no tensor of the model's has, such as a generator's state.
        self.extra: dict[int, Any] = {}
        self._views = Views()
        self._views.met += [each for each in state.objects.values() if type(each) is np.ndarray]
        self._views.find(state.storages.values())

    def persistent_id(self, value: Any) -> Any:
        state = self._state
        number = state.numbers.get(id(value), state.first_new)
        if number < state.first_new:
            return _KEPT, number
        found = _archive.untyped(value)
        if found is None:
            return super().persistent_id(value)
        storage, dtype = found
        if storage._cdata in state.by_storage:
            return STORAGE, state.by_storage[storage._cdata][0], dtype
        number = state.new_number()
        self.extra[number] = storage
        return STORAGE, number, dtype

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and (reduced := self._views.reduce(value)):
            return reduced
        return _held.reduce(value, self.scope) or super().reducer_override(value)

    def own_globals(self, function: types.FunctionType, slots: dict[str, Any]) -> Made | None:
        for module in self._state.objects.values():
            if isinstance(module, types.ModuleType) and vars(module) is function.__globals__:
                slots["__globals__"] = {}
                return Made(vars, (module,))
        return None


class _Unpickler(Unpickler):
    def __init__(self, file: Any, scope: Scope, state: State) -> None:
        super().__init__(file, scope)
        self._state = state

    def persistent_load(self, reference: Any) -> Any:
        if reference == SCOPE:
            return self.scope
        if reference[0] == _KEPT:
            return self._state.objects[reference[1]]
        return _archive.typed(self._state.storages[reference[1]], reference[2])


def _is_read_only(value: Any) -> bool:
    return isinstance(value, np.ndarray) and not value.flags.writeable


class Journal:
    def __init__(self, state: State, scope: Scope) -> None:
        self._state, self._scope = state, scope
        # For each storage that has changed, the number of the file that has it.
        self._files: dict[int, int] = {}
        self._last = 0

    @property
    def numbers(self) -> list[int]:
        """Those of the files that are still needed."""
        return sorted({*self._files.values(), self._last} - {0})

    def save(self) -> BinaryIO:
        """The next file. It raises if some change cannot be saved."""
        state, pickled = self._state, io.BytesIO()
        state.changes = {
            number: change for number, change in state.changes.items() if number in state.objects
        }
        patches = [change.patch(state.objects[number]) for number, change in state.changes.items()]
        new = {number: value for number, value in state.objects.items() if number >= state.first_new}
        pickler = _Pickler(pickled, self._scope, state)
        pickler.dump((state.signature, state.first_new))
        changes = {number: vars(change) for number, change in state.changes.items()}
        pickler.dump((patches, new, changes, state.caches.saved()))
        pickler.dump(state.next_number)
        files = {number: file for number, file in self._files.items() if number in state.storages}
        due = state.unsaved | (files.keys() if len(set(files.values())) >= _MOST_FILES else set())
        storages = {number: state.storages[number] for number in due if number in state.storages}
        file = _archive.write(pickled.getvalue(), {**storages, **pickler.extra})
        self._last += 1
        self._files = {**files, **dict.fromkeys(storages, self._last)}
        state.unsaved = set()
        return file

    def restore(self, files: dict[int, BinaryIO]) -> None:
        state, archives = self._state, {number: Archive(file) for number, file in files.items()}
        self._last = max(files)
        self._files = {storage: number for number in sorted(files) for storage in archives[number].storages}
        unpickler = _Unpickler(archives[self._last].pickle, self._scope, state)
        if unpickler.load() != (state.signature, state.first_new):
            raise Unrestorable
        for number, file in self._files.items():
            storage = archives[file].read(
                number, lambda was_on: best_device() if was_on == "cuda" else was_on
            )
            if number not in state.storages:
                state.storages[number] = storage
            elif storage.nbytes() == state.storages[number].nbytes():
                bytes_of(state.storages[number]).copy_(bytes_of(storage))
            else:
                raise Unrestorable
        patches, new, changes, cached = unpickler.load()
        # A read-only view may be one that cannot be unlocked, and needs nothing once its base is right.
        for patch in sorted(patches, key=lambda patch: _is_read_only(patch.target)):
            patch.apply(may_unlock=True)
        state.objects.update(new)
        state.next_number = unpickler.load()
        state.scan()
        if not state.caches.restore(cached):
            raise Unrestorable
        state.changes = {number: Change(**change) for number, change in changes.items()}
        state.unsaved = set()
