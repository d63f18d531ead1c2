"""`helm upgrade` to another build, under running pods."""

import hashlib
import os
import shutil
from pathlib import Path

import pytest
from kit.cluster import images
from kit.cluster.machines import kill_container
from kit.cluster.process import WORKLOAD, answers, fills_budget
from kit.cluster.verdict import Shape
from kit.paths import ROOT
from kit.sizes import CARD_MIB
from kit.waiting import wait_until

SHIM = "lib/libgpuslice.so"


def altered_copy(folder):
    """This build with a byte after the end of each program, which makes it another that runs the same."""
    shutil.copytree(ROOT / "dist", folder / "dist", ignore=shutil.ignore_patterns("simulator", "packages"))
    shutil.copytree(ROOT / "charts", folder / "charts")
    shutil.copy(ROOT / "Dockerfile", folder)
    for name in (SHIM, "bin/gpuslice", "bin/gpuslice-plugin"):
        with (folder / "dist" / name).open("ab") as program:
            program.write(b"\0")
    return folder


@pytest.fixture
def old_build(own_cluster, install, tmp_path):
    """Installs the built checkout that GPUSLICE_TEST_OLD_BUILD names, or else a stand-in for one."""
    checkout = Path(os.environ.get("GPUSLICE_TEST_OLD_BUILD") or altered_copy(tmp_path))
    images.load_build("old", checkout)
    try:
        install.apply("image.tag=old", chart=str(checkout / "charts/gpuslice"))
        yield checkout
    finally:
        install.apply()


def shim_of(checkout):
    return hashlib.sha256((checkout / "dist" / SHIM).read_bytes()).hexdigest()


def shim_in(namespace, pod):
    return namespace.exec(pod, "sha256sum", f"/run/gpuslice/{SHIM}").split()[0]


def restarts(pod):
    return [
        status["restartCount"]
        for status in pod["status"]["initContainerStatuses"] + pod["status"]["containerStatuses"]
    ]


@pytest.mark.timeout(600)
def test_an_upgrade_disturbs_no_pod_and_old_shims_work_with_the_new_plugin(
    namespace, pods, witnesses, install, node, old_build
):
    idle = pods.pod("idle", memory="1Gi")
    idle["spec"]["restartPolicy"] = "Always"
    namespace.start(idle, witnesses.pod("old", Shape(CARD_MIB - 1024, containers=2), node.name))
    old = witnesses.await_living("old", 2)

    install.apply()

    assert all(witness.holds() for witness in old)
    assert [set(restarts(pod)) for pod in namespace.items("pods")] == [{0}, {0}]
    assert shim_in(namespace, "old") == shim_of(old_build) != shim_of(ROOT)
    assert "(deleted)" not in namespace.exec("old", "grep", "libgpuslice", "/proc/1/maps")

    # The new plugin reads the old ledger, and lets the old containers start again.
    (card,) = namespace.status("old")["cards"]
    plugin = install.plugin(node.name)["metadata"]["name"]
    wait_until(
        lambda: (
            install.namespace.metrics(plugin).value(
                "gpuslice_pod_used_bytes", namespace=namespace.name, pod="old"
            )
            == card["used"]
        ),
        "the new plugin to read the old ledger",
    )
    for container in ("gpuslice", "app"):
        kill_container(namespace.get("pod", "idle"), container)
    wait_until(lambda: restarts(namespace.get("pod", "idle")) == [1, 1], "both containers to restart")
    namespace.await_ready("idle")
    assert shim_in(namespace, "idle") == shim_of(old_build)
    assert fills_budget(*answers(namespace.exec("idle", *WORKLOAD, "fill")), 1024)

    # The old pods fill one card, and the new scheduler knows it though they have no plan.
    namespace.start(witnesses.pod("new", Shape(CARD_MIB, cards=3), node.name))
    assert shim_in(namespace, "new") == shim_of(ROOT)
    assert all(witness.holds() for witness in [*old, *witnesses.await_living("new", 1)])
    assert witnesses.verdict.faults == []
