"""What /proc says of processes."""

from __future__ import annotations

import contextlib
import os


def read(pid: int, name: str) -> str:
    """A process's file, or nothing if the process has gone."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return os.fsdecode(file.readall())
    except OSError:
        return ""


def environment(pid: int) -> dict[str, str]:
    return dict(entry.split("=", 1) for entry in read(pid, "environ").split("\0") if "=" in entry)


def arguments(pid: int) -> list[str]:
    return read(pid, "cmdline").split("\0")[:-1]


def resident(pid: int) -> int:
    return int(read(pid, "statm").split()[1]) * os.sysconf("SC_PAGE_SIZE")


def threads(pid: int) -> list[int]:
    return [int(thread) for thread in os.listdir(f"/proc/{pid}/task")]


def session(pid: int) -> int | None:
    with contextlib.suppress(ProcessLookupError):
        return os.getsid(pid)
    return None


def having(variable: str, value: str) -> list[int]:
    """The living processes that were started with this in their environment."""
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
    return [pid for pid in pids if f"\0{variable}={value}\0" in "\0" + read(pid, "environ")]


def signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)
