"""A real Prometheus in a pod, with the chart's own configuration and rules."""

from __future__ import annotations

import json
import urllib.parse
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..paths import TOOLS
from .install import CHART, Install
from .kube import Namespace, Object
from .pods import Pods, mount_from_node

_FILES = Path(CHART, "monitoring")
_PORT = 9090


@dataclass(frozen=True)
class Prometheus:
    address: str

    @classmethod
    @contextmanager
    def running(cls, namespace: Namespace, pods: Pods, install: Install) -> Iterator[Prometheus]:
        """`namespace` must allow folders of the host."""
        config = (_FILES / "prometheus.yaml").read_text().replace("[gpuslice]", f"[{install.namespace.name}]")
        config += "global: {scrape_interval: 1s, evaluation_interval: 1s}\n"
        files = [f"--from-literal=prometheus.yaml={config}", f"--from-file={_FILES}/alerts.yaml"]
        namespace.kubectl("create", "configmap", "prometheus", *files)
        role, account = namespace.name, f"--serviceaccount={namespace.name}:default"
        namespace.kubectl("create", "clusterrole", role, "--verb=list,watch", "--resource=pods")
        try:
            namespace.kubectl("create", "clusterrolebinding", role, f"--clusterrole={role}", account)
            namespace.start(_pod(pods))
            yield cls(namespace.get("pod", "prometheus")["status"]["podIP"])
        finally:
            namespace.kubectl("delete", "clusterrolebinding,clusterrole", role, "--ignore-not-found")

    def ask(self, path: str, **parameters: str) -> Any:
        url = f"http://{self.address}:{_PORT}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with urllib.request.urlopen(url, timeout=60) as reply:
            return json.load(reply)["data"]

    def query(self, expression: str, *labels: str) -> dict[tuple[str, ...], float]:
        """The value of each series now, by these of its labels."""
        series = self.ask("query", query=expression)["result"]
        return {tuple(one["metric"].get(label) for label in labels): float(one["value"][1]) for one in series}


def _pod(pods: Pods) -> Object:
    command = ["/opt/prometheus", "--config.file=/config/prometheus.yaml", "--storage.tsdb.path=/data"]
    probe = {"httpGet": {"port": _PORT, "path": "/-/ready"}, "periodSeconds": 1}
    container = pods.container(command=command, readinessProbe=probe)
    pod = pods.pod("prometheus", container)
    mount_from_node(pod, TOOLS / "prometheus-server/bin", "/opt")
    pod["spec"]["volumes"] += [
        {"name": "config", "configMap": {"name": "prometheus"}},
        {"name": "data", "emptyDir": {}},
    ]
    container["volumeMounts"] += [{"name": name, "mountPath": f"/{name}"} for name in ("config", "data")]
    return pod
