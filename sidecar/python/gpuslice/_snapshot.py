"""A model as it is at `share`, with the code, globals, variables and working folder that it has then."""

from __future__ import annotations

import hashlib
import io
import logging
import os
import pickle
import sys
from typing import Any, BinaryIO

import numpy as np

from gpuslice import _archive, _reducers, _scope, _settings
from gpuslice._errors import InvalidCall
from gpuslice._ownership import MAIN, is_own_class
from gpuslice._pickling import PROTOCOL, SnapshotPickler, can_pickle
from gpuslice._reducers import Made
from gpuslice._tensors import is_module, loaded_torch
from gpuslice._views import Views


class _Pickler(SnapshotPickler):
    def __init__(self, file: Any, imported: set[tuple[str, str]], views: Views, is_of_module: bool) -> None:
        super().__init__(file, _scope.of_this_process, imported)
        self._is_of_module, self._views = is_of_module, views
        self.storages: dict[int, Any] = {}
        self._numbers: dict[int, int] = {}
        self._sets: dict[int, tuple[Any, Made]] = {}

    def persistent_id(self, value: Any) -> Any:
        if type(value) in (set, frozenset) and all(type(item) is str for item in value):
            # Their order differs between processes, and equal models must have equal snapshots.
            return self._sets.setdefault(id(value), (value, Made(type(value), (sorted(value),))))[1]
        found = _archive.untyped(value)
        if found is None:
            return super().persistent_id(value)
        storage, dtype = found
        number = self._numbers.setdefault(storage._cdata, len(self._numbers))
        self.storages[number] = storage
        return _archive.STORAGE, number, dtype

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and (reduced := self._views.reduce(value)):
            return reduced
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and reduced[0] is _reducers.load_script:
            return reduced[0], (*reduced[1], self._is_of_module)
        return reduced


def take(model: Any) -> tuple[BinaryIO, str]:
    """The file, and a digest that only an equal snapshot has."""
    imported: set[tuple[str, str]] = set()
    views = Views()
    while True:
        views.met.clear()
        pickled = io.BytesIO()
        pickle.dump(_origin(model), pickled, PROTOCOL)
        pickler = _Pickler(pickled, imported, views, is_module(model))
        try:
            pickler.dump(model)
            while more := pickler.subclasses():
                pickler.dump(more)
            pickler.dump([])
            settings = _settings.of_packages(pickler.packages)
            uses_torch = any(
                str(getattr(thing, "__module__", "")).startswith("torch") for thing in pickler.packages
            )
            if uses_torch or loaded_torch() in pickler.packages:
                settings += _settings.of_torch()
            pickler.dump(settings)
            if not views.find(pickler.storages.values()):
                break
        except (pickle.PickleError, TypeError, AttributeError, ValueError, RuntimeError) as error:
            scope = pickler.scope
            stuck = {place for place, value in pickler.globals.items() if not can_pickle(value, scope, True)}
            of_main = sorted(name for module, name in stuck if module in MAIN)
            if of_main or not stuck:
                cause = f"it uses the global {of_main[0]}: {error}" if of_main else error
                raise InvalidCall(
                    f"the model cannot be pickled ({cause}); declare it with --model instead"
                ) from error
            imported |= stuck
    if any(storage.device.type == "cpu" and storage.is_shared() for storage in _weights(model)):
        raise InvalidCall(
            "the model's weights are in shared memory, and the engine's copy would not follow the original; "
            "leave out share_memory(), and update the proxy with load_state_dict"
        )
    digest = hashlib.sha256()
    return _archive.write(pickled.getvalue(), pickler.storages, digest), digest.hexdigest()


def _weights(model: Any) -> list[Any]:
    parameters = model.parameters() if is_module(model) else ()
    return [each.untyped_storage() for each in parameters if type(each) is loaded_torch().nn.Parameter]


def _log_levels() -> dict[str, int]:
    loggers = {**logging.root.manager.loggerDict, "root": logging.root}
    return {
        name: each.level
        for name, each in sorted(loggers.items())
        if isinstance(each, logging.Logger) and each.level
    }


def _installed_bases(model: Any) -> list[str]:
    """The modules of its class and of that one's bases, apart from the user's own."""
    homes = [cls.__module__ for cls in type(model).__mro__ if not is_own_class(cls)]
    return [home for home in homes if home in sys.modules]


def _origin(model: Any) -> dict[str, Any]:
    """What the executor must know before it can read the rest."""
    return {
        "python": list(sys.version_info[:2]),
        "path": [os.path.abspath(entry) for entry in sys.path],
        "folder": os.getcwd(),
        "variables": dict(sorted(os.environb.items())),
        "log_levels": _log_levels(),
        "is_module": is_module(model),
        "imports": ["torch", *_installed_bases(model)] if is_module(model) else [],
        "wants_card": is_module(model) and bool(loaded_torch().version.cuda),
        "on_card": is_module(model) and any(parameter.is_cuda for parameter in model.parameters()),
    }
