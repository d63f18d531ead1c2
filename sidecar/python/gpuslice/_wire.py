"""The frames on the engine's sockets. `sidecar/engine/src/frame.rs` defines them."""

from __future__ import annotations

import array
import json
import socket
import struct
from collections.abc import Sequence
from typing import Any

VERSION = 2
MAX_FRAME = 96 << 10
CONTROL, CALL, REPLY, FAILED, BATCH, DONE, ATTACH, DETACH, ASK, ANSWER, AGAIN, CALL_SLOT = range(12)
ROOM, SPIN, RAISED, NESTED, RESTORES, WANTS_CALL_SLOT = 1, 2, 4, 8, 16, 32
# The most bytes of a call's inputs in a slot, and of its results.
MAX_IN_A_SLOT = 64 << 10
# How long to spin for a frame that is about to come, in seconds.
SPIN_TIME = 0.0004

# Version, kind, flags, count of entries, number.
HEAD = struct.Struct("<BBHIQ")
# Caller, share, size, rows, length.
ENTRY = struct.Struct("<QQQII")


def control(**message: Any) -> bytes:
    return HEAD.pack(VERSION, CONTROL, 0, 0, 0) + json.dumps(message).encode()


def send(link: socket.socket, frame: bytes, *files: int) -> None:
    """A closed link raises an error, and no SIGPIPE."""
    if files:
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", files)
        link.sendmsg([frame], [rights], socket.MSG_NOSIGNAL)
    else:
        link.send(frame, socket.MSG_NOSIGNAL)


def receive(link: socket.socket, most_files: int) -> tuple[bytes, Sequence[int]]:
    """A frame, and the descriptors that came with it."""
    if not most_files:
        return link.recv(MAX_FRAME), ()
    frame, rights, _, _ = link.recvmsg(MAX_FRAME, socket.CMSG_SPACE(4 * most_files), socket.MSG_CMSG_CLOEXEC)
    return frame, array.array("i", rights[0][2]) if rights else ()
