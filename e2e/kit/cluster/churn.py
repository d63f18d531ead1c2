"""A load of short-lived witness pods, of mixed sizes and card counts, that arrive in bursts."""

from __future__ import annotations

import json
import random
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..commands import Refused
from .kube import Namespace, Object
from .verdict import Shape
from .witnesses import Witnesses

# Some have equal numbers of slices on different numbers of cards, which the kubelet cannot tell apart.
_SHAPES = [
    *(Shape(mib) for mib in (768, 1024, 2048, 3072, 4096, 6144, 7680)),
    *(Shape(mib, cards=2) for mib in (1024, 2048, 3072)),
    Shape(2048, cards=3),
    Shape(1024, cards=4),
    Shape(2048, containers=2),
    Shape(2048, cards=2, containers=2),
]


def _deal_shapes() -> Iterator[Shape]:
    """Every shape once, again and again. The order has a seed of its own, so that timing cannot change it."""
    order = random.Random(6)
    while True:
        yield from order.sample(_SHAPES, len(_SHAPES))


def _failure(status: Object) -> str | None:
    """Why the pod will never run whole. With one container that could not start, it may still be Running."""
    for container in status.get("containerStatuses", []):
        ended = container["state"].get("terminated", {})
        if ended.get("reason") == "StartError":
            return f"StartError: {ended.get('message')}"
    if status["phase"] == "Failed":
        return f"{status.get('reason')}: {status.get('message') or status}"
    return None


@dataclass
class Churn:
    """A new burst comes whenever fewer pods than one burst are left. Each ends soon after it has reported."""

    namespace: Namespace
    witnesses: Witnesses
    burst: int
    # Of all that it makes. None means no end.
    total: int | None = None
    made: int = 0
    completed: int = 0
    # Why each failed pod failed, by its name.
    failures: dict[str, str] = field(default_factory=dict)
    _unsent: dict[str, Object] = field(default_factory=dict)
    _shapes: dict[str, Shape] = field(default_factory=dict)
    _ends: dict[str, float] = field(default_factory=dict)
    _ended: list[str] = field(default_factory=list)
    _deal: Iterator[Shape] = field(default_factory=_deal_shapes)
    _random: random.Random = field(default_factory=lambda: random.Random(6))

    def run(self, stalled_after: float = 300, stop: threading.Event | None = None) -> None:
        """Goes on until every pod has ended. Whatever the API server refuses is tried again."""
        progress, deadline, refusal = -1, 0.0, None
        while (self.made != self.total or self._shapes or self._ended) and not (stop and stop.is_set()):
            if progress != self.completed:
                progress, deadline = self.completed, time.monotonic() + stalled_after
            if time.monotonic() > deadline:
                raise TimeoutError(f"these pods never ran: {self._shapes}") from refusal
            self._plan_burst()
            self._end_due()
            for step in (self._delete_ended, self._create, self._note_failures):
                try:
                    step()
                except Refused as error:
                    refusal = error
            time.sleep(0.5)

    @contextmanager
    def meanwhile(self) -> Iterator[None]:
        """Runs on a thread. Afterwards it makes no more pods, and waits for the last ones to end."""
        stop = threading.Event()
        with ThreadPoolExecutor() as pool:
            running = pool.submit(self.run, stop=stop)
            try:
                yield
                self.total = self.made
                running.result()
            finally:
                stop.set()

    def force_delete(self) -> list[str]:
        """Removes every pod that is on a node, whatever it is doing, with no wait for the kubelet."""
        pods = self.namespace.items("pods", "--selector=churn", "--field-selector=spec.nodeName!=")
        names = [pod["metadata"]["name"] for pod in pods]
        self.witnesses.verdict.forgotten.update(names)
        if names:
            self.namespace.kubectl("delete", "pod", "--force", "--wait=false", "--ignore-not-found", *names)
        return names

    def _plan_burst(self) -> None:
        if len(self._shapes) >= self.burst:
            return
        for _ in range(self.burst if self.total is None else min(self.burst, self.total - self.made)):
            name = f"churn-{self.made}-pod"
            self._shapes[name] = next(self._deal)
            self._unsent[name] = self.witnesses.pod(name, self._shapes[name])
            self._unsent[name]["metadata"]["labels"] = {"churn": "yes"}
            self.made += 1

    def _create(self) -> None:
        if self._unsent:
            self.namespace.kubectl(
                "create", "--filename=-", stdin="".join(map(json.dumps, self._unsent.values()))
            )

    def _note_failures(self) -> None:
        for pod in self.namespace.items("pods", "--selector=churn"):
            name, why = pod["metadata"]["name"], _failure(pod["status"])
            self._unsent.pop(name, None)
            if why and name in self._shapes and name not in self.witnesses.verdict.forgotten:
                self.failures[name] = why
                self._end(name)

    def _end_due(self) -> None:
        verdict = self.witnesses.verdict
        for name, shape in list(self._shapes.items()):
            if name in verdict.forgotten:
                self._end(name)
            elif len(witnesses := self.witnesses.living(name)) == shape.containers:
                if time.monotonic() < self._ends.setdefault(
                    name, time.monotonic() + self._random.uniform(0, 3)
                ):
                    continue
                if any(not witness.holds() and witness.alive for witness in witnesses):
                    verdict.faults.append(f"{name}: it lost its limit or its data")
                # Half end by themselves, and the rest are told to by the kubelet.
                for witness in witnesses if self._random.random() < 0.5 else []:
                    witness.say("exit")
                self.completed += 1
                self._end(name)

    def _end(self, name: str) -> None:
        del self._shapes[name]
        self._unsent.pop(name, None)
        self._ended.append(name)

    def _delete_ended(self) -> None:
        if self._ended:
            self.namespace.kubectl("delete", "pod", "--wait=false", "--ignore-not-found", *self._ended)
            self._ended.clear()
