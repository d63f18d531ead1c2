"""Steps that each have a deadline and a log, and say what stopped them."""

from __future__ import annotations

import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from kit.waiting import wait_until

T = TypeVar("T")
BEGAN = time.monotonic()


class Stopped(Exception):
    """The check cannot go on."""


def say(text: str) -> None:
    print(f"[{time.monotonic() - BEGAN:4.1f} s] {text}")


def run(*command: str | Path, seconds: float = 10, variables: dict[str, str] | None = None) -> str:
    shown = " ".join(map(str, command))[:200]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=seconds, env=variables)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Stopped(f"`{shown}`: {error}") from None
    if result.returncode != 0:
        raise Stopped(f"`{shown}` exited with {result.returncode}: {result.stderr[-1500:]}")
    return result.stdout


class Daemon:
    """A program that runs until the namespaces end."""

    def __init__(self, logs: Path, *command: str | Path) -> None:
        self.command, self.log = command, logs / f"{Path(command[0]).name}.log"
        self._start()

    def reach(self, what: str, condition: Callable[[], T | None], seconds: float) -> T:
        """Waits for something that it must bring about, and gives up at once if it exits."""

        def alive_and_true() -> T | None:
            if self.process.poll() is not None:
                raise Stopped(f"{self.log.stem} exited with {self.process.returncode} before {what}")
            return condition()

        return wait_until(alive_and_true, what, seconds)

    def said(self, text: str) -> int:
        return self.log.read_text(errors="replace").count(text)

    @contextmanager
    def killed(self) -> Iterator[None]:
        self.process.kill()
        self.process.wait()
        yield
        self._start()

    def _start(self) -> None:
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
