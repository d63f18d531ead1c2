"""Makes a function of the driver slow, or holds it until a test lets it go."""

from __future__ import annotations

from pathlib import Path

from .compiler import SHARED, build
from .waiting import wait_until
from .worker import Worker


def slowed(function: str, ms: int, *options: str) -> dict[str, str]:
    """The variables under which a function of the driver is that much slower."""
    return {"LD_AUDIT": str(build("delayed", *SHARED, f'-DNAME="{function}"', f"-DMS={ms}", *options))}


class Gate:
    """In a process with the variables `env`, a function of the driver begins only after `open`."""

    def __init__(self, function: str, folder: Path) -> None:
        self._function, self._folder = function, folder
        library = build("delayed", *SHARED, f'-DNAME="{function}"')
        self.env = {"LD_AUDIT": str(library), "E2E_GATE": str(folder)}

    def keep_busy(self, worker: Worker) -> None:
        """Leaves a thread of the worker in a call, so that it never looks idle. The gate must stay closed."""
        # `dlsym` would give the gate's own address, and that call would go past the shim.
        linked = build("one_call", *SHARED, f"-DCALL={self._function}", "-lcuda")
        worker.do(f"threading.Thread(target=library('{linked}').call, daemon=True).start()")
        self.await_entry()

    def await_entry(self) -> None:
        wait_until((self._folder / "entered").exists, "a call to reach the gate")

    def open(self) -> None:
        (self._folder / "open").touch()
