"""Starts the executor. Its standard input is the link to the sidecar."""

from __future__ import annotations

import ctypes
import os
import signal
import socket
import sys

_SET_PARENT_DEATH_SIGNAL = 1


def main() -> None:
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    link = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with open("/proc/self/maps") as maps:
        if "libgpuslice.so" not in maps.read():
            sys.exit(f"gpuslice: {sys.executable} did not load libgpuslice.so, so it would have no budget")
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        # Graphs of every size of batch then fit in the memory of the largest. Memory that could be
        # shared with another process could not be parked.
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        os.environ.setdefault("TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC", "0")

    from gpuslice._executor import server

    server.run(link)


if __name__ == "__main__":
    main()
