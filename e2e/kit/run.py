"""A `gpuslice run` that lasts for a test. Processes join it as they would a pod, through its environment."""

from __future__ import annotations

import contextlib
import json
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Union

from . import proc
from .child import Child, Process
from .paths import GPUSLICE
from .place import Place, Variables, flags
from .sizes import BUDGET
from .waiting import wait_for, wait_until
from .worker import Worker

if TYPE_CHECKING:
    from .machine import Machine

Size = Union[int, str, None]


def run_command(memory: Size = BUDGET, build: Path = GPUSLICE, **settings: object) -> tuple[str, ...]:
    """`gpuslice run` with these flags, ready for a command. `build` is the program."""
    return (str(build), "run", *flags({"memory": memory, **settings}), "--")


UNDER_BUDGET = run_command()


def servants(folder: Path | str, role: str) -> list[int]:
    """The pids of a run's `sidecar` or `keep` processes."""
    return [pid for pid in proc.having("GPUSLICE_DIR", str(folder)) if proc.arguments(pid)[1:2] == [role]]


class Group(Place):
    """Processes of one machine that are measured together."""

    budget: Size = None

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine.environment, machine)
        self.machine = machine

    def held(self, card: int = 0) -> dict[int, int]:
        """What the card counts for each of its processes and their descendants, by pid."""
        sessions = {child.pid for child in self.children}
        return {pid: size for pid, size in self.machine.held(card).items() if proc.session(pid) in sessions}

    def busy_worker(self, size: int) -> Worker:
        """A worker that holds `size` bytes, and has a simulated kernel running for the rest of the test."""
        worker = self.worker()
        worker.allocate(size)
        worker.launch("sim_spin", 600_000)
        return worker


class Run(Group):
    def __init__(
        self, machine: Machine, memory: Size = BUDGET, env: Variables | None = None, **settings: Any
    ) -> None:
        super().__init__(machine)
        self.budget = memory
        self._command = self._enter(*run_command(memory, **settings), env=env)
        self.folder = Path(self.environment["GPUSLICE_DIR"])
        self.grant = self.folder / "grant/grant.json"
        self.ledger = self.folder / "shared/ledger"

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            if error is not None:
                with contextlib.suppress(AssertionError):
                    print(self.start(GPUSLICE, "status").finish(patience=3).stdout)
        finally:
            self.close()

    @property
    def errors(self) -> str:
        """What `gpuslice run` and its sidecar have printed."""
        return self._command.errors

    def status(self) -> Any:
        return json.loads(self.output(GPUSLICE, "status", "--json"))

    def status_text(self) -> str:
        return self.output(GPUSLICE, "status")

    def charged(self, card: int = 0) -> int:
        return int(self.status()["cards"][card]["used"])

    def counters(self) -> Any:
        return self.status()["counters"]

    def entry(self, child: Process) -> Any:
        """What `status` says of a process, or None."""
        return next((entry for entry in self.status()["processes"] if entry["pid"] == child.pid), None)

    def swapped(self, child: Process | None = None) -> int:
        """The bytes that a process, or else the whole run, has swapped off the first card."""
        holder = self.status() if child is None else self.entry(child)
        return int(holder["cards"][0]["swapped"])

    def state(self, child: Process) -> str | None:
        return (self.entry(child) or {}).get("state")

    def await_state(self, child: Process, state: str) -> None:
        wait_for(lambda: self.state(child), state)

    def await_idle(self, child: Process, seconds: float) -> None:
        wait_until(lambda: self.entry(child)["idle_seconds"] >= seconds, f"pid {child.pid} to go idle")

    def await_exact(self, card: int = 0) -> int:
        """Waits until the ledger and the card agree, and returns their figure."""

        def figures() -> dict[str, int]:
            return {"ledger": self.charged(card), "card": self.machine.used(card)}

        wait_until(lambda: len(set(figures().values())) == 1, lambda: f"agreement: {figures()}")
        return self.machine.used(card)

    def reclaim(self, depth: str = "park") -> str:
        done = self.begin_reclaim(depth).finish()
        assert done.returncode == 0, done
        return done.stdout

    def begin_reclaim(self, depth: str = "park") -> Child:
        return self.start(GPUSLICE, "reclaim", "--force", "--depth", depth)

    def park(self, child: Process) -> None:
        said = self.reclaim()
        assert (self.state(child), self.machine.held_by(child)) == ("parked", 0), said

    def set_budget(self, size: int) -> None:
        grant = json.loads(self.grant.read_text())
        grant["cards"][0]["bytes"] = size
        draft = self.grant.with_suffix(".draft")
        draft.write_text(json.dumps(grant))
        os.replace(draft, self.grant)

    def set(self, **terms: object) -> None:
        """`gpuslice set`, with these flags."""
        self.output(GPUSLICE, "set", *flags(terms))

    def sidecar(self) -> int:
        return wait_until(lambda: servants(self.folder, "sidecar"), "a sidecar")[0]

    @contextlib.contextmanager
    def sidecar_stopped(self) -> Iterator[None]:
        """The sidecar answers nobody meanwhile."""
        pid = self.sidecar()
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)

    def take_sidecar_down(self) -> None:
        """Kills the sidecar, and stops its keeper so that no other starts."""
        (keeper,) = servants(self.folder, "keep")
        os.kill(keeper, signal.SIGSTOP)
        os.kill(self.sidecar(), signal.SIGKILL)
        wait_for(lambda: self.status()["sidecar"], "down")
