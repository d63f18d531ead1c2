"""The chart as a whole: its rights, both Helms, and what an uninstall leaves."""

import subprocess

import pytest
from kit.cluster.install import CHART
from kit.cluster.plugin import warnings
from kit.commands import Refused, output
from kit.paths import TOOLS
from kit.waiting import wait_for, wait_until


def may(install, *action):
    account = f"--as=system:serviceaccount:{install.namespace.name}:gpuslice-controller"
    review = subprocess.run(
        install.namespace.command("kubectl", "auth", "can-i", account, *action),
        capture_output=True,
        text=True,
    )
    return {"yes": True, "no": False}[review.stdout.split()[0]]


def leftovers(install):
    """All that bears our name, of every kind that can be listed. Events and Pods end by themselves."""
    kinds = install.namespace.kubectl("api-resources", "--verbs=list", "--output=name").split()
    kinds = [kind for kind in kinds if not kind.startswith(("events", "pods", "namespaces"))]
    return [
        name
        for name in install.namespace.kubectl("get", ",".join(kinds), "--output=name").split()
        if "gpuslice" in name
    ]


def test_the_controller_can_neither_read_other_secrets_nor_make_or_change_pods(install):
    assert may(install, "update", "secret/gpuslice")
    for action in [
        "get secret/other",
        "list secrets",
        "create pods",
        "patch pods",
        "patch nodes",
        "update lease/other",
    ]:
        assert not may(install, *action.split()), action


def test_no_container_is_privileged_and_the_controllers_pod_is_restricted(install, namespace):
    for pod in install.pods("node") + install.pods("controller"):
        for container in pod["spec"]["containers"]:
            assert container["securityContext"]["allowPrivilegeEscalation"] is False
    spec = install.namespace.get("deployment", "gpuslice-controller")["spec"]["template"]["spec"]
    spec |= {"serviceAccountName": "default", "priorityClassName": "", "topologySpreadConstraints": []}
    namespace.admit({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "copy"}, "spec": spec})


def test_the_slice_size_cannot_change_under_a_pod(install, namespace, pods):
    def rehearse(size):
        install.namespace.helm(
            "upgrade", "gpuslice", CHART, "--reuse-values", "--dry-run=server", f"--set=sliceSize={size}"
        )

    namespace.create(pods.pod("p", memory="1Gi"))
    rehearse("256MiB")
    with pytest.raises(Refused, match="sliceSize cannot change from 256Mi to 1Gi"):
        rehearse("1GiB")


def test_helm_3_installs_and_upgrades_it_and_either_helm_removes_it_whole(install, namespace, pods):
    def helm3(*arguments):
        output(*install.namespace.command(str(TOOLS / "helm3/bin/helm"), *arguments))

    def await_removal():
        wait_until(
            lambda: not leftovers(install) and not install.namespace.items("pods"), "nothing to be left"
        )
        assert "gpuslice.io/cards" not in str(
            [node["metadata"].get("annotations") for node in namespace.items("nodes")]
        )

    values = [f"--values={install.values_file}"] if install.values_file else []
    assert "lease.coordination.k8s.io/gpuslice" in leftovers(install)
    try:
        install.namespace.helm("uninstall", "gpuslice")
        await_removal()
        namespace.create(pods.pod("early", memory="1Gi"))
        helm3("install", "gpuslice", CHART, *values)
        install.await_serving()
        wait_until(
            lambda: warnings(namespace, "early", "GpuBudgetMissing"), "the pod that came first to be told"
        )
        controller = install.pods("controller")[0]["metadata"]["name"]
        wait_for(lambda: install.namespace.metrics(controller).value("gpuslice_unpatched_pods"), 1)
        helm3("upgrade", "gpuslice", CHART, *values)
        namespace.start(pods.pod("p", memory="1Gi"))
        namespace.kubectl("delete", "pod", "p")
        helm3("uninstall", "gpuslice")
        await_removal()
    finally:
        install.apply()
