"""How soon after a kubelet's return both resources are registered, by that kubelet's own log."""

from __future__ import annotations

import random
import re
import statistics
import time
from collections.abc import Iterator
from datetime import datetime

from kit.cluster.install import Install
from kit.cluster.kube import Namespace
from kit.cluster.machines import LOGS, Node
from kit.cluster.pods import Pods
from kit.waiting import wait_until
from table import row

ROUNDS = 12
TARGET = 2
_STEPS = ["Kubelet version", "Starting device plugin registration server", "Connected to new client"]


def rows(namespace: Namespace, pods: Pods, install: Install, node: Node) -> Iterator[str]:
    own, ours = zip(*(_restart(node) for _ in range(ROUNDS)))
    shown = (f"median {statistics.median(side):.2f} s, at most {max(side):.2f} s" for side in (own, ours))
    measure = "From a kubelet's start to its socket, and to the plugin's registration"
    yield row(measure, *shown, "", "", f"{TARGET} s", "met" if max(ours) <= TARGET else "MISSED")


def _restart(node: Node) -> tuple[float, float]:
    log = LOGS / node.name / "kubelet.log"
    with node.kubelet.stopped():
        # The plugin must be met at every phase of its retries.
        time.sleep(random.uniform(1, 5))
        seen = log.stat().st_size

    def times() -> list[datetime] | None:
        text = log.read_bytes()[seen:].decode()
        stamps = re.findall(rf'^I\d+ (\S+) .*\] "(?:{"|".join(_STEPS)})"', text, re.MULTILINE)
        return [datetime.strptime(stamp, "%H:%M:%S.%f") for stamp in stamps] if len(stamps) >= 4 else None

    start, socket, _, second_resource, *_ = wait_until(times, "both resources to register")
    return (socket - start).total_seconds() % 86400, (second_resource - start).total_seconds() % 86400
