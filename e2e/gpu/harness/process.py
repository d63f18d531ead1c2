"""One program inside a run. It reads commands as lines of words and reports events as lines of JSON."""

from __future__ import annotations

import json
import os
import shlex
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.waiting import eventually

Event = dict[str, Any]

# Long enough to import a framework from a cold disk while other checks do the same.
START_TIMEOUT = 60.0
REPLY_TIMEOUT = 25.0


class Process:
    """Its streams are files in a folder, so they outlive it and never fill up."""

    def __init__(self, command: Sequence[str], folder: Path) -> None:
        self._command = command
        self._folder = folder
        folder.mkdir()
        for name in ("stdout", "stderr", "pid", "status"):
            (folder / name).touch()
        os.mkfifo(folder / "stdin")
        self._stdin = os.open(folder / "stdin", os.O_RDWR)
        self._bytes_read = 0
        self._events: deque[Event] = deque()

    def shell_line(self) -> str:
        """What a shell must run to start it in the background."""
        at = shlex.quote(str(self._folder))
        streams = f"<{at}/stdin >{at}/stdout 2>{at}/stderr"
        return f"({shlex.join(self._command)} {streams} & echo $! >{at}/pid; wait $!; echo $? >{at}/status) &"

    @property
    def pid(self) -> int:
        if not eventually(lambda: self._read("pid"), REPLY_TIMEOUT):
            raise TimeoutError(f"never started: {shlex.join(self._command)}")
        return int(self._read("pid"))

    @property
    def stdout(self) -> str:
        return self._read("stdout")

    @property
    def stderr(self) -> str:
        return self._read("stderr")

    def send(self, *words: object) -> None:
        os.write(self._stdin, (" ".join(map(str, words)) + "\n").encode())

    def expect(self, name: str, timeout: float = REPLY_TIMEOUT) -> Event:
        """The next event of that name. Events before it are dropped."""

        def arrived_or_ended() -> bool:
            # In this order, or an event written just before the exit would be missed.
            ended = bool(self._read("status"))
            self._collect()
            while self._events and self._events[0]["event"] != name:
                self._events.popleft()
            return ended or bool(self._events)

        if not eventually(arrived_or_ended, timeout):
            raise TimeoutError(f"no '{name}' within {timeout:g} s from {shlex.join(self._command)}")
        if not self._events:
            raise RuntimeError(f"ended before '{name}': {shlex.join(self._command)}")
        return self._events.popleft()

    def ask(self, name: str, *arguments: object, timeout: float = REPLY_TIMEOUT) -> Event:
        """Sends a command and returns the event of the same name that answers it."""
        self.send(name, *arguments)
        return self.expect(name, timeout)

    def ready(self) -> Process:
        self.expect("ready", START_TIMEOUT)
        return self

    def drop_events(self) -> None:
        self._collect()
        self._events.clear()

    def wait(self, timeout: float = REPLY_TIMEOUT) -> None:
        """Waits for it to end, and raises unless it succeeded."""
        if not eventually(lambda: self._read("status"), timeout):
            raise TimeoutError(f"still running after {timeout:g} s: {shlex.join(self._command)}")
        if status := int(self._read("status")):
            raise RuntimeError(f"exit status {status}: {shlex.join(self._command)}")

    def quit(self) -> None:
        self.send("quit")
        self.wait()

    def transcript(self) -> str:
        state = self._read("status").strip() or "none yet"
        title = f"--- {shlex.join(self._command)} (pid {self._read('pid').strip()}, exit status {state})"
        return f"{title}\n{self.stdout[-500:]}{self.stderr[-3000:]}"

    def close(self) -> None:
        os.close(self._stdin)

    def _read(self, name: str) -> str:
        return (self._folder / name).read_text(errors="replace")

    def _collect(self) -> None:
        with open(self._folder / "stdout", "rb") as stdout:
            stdout.seek(self._bytes_read)
            # One read: the last line may be half written, and a second read would take its rest for a line.
            *lines, _unfinished = stdout.read().split(b"\n")
        self._bytes_read += sum(len(line) + 1 for line in lines)
        self._events.extend(json.loads(line) for line in lines if line.startswith(b'{"event"'))
