"""Models run side by side. Where they need the whole process to be set differently, they take turns."""

from __future__ import annotations

import collections
import threading
import time
from collections.abc import Hashable
from typing import Callable

# Those who have had their turn for longer than this are not waited for by others of their kind, in seconds.
_STALLED = 1.0


class Turns:
    """Any number of threads that want the same may be in at once. A thread that is in may enter again."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self.wanted: Hashable = None
        self._inside: dict[int, int] = {}
        self._waiting: collections.Counter[Hashable] = collections.Counter()
        self._since = 0.0
        self._is_stale = False

    def enter(self, wanted: Hashable, begin: Callable[[], None] | None = None, wait: bool = True) -> bool:
        """`begin` is called if what is wanted differs from the turn before. Returns whether it entered."""
        me = threading.get_ident()
        with self._lock:
            if self._inside and me not in self._inside and (self._waiting or wanted != self.wanted):
                if not wait and wanted != self.wanted:
                    return False
                if wait:
                    self._wait(wanted)
            if not self._inside:
                self._since = time.monotonic()
                if wanted != self.wanted or self._is_stale:
                    self.wanted, self._is_stale = None, False
                    if begin is not None:
                        begin()
                    self.wanted = wanted
            self._inside[me] = self._inside.get(me, 0) + 1
            return True

    def _wait(self, wanted: Hashable) -> None:
        self._waiting[wanted] += 1
        while self._inside:
            is_urgent = len(self._waiting) == 1 or time.monotonic() - self._since > _STALLED
            if wanted == self.wanted and is_urgent:
                break
            self._changed.wait(_STALLED)
        self._waiting -= collections.Counter([wanted])

    def leave(self) -> None:
        me = threading.get_ident()
        with self._lock:
            self._inside[me] -= 1
            if not self._inside[me]:
                del self._inside[me]
                if self._waiting:
                    self._changed.notify_all()

    def forget(self) -> None:
        """Something has changed behind the turns' back, so the next one begins anew."""
        with self._lock:
            self._is_stale = True

    def is_inside(self) -> bool:
        return threading.get_ident() in self._inside


# A capture is broken by much that another thread may do with the card, so it wants the card to itself.
card = Turns()
SHARED = "shared"
