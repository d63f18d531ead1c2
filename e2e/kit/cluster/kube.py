"""kubectl and helm, always against the one cluster that was named."""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ..commands import output
from ..metrics import Metrics
from ..waiting import wait_until

Object = dict[str, Any]


def is_ready(pod: Object) -> bool:
    conditions = pod["status"].get("conditions", [])
    return any(condition["type"] == "Ready" and condition["status"] == "True" for condition in conditions)


@dataclass(frozen=True)
class Namespace:
    """One namespace of one cluster."""

    kubeconfig: str
    name: str

    def command(self, program: str, *arguments: str) -> list[str]:
        return [program, f"--kubeconfig={self.kubeconfig}", f"--namespace={self.name}", *arguments]

    def kubectl(self, *arguments: str, stdin: str = "") -> str:
        return output(*self.command("kubectl", *arguments), stdin=stdin)

    def helm(self, *arguments: str) -> str:
        return output(*self.command("helm", *arguments))

    def get(self, *arguments: str) -> Object:
        found: Object = json.loads(self.kubectl("get", "--output=json", *arguments))
        return found

    def items(self, *arguments: str) -> list[Object]:
        found: list[Object] = self.get(*arguments)["items"]
        return found

    def create(self, manifest: Object, *options: str) -> Object:
        arguments = ["create", "--filename=-", "--output=json", "--validate=false", *options]
        created: Object = json.loads(self.kubectl(*arguments, stdin=json.dumps(manifest)))
        return created

    def admit(self, manifest: Object) -> Object:
        """The object as admission leaves it. Nothing is stored."""
        return self.create(manifest, "--dry-run=server")

    def annotate(self, pod: str, *changes: str) -> None:
        """Edits a pod's gpuslice.io annotations. Each change is `name=value`, or `name-` to remove one."""
        self.kubectl("annotate", "--overwrite", "pod", pod, *(f"gpuslice.io/{change}" for change in changes))

    def start(self, *pods: Object) -> None:
        """Creates pods, and waits until all their containers run."""
        several = {"apiVersion": "v1", "kind": "List", "items": pods}
        self.kubectl("create", "--filename=-", "--validate=false", stdin=json.dumps(several))
        self.await_ready(*(pod["metadata"]["name"] for pod in pods))

    def await_ready(self, *pods: str) -> None:
        self.kubectl("wait", "--for=condition=Ready", "--timeout=120s", "pod", *pods)

    def exec(self, pod: str, *command: str, container: str = "app") -> str:
        return self.kubectl("exec", pod, f"--container={container}", "--", *command)

    def status(self, pod: str, container: str = "app") -> Object:
        """What `gpuslice status` says in the pod."""
        report: Object = json.loads(self.exec(pod, "gpuslice", "status", "--json", container=container))
        return report

    def metrics(self, pod: str, port_name: str = "metrics") -> Metrics:
        """Scrapes the pod, through the API server."""
        spec = self.get("pod", pod)["spec"]
        ports = (
            port
            for part in spec.get("initContainers", []) + spec["containers"]
            for port in part.get("ports", [])
        )
        (port,) = (port["containerPort"] for port in ports if port.get("name") == port_name)
        return Metrics(
            self.kubectl("get", f"--raw=/api/v1/namespaces/{self.name}/pods/{pod}:{port}/proxy/metrics")
        )

    def events(self, pod: str) -> str:
        events = self.items("events", f"--field-selector=involvedObject.name={pod}")
        return "\n".join(event["message"] for event in events)


@contextmanager
def new_namespace(kubeconfig: str, level: str) -> Iterator[Namespace]:
    """An empty namespace at that Pod Security level."""
    namespace = Namespace(kubeconfig, f"gpuslice-e2e-{uuid.uuid4().hex[:8]}")
    metadata = {"name": namespace.name, "labels": {"pod-security.kubernetes.io/enforce": level}}
    namespace.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
    try:
        wait_until(lambda: namespace.items("serviceaccounts"), "the default account")
        yield namespace
    finally:
        # Deleting the pods first frees their slices sooner. The next test's pods wait for them if need be.
        namespace.kubectl("delete", "deployments,jobs,pods", "--all", "--wait=false")
        namespace.kubectl("delete", "namespace", namespace.name, "--wait=false")
