"""A program that reads commands as lines of words, and reports events as lines of JSON.

e2e/gpu/workloads/talk.py is the other end, for programs in Python.
"""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from .child import Capture, Process
from .waiting import PATIENCE, wait_until

Event = dict[str, Any]

# Long enough to import a framework from a cold disk while other checks do the same.
START_PATIENCE = 2 * PATIENCE


class Workload(Process):
    def __init__(self, command: Sequence[object], environment: Mapping[str, str], **options: Any) -> None:
        self._printed = Capture()
        super().__init__(command, environment, stdout=self._printed.file, **options)
        self._collected = 0
        self._events: deque[Event] = deque()

    def __str__(self) -> str:
        return super().__str__() + self.printed[-500:]

    @property
    def printed(self) -> str:
        """All that it has written to standard output."""
        return self._printed.read().decode(errors="replace")

    def expect(self, name: str, patience: float = PATIENCE) -> Event:
        """The next event of that name. Events before it are dropped."""

        def arrived_or_ended() -> bool:
            # In this order, or an event written just before the exit would be missed.
            ended = self.process.poll() is not None
            self._collect()
            while self._events and self._events[0]["event"] != name:
                self._events.popleft()
            return ended or bool(self._events)

        wait_until(arrived_or_ended, lambda: f"{name!r} from {self}", patience)
        assert self._events, f"no {name!r} from {self}"
        return self._events.popleft()

    def ask(self, name: str, *arguments: object, patience: float = PATIENCE) -> Event:
        """Sends a command, and returns the event of the same name that answers it."""
        self.send(name, *arguments)
        return self.expect(name, patience)

    def ready(self) -> Workload:
        self.expect("ready", START_PATIENCE)
        return self

    def drop_events(self) -> None:
        self._collect()
        self._events.clear()

    def quit(self) -> None:
        """Tells it to end, which it must do with success."""
        self.send("quit")
        assert self.wait() == 0, str(self)

    def dispose(self) -> None:
        super().dispose()
        self._printed.close()

    def _collect(self) -> None:
        *lines, _unfinished = self._printed.read()[self._collected :].split(b"\n")
        self._collected += sum(len(line) + 1 for line in lines)
        self._events.extend(json.loads(line) for line in lines if line.startswith(b'{"event"'))
