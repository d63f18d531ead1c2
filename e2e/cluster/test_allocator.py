"""Every allocation in a pod passes through the shim, which its caller must not be able to tell."""

import subprocess
from pathlib import Path

from kit.cluster.pods import mount_from_node

SOURCE = Path(__file__).with_name("workloads") / "allocator.c"
CASES = ["constructor", "cancellation", "dlerror"]


def test_allocating_waits_for_no_loader_cancels_no_thread_and_keeps_dlerror(
    privileged_namespace, pods, own_cluster
):
    folder = own_cluster / "allocator"
    folder.mkdir()
    for name, options in {"allocator": [], "allocator.so": ["-DLIBRARY", "-shared", "-fPIC"]}.items():
        subprocess.run(["cc", "-pthread", *options, "-o", folder / name, SOURCE, "-ldl"], check=True)
    pod = pods.pod("p", cards="0")
    mount_from_node(pod, folder, "/opt")
    privileged_namespace.start(pod)
    results = {case: privileged_namespace.exec("p", "/opt/allocator", case).strip() for case in CASES}
    assert results == dict.fromkeys(CASES, "ok")
