"""Two more pods, which are promised all the rest of the card. One borrows from the other."""

from __future__ import annotations

import signal
from typing import Any

import pod
from host import Host
from kit import proc
from steps import Daemon

import api

BUDGET_MIB, DATA_MIB = 1024, 4096
# Neither knows anything of gpuslice. The borrower works without a break.
_BORROWER = f"""
import time, torch
data = torch.empty({DATA_MIB} << 20, dtype=torch.uint8, device="cuda")
is_real = hasattr(data, "random_")
data.random_() if is_real else data.fill_(7)
read = lambda: (data.view(torch.int64).sum() if is_real else data[-1]).item()
first = read()
while True:
    began = time.monotonic()
    report(same=read() == first, seconds=time.monotonic() - began)
    time.sleep(0.05)
"""
# At a signal, the owner works in nearly all of its budget for two seconds.
_OWNER = """
import signal, time, torch
woken = []
signal.signal(signal.SIGUSR1, lambda *_: woken.append(True))
mark = torch.empty(1, dtype=torch.uint8, device="cuda").fill_(1)
report(ready=True)
while not woken:
    time.sleep(0.01)
began = time.monotonic()
data = torch.empty({mib} << 20, dtype=torch.uint8, device="cuda")
waited = time.monotonic() - began
while time.monotonic() < began + waited + 2:
    mark[0].item()
    time.sleep(0.01)
del data
torch.cuda.empty_cache()
report(waited=waited)
time.sleep(3600)
"""


def facts(host: Host, kubelet: Daemon, rest_mib: int) -> dict[str, bool]:
    def reach(what: str, name: str, field: str, least: float = 0) -> dict[str, Any]:
        def found() -> list[dict[str, Any]]:
            return [report for report in pod.reports(name) if report.get(field, -1) >= least]

        return kubelet.reach(what, found, 40)[0]

    owned = rest_mib - BUDGET_MIB
    pod.start(host, "owner", owned, _OWNER.format(mib=owned - 768), {"lend": "true"})
    pod.start(host, "borrower", BUDGET_MIB, _BORROWER, {"memory-limit": "8Gi"})
    reach("the owner's context", "owner", "ready")
    reach("the borrower's data", "borrower", "seconds")
    kubelet.reach("the loan to be counted", lambda: pod.mib("pod_borrowed") > DATA_MIB - BUDGET_MIB, 10)
    lent, borrowed = pod.mib("card_lent"), pod.mib("card_borrowed")
    for pid in proc.having("POD", "owner"):
        proc.signal(pid, signal.SIGUSR1)
    waited = reach("the owner's work", "owner", "waited")["waited"]
    paused = reach("the borrower to go on", "borrower", "seconds", 2)["seconds"]
    told = [event["message"] for event in api.events if event["reason"] == "GpuPaused"]
    return {
        f"the owner lent {lent} MiB, and the borrower had {borrowed} beyond its budget": lent > 0,
        f"the owner had {owned - 768} MiB after {waited:.2f} s": pod.metric("pod_paused_seconds_total") > 1,
        f"the borrower was paused for {paused:.2f} s, and its data is the same": all(
            report["same"] for report in pod.reports("borrower")
        ),
        f"it was told why: {told}": any("default/owner-node needs" in message for message in told),
    }
