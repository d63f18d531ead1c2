"""A node with no control plane: containerd and a standalone kubelet."""

from __future__ import annotations

import json
import os
import resource
import tarfile
from pathlib import Path

import image
from kit.paths import ROOT
from steps import Daemon, run

STATE = Path("/run/node")
MANIFESTS = STATE / "manifests"
_SOCKET = Path("/run/containerd/containerd.sock")
_CONTAINERD = f"""
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image.IMAGE}"
disable_apparmor = true
disable_hugetlb_controller = true
restrict_oom_score_adj = true
# The pod has the node's network, so there is no CNI.
cni = {{ conf_dir = "{STATE}/cni" }}
# This one needs no overlayfs.
containerd.snapshotter = "native"
"""


def unpack() -> None:
    MANIFESTS.mkdir(parents=True)
    with tarfile.open(ROOT / "dist/kubelet/programs.tar.xz", "r|xz") as programs:
        programs.extractall(STATE, filter="data")
    os.environ["PATH"] = f"{STATE}/bin:{os.environ['PATH']}"
    run("busybox", "ip", "link", "set", "lo", "up")
    run("busybox", "hostname", "node")


def start_containerd(logs: Path) -> None:
    (STATE / "containerd.toml").write_text(_CONTAINERD)
    containerd = Daemon(logs, "containerd", "--config", STATE / "containerd.toml")
    containerd.reach("its socket", _SOCKET.exists, 15)
    image.serve(STATE / "bin/busybox")


def start_kubelet(logs: Path) -> Daemon:
    settings = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "staticPodPath": str(MANIFESTS),
        "enableServer": False,
        "authentication": {"webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "volumePluginDir": str(STATE / "volume-plugins"),
        "resolvConf": "",
        # Take the machine as it is.
        "protectKernelDefaults": True,
        "makeIPTablesUtilChains": False,
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        "failCgroupV1": False,
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
        "evictionHard": {"memory.available": "0%"},
        "nodeStatusUpdateFrequency": "1s",
    }
    (STATE / "kubelet.json").write_text(json.dumps(settings))
    return Daemon(logs, "kubelet", f"--config={STATE}/kubelet.json", "--v=2")
