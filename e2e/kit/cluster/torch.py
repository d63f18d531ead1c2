"""Runs programs from workloads/ in pods that have real PyTorch."""

from __future__ import annotations

from dataclasses import dataclass

from ..paths import ROOT, TOOLS
from ..waiting import wait_until
from .kube import Namespace, Object
from .pods import Pods, memory_limit, mount_from_node

_WORKLOADS = ROOT / "e2e/cluster/workloads"
_MOUNTED = "/opt/torch"


@dataclass(frozen=True)
class Torch:
    namespace: Namespace
    pods: Pods
    image: str
    mounted: bool = False

    @classmethod
    def from_node(cls, namespace: Namespace, pods: Pods) -> Torch:
        """Mounts the test cluster's own copy, which spares building and importing an image of 1 GiB."""
        return cls(namespace, pods, pods.python_image, mounted=True)

    def create(self, name: str, workload: list[str], limit_mib: int, **annotations: str) -> None:
        """Creates a pod that runs `workload`: a file's name and its arguments."""
        python = f"{_MOUNTED}/bin/python3" if self.mounted else "python3"
        command = [python, "-c", (_WORKLOADS / workload[0]).read_text(), *workload[1:]]
        container = self.pods.container(image=self.image, command=command, resources=memory_limit(limit_mib))
        pod = self.pods.pod(name, container, **annotations)
        if self.mounted:
            mount_from_node(pod, TOOLS / "torch", _MOUNTED)
        self.namespace.create(pod)

    def log(self, pod: str) -> str:
        return self.namespace.kubectl("logs", pod, "--container=app")

    def await_end(self, pod: str) -> str:
        """Waits for the workload to end, and returns Kubernetes's reason."""

        def ended() -> Object | None:
            statuses = self.namespace.get("pod", pod)["status"].get("containerStatuses")
            return statuses[0]["state"].get("terminated") if statuses else None

        return str(wait_until(ended, f"{pod} to end", patience=240)["reason"])
