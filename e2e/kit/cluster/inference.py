"""Pods that can run a real model: they have PyTorch, numpy, transformers and the files of all-MiniLM-L6-v2.

All of it is in the first container's mounts and environment, which the engine's sidecar takes over.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..paths import TOOLS
from .kube import Namespace, Object
from .pods import Pods

# tools.sh installs these, and each is mounted under /opt.
_FOLDERS = ["torch", "transformers", "model"]
_ENVIRONMENT = {
    "PATH": "/opt/torch/bin:/usr/local/bin:/usr/bin:/bin",
    "PYTHONPATH": "/opt/transformers:/opt/modules",
    "MODEL_DIR": "/opt/model",
    "HF_HUB_OFFLINE": "1",
    # The user has no entry in /etc/passwd, where PyTorch would look for these.
    "USER": "app",
    "HOME": "/tmp",
}


@dataclass(frozen=True)
class Inference:
    # It must allow folders of the host.
    namespace: Namespace
    pods: Pods

    def container(self, name: str = "app", **fields: Any) -> Object:
        container = self.pods.container(name, **fields)
        env = [{"name": variable, "value": value} for variable, value in _ENVIRONMENT.items()]
        mounts = [
            {"name": part, "mountPath": f"/opt/{part}", "readOnly": True} for part in [*_FOLDERS, "modules"]
        ]
        container["env"] = env + container.get("env", [])
        container["volumeMounts"] = [*mounts, {"name": "tmp", "mountPath": "/tmp"}]
        return container

    def pod(self, name: str, *containers: Object, **annotations: str) -> Object:
        pod = self.pods.pod(name, *(containers or [self.container()]), **annotations)
        pod["spec"]["volumes"] = [
            *(
                {"name": part, "hostPath": {"path": str(TOOLS / part), "type": "Directory"}}
                for part in _FOLDERS
            ),
            {"name": "modules", "configMap": {"name": name, "optional": True}},
            {"name": "tmp", "emptyDir": {}},
        ]
        return pod

    def modules(self, pod: Object, files: dict[str, str]) -> None:
        """Puts files on the pod's PYTHONPATH. Call it before the pod is created."""
        metadata = {"name": pod["metadata"]["name"]}
        self.namespace.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": files})
