"""What the node plugin offers, checks and cleans up."""

import json
from pathlib import Path

import pytest
from harness.install import ACCESS, SLICES
from harness.kube import Refused, until
from harness.process import WORKLOAD

POD_FOLDERS = Path("/run/gpuslice-pods/pods")


def test_what_the_driver_reserves_is_not_offered(install, own_cluster):
    assert install.slices() == (8192 - 300) // 256


def test_a_token_without_slices_never_starts_on_a_neighbours_grant(namespace, pods):
    namespace.start(pods.pod("neighbour", memory="1Gi"))
    namespace.create(pods.pod("bare", pods.container(resources={"limits": {ACCESS: "1"}})))
    until("the refusal", lambda: "slices that are not exactly its own" in namespace.events("bare"))
    reason = "{.status.containerStatuses[0].state.waiting.reason}"
    namespace.kubectl("wait", f"--for=jsonpath={reason}=CreateContainerConfigError", "pod/bare")


def test_slices_alone_give_nvml_and_no_cuda(namespace, pods):
    """Their holder has no shim, so a pod that asks for them directly must not be able to use the card."""
    namespace.start(pods.pod("p", pods.container(resources={"limits": {SLICES: "4"}})))
    start_nvml = "import ctypes; print(ctypes.CDLL('libnvidia-ml.so.1').nvmlInit_v2())"
    assert namespace.exec("p", "python3", "-c", start_nvml) == "0\n"
    with pytest.raises(Refused, match="libcuda.so.1: cannot open"):
        namespace.exec("p", *WORKLOAD, "fill")


def test_an_ended_pods_folder_is_removed_and_a_running_pods_is_kept(namespace, pods, own_cluster):
    litter = "cd /run/gpuslice/shared && mkdir -m 1700 private && touch private/file"
    namespace.create(pods.pod("ends", pods.container(command=["sh", "-c", litter]), memory="768Mi"))
    namespace.start(pods.pod("stays", memory="1280Mi"))
    namespace.kubectl("wait", "--for=jsonpath={.status.phase}=Succeeded", "--timeout=90s", "pod/ends")
    until("one folder to be left", lambda: len(list(POD_FOLDERS.iterdir())) == 1)
    (grant,) = POD_FOLDERS.glob("*/grant/grant.json")
    assert json.loads(grant.read_text())["cards"][0]["bytes"] == 1280 << 20
