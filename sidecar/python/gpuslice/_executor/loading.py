"""Loading a model: from its snapshot, or by its function."""

from __future__ import annotations

import contextlib
import importlib
import linecache
import os
import pickle
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from gpuslice import _archive, _scope
from gpuslice._archive import STORAGE, Archive
from gpuslice._errors import InvalidCall
from gpuslice._executor import frameworks, head_start, logs
from gpuslice._executor.surroundings import Surroundings
from gpuslice._kinds import is_constant
from gpuslice._objects import Graph
from gpuslice._ownership import is_own_module
from gpuslice._pickling import Unpickler
from gpuslice._scope import Scope
from gpuslice._tensors import best_device, is_module

# Loaders patch PyTorch for a while, so a load waits for the one before, for this many seconds of that.
_PATIENCE = 5.0

_order = threading.Condition()
_latest: list[float] = []
_last_look = time.time()


class Loaded(NamedTuple):
    target: Any
    scope: Scope
    surroundings: Surroundings
    is_declared: bool
    # It is a module that was on the host at `share`.
    came_from_host: bool


def load(order: dict[str, Any], file: BinaryIO | None) -> Loaded:
    """The model, with its weights on the card if it is a module and there is one."""
    with _in_order():
        importlib.invalidate_caches()
        linecache.checkcache()
        loaded = _build(order) if file is None else _read(Archive(file))
        if is_module(loaded.target) and best_device() == "cuda":
            loaded.target.to("cuda")
    frameworks.mend_after_unpickling([node.value for node in Graph(loaded.target, code=True).nodes.values()])
    return loaded


@contextlib.contextmanager
def _in_order() -> Iterator[None]:
    with _order:
        while _latest and (left := _latest[-1] + _PATIENCE - time.monotonic()) > 0:
            _order.wait(left)
        began = time.monotonic()
        _latest.append(began)
    try:
        yield
    finally:
        with _order:
            _latest.remove(began)
            _order.notify_all()


def _extend_path(path: list[str]) -> None:
    sys.path.extend(entry for entry in path if entry not in sys.path)


def _build(order: dict[str, Any]) -> Loaded:
    _extend_path(order["path"])
    surroundings = Surroundings(None, None)
    with surroundings.building():
        target = _scope.look_up(*order["function"].split(":"))()
    if is_constant(type(target)) and not callable(target) or isinstance(target, (dict, list, tuple)):
        raise TypeError(f"{order['function']} returned {type(target).__name__}, which cannot be called")
    if is_module(target):
        # An exported module refuses, and has no mode.
        with contextlib.suppress(NotImplementedError):
            target.eval()
    return Loaded(target, Scope(imports=True), surroundings, True, False)


class _Unpickler(Unpickler):
    def __init__(self, archive: Archive, origin: dict[str, Any]) -> None:
        super().__init__(archive.pickle, Scope(imports=False))
        self._archive, self._origin = archive, origin
        self._storages: dict[int, Any] = {}

    def persistent_load(self, reference: Any) -> Any:
        if type(reference) is not tuple or reference[0] != STORAGE:
            return super().persistent_load(reference)
        _, number, dtype = reference
        if number not in self._storages:
            self._storages[number] = self._archive.read(number, self._device)
        return _archive.typed(self._storages[number], dtype)

    def _device(self, was_on: str) -> str:
        """A module that was on a card has its reasons for any tensor that was not."""
        moves = self._origin["is_module"] and not self._origin["on_card"]
        return best_device() if moves or was_on == "cuda" else "cpu"


def _read(archive: Archive) -> Loaded:
    origin = pickle.load(archive.pickle)
    if origin["python"] != list(sys.version_info[:2]):
        theirs = ".".join(map(str, origin["python"]))
        raise InvalidCall(
            f"this is Python {theirs}, and the engine runs {sys.executable}; share from that one"
        )
    _extend_path(origin["path"])
    _forget_edited_modules()
    surroundings = Surroundings(origin["folder"], origin["variables"])
    logs.thread.levels = origin["log_levels"]
    head_start.take(origin["imports"], origin["wants_card"])
    unpickler = _Unpickler(archive, origin)
    target = unpickler.load()
    while unpickler.load():
        pass  # Subclasses that nothing refers to, which the scope keeps.
    settings = unpickler.load()
    surroundings.adopt(settings, on_card="torch" in sys.modules and best_device() == "cuda")
    return Loaded(target, unpickler.scope, surroundings, False, origin["is_module"] and not origin["on_card"])


def _forget_edited_modules() -> None:
    """A model may import a module that its sharer had not, and must get what is on the disk now."""
    global _last_look
    since, _last_look = _last_look, time.time()
    for name, module in list(sys.modules.items()):
        path = vars(module).get("__file__") if type(module) is type(sys) else None
        if name != "__main__" and isinstance(path, str) and is_own_module(module):
            with contextlib.suppress(OSError):
                if os.stat(path).st_mtime > since:
                    del sys.modules[name]
