"""A process that a test has started, and the kind that it talks to line by line."""

from __future__ import annotations

import contextlib
import os
import select
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from .waiting import PATIENCE


class Capture:
    """A file for a stream to go to, so that the writer is never held up. Its text outlasts the file."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (closed by `close`)
        self._read = b""

    def read(self) -> bytes:
        while not self.file.closed and (more := os.pread(self.file.fileno(), 1 << 20, len(self._read))):
            self._read += more
        return self._read

    def close(self) -> None:
        self.read()
        self.file.close()


class Process:
    """It leads a session of its own. `options` go to Popen."""

    def __init__(self, command: Sequence[object], environment: Mapping[str, str], **options: Any) -> None:
        self.command = [str(word) for word in command]
        self._errors = Capture()
        self.process: subprocess.Popen[bytes] = subprocess.Popen(
            self.command,
            env=environment,
            bufsize=0,
            stdin=subprocess.PIPE,
            stderr=self._errors.file,
            start_new_session=True,
            **options,
        )
        assert self.process.stdin
        self.input = self.process.stdin
        self.pid = self.process.pid

    def __str__(self) -> str:
        status = self.process.poll()
        state = "running" if status is None else f"ended with {status}"
        return f"{shlex.join(self.command)[-200:]} (pid {self.pid}, {state})\n{self.errors[-3000:]}"

    @property
    def errors(self) -> str:
        """All that it has written to standard error."""
        return self._errors.read().decode(errors="replace")

    def send(self, *words: object) -> None:
        self.input.write(f"{' '.join(map(str, words))}\n".encode())

    def wait(self, patience: float = PATIENCE) -> int:
        return self.process.wait(patience)

    def stop(self) -> None:
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def resume(self) -> None:
        self.process.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        self.process.kill()
        self.wait()

    def dispose(self) -> None:
        """Ends it and its process group, and closes its streams."""
        # Once it has been waited for, its number may be someone else's.
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGCONT)
                os.killpg(self.pid, signal.SIGKILL)
            self.wait()
        self.input.close()
        self._errors.close()


class Child(Process):
    """Its output is a pipe, read a line at a time."""

    def __init__(self, command: Sequence[object], environment: Mapping[str, str], **options: Any) -> None:
        super().__init__(command, environment, stdout=subprocess.PIPE, **options)
        assert self.process.stdout
        self._output = self.process.stdout
        self._unread = b""

    def has_spoken(self, patience: float = 0) -> bool:
        return b"\n" in self._unread or self._is_readable(patience)

    def line(self, patience: float = PATIENCE) -> str:
        while b"\n" not in self._unread:
            assert self._read_more(patience), f"status {self.wait()} before a line from {self}"
        line, self._unread = self._unread.split(b"\n", 1)
        return line.decode()

    def ask(self, line: str = "") -> str:
        self.send(line)
        return self.line()

    def finish(self, patience: float = PATIENCE) -> subprocess.CompletedProcess[str]:
        """Closes its input, reads its output to the end, and waits for it."""
        self.input.close()
        while self._read_more(patience):
            pass
        status = self.wait(patience)
        return subprocess.CompletedProcess(self.command, status, self._unread.decode(), self.errors)

    def dispose(self) -> None:
        super().dispose()
        self._output.close()

    def _is_readable(self, patience: float) -> bool:
        watcher = select.poll()
        watcher.register(self._output, select.POLLIN)
        return bool(watcher.poll(patience * 1000))

    def _read_more(self, patience: float) -> bytes:
        assert self._is_readable(patience), f"nothing for {patience:g} s from {self}"
        more = self._output.read(1 << 16)
        self._unread += more
        return more
