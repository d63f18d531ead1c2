"""The machines of the cluster that boot/init started: what is on them, and ways to break them."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ..commands import Refused, output
from ..paths import DRIVER, ROOT
from ..waiting import wait_until
from .kube import Object

# boot/init sets this, inside the namespaces of the cluster that it started.
OWN_CLUSTER = os.environ.get("GPUSLICE_TEST_CLUSTER")
LOGS = ROOT / "target/cluster-logs"


def state() -> Path:
    if not OWN_CLUSTER:
        raise RuntimeError("this reaches into the test cluster, so run it through e2e/cluster/inside")
    return Path(OWN_CLUSTER)


@dataclass(frozen=True)
class Daemon:
    """A process that `supervise` in boot/common.sh keeps running."""

    name: str
    # The node that it runs on, if it is not the control plane's.
    node: Node | None = None

    def pid(self) -> str:
        """In its own machine's numbering."""
        return wait_until(lambda: self._file("pid").read_text().strip(), f"{self.name} to start")

    def restart(self) -> None:
        """Kills it, and waits for its successor's process."""
        with self.stopped():
            pass

    @contextmanager
    def stopped(self) -> Iterator[None]:
        """Kills it, and keeps it down meanwhile."""
        pid = self.pid()
        self._file("stopped").touch()
        try:
            self._signal("KILL", pid)
            wait_until(lambda: not self._signal("0", pid), f"{self.name} to end")
            yield
        finally:
            self._file("stopped").unlink()
        wait_until(lambda: self.pid() != pid, f"{self.name} to start again")

    def _signal(self, name: str, pid: str) -> bool:
        """Whether there was such a process."""
        with suppress(Refused):
            (self.node.run if self.node else output)("sh", "-c", f"kill -{name} {pid}")
            return True
        return False

    def _file(self, suffix: str) -> Path:
        return (self.node.path("/") if self.node else state()) / f"{self.name}.{suffix}"


API_SERVER = Daemon("kube-apiserver")


@dataclass(frozen=True)
class Node:
    name: str

    @classmethod
    def all(cls) -> list[Node]:
        return [cls(file.parent.name) for file in sorted(state().glob("node*/simulator.state"))]

    @property
    def kubelet(self) -> Daemon:
        return Daemon("kubelet", self)

    def stopped(self) -> AbstractContextManager[None]:
        """Cuts its power meanwhile. It comes back with its disk, and an empty /run."""
        return Daemon(self.name).stopped()

    def reboot(self) -> None:
        Daemon(self.name).restart()

    @contextmanager
    def deafened(self, pod: Object) -> Iterator[None]:
        """Drops what the API server sends to this pod of the node meanwhile. TCP sends it again later."""
        rule = (
            f"FORWARD --destination {pod['status']['podIP']} --protocol tcp --sport 6443 --jump DROP".split()
        )
        self.run("iptables", "--wait", "--insert", *rule)
        try:
            yield
        finally:
            self.run("iptables", "--wait", "--delete", *rule)

    def path(self, on_node: str) -> Path:
        """Where this side sees a path under the node's /run or /var/lib."""
        return state() / self.name / on_node.lstrip("/")

    def pod_folders(self) -> list[Path]:
        return list(self.path("/run/gpuslice-pods/pods").glob("*"))

    def command(self, *command: str | Path) -> list[str]:
        """A command line that runs `command` in the node's namespaces, outside every pod, with its driver."""
        pid = Daemon(self.name).pid()
        # The process that boot/init knows is the parent of the node's process 1.
        enter = [
            "nsenter",
            f"--target={pid}",
            f"--pid=/proc/{pid}/ns/pid_for_children",
            "-m",
            "-n",
            "-u",
            "-i",
        ]
        return [*enter, "env", f"LD_LIBRARY_PATH={DRIVER}", self._cards_variable(), *map(str, command)]

    def run(self, *command: str | Path) -> str:
        return output(*self.command(*command))

    def ctr(self, *arguments: str | Path) -> str:
        socket = self.path("/run/containerd/containerd.sock")
        return output("ctr", f"--address={socket}", "--namespace=k8s.io", *arguments)

    def simctl(self, *arguments: str) -> str:
        return output("env", self._cards_variable(), DRIVER / "simctl", *arguments)

    def cards(self) -> list[Object]:
        """What the simulator says that each card holds."""
        cards: list[Object] = json.loads(self.simctl("status"))["cards"]
        return cards

    def uuids(self) -> list[str]:
        return [card["uuid"] for card in self.cards()]

    def _cards_variable(self) -> str:
        return f"GPU_SIMULATOR_STATE={self.path('simulator.state')}"


def container_id(pod: Object, container: str) -> str:
    statuses = pod["status"].get("initContainerStatuses", []) + pod["status"]["containerStatuses"]
    (status,) = (status for status in statuses if status["name"] == container)
    return str(status["containerID"]).removeprefix("containerd://")


def kill_container(pod: Object, container: str) -> None:
    """Sends it SIGKILL, behind the kubelet's back."""
    Node(pod["spec"]["nodeName"]).ctr("tasks", "kill", "--signal=KILL", container_id(pod, container))
