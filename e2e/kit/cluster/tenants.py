"""Pods that run programs/tenant.py, and a node whose pods all share one card."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..paths import KIT_PROGRAMS
from ..sizes import CONTEXT_ROOM_MIB, SLICE_MIB, WHOLE_CARD
from ..waiting import wait_until
from .kube import Namespace, Object
from .machines import Node
from .plugin import Plugin
from .pods import Pods

_TENANT = ["python3", "-S", "-c", (KIT_PROGRAMS / "tenant.py").read_text()]


@contextmanager
def one_card(plugin: Plugin, node: Node, gib: int) -> Iterator[None]:
    """Meanwhile, the node offers only its first card, which has this size."""
    others, offer = range(1, len(node.cards())), WHOLE_CARD + (gib - 8) * 1024 // SLICE_MIB
    wait_until(lambda: not any(card["used"] for card in node.cards()), "the cards to be empty")
    try:
        node.simctl("resize", "0", f"{gib}Gi")
        for card in others:
            node.simctl("set", str(card), "mig")
        plugin.await_offer(offer, *(0 for _ in others))
        plugin.await_allocatable(offer)
        yield
    finally:
        node.simctl("resize", "0", "8Gi")
        for card in others:
            node.simctl("set", str(card), "healthy")
    plugin.await_offer(WHOLE_CARD, *(WHOLE_CARD for _ in others))


@dataclass
class Tenants:
    namespace: Namespace
    pods: Pods
    seed: int = 0
    names: list[str] = field(default_factory=list)
    made: int = 0

    def add(self, kind: str, budget_mib: int, most_mib: int, annotations: dict[str, str]) -> str:
        """Creates one, and returns its name."""
        self.made += 1
        numbers = 1000 * self.seed + self.made, budget_mib - CONTEXT_ROOM_MIB, most_mib
        name, app = f"{kind}-{self.made}", self.pods.container(command=[*_TENANT, *map(str, numbers)])
        self.namespace.create(self.pods.pod(name, app, memory=f"{budget_mib}Mi", **annotations))
        self.names.append(name)
        return name

    def latest(self, name: str) -> Object:
        """Its last report. It must not have ended."""
        pod = self.namespace.get("pod", name)
        if pod["status"]["phase"] == "Pending":
            return {"number": 0}
        log = self.namespace.kubectl("logs", name, "--container=app", "--tail=50")
        assert pod["status"]["phase"] == "Running" and "deletionTimestamp" not in pod["metadata"], (name, log)
        reports = [json.loads(line) for line in log.splitlines() if line.startswith('{"event"')]
        return reports[-1] if reports else {"number": 0}

    def await_rounds(self, more: int) -> list[Object]:
        """Waits until each has finished that many more rounds, and returns their reports."""

        def reach(name: str, goal: int) -> Object:
            return wait_until(
                lambda: (report := self.latest(name))["number"] >= goal and report or None,
                lambda: f"round {goal} of {name}: {self.namespace.exec(name, 'gpuslice', 'status')}",
            )

        goals = {name: self.latest(name)["number"] + more for name in self.names}
        return [reach(name, goal) for name, goal in goals.items()]
