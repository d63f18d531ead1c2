"""The chart's release, and ways to change it and take its parts down."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..paths import ROOT
from ..waiting import wait_until
from .kube import Namespace, Object, is_ready
from .machines import kill_container

CHART = str(ROOT / "charts/gpuslice")
TEST_VALUES = str(ROOT / "e2e/cluster/values.yaml")
SLICES = "gpuslice.io/slices"
ACCESS = "gpuslice.io/access"
# With this value, dozens of pods fit on a node of two cores.
LITTLE_CPU = "sidecar.resources.requests.cpu=10m"
_ANNOTATED = {
    "apiVersion": "v1",
    "kind": "Pod",
    "metadata": {"name": "probe", "annotations": {"gpuslice.io/cards": "0"}},
    "spec": {"containers": [{"name": "app", "image": "none"}]},
}


@dataclass(frozen=True)
class Install:
    namespace: Namespace
    values_file: str | None

    @classmethod
    @contextmanager
    def chart(cls, namespace: Namespace, values_file: str | None) -> Iterator[Install]:
        """Helm refuses if gpuslice is already installed, so an install of the user's is never touched."""
        install = cls(namespace, values_file)
        try:
            install.apply()
            yield install
        finally:
            namespace.helm("uninstall", "gpuslice", "--ignore-not-found")

    def apply(self, *settings: str, chart: str = CHART) -> None:
        """Installs or upgrades to the values' file and these `name=value`, and waits until that serves."""
        options = [f"--values={self.values_file}"] if self.values_file else []
        options += [f"--set={setting}" for setting in settings]
        # Tests patch fields that Helm set, and so come to own them.
        options += ["--install", "--reset-values", "--force-conflicts"]
        self.namespace.helm("upgrade", "gpuslice", chart, *options)
        self.await_serving()
        self._await_old_controllers()
        self.await_webhook()

    @contextmanager
    def values(self, *settings: str) -> Iterator[None]:
        try:
            self.apply(*settings)
            yield
        finally:
            self.apply()

    def await_serving(self) -> None:
        self.namespace.kubectl("rollout", "status", "--timeout=3m", "daemonsets,deployments")

        def all_offer() -> bool:
            plugins = {pod["spec"]["nodeName"] for pod in self.pods("node")}
            return bool(plugins) and plugins <= {node["metadata"]["name"] for node in self._offering()}

        wait_until(all_offer, "each plugin's node to offer slices")
        self.await_webhook()

    def _await_old_controllers(self) -> None:
        """Waits for their end. Until then they may answer with their old values, or hang up on a call."""
        wait_until(
            lambda: all("deletionTimestamp" not in pod["metadata"] for pod in self._all_pods("controller")),
            "the old controllers to end",
        )

    def await_webhook(self) -> None:
        wait_until(lambda: self.namespace.admit(_ANNOTATED), "the webhook")

    def node(self, name: str | None = None) -> Object:
        """Waits for that node to offer slices, or else for any."""
        return wait_until(
            lambda: [node for node in self._offering() if name in (None, node["metadata"]["name"])],
            f"{name or 'a node'} to offer slices",
        )[0]

    def slices(self) -> int:
        """What one node offers."""
        return int(self.node()["status"]["allocatable"][SLICES])

    def pods(self, component: str, node: str | None = None) -> list[Object]:
        """Those that are not on their way out."""
        pods = (pod for pod in self._all_pods(component) if "deletionTimestamp" not in pod["metadata"])
        return [pod for pod in pods if node in (None, pod["spec"].get("nodeName"))]

    def plugin(self, node: str) -> Object:
        return wait_until(lambda: list(filter(is_ready, self.pods("node", node))), f"the plugin of {node}")[0]

    def log(self, component: str, node: str | None = None) -> str:
        names = (pod["metadata"]["name"] for pod in self.pods(component, node))
        return "".join(self.namespace.kubectl("logs", name, f"--container={component}") for name in names)

    def kill(self, component: str, node: str | None = None) -> None:
        """Kills the component's own container in each of its pods. The kubelet starts it again."""
        for pod in self.pods(component, node):
            kill_container(pod, component)

    @contextmanager
    def without_controller(self) -> Iterator[None]:
        replicas = self.namespace.get("deployment", "gpuslice-controller")["spec"]["replicas"]
        with self._without("deployment", "controller", {"replicas": 0}, {"replicas": replicas}):
            yield

    @contextmanager
    def without_plugin(self) -> Iterator[None]:
        def on(value: str | None) -> Object:
            return {"template": {"spec": {"nodeSelector": {"gpuslice.io/e2e": value}}}}

        with self._without("daemonset", "node", on("nowhere"), on(None)):
            wait_until(lambda: not self._offering(), "the slices to be withdrawn")
            yield

    @contextmanager
    def _without(self, kind: str, component: str, down: Object, up: Object) -> Iterator[None]:
        patch = ["patch", kind, f"gpuslice-{component}", "--type=merge", "--patch"]
        self.namespace.kubectl(*patch, json.dumps({"spec": down}))
        try:
            wait_until(lambda: not self._all_pods(component), f"the {component} to end")
            yield
        finally:
            self.namespace.kubectl(*patch, json.dumps({"spec": up}))
        self.await_serving()

    def _all_pods(self, component: str) -> list[Object]:
        return self.namespace.items("pods", f"--selector=app.kubernetes.io/component={component}")

    def _offering(self) -> list[Object]:
        def offers(node: Object) -> bool:
            return all(node["status"]["allocatable"].get(name, "0") != "0" for name in (SLICES, ACCESS))

        return list(filter(offers, self.namespace.items("nodes")))
