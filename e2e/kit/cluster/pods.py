"""Manifests that pass the `restricted` Pod Security level."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .kube import Object

IDLE = ["sh", "-c", "trap 'exit 0' TERM; sleep 3600 & wait"]


def memory_limit(mib: int) -> Object:
    """A container's `resources`."""
    return {"limits": {"memory": f"{mib}Mi"}}


def mount_from_node(pod: Object, folder: Path, place: str) -> None:
    """Shows a folder of the node in the pod's first container. The pod is then no longer `restricted`."""
    pod["spec"]["volumes"] = [{"name": "node", "hostPath": {"path": str(folder), "type": "Directory"}}]
    pod["spec"]["containers"][0]["volumeMounts"] = [{"name": "node", "mountPath": place, "readOnly": True}]


def template_of(pod: Object) -> Object:
    labels = {"app": pod["metadata"]["name"]}
    return {
        "metadata": {"labels": labels, "annotations": pod["metadata"]["annotations"]},
        "spec": pod["spec"],
    }


def deployment(pod: Object, replicas: int = 1) -> Object:
    """A Deployment of the pod's name. Its pods have that name in the label `app`."""
    template = template_of(pod | {"spec": pod["spec"] | {"restartPolicy": "Always"}})
    spec = {
        "replicas": replicas,
        "selector": {"matchLabels": template["metadata"]["labels"]},
        "template": template,
    }
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": pod["metadata"]["name"]},
        "spec": spec,
    }


@dataclass(frozen=True)
class Pods:
    """Makes pods for one node, or for any."""

    hostname: str | None
    python_image: str
    static_image: str

    def on(self, hostname: str) -> Pods:
        return replace(self, hostname=hostname)

    def anywhere(self) -> Pods:
        return replace(self, hostname=None)

    def container(self, name: str = "app", user: int = 12345, **fields: Any) -> Object:
        security = {
            "runAsNonRoot": True,
            "runAsUser": user,
            "runAsGroup": user,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        }
        return {
            "name": name,
            "image": self.python_image,
            "command": IDLE,
            "securityContext": security,
            **fields,
        }

    def pod(self, name: str, *containers: Object, **annotations: str) -> Object:
        """A pod with these gpuslice.io annotations. With no containers given, it has an idle one."""
        return {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {
                "name": name,
                "annotations": {f"gpuslice.io/{key}": value for key, value in annotations.items()},
            },
            "spec": {
                "containers": list(containers) or [self.container()],
                "restartPolicy": "Never",
                "nodeSelector": {"kubernetes.io/hostname": self.hostname} if self.hostname else {},
                "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
            },
        }
