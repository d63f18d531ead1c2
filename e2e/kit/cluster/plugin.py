"""What one node's plugin says: in its Node's annotation, in its metrics and in events."""

from __future__ import annotations

import json
from dataclasses import dataclass

from ..metrics import Metrics
from ..waiting import wait_until
from .install import SLICES, Install
from .kube import Namespace, Object

RECORD = "node.gpuslice.io/cards"
PLAN = "placement.gpuslice.io/plan"


@dataclass(frozen=True)
class Plugin:
    install: Install
    node: str

    def record(self) -> Object:
        """An empty one while there is none."""
        text = self._node()["metadata"]["annotations"].get(RECORD)
        record: Object = json.loads(text) if text else {"cards": [], "given": {}}
        return record

    def await_offer(self, *slices: int) -> list[str]:
        """Waits until the cards offer these, and returns the reason that each gives."""

        def offering() -> list[Object]:
            cards: list[Object] = self.record()["cards"]
            return cards if tuple(card["slices"] for card in cards) == slices else []

        return [card.get("note", "") for card in wait_until(offering, f"{self.node} to offer {slices}")]

    def await_allocatable(self, slices: int) -> None:
        wait_until(
            lambda: self._node()["status"]["allocatable"][SLICES] == str(slices),
            f"the kubelet to count {slices} slices",
        )

    def metrics(self) -> Metrics:
        return self.install.namespace.metrics(self.install.plugin(self.node)["metadata"]["name"])

    def await_metric(self, name: str, value: float | None, /, **labels: str) -> None:
        wait_until(lambda: self.metrics().value(name, **labels) == value, f"{name} of {labels} to be {value}")

    def _node(self) -> Object:
        return self.install.namespace.get("node", self.node)


def warnings(namespace: Namespace, pod: str, reason: str) -> list[str]:
    events = namespace.items("events", f"--field-selector=involvedObject.name={pod},reason={reason}")
    return [event["message"] for event in events]
