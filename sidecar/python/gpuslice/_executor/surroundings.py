"""What a model's code sees of the process: its sharer's variables, working folder and settings."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
from collections.abc import Iterator
from typing import Any

from gpuslice import _settings
from gpuslice._executor.turns import Turns
from gpuslice._settings import TORCH, Setting
from gpuslice._tensors import loaded_torch

_CLONE_FS = 0x200
_ABSENT = object()

_START = os.getcwd()
_has_own_folders = ctypes.CDLL(None).unshare(_CLONE_FS) == 0
_VARIABLES: dict[bytes, bytes] = os.environb._data  # type: ignore[attr-defined]
_settings_turns, _type_turns = Turns(), Turns()
# For each attribute that a model's settings have touched, its owner and its value in a new process.
_usual: dict[tuple[int, str], tuple[Any, Any]] = {}
_set_default_type: Any = None
_USUAL_TYPE = "torch.float32"


class Surroundings:
    """Made on the model's thread, and in force there and in the threads that the model starts."""

    def __init__(self, folder: str | None, variables: dict[bytes, bytes] | None) -> None:
        self.variables = _VARIABLES if variables is None else variables
        vars(threading.current_thread())["_gpuslice_variables"] = self.variables
        self._settings: list[Setting] = []
        self._type: Any = None
        self._folder: str | None = None
        self._key: object = ()
        if ctypes.CDLL(None).unshare(_CLONE_FS) == 0:
            os.chdir(folder or _START)
        elif folder not in (None, _START):
            # Some containers forbid a thread to have a folder of its own.
            self._folder = folder
            self._key = (folder,)

    def adopt(self, settings: list[Setting], on_card: bool) -> None:
        for owner, name, value in settings:
            if owner is TORCH and name == "dtype":
                self._type = value
            elif on_card or owner is not TORCH:
                usual = _usual.setdefault((id(owner), name), (owner, _read(owner, name)))[1]
                if type(usual) is not type(value) or usual != value:
                    self._settings.append((owner, name, value))
        self._key = (*filter(None, [self._folder]), *((id(owner), *rest) for owner, *rest in self._settings))

    def __enter__(self) -> None:
        _settings_turns.enter(self._key, self._apply)
        _enter_type(self._type)

    def __exit__(self, *_: object) -> None:
        torch = loaded_torch()
        if torch is not None and _set_default_type is not None:
            self._type = torch.get_default_dtype()
        _type_turns.leave()
        _settings_turns.leave()

    def _apply(self) -> None:
        if not _has_own_folders:
            os.chdir(self._folder or _START)
        wanted = {(id(owner), name): value for owner, name, value in self._settings}
        for (number, name), (owner, usual) in list(_usual.items()):
            value = wanted.get((number, name), usual)
            if value is _ABSENT:
                with contextlib.suppress(AttributeError):
                    delattr(owner, name)
            elif _read(owner, name) is not value:
                setattr(owner, name, value)

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """The switches that a declared model's function sets are that model's own."""
        _enter_type(None)
        try:
            yield
            if loaded_torch() is not None:
                others = _settings_turns.wanted if isinstance(_settings_turns.wanted, tuple) else ()
                self.adopt(
                    [each for each in _settings.of_torch() if (id(TORCH), *each[1:]) not in others], True
                )
        finally:
            _type_turns.leave()
            _settings_turns.forget()


def _read(owner: Any, name: str) -> Any:
    return getattr(owner, name, _ABSENT) if owner is TORCH else vars(owner).get(name, _ABSENT)


def _enter_type(dtype: Any) -> None:
    def begin() -> None:
        if _set_default_type is not None:
            _set_default_type(dtype or loaded_torch().float32)

    _type_turns.enter(str(dtype or _USUAL_TYPE), begin)


def prepare_torch(torch: Any) -> None:
    """Loading a model often changes the default type for a while, which no other model may see."""
    global _set_default_type
    _set_default_type = torch.set_default_dtype
    for owner, name, value in _settings.of_torch():
        if name != "dtype":
            _usual.setdefault((id(owner), name), (owner, value))

    def set_default_dtype(dtype: Any) -> None:
        if _type_turns.is_inside() and dtype != torch.get_default_dtype():
            _type_turns.leave()
            _enter_type(dtype)
        _set_default_type(dtype)

    torch.set_default_dtype = set_default_dtype


class _Variables(type(os.environ)):  # type: ignore[misc]
    _is_outside = True

    @property
    def _data(self) -> dict[bytes, bytes]:
        found: dict[bytes, bytes] = vars(threading.current_thread()).get("_gpuslice_variables", _VARIABLES)
        return found


def prepare() -> None:
    os.environ.__class__ = os.environb.__class__ = _Variables
    start = threading.Thread.start

    def start_with_variables(thread: threading.Thread) -> None:
        vars(thread)["_gpuslice_variables"] = os.environb._data  # type: ignore[attr-defined]
        start(thread)

    threading.Thread.start = start_with_variables  # type: ignore[assignment, method-assign]
