"""The chart's release, and ways to take its parts down."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from harness.images import REPOSITORY
from harness.kube import Namespace, Object, until

CHART = str(REPOSITORY / "charts/gpuslice")
SLICES = "gpuslice.io/slices"
ACCESS = "gpuslice.io/access"
_ANNOTATED = {
    "apiVersion": "v1",
    "kind": "Pod",
    "metadata": {"name": "probe", "annotations": {"gpuslice.io/cards": "0"}},
    "spec": {"containers": [{"name": "app", "image": "none"}]},
}


@dataclass(frozen=True)
class Install:
    namespace: Namespace

    @classmethod
    @contextmanager
    def chart(cls, namespace: Namespace, values: str | None) -> Iterator[Install]:
        """Helm refuses if gpuslice is already installed, so an install of the user's is never touched."""
        options = ["--wait", "--timeout=2m", *([f"--values={values}"] if values else [])]
        try:
            namespace.helm("install", "gpuslice", CHART, *options)
            install = cls(namespace)
            install.node()
            install.await_webhook()
            yield install
        finally:
            namespace.helm("uninstall", "gpuslice", "--ignore-not-found")

    def node(self) -> Object:
        """Waits for a node that offers slices."""
        return until("a node that offers slices", self._offering)[0]

    def slices(self) -> int:
        return int(self.node()["status"]["allocatable"][SLICES])

    def await_webhook(self) -> None:
        until("the webhook", lambda: self.namespace.admit(_ANNOTATED))

    def log(self, component: str) -> str:
        return self.namespace.kubectl("logs", _selector(component), "--tail=-1")

    @contextmanager
    def without_controller(self) -> Iterator[None]:
        with self._without("deployment", "controller", {"replicas": 0}, {"replicas": 1}):
            yield
        self.await_webhook()

    @contextmanager
    def without_plugin(self) -> Iterator[None]:
        def on(value: str | None) -> Object:
            return {"template": {"spec": {"nodeSelector": {"gpuslice.io/e2e": value}}}}

        with self._without("daemonset", "node", on("nowhere"), on(None)):
            until("the slices to be withdrawn", lambda: not self._offering())
            yield
        self.node()

    @contextmanager
    def _without(self, kind: str, component: str, down: Object, up: Object) -> Iterator[None]:
        patch = ["patch", kind, f"gpuslice-{component}", "--type=merge", "--patch"]
        self.namespace.kubectl(*patch, json.dumps({"spec": down}))
        try:
            until(
                f"the {component} to end",
                lambda: not self.namespace.get("pods", _selector(component))["items"],
            )
            yield
        finally:
            self.namespace.kubectl(*patch, json.dumps({"spec": up}))

    def _offering(self) -> list[Object]:
        def offers(node: Object) -> bool:
            return all(node["status"]["allocatable"].get(name, "0") != "0" for name in (SLICES, ACCESS))

        return list(filter(offers, self.namespace.get("nodes")["items"]))


def _selector(component: str) -> str:
    return f"--selector=app.kubernetes.io/component={component}"
