"""A run with the engine's numpy models, and Python processes that call them."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import proc
from .child import Child
from .machine import Machine
from .paths import KIT_PROGRAMS
from .place import Place
from .run import Run
from .waiting import wait_until


class Raised(Exception):
    """What a caller's line raised, as `Type: message`."""


class Caller(Child):
    def result(self) -> Any:
        answer = json.loads(self.line())
        if "raised" in answer:
            raise Raised(answer["raised"])
        return answer["value"]

    def __call__(self, expression: str) -> Any:
        self.send(expression)
        return self.result()


def start_caller(place: Place, **options: Any) -> Caller:
    return place.start_as(Caller, sys.executable, KIT_PROGRAMS / "caller.py", **options)


class EngineRun(Run):
    """`models` maps names to functions of `programs/served.py`, or to maps of options."""

    def __init__(self, machine: Machine, models: Mapping[str, Mapping[str, object]], **settings: Any) -> None:
        entries = {name: {"function": f"served:{name}", **options} for name, options in models.items()}
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        env = {"PYTHONPATH": str(KIT_PROGRAMS), "PATH": path}
        super().__init__(machine, env=env, models=json.dumps(entries) if entries else None, **settings)

    def caller(self) -> Caller:
        return start_caller(self)

    def engine(self) -> Any:
        """`status` leaves it out if the sidecar is off the CPU for a second."""
        return wait_until(lambda: self.status().get("engine"), "the engine to answer")

    def model(self, name: str) -> Any:
        return next((model for model in self.engine()["models"] if model["name"] == name), None)

    def executor(self) -> int:
        def children() -> list[int]:
            sidecar = self.sidecar()
            lists = (proc.read(sidecar, f"task/{thread}/children") for thread in proc.threads(sidecar))
            return [int(pid) for pids in lists for pid in pids.split()]

        (pid,) = wait_until(children, "an executor")
        return pid

    def block(self, caller: Caller) -> None:
        """Has `caller` make a call of `gated`, which is in flight when this returns."""
        caller.send("gpuslice.model('gated')(x)")
        wait_until(Path("entered").exists, "the call to begin")
