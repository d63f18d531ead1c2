"""A set of processes under one budget, or under none as the baseline."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import nvml
from harness.process import REPLY_TIMEOUT, Process
from harness.units import MIB
from harness.waiting import eventually

ROOT = Path(__file__).resolve().parents[3]
GPUSLICE = ROOT / "dist/bin/gpuslice"
WORKLOADS = ROOT / "e2e/gpu/workloads"


class Run:
    """`gpuslice run -- sh`, or a plain `sh` when the budget is None, told which programs to start.

    The shell keeps the run, and so its counters, alive between programs. Leaving the `with` block kills
    its process group, and first prints everyone's output if the block raised.
    """

    def __init__(self, budget: int | None, *flags: str) -> None:
        self.budget = budget
        self.folder = Path(tempfile.mkdtemp(prefix="e2e-run."))
        self._processes: list[Process] = []
        self._is_member: dict[int, bool] = {}
        self._gpuslice_dir = ""
        prefix = (
            [] if budget is None else [str(GPUSLICE), "run", "--memory", f"{budget // MIB}Mi", *flags, "--"]
        )
        with open(self.folder / "output", "ab") as output:
            self._shell = subprocess.Popen(
                [*prefix, "sh"], stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
            )

    def __enter__(self) -> Run:
        if self.budget is not None:
            with contextlib.ExitStack() as on_failure:
                on_failure.push(self)
                probe = self.start("printenv", "GPUSLICE_DIR")
                eventually(lambda: probe.stdout or self._shell.poll() is not None, REPLY_TIMEOUT)
                probe.wait(timeout=1)
                self._gpuslice_dir = probe.stdout.strip()
                on_failure.pop_all()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            if error is not None:
                print(self._transcript())
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._shell.pid, signal.SIGKILL)
            self._shell.communicate(timeout=REPLY_TIMEOUT)
            for process in self._processes:
                process.close()
            shutil.rmtree(self.folder, ignore_errors=True)

    def start(self, *command: object, **environment: str) -> Process:
        settings = [f"{name}={value}" for name, value in environment.items()]
        words = [*(["env", *settings] if settings else []), *map(str, command)]
        process = Process(words, self.folder / str(len(self._processes)))
        self._processes.append(process)
        assert self._shell.stdin is not None
        os.write(self._shell.stdin.fileno(), f"{process.shell_line()}\n".encode())
        return process

    def python(self, workload: str, *arguments: object, **environment: str) -> Process:
        # One thread each, or processes that run side by side fight over the cores.
        environment = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", **environment}
        return self.start(sys.executable, WORKLOADS / f"{workload}.py", *arguments, **environment)

    @property
    def output(self) -> str:
        """What `gpuslice run` and its sidecar printed."""
        return (self.folder / "output").read_text(errors="replace")

    def held(self) -> dict[int, int]:
        """NVML's figure for each of the run's processes."""
        return {pid: size for pid, size in nvml.bytes_by_pid().items() if self._includes(pid)}

    def gpuslice(self, *arguments: str, timeout: float = REPLY_TIMEOUT) -> str:
        environment = {**os.environ, "GPUSLICE_DIR": self._gpuslice_dir}
        done = subprocess.run(
            [GPUSLICE, *arguments], env=environment, capture_output=True, text=True, timeout=timeout
        )
        if done.returncode != 0:
            raise RuntimeError(f"gpuslice {' '.join(arguments)}: status {done.returncode}: {done.stderr}")
        return done.stdout

    def status(self) -> Any:
        return json.loads(self.gpuslice("status", "--json"))

    @contextlib.contextmanager
    def sidecar_stopped(self) -> Iterator[None]:
        """The run's sidecar answers nobody during a `with` block."""
        (pid,) = (
            int(path.parent.name) for path in Path("/proc").glob("[0-9]*/cmdline") if self._is_sidecar(path)
        )
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)

    def _is_sidecar(self, command_line: Path) -> bool:
        with contextlib.suppress(OSError):
            words = command_line.read_bytes().split(b"\0")
            return words[1:2] == [b"sidecar"] and f"--run-of={self._shell.pid}".encode() in words
        return False

    def _includes(self, pid: int) -> bool:
        if pid not in self._is_member:
            try:
                self._is_member[pid] = os.getsid(pid) == self._shell.pid
            except ProcessLookupError:
                return False
        return self._is_member[pid]

    def _transcript(self) -> str:
        title = "=== without gpuslice" if self.budget is None else f"=== under {self.budget // MIB} MiB"
        parts = [title, self.output[-3000:], *(process.transcript() for process in self._processes)]
        if self._gpuslice_dir:
            try:
                parts.append(self.gpuslice("status", timeout=3))
            except (RuntimeError, subprocess.TimeoutExpired) as failure:
                parts.append(str(failure))
        return "\n".join(part.rstrip() for part in parts if part)
