"""Static pods, shaped as the webhook shapes them, and what they and the plugin say of them."""

from __future__ import annotations

import json
import re
import sys
import time
import uuid
from pathlib import Path
from typing import Any

import node
from host import SYSTEM_LIBRARIES, Host
from image import IMAGE
from kit.ports import metrics
from steps import Stopped

import api

METRICS_PORT = 19478
LOGS = Path("/var/log/pods")
BUDGET_MIB = 4096
_REPORTING = "import json\ndef report(**fields): print('REPORT', json.dumps(fields), flush=True)\n"
# It knows nothing of gpuslice. It takes memory until it is refused, or has twice the budget, and holds it.
FILLER = f"""
import signal, torch
found, blocks, taken = {{}}, [], 0
if hasattr(torch, "ones"):
    square = torch.ones(512, 512, device="cuda")
    found["product"] = (square @ square).sum().item() == 512**3
    found["total_mib"] = torch.cuda.mem_get_info()[1] >> 20
for mib in (256, 32):
    try:
        while taken < {2 * BUDGET_MIB}:
            blocks.append(torch.empty(mib << 20, dtype=torch.uint8, device="cuda"))
            taken += mib
    except torch.OutOfMemoryError:
        found["refused"] = True
files = open("/proc/self/maps").read().split()
mapped = {{file for file in files if "libcuda.so" in file or "libgpuslice.so" in file}}
report(**found, taken_mib=taken, libraries=sorted(mapped))
signal.pause()
"""
_HAS_SECCOMP = "Seccomp:" in Path("/proc/self/status").read_text()
_RESTRICTED = {
    "runAsNonRoot": True,
    "runAsUser": 12345,
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault" if _HAS_SECCOMP else "Unconfined"},
}


def metric(name: str) -> float:
    return metrics(METRICS_PORT).value(f"gpuslice_{name}") or 0


def mib(name: str) -> int:
    return int(metric(f"{name}_bytes")) >> 20


def output(name: str = "") -> str:
    return "".join(log.read_text(errors="replace") for log in sorted(LOGS.glob(f"default_{name}*/*/*.log")))


def reports(name: str) -> list[dict[str, Any]]:
    if "Traceback" in output(name):
        time.sleep(0.5)
        raise Stopped(f"the program of {name} failed")
    return list(map(json.loads, re.findall(r"REPORT (.*)\n", output(name))))


def start(host: Host, name: str, budget_mib: int, program: str, terms: dict[str, str]) -> None:
    annotations = {f"gpuslice.io/{key}": value for key, value in terms.items()}
    metadata = {"name": name, "uid": str(uuid.uuid4()), "annotations": annotations}
    spec = _spec(host, name, budget_mib, _REPORTING + program)
    api.pods.append({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    draft = node.STATE / "pod.json"
    draft.write_text(json.dumps(api.pods[-1]))
    draft.rename(node.MANIFESTS / f"{name}.json")


def _spec(host: Host, pod: str, budget_mib: int, program: str) -> dict[str, Any]:
    writable = list(map(Path, host.variables.values()))
    volumes = {path: f"host{number}" for number, path in enumerate(host.folders() + writable)}

    def container(
        name: str, command: list[str], resource: str, count: int, paths: list[Path]
    ) -> dict[str, Any]:
        mounts = [
            {"name": volumes[path], "mountPath": str(path), "readOnly": path not in writable}
            for path in paths
        ]
        return {
            "name": name,
            "image": IMAGE,
            "imagePullPolicy": "IfNotPresent",
            "command": command,
            "resources": {"limits": {f"gpuslice.io/{resource}": str(count)}},
            "securityContext": _RESTRICTED,
            "volumeMounts": [*mounts, {"name": "tmp", "mountPath": "/tmp"}],
        }

    serve = ["/usr/local/bin/gpuslice", "sidecar", f"--memory={budget_mib}Mi", "--cards=1"]
    sidecar = container("gpuslice", serve, "slices", budget_mib // 256, [SYSTEM_LIBRARIES])
    app = container("app", [str(Path(sys.executable).resolve()), "-c", program], "access", 1, list(volumes))
    variables = host.variables | {
        "POD": pod,
        "HOME": "/tmp",
        "USER": "user",
        "PYTHONPATH": ":".join(map(str, host.python_path)),
        "LD_LIBRARY_PATH": ":".join(str(folder) for folder in host.libraries if folder != SYSTEM_LIBRARIES),
    }
    app["env"] = [{"name": name, "value": value} for name, value in variables.items()]
    from_host = [{"name": name, "hostPath": {"path": str(path)}} for path, name in volumes.items()]
    return {
        "hostNetwork": True,
        "restartPolicy": "Never",
        "initContainers": [sidecar | {"restartPolicy": "Always"}],
        "containers": [app],
        "volumes": [*from_host, {"name": "tmp", "emptyDir": {}}],
    }
