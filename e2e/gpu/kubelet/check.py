"""The check itself, inside the namespaces that `run` makes: check.py LOGS [--simulated]"""

from __future__ import annotations

import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import loan
import node
import pod
from host import Host
from kit.paths import PLUGIN, ROOT
from kit.waiting import wait_until
from pod import METRICS_PORT, metric, mib
from steps import Daemon, Stopped, say

import api

REGISTERED = "is registered"
ERROR = r"[EF]\d{4} |.*level=(error|fatal)"
# The node has no network.
EXPECTED = r"no default routes|cni plugin not initialized"
KUBELET_SOCKET = Path("/var/lib/kubelet/device-plugins/kubelet.sock")


def start(logs: Path, simulated: bool) -> tuple[Host, Daemon, Daemon]:
    with ThreadPoolExecutor() as pool:
        finding = pool.submit(lambda: Host.simulated(Path("/run/simulator")) if simulated else Host.real())
        node.unpack()
        node.start_containerd(logs)
        say("containerd runs")
        kubelet = node.start_kubelet(logs)
        kubelet.reach("the kubelet's socket for plugins", KUBELET_SOCKET.exists, 20)
        say("the kubelet runs")
        host = finding.result()
    say(f"PyTorch works on the host, with the driver in {host.driver}")
    host.complete_devices(node.STATE / "dev")
    flags = [f"--driver-dir={host.driver}", f"--device-dir={host.devices}", f"--prefix={ROOT}/dist"]
    os.environ["KUBECONFIG"] = str(node.STATE / "kubeconfig")
    api.serve(node.STATE / "kubeconfig")
    plugin = Daemon(logs, PLUGIN, "node", f"--node-name={api.NODE}", f"--metrics-port={METRICS_PORT}", *flags)
    plugin.reach("the plugin to register", lambda: plugin.said(REGISTERED) == 2, 15)
    kubelet.reach("the kubelet to take both lists", lambda: kubelet.said("Processed device updates") >= 2, 10)
    say(f"the plugin offers {mib('card_capacity')} MiB")
    return host, kubelet, plugin


def fill(host: Host, kubelet: Daemon) -> dict[str, Any]:
    pod.start(host, "filler", pod.BUDGET_MIB, pod.FILLER, {})
    kubelet.reach("the pod's first container", lambda: list(pod.LOGS.glob("*/*/*.log")), 20)
    say("the pod was admitted, and its sidecar runs")
    report = kubelet.reach("the pod's report", lambda: pod.reports("filler"), 90)[0]
    say(f"the pod reports {report}")
    return report


def check(logs: Path, simulated: bool) -> bool:
    host, kubelet, plugin = start(logs, simulated)
    idle = host.used_mib()
    resident = re.findall(r"(VmRSS|RssAnon):\s+(\d+)", Path(f"/proc/{plugin.process.pid}/status").read_text())
    say("the plugin at rest: " + ", ".join(f"{name} {int(kib) / 1024:.1f} MiB" for name, kib in resident))
    report = fill(host, kubelet)
    used = host.used_mib() - idle
    with suppress(TimeoutError):
        wait_until(
            lambda: mib("pod_audited") > report["taken_mib"] and metric("pod_refusals_total"), "the audit", 5
        )
    # The audit believes a thing at its third reading, and reads once a second.
    time.sleep(3)
    audited, charged, budget = mib("pod_audited"), mib("pod_used"), pod.BUDGET_MIB
    facts = {
        f"PyTorch was refused, with {report['taken_mib']} MiB of tensors": report.get("refused", False),
        # The card's total has a few MiB for each process that NVML does not put down to it.
        f"the card gave {used} MiB, for a budget of {budget}": budget - 64 <= used <= budget + 16,
        f"the audit finds {audited} MiB, and the ledger {charged}": abs(audited - charged) <= 8
        and 0 < audited <= budget,
        f"the node counts {metric('pod_refusals_total'):.0f} refusals": metric("pod_refusals_total") > 0,
        "the pod is neither unenforced nor over": metric("pod_unenforced") + metric("pod_over_budget") == 0,
        f"the card is healthy, with {mib('card_stranger')} MiB of strangers": metric("card_healthy") >= 1,
    }
    if not simulated:
        facts["PyTorch's matrix product was right"] = report["product"]
    facts |= loan.facts(host, kubelet, mib("card_capacity") - budget)
    for fact, holds in facts.items():
        say(f"{'ok' if holds else 'FAILED'}: {fact}")

    with kubelet.killed():
        KUBELET_SOCKET.unlink()
    kubelet.reach("the new kubelet's socket", KUBELET_SOCKET.exists, 15)
    returned = time.monotonic()
    plugin.reach("the plugin to register again", lambda: plugin.said(REGISTERED) == 4, 10)
    say(f"the plugin was registered {time.monotonic() - returned:.2f} s after the kubelet's return")
    return all(facts.values())


def main(logs: Path, simulated: bool) -> int:
    try:
        passed = check(logs, simulated)
    except (Stopped, TimeoutError) as reason:
        for log in sorted(logs.iterdir()):
            lines = log.read_text(errors="replace").splitlines()
            errors = [line for line in lines if re.match(ERROR, line) and not re.search(EXPECTED, line)]
            print(f"--- {log.name}", *(line[:450] for line in (errors or lines)[-5:]), sep="\n")
        print(f"--- the pod\n{pod.output()[-2000:]}")
        say(f"STOPPED: {reason}")
        return 1
    finally:
        (logs / "pod.log").write_text(pod.output())
    say("passed" if passed else "FAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), "--simulated" in sys.argv))
