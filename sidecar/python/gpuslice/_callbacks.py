"""The arguments that stay with the caller, and that the model reaches by asking: callbacks and streamers."""

from __future__ import annotations

import io
import itertools
import logging
import threading
import types
from collections.abc import Iterable, Iterator
from typing import Any

from gpuslice import _pickling, _scope
from gpuslice._kinds import CACHED, is_constant, per_class
from gpuslice._ownership import is_own, is_own_class
from gpuslice._tensors import is_module, is_tensor

_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)


class Running(threading.local):
    # How many callbacks this thread is in.
    depth = 0


running = Running()


class Stays:
    """Marks a value that must not be copied."""

    def __init__(self, value: Any) -> None:
        self.value = value


def is_callback(value: Any) -> bool:
    """Whether the caller could tell if a copy of it were called."""
    cls = type(value)
    if cls is types.FunctionType:
        return is_own(value.__module__) or "<" in value.__qualname__
    if cls in _METHODS:
        owner = value.__self__
        return value is print or not (isinstance(owner, (types.ModuleType, type)) or is_constant(type(owner)))
    return _calls_back(cls) and not is_module(value)


@per_class
def _calls_back(cls: type) -> bool:
    if issubclass(cls, (type, list, tuple, dict)):
        return False
    is_streamer = hasattr(cls, "put") and hasattr(cls, "end")
    is_callable = any("__call__" in vars(each) and is_own_class(each) for each in cls.__mro__)
    # A copy of a file or of a native iterator could not bring the original to where it got.
    is_iterator = hasattr(cls, "__next__") and not is_own_class(cls) and cls not in (io.BytesIO, io.StringIO)
    is_outlet = issubclass(cls, (logging.Logger, logging.LoggerAdapter))
    return is_streamer or is_callable or is_iterator or is_outlet or cls is CACHED


def unpicklable(values: Iterable[Any]) -> Iterator[Any]:
    """The objects that keep these from being pickled, looking only into plain containers."""
    for value in values:
        if not is_callback(value) and not _pickling.can_pickle(value, _scope.of_this_process):
            if type(value) in (list, tuple, dict):
                yield from unpicklable(value.values() if isinstance(value, dict) else value)
            else:
                yield value


def attribute(owner: Any, name: str) -> Any:
    value = getattr(owner, name)
    is_value = is_constant(type(value)) or isinstance(value, (tuple, type)) or is_tensor(value)
    return value if is_value else Stays(value)


def class_of(value: Any) -> type | None:
    """So that the model can test an object's class. A function would be taken apart if it passed for one."""
    is_nameless = type(value).__module__ == "builtins" and type(value) not in (list, dict, set, bytearray)
    return None if is_nameless else type(value)


def iterate(value: Any) -> Stays:
    return Stays(iter(value))


def advance(iterator: Any) -> list[Any]:
    return list(itertools.islice(iterator, 1))


def log(fields: dict[str, Any]) -> None:
    record = logging.makeLogRecord(fields)
    logger = logging.getLogger(record.name)
    if logger.isEnabledFor(record.levelno):
        logger.handle(record)


def definition(key: str) -> bytes:
    """A class that the executor has not met."""
    scope = _scope.of_this_process
    return _pickling.dumps(scope.classes[key], scope)
