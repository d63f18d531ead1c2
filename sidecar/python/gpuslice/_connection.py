"""Connections to the engine."""

from __future__ import annotations

import contextlib
import json
import math
import os
import select
import socket
import time
from collections.abc import Sequence
from typing import Any, BinaryIO

from gpuslice import _wire
from gpuslice._errors import Error, Timeout, Unavailable, from_failure

_IN_POD = "/run/gpuslice"
# A sidecar may be starting, or starting again. In seconds.
_CONNECT_PATIENCE = 15.0

_OUTSIDE = """this process is not under gpuslice, so there is no engine to share a model with.
  On this machine, start the program with:  gpuslice run --memory 4Gi -- python YOUR_PROGRAM.py
  In Kubernetes, give the pod the annotations gpuslice.io/memory: 4Gi and gpuslice.io/engine: "true"."""

# Read once, since a model in the executor sees its sharer's variables.
IS_EXECUTOR = "GPUSLICE_EXECUTOR" in os.environ


def _open_shared_folder() -> int:
    if IS_EXECUTOR:
        raise Unavailable("a model in the engine cannot call the engine, which would wait for itself")
    root = _IN_POD if os.path.isdir(f"{_IN_POD}/grant") else os.environ.get("GPUSLICE_DIR")
    if not root:
        raise Unavailable(_OUTSIDE)
    try:
        return os.open(f"{root}/shared", os.O_PATH)
    except OSError as error:
        raise Unavailable(f"the run in {root} has ended, or is another user's ({error.strerror})") from None


def _connect(timeout: float | None) -> socket.socket:
    patience = min(_CONNECT_PATIENCE, timeout or math.inf)
    deadline, folder = time.monotonic() + patience, _open_shared_folder()
    try:
        while True:
            link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            link.setblocking(False)
            # By way of the descriptor, because an address holds only 107 bytes.
            error = link.connect_ex(f"/proc/self/fd/{folder}/engine.sock")
            if not error:
                return link
            link.close()
            if time.monotonic() > deadline:
                cause = os.strerror(error)
                raise Unavailable(
                    f"the sidecar did not answer for {patience:g} s ({cause}); see `gpuslice doctor`"
                )
            time.sleep(0.02)
    finally:
        os.close(folder)


class Connection:
    """One request at a time."""

    def __init__(self, timeout: float | None) -> None:
        self.socket = _connect(timeout)
        self._poll = select.poll()
        self._poll.register(self.socket, select.POLLIN)

    def __del__(self) -> None:
        if hasattr(self, "socket"):
            self.close()

    def close(self) -> None:
        self.socket.close()

    def is_readable(self) -> bool:
        return bool(self._poll.poll(0))

    def send(self, frame: bytes, file: BinaryIO | None = None) -> None:
        # An engine that has closed the connection may have said why, which `receive` reads.
        try:  # noqa: SIM105 (this is the hot path)
            _wire.send(self.socket, frame, file.fileno()) if file else _wire.send(self.socket, frame)
        except ConnectionError:
            pass

    def wait(self, timeout: float | None, spin: bool = False, spent: float = 0.0) -> None:
        if spin:
            poll, until = self._poll.poll, time.monotonic() + _wire.SPIN_TIME
            while time.monotonic() < until:
                if poll(0):
                    return
        if not self._poll.poll(None if timeout is None else min(max(timeout - spent, 0) * 1000, 2**31 - 1)):
            raise timed_out(timeout)

    def receive(self, most_files: int = 0) -> tuple[bytes, Sequence[int]]:
        """A frame that has come, and its descriptors. A failure is raised."""
        try:
            frame, files = _wire.receive(self.socket, most_files)
        except ConnectionResetError:
            frame, files = _wire.receive(self.socket, most_files)
        if not frame:
            raise Unavailable("the sidecar ended during this request")
        if frame[0] != _wire.VERSION:
            raise Error(f"the sidecar speaks version {frame[0]}, and this package version {_wire.VERSION}")
        if frame[1] == _wire.FAILED:
            raise from_failure(json.loads(frame[_wire.HEAD.size :]))
        return frame, files

    def ask(self, timeout: float | None, file: BinaryIO | None = None, **request: Any) -> Any:
        with contextlib.ExitStack() as unanswered:
            unanswered.callback(self.close)
            self.send(_wire.control(**request), file)
            self.wait(timeout)
            answer = json.loads(self.receive()[0][_wire.HEAD.size :])
            unanswered.pop_all()
        return answer


def timed_out(timeout: float | None) -> Timeout:
    return Timeout(
        f"the engine did not answer within {timeout:g} s; see `gpuslice status`, or raise the timeout"
    )
