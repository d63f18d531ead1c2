"""`helm upgrade` to another build, under running pods."""

import hashlib
from pathlib import Path

import pytest
from kit.cluster.builds import OLD_BUILD, SHIM, altered_copy, installed
from kit.cluster.machines import kill_container
from kit.cluster.plugin import Plugin, warnings
from kit.cluster.process import WORKLOAD, answers, fills_budget, process, unshimmed
from kit.cluster.verdict import Shape
from kit.commands import Refused
from kit.paths import ROOT
from kit.sizes import CARD_MIB, CONTEXT_MIB, MIB
from kit.waiting import wait_for, wait_until


@pytest.fixture
def old_build(own_cluster, install, tmp_path):
    """Installs the built checkout that GPUSLICE_TEST_OLD_BUILD names, or else a stand-in for one."""
    checkout = Path(OLD_BUILD or altered_copy(tmp_path))
    with installed(install, checkout):
        yield checkout


def shim_of(checkout):
    return hashlib.sha256((checkout / "dist" / SHIM).read_bytes()).hexdigest()


def shim_in(namespace, pod):
    return namespace.exec(pod, "sha256sum", f"/run/gpuslice/{SHIM}").split()[0]


def restarts(pod):
    return [
        status["restartCount"]
        for status in pod["status"]["initContainerStatuses"] + pod["status"]["containerStatuses"]
    ]


def assert_only_the_pod_over_its_budget_is_reported(plugin, namespace, honest, over):
    """`honest` holds all of its budget. `over` has 1 GiB, and holds nothing yet."""

    def figures(pod):
        metrics, names = plugin.metrics(), ["unenforced", "over_budget", "used_bytes", "audited_bytes"]
        return [metrics.value(f"gpuslice_pod_{name}", namespace=namespace.name, pod=pod) for name in names]

    charged = (256 + CONTEXT_MIB) * MIB
    with process(namespace, over) as app:
        assert app("allocate 256") == 0
        wait_for(lambda: figures(over), [0, 0, charged, charged])
        with unshimmed(namespace, over) as escaped:
            assert escaped("allocate 256") == 0
            namespace.kubectl("wait", "--for=delete", "--timeout=90s", f"pod/{over}")

    for reason in ("GpuOverBudget", "GpuBudgetEviction"):
        (message,) = wait_until(lambda reason=reason: warnings(namespace, over, reason), reason)
        assert f"{2 * charged // MIB} MiB of GPU-" in message and "its budget is 1024 MiB" in message
    assert warnings(namespace, over, "GpuBudgetUnenforced")

    # The readings that condemned the one pod covered the other too.
    (card,) = namespace.status(honest)["cards"]
    assert figures(honest) == [0, 0, card["used"], card["used"]] and card["used"] > 0
    for reason in ("GpuBudgetUnenforced", "GpuOverBudget", "GpuBudgetEviction"):
        assert warnings(namespace, honest, reason) == []


@pytest.mark.timeout(600)
def test_an_upgrade_disturbs_no_pod_and_old_shims_work_with_the_new_plugin(
    namespace, pods, witnesses, install, node, old_build
):
    idle = pods.pod("idle", memory="1Gi")
    idle["spec"]["restartPolicy"] = "Always"
    namespace.start(idle, witnesses.pod("old", Shape(CARD_MIB - 1024, containers=2), node.name))
    old = witnesses.await_living("old", 2)
    namespace.start(pods.pod("over", memory="1Gi"))

    install.apply()

    assert all(witness.holds() for witness in old)
    assert [set(restarts(pod)) for pod in namespace.items("pods")] == [{0}] * 3
    assert shim_in(namespace, "old") == shim_in(namespace, "over") == shim_of(old_build) != shim_of(ROOT)
    assert "(deleted)" not in namespace.exec("old", "grep", "libgpuslice", "/proc/1/maps")

    if "GPUSLICE_FOLLOWS_EDITS" not in str(namespace.get("pod", "idle")["spec"]):
        with pytest.raises(Refused, match="created under an earlier gpuslice"):
            namespace.annotate("idle", "memory-limit=2Gi")

    # The new plugin audits old pods by their old ledgers.
    assert_only_the_pod_over_its_budget_is_reported(Plugin(install, node.name), namespace, "old", "over")

    # It lets the old containers start again.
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

    # The old build stays on the node for as long as a pod has it mounted.
    def builds():
        return len(list(node.path("/var/lib/gpuslice").glob(f"*/{SHIM}")))

    assert builds() == 2
    namespace.kubectl("delete", "pod", "idle", "old")
    wait_for(builds, 1)
