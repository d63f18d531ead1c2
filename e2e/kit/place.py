"""An environment to start processes in. Machines and runs are places."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from subprocess import CompletedProcess
from typing import Any, TypeVar

from . import proc
from .child import Child, Process
from .paths import CLIENT, GPUSLICE, KIT_PROGRAMS, STANDIN, WORKLOADS
from .worker import Worker
from .workload import Workload

P = TypeVar("P", bound=Process)
Self = TypeVar("Self", bound="Place")
Variables = Mapping[str, str]


def flags(settings: Mapping[str, object]) -> Iterator[str]:
    """`idle_after="1s"` becomes `--idle-after 1s`. A list repeats its flag, and None leaves it out."""
    for name, value in settings.items():
        for item in value if isinstance(value, list) else [value]:
            if item is not None:
                yield from (f"--{name.replace('_', '-')}", str(item))


class Place:
    """What it starts ends with its `with` block, or else with the outermost place."""

    def __init__(self, environment: Variables, outer: Place | None = None) -> None:
        self.environment = environment
        self.children: list[Process] = []
        self._outer = outer

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.close()

    def close(self) -> None:
        for child in self.children:
            child.dispose()

    def start_as(self, kind: type[P], *command: object, env: Variables | None = None, **options: Any) -> P:
        """`env` adds to the place's variables."""
        child = kind(command, {**self.environment, **(env or {})}, **options)
        self._adopt(child)
        return child

    def start(self, *command: object, **options: Any) -> Child:
        return self.start_as(Child, *command, **options)

    def execute(self, *command: object, **options: Any) -> CompletedProcess[str]:
        """Runs a command to its end."""
        return self.start(*command, **options).finish()

    def output(self, *command: object, **options: Any) -> str:
        """The output of a command that must succeed."""
        done = self.execute(*command, **options)
        assert done.returncode == 0, done
        return done.stdout

    def gpuslice(self, *arguments: object, **options: Any) -> CompletedProcess[str]:
        return self.execute(GPUSLICE, *arguments, **options)

    def python(self, env: Variables | None = None, under: tuple[object, ...] = ()) -> Worker:
        """A worker that has not touched CUDA. `under` is a command that starts it, such as `unshare`."""
        variables = {"PYTHONPATH": f"{STANDIN}:{CLIENT}", **(env or {})}
        return self.start_as(Worker, *under, sys.executable, "-S", KIT_PROGRAMS / "worker.py", env=variables)

    def worker(self, device: int = 0, **options: Any) -> Worker:
        """A worker with a context."""
        worker = self.python(**options)
        worker.use(device)
        return worker

    def workload(self, program: str | Path, *arguments: object, **variables: str) -> Workload:
        """Starts a program that reports events: a path, or the name of one in e2e/gpu/workloads."""
        path = program if isinstance(program, Path) else WORKLOADS / f"{program}.py"
        if path.suffix != ".py":
            return self.start_as(Workload, path, *arguments, env=variables)
        # One thread each, or processes that run side by side fight over the cores.
        variables = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", **variables}
        return self.start_as(Workload, sys.executable, path, *arguments, env=variables)

    def _enter(self, *wrapper: object, env: Variables | None = None) -> Child:
        """Starts a wrapper around a command that only waits, and takes the variables that it was given."""
        anchor = self.start(*wrapper, "cat", env=env)
        anchor.ask()
        self.environment = proc.environment(anchor.pid)
        return anchor

    def _adopt(self, child: Process) -> None:
        self.children.append(child)
        if self._outer:
            self._outer._adopt(child)
