"""A `gpuslice run` that lasts for a test. Processes join it as they would a pod, through its environment."""

import json
import os
import signal
from pathlib import Path

from . import proc
from .paths import GPUSLICE
from .place import Place
from .sizes import BUDGET
from .waiting import wait_for, wait_until

# `gpuslice run` with the usual budget, ready for a command.
UNDER_BUDGET = (GPUSLICE, "run", "--memory", BUDGET, "--")


def flags(settings):
    """`idle_after="1s"` becomes `--idle-after 1s`. A list repeats its flag, and None leaves it out."""
    for name, value in settings.items():
        for item in value if isinstance(value, list) else [value]:
            if item is not None:
                yield from (f"--{name.replace('_', '-')}", item)


def servants(folder, role):
    """The pids of a run's `sidecar` or `keep` processes."""
    return [pid for pid in proc.having("GPUSLICE_DIR", str(folder)) if proc.arguments(pid)[1:2] == [role]]


class Run(Place):
    def __init__(self, machine, memory=BUDGET, env=None, **settings):
        words = flags({"memory": memory, **settings})
        super().__init__(machine._enter(GPUSLICE, "run", *words, env=env), machine._children)
        self.machine = machine
        self.folder = Path(self.environment["GPUSLICE_DIR"])
        self.grant = self.folder / "grant/grant.json"
        self.ledger = self.folder / "shared/ledger"

    def busy_worker(self, size):
        """A worker that holds `size` bytes, and has a kernel running for the rest of the test."""
        worker = self.worker()
        worker.allocate(size)
        worker.launch("sim_spin", 600_000)
        return worker

    def status(self):
        return json.loads(self.output(GPUSLICE, "status", "--json"))

    def status_text(self):
        return self.output(GPUSLICE, "status")

    def charged(self, card=0):
        return self.status()["cards"][card]["used"]

    def counters(self):
        return self.status()["counters"]

    def entry(self, child):
        """What `status` says of a process, or None."""
        return next((entry for entry in self.status()["processes"] if entry["pid"] == child.pid), None)

    def state(self, child):
        return (self.entry(child) or {}).get("state")

    def await_state(self, child, state):
        wait_for(lambda: self.state(child), state)

    def await_idle(self, child, seconds):
        wait_until(lambda: self.entry(child)["idle_seconds"] >= seconds, f"pid {child.pid} to go idle")

    def await_exact(self, card=0):
        """Waits until the ledger and the card agree, and returns their figure."""

        def figures():
            return {"ledger": self.charged(card), "card": self.machine.used(card)}

        wait_until(lambda: len(set(figures().values())) == 1, lambda: f"agreement: {figures()}")
        return self.machine.used(card)

    def reclaim(self, depth="park"):
        done = self.begin_reclaim(depth).finish()
        assert done.returncode == 0, done
        return done.stdout

    def begin_reclaim(self, depth="park"):
        return self.start(GPUSLICE, "reclaim", "--force", "--depth", depth)

    def park(self, child):
        said = self.reclaim()
        assert (self.state(child), self.machine.held_by(child)) == ("parked", 0), said

    def set_budget(self, size):
        grant = json.loads(self.grant.read_text())
        grant["cards"][0]["bytes"] = size
        draft = self.grant.with_suffix(".draft")
        draft.write_text(json.dumps(grant))
        os.replace(draft, self.grant)

    def sidecar(self):
        return wait_until(lambda: servants(self.folder, "sidecar"), "a sidecar")[0]

    def take_sidecar_down(self):
        """Kills the sidecar, and stops its keeper so that no other starts."""
        (keeper,) = servants(self.folder, "keep")
        os.kill(keeper, signal.SIGSTOP)
        os.kill(self.sidecar(), signal.SIGKILL)
        wait_for(lambda: self.status()["sidecar"], "down")
