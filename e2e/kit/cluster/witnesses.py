"""Pods whose containers run workloads/witness.py, and the server that they report to."""

from __future__ import annotations

import json
import queue
import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from ..paths import ROOT
from ..sizes import CONTEXT_MIB, CONTEXT_ROOM_MIB
from ..waiting import wait_until
from .kube import Object
from .pods import Pods
from .verdict import Shape, Verdict

# The control plane's address in boot/common.sh.
_HOST = "10.250.0.100"
_PROGRAM = (ROOT / "e2e/cluster/workloads/witness.py").read_text()


@dataclass(eq=False)
class Witness:
    """One process. It lives for as long as its connection."""

    report: Object
    connection: socket.socket
    alive: bool = True
    answers: queue.SimpleQueue[bool] = field(default_factory=queue.SimpleQueue)

    def holds(self) -> bool:
        """Whether it still runs, has its data, and is refused the first page past its budget."""
        self.say("check")
        return self.alive and self.answers.get(timeout=60)

    def say(self, order: str) -> None:
        with suppress(OSError):
            self.connection.sendall(f"{order}\n".encode())


class Witnesses(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, pods: Pods) -> None:
        super().__init__((_HOST, 0), _Hearing)
        self.pods = pods
        self.verdict = Verdict()
        self.heard: list[Witness] = []
        self.lock = threading.Lock()

    @classmethod
    @contextmanager
    def listening(cls, pods: Pods) -> Iterator[Witnesses]:
        with cls(pods) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            try:
                yield server
            finally:
                server.shutdown()

    def pod(self, name: str, shape: Shape, node: str | None = None) -> Object:
        """Its containers fill its budget between them."""
        share = shape.mib // shape.containers - CONTEXT_ROOM_MIB
        beyond = shape.mib - share - CONTEXT_MIB + 2
        command = ["python3", "-SIc", _PROGRAM, _HOST, *map(str, (self.server_address[1], share, beyond))]
        fields = {"pod": "metadata.name", "uid": "metadata.uid", "node": "spec.nodeName"}
        env = [
            {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in fields.items()
        ]
        env += [{"name": "asked", "value": json.dumps(shape)}]
        pods = self.pods.on(node) if node else self.pods.anywhere()
        containers = (
            pods.container(container, command=command, env=[*env, {"name": "container", "value": container}])
            for container in ["app", "second"][: shape.containers]
        )
        return pods.pod(name, *containers, memory=f"{shape.mib}Mi", cards=str(shape.cards), reclaim="off")

    def living(self, prefix: str = "") -> list[Witness]:
        """Those of the pods whose names begin so."""
        return [
            witness for witness in self.heard if witness.alive and witness.report["pod"].startswith(prefix)
        ]

    def await_living(self, prefix: str, count: int) -> list[Witness]:
        wait_until(lambda: len(self.living(prefix)) == count, f"{count} of {prefix}* to report", patience=240)
        return self.living(prefix)


class _Hearing(socketserver.StreamRequestHandler):
    server: Witnesses

    def handle(self) -> None:
        if not (report := self.rfile.readline()):
            return
        witness = Witness(json.loads(report), self.connection)
        with self.server.lock:
            self.server.verdict.weigh(witness.report, [other.report for other in self.server.living()])
            self.server.heard.append(witness)
        with suppress(OSError):
            for answer in self.rfile:
                witness.answers.put(json.loads(answer))
        witness.alive = False
        witness.answers.put(False)
