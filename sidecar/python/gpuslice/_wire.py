"""The frames on the engine's sockets. `sidecar/engine/src/frame.rs` defines them."""

from __future__ import annotations

import array
import json
import socket
import struct
from typing import Any

VERSION = 2
MAX_FRAME = 96 << 10
CONTROL, CALL, REPLY, FAILED, BATCH, DONE, ATTACH, DETACH, ASK, ANSWER, AGAIN = range(11)
ROOM, SPIN, RAISED, NESTED, RESTORES = 1, 2, 4, 8, 16
# How long to spin for a frame that is about to come, in seconds.
SPIN_TIME = 0.0004

# Version, kind, flags, count of entries, number.
HEAD = struct.Struct("<BBHIQ")
# Caller, share, size, rows, length.
ENTRY = struct.Struct("<QQQII")


def control(**message: Any) -> bytes:
    return HEAD.pack(VERSION, CONTROL, 0, 0, 0) + json.dumps(message).encode()


def send(link: socket.socket, frame: bytes, file: int | None = None) -> None:
    """A closed link raises an error, and no SIGPIPE."""
    if file is None:
        link.send(frame, socket.MSG_NOSIGNAL)
    else:
        link.sendmsg(
            [frame], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [file]))], socket.MSG_NOSIGNAL
        )
