"""How much later an annotated pod is Ready than a plain one."""

import random
import time
from collections.abc import Iterator

from kit.cluster.install import Install
from kit.cluster.kube import Namespace
from kit.cluster.machines import Node
from kit.cluster.pods import Pods
from table import Sides, added_row

ROUNDS = 12


def rows(namespace: Namespace, pods: Pods, install: Install, node: Node) -> Iterator[str]:
    samples: Sides[float] = Sides([], [], [])
    sides = [(samples.plain, {}), (samples.control, {}), (samples.shim, {"memory": "2Gi"})]
    for _ in range(ROUNDS):
        for side, annotations in random.sample(sides, len(sides)):
            # The kubelet looks at its containers once a second, so pods must arrive at every phase of that.
            time.sleep(random.random())
            began = time.monotonic()
            namespace.start(pods.pod("p", **annotations))
            side.append(time.monotonic() - began)
            namespace.kubectl("delete", "pod", "p")
    yield added_row("From `kubectl create` to Ready, a plain pod and an annotated one", samples, "s", 1.5, 2)
