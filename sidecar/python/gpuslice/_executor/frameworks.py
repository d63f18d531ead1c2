"""Setting PyTorch up for the executor, once some model has imported it."""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import sys
import threading
from typing import Any

from gpuslice._executor import caches, doubts, draws, logs, optimizers, state, surroundings
from gpuslice._tensors import loaded_torch, note_torch

_is_ready = False


class _Thread(threading.local):
    is_ready = False


_thread = _Thread()


class _Finder(importlib.abc.MetaPathFinder):
    """The changes must be in place before the code that imports PyTorch goes on."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == "torch" else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_prepare(torch: Any) -> None:
                execute(torch)
                _prepare(torch)

            spec.loader.exec_module = execute_and_prepare
        return spec


def _prepare(torch: Any) -> None:
    global _is_ready
    if not _is_ready:
        note_torch(torch)
        for part in (draws, optimizers, state, surroundings):
            part.prepare_torch(torch)
        _is_ready = True
    prepare_thread()


def prepare() -> None:
    caches.prepare()
    doubts.prepare()
    draws.prepare()
    logs.prepare_warnings()
    logs.prepare()
    surroundings.prepare()
    if loaded_torch() is None:
        sys.meta_path.insert(0, _Finder())
    else:
        _prepare(loaded_torch())


def prepare_thread() -> None:
    """Before each run of a model's code, which may have left gradients on."""
    if _is_ready:
        loaded_torch()._C._set_grad_enabled(False)
        if not _thread.is_ready:
            _thread.is_ready = True
            draws.begin_on_this_thread()


def mend_after_unpickling(objects: Any) -> None:
    """Does what a constructor would have done outside its object, and what a first call would do inside."""
    registry = getattr(sys.modules.get("transformers.utils.output_capturing"), "_CAN_RECORD_REGISTRY", None)
    for value in objects:
        if (
            registry is not None
            and not isinstance(value, type)
            and hasattr(type(value), "_can_record_outputs")
        ):
            registry[str(type(value))] = value._can_record_outputs
        if _is_ready and isinstance(value, loaded_torch().jit.ScriptModule):
            for name in value._c._method_names():
                getattr(value, name)
