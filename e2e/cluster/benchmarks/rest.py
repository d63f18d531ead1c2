"""What the sidecar and the node plugin take while a node's pods hold memory and do nothing."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from pathlib import Path

from kit.cluster.builds import OLD_BUILD, installed
from kit.cluster.install import LITTLE_CPU, Install
from kit.cluster.kube import Namespace, Object
from kit.cluster.machines import Daemon, Node, container_id
from kit.cluster.pods import Pods
from kit.cluster.verdict import Shape
from kit.cluster.witnesses import Witnesses
from table import row

PODS, QUIET_PODS = 12, 40
SETTLE_SECONDS = 15
SECONDS = 60


def rows(namespace: Namespace, pods: Pods, install: Install, node: Node) -> Iterator[str]:
    with Witnesses.listening(pods) as witnesses:
        resting = [witnesses.pod(f"p{number}", Shape(2048), node.name) for number in range(PODS)]
        for pod in resting:
            # With reclaim off, a sidecar would have less to watch.
            del pod["metadata"]["annotations"]["gpuslice.io/reclaim"]
        namespace.start(*resting)
        witnesses.await_living("p", PODS)
        running, plugin = namespace.items("pods"), install.plugin(node.name)
        groups = {
            "sidecar": [_pid(node, pod, "gpuslice") for pod in running],
            "app": [_pid(node, pod, "app") for pod in running],
            "plugin": [_pid(node, plugin, "node")],
            "proxy": [Daemon("kube-proxy", node).pid()],
        }
        # What a scrape allocates may stay.
        install.namespace.metrics(plugin["metadata"]["name"])
        for pod in running:
            namespace.metrics(pod["metadata"]["name"], "gpuslice")
        time.sleep(SETTLE_SECONDS)
        before = {pid: _cpu(node, pid) for pids in groups.values() for pid in pids}
        time.sleep(SECONDS)
        cpu = {
            name: max(_percent(before[pid], _cpu(node, pid)) for pid in pids) for name, pids in groups.items()
        }
        mib = {name: max(_resident_mib(node, pid) for pid in pids) for name, pids in groups.items()}

    sidecar, plugin_beside = (
        f"the worst of {PODS} sidecars beside their idle apps",
        "the node plugin beside kube-proxy",
    )
    yield _row(f"Resident memory, {sidecar}", mib["app"], mib["sidecar"], ".1f", "MiB", 10)
    yield _row(f"CPU, {sidecar}", cpu["app"], cpu["sidecar"], ".3f", "% of a core", 0.2)
    yield _row(f"Resident memory, {plugin_beside}", mib["proxy"], mib["plugin"], ".1f", "MiB", 30)
    yield _row(f"CPU, {plugin_beside}", cpu["proxy"], cpu["plugin"], ".3f", "% of a core", None)


def quiet_rows(namespace: Namespace, pods: Pods, install: Install, node: Node) -> Iterator[str]:
    """The plugin's CPU with 40 pods, beside that of an earlier release."""
    if not OLD_BUILD:
        yield row("The plugin's CPU with quiet pods is skipped: set GPUSLICE_TEST_OLD_BUILD.")
        return

    def plugin_cpu() -> float:
        time.sleep(SETTLE_SECONDS)
        pid = _pid(node, install.plugin(node.name), "node")
        before = _cpu(node, pid)
        time.sleep(SECONDS)
        return _percent(before, _cpu(node, pid))

    names = [f"quiet-{number}" for number in range(QUIET_PODS)]
    with Witnesses.listening(pods) as witnesses:
        resting = [witnesses.pod(name, Shape(768), node.name) for name in names]
        for pod in resting:
            del pod["metadata"]["annotations"]["gpuslice.io/reclaim"]
        install.apply(LITTLE_CPU)
        namespace.start(*resting)
        witnesses.await_living("quiet", QUIET_PODS)
        with installed(install, Path(OLD_BUILD)):
            old = plugin_cpu()
        plain = plugin_cpu()
        namespace.kubectl("annotate", "pod", *names, "gpuslice.io/memory-limit=5Gi")
        lending = plugin_cpu()
    for what, ours in [("that do not lend", plain), ("that may lend and borrow", lending)]:
        measure = f"The plugin's CPU with {QUIET_PODS} quiet pods {what}, beside the old build"
        yield _row(measure, old, ours, ".3f", "% of a core", round(old, 3))


def _row(measure: str, baseline: float, ours: float, form: str, unit: str, target: float | None) -> str:
    verdict = ["", ""] if target is None else [f"{target:g} {unit}", "met" if ours <= target else "MISSED"]
    return row(measure, f"{baseline:{form}} {unit}", f"{ours:{form}} {unit}", "", "", *verdict)


def _pid(node: Node, pod: Object, container: str) -> str:
    (pid,) = re.findall(rf"{container_id(pod, container)}\s+(\d+)", node.ctr("tasks", "list"))
    return str(pid)


def _cpu(node: Node, pid: str) -> tuple[int, int]:
    """The time, and how long the process's threads have run, in nanoseconds."""
    threads = node.run("sh", "-c", f"cat /proc/{pid}/task/*/schedstat").splitlines()
    return time.monotonic_ns(), sum(int(thread.split()[0]) for thread in threads)


def _percent(before: tuple[int, int], after: tuple[int, int]) -> float:
    return 100 * (after[1] - before[1]) / (after[0] - before[0])


def _resident_mib(node: Node, pid: str) -> float:
    (kib,) = re.findall(r"^Rss:\s*(\d+)", node.run("cat", f"/proc/{pid}/smaps_rollup"), re.MULTILINE)
    return int(kib) / 1024
