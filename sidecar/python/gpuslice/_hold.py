"""A process's hold on a model: a connection that stays open. A forked child inherits it."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import time
import weakref
from typing import Any

from gpuslice import _wire
from gpuslice._connection import Connection
from gpuslice._slots import CallSlots

# The engine keeps a model for 30 s after a keep-alive, so it need not hear of every pickle. In seconds.
_KEEP_ALIVE_EVERY = 1.0

_holds: weakref.WeakValueDictionary[int | str, Hold] = weakref.WeakValueDictionary()


def interpreter() -> dict[str, Any]:
    return {"executable": sys.executable, "path": [os.path.abspath(entry) for entry in sys.path]}


class Hold:
    def __init__(self, connection: Connection, held: dict[str, Any]) -> None:
        self._connection = connection
        self._kept_alive = -math.inf
        self.id: int = held["id"]
        self.name: str = held["name"]
        self.is_declared: bool = held["declared"]
        self.slots = CallSlots()
        _holds[self.key] = self

    @property
    def key(self) -> int | str:
        """A declared model has its name in the next sidecar too."""
        return self.name if self.is_declared else self.id

    @classmethod
    def take(cls, key: int | str, timeout: float | None) -> Hold:
        hold = _holds.get(key)
        if hold is None or hold._connection.is_readable():
            connection = Connection(timeout)
            number, name = (None, key) if isinstance(key, str) else (key, "")
            hold = cls(
                connection, connection.ask(timeout, op="hold", id=number, name=name, python=interpreter())
            )
        return hold

    def keep_alive(self) -> None:
        """Keeps the model for a pickle that may be read after this process has let go."""
        if not self.is_declared and time.monotonic() - self._kept_alive > _KEEP_ALIVE_EVERY:
            self._kept_alive = time.monotonic()
            with contextlib.suppress(BlockingIOError):
                self._connection.send(_wire.control(op="keep-alive"))
