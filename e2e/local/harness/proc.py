"""What /proc says of processes."""

import contextlib
import os
from pathlib import Path


def read(pid, name):
    """A process's file, or nothing if the process has gone."""
    try:
        return os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes())
    except OSError:
        return ""


def environment(pid):
    return dict(entry.split("=", 1) for entry in read(pid, "environ").split("\0") if "=" in entry)


def arguments(pid):
    return read(pid, "cmdline").split("\0")[:-1]


def resident(pid):
    return int(read(pid, "statm").split()[1]) * os.sysconf("SC_PAGE_SIZE")


def threads(pid):
    return [int(thread) for thread in os.listdir(f"/proc/{pid}/task")]


def having(variable, value):
    """The living processes that were started with this in their environment."""
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
    return [pid for pid in pids if environment(pid).get(variable) == value]


def signal(pid, number):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)
