"""Machines: this one as it is, and ones with simulated cards. Their figures owe nothing to gpuslice."""

from __future__ import annotations

import json
import os
import signal
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from pathlib import Path
from typing import Any

from . import nvml, proc
from .child import Process
from .paths import SIMULATE
from .place import Place, Variables, flags
from .run import Group, Run
from .waiting import wait_until

# Marks the processes of one host, so that those that detach themselves can be found.
MARK = "E2E_HOST"
# A run's sidecar and the simulator's watcher remove their folders and end by themselves.
_TIDIERS = ("gpuslice", "simctl")


class Machine(Place, ABC):
    @abstractmethod
    def held(self, card: int = 0) -> dict[int, int]:
        """The bytes that the card counts for each process, by pid."""

    def used(self, card: int = 0) -> int:
        return sum(self.held(card).values())

    def held_by(self, child: Process, card: int = 0) -> int:
        return self.held(card).get(child.pid, 0)

    def run(self, **settings: Any) -> Run:
        """Starts a `gpuslice run`. The settings are its flags, and `env`."""
        return Run(self, **settings)

    def baseline(self) -> Group:
        """A group of processes under no budget, to compare a run with."""
        return Group(self)


class Host(Machine):
    """This machine, with the cards that NVML finds. It ends all that was started in it, however detached.

    Its processes get few variables unless it is given some: a real driver and its frameworks need os.environ.
    """

    def __init__(self, environment: Variables | None = None) -> None:
        few = {name: os.environ[name] for name in ("PATH", "TMPDIR") if name in os.environ}
        super().__init__({**(environment or few), MARK: str(uuid.uuid4())})

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.close()
        self.await_the_end()

    def held(self, card: int = 0) -> dict[int, int]:
        return nvml.bytes_by_pid(card)

    def run(self, **settings: Any) -> Run:
        """An RDMA or GDRCopy device would turn swap off, though no test uses one. So it is asked for."""
        can_swap = settings.get("cards", 1) == 1 and settings.get("reclaim", "processes") == "processes"
        is_this_build = "build" not in settings
        return super().run(**{"swap": "true" if can_swap and is_this_build else None, **settings})

    def simulate(self, **settings: object) -> Simulated:
        """Makes a machine with fresh simulated cards. The settings are those of e2e/simulate."""
        return Simulated(self, **settings)

    def processes(self) -> list[int]:
        return proc.having(MARK, self.environment[MARK])

    def close(self) -> None:
        for pid in self.processes():
            proc.signal(pid, signal.SIGCONT)
        super().close()
        for pid in self.processes():
            if proc.read(pid, "comm").strip() not in _TIDIERS:
                proc.signal(pid, signal.SIGKILL)

    def await_the_end(self) -> None:
        try:
            wait_until(lambda: not self.processes(), lambda: [*map(proc.arguments, self.processes())])
        finally:
            for pid in self.processes():
                proc.signal(pid, signal.SIGKILL)


class Simulated(Machine):
    def __init__(self, host: Host, **settings: object) -> None:
        super().__init__(host.environment, host)
        self._enter(SIMULATE, *flags(settings), "--")
        self.state = Path(self.environment["GPU_SIMULATOR_STATE"])
        self.driver = self.state.parent

    def run(self, **settings: Any) -> Run:
        """The default `step_timeout` would pass over a process that is only kept off the CPU."""
        return super().run(**{"step_timeout": "10s", **settings})

    def cards(self) -> list[dict[str, Any]]:
        """What `simctl status` says of each."""
        return list(json.loads(self.output(self.driver / "simctl", "status"))["cards"])

    def card(self, index: int = 0) -> dict[str, Any]:
        return self.cards()[index]

    def held(self, card: int = 0) -> dict[int, int]:
        held: Counter[int] = Counter()
        for entry in self.card(card)["processes"]:
            held[entry["pid"]] += entry["used"]
        return dict(held)

    def used(self, card: int = 0) -> int:
        """With what NVML puts down to no process."""
        return int(self.card(card)["used"])

    def peak(self, card: int = 0) -> int:
        return int(self.card(card)["peak"])
