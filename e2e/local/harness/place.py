"""An environment to start processes in: a bare host, a machine with simulated cards, or a run."""

import os
import signal
import sys
import uuid

from . import proc
from .child import Child
from .paths import CLIENT, GPUSLICE, PROGRAMS, STANDIN
from .waiting import wait_until
from .worker import Worker

# Marks the processes of one test, so that those that detach themselves can be found.
MARK = "E2E_LOCAL_TEST"


class Place:
    def __init__(self, environment, children):
        self.environment = environment
        self._children = children

    def start(self, *command, env=None, kind=Child, **options):
        child = kind(command, {**self.environment, **(env or {})}, **options)
        self._children.append(child)
        return child

    def execute(self, *command, **options):
        """Runs a command to its end."""
        return self.start(*command, **options).finish()

    def output(self, *command, **options):
        """The output of a command that must succeed."""
        done = self.execute(*command, **options)
        assert done.returncode == 0, done
        return done.stdout

    def gpuslice(self, *arguments, **options):
        return self.execute(GPUSLICE, *arguments, **options)

    def python(self, env=None):
        """A worker that has not touched CUDA."""
        variables = {"PYTHONPATH": f"{STANDIN}:{CLIENT}", **(env or {})}
        return self.start(sys.executable, "-S", PROGRAMS / "worker.py", env=variables, kind=Worker)

    def worker(self, device=0, env=None):
        """A worker with a context."""
        worker = self.python(env)
        worker.use(device)
        return worker

    def _enter(self, *wrapper, env=None):
        """Starts a wrapper around a command that only waits. Returns the environment that it was given."""
        anchor = self.start(*wrapper, "--", "cat", env=env)
        anchor.ask()
        return proc.environment(anchor.pid)


class Host(Place):
    """This machine as it is, with few variables. It ends all that a test started."""

    def __init__(self):
        kept = {name: os.environ[name] for name in ("PATH", "TMPDIR") if name in os.environ}
        super().__init__({**kept, MARK: str(uuid.uuid4())}, [])

    def processes(self):
        return proc.having(MARK, self.environment[MARK])

    def clean_up(self):
        for pid in self.processes():
            proc.signal(pid, signal.SIGCONT)
        for child in self._children:
            child.dispose()
        # Sidecars and the simulator's watcher remove their folders and end by themselves.
        tidiers = ("gpuslice", "simctl")
        for pid in self.processes():
            if proc.read(pid, "comm").strip() not in tidiers:
                proc.signal(pid, signal.SIGKILL)

    def await_the_end(self):
        try:
            wait_until(lambda: not self.processes(), lambda: [*map(proc.arguments, self.processes())])
        finally:
            for pid in self.processes():
                proc.signal(pid, signal.SIGKILL)
