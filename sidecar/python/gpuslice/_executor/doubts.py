"""Knowing when another thread may have changed a model."""

from __future__ import annotations

import ctypes
import threading
import weakref


class Doubt:
    def __init__(self, is_declared: bool) -> None:
        self.is_declared = is_declared
        # The loop reads this before each batch, and clears it when it returns to have the model checked.
        self.flag = ctypes.c_bool()
        # A thread of some model's own may change this one at any moment.
        self.has_seen_a_thread = False
        with _lock:
            _all.add(self)


_lock = threading.Lock()
_all: weakref.WeakSet[Doubt] = weakref.WeakSet()
# It changes whenever a model's code starts a thread.
thread_starts = 0


def _each() -> list[Doubt]:
    with _lock:
        return list(_all)


def note_declared_run() -> None:
    """Before its caller hears of it. Declared models may have modules in common."""
    for doubt in _each():
        if doubt.is_declared:
            doubt.flag.value = True


def _note_thread() -> None:
    global thread_starts
    with _lock:
        thread_starts += 1
    for doubt in _each():
        doubt.has_seen_a_thread = doubt.flag.value = True


def prepare() -> None:
    start = threading.Thread.start

    def start_in_doubt(thread: threading.Thread) -> None:
        # The main thread starts only the executor's own.
        if threading.current_thread() is threading.main_thread():
            return start(thread)
        _note_thread()
        try:
            start(thread)
        finally:
            # A slot may have been given before it was counted.
            _note_thread()

    threading.Thread.start = start_in_doubt  # type: ignore[assignment, method-assign]
