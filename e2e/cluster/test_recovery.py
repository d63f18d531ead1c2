"""Under a churning load each part is killed in turn. Running pods keep their limits, and new ones start."""

import re
import time

import pytest
from kit.cluster.churn import Churn
from kit.cluster.kube import is_ready
from kit.cluster.leftovers import await_clean
from kit.cluster.machines import kill_container
from kit.cluster.pods import deployment
from kit.cluster.verdict import Shape
from kit.waiting import wait_until

# The kubelet itself fails the pods that it admits while no plugin is registered.
NO_PLUGIN = "no healthy devices present|unregistered device|Node didn't have enough resource: gpuslice.io/"
# A kubelet's death cancels the starts that it had asked containerd for, in pods with no card too.
CUT_OFF = "^StartError: failed to (create|start) containerd task.*context canceled"


class Cluster:
    """Has a Deployment on each node that stands through everything."""

    def __init__(self, namespace, witnesses, install, nodes, api_server, full):
        self.namespace, self.witnesses, self.install = namespace, witnesses, install
        self.nodes, self.api_server, self.full = nodes, api_server, full
        self.churn = Churn(namespace, witnesses, burst=12 if full else 4)
        for node in nodes:
            namespace.create(
                deployment(witnesses.pod(f"standing-{node.name}", Shape(1024, cards=2), node.name))
            )
        self.standing = witnesses.await_living("standing", len(nodes))

    def assert_limits_hold(self):
        assert [witness.holds() for witness in self.standing] == [True] * len(self.nodes)

    def await_new_pods(self):
        """Waits until each node has run a pod that was made after this call."""
        first = self.churn.made

        def nodes_with_new_pods():
            named = ((re.match(r"churn-(\d+)", heard.report["pod"]), heard) for heard in self.witnesses.heard)
            return {heard.report["node"] for name, heard in named if name and int(name[1]) >= first}

        wait_until(
            lambda: len(nodes_with_new_pods()) == len(self.nodes), "new pods on every node", patience=300
        )

    def kill_plugins(self):
        self.install.kill("node")

    def kill_kubelet(self):
        with self.nodes[0].kubelet.stopped():
            self.assert_limits_hold()

    def kill_controllers(self):
        self.install.kill("controller")

    def kill_sidecars(self):
        selector = f"--selector=app in ({','.join(f'standing-{node.name}' for node in self.nodes)})"
        for pod in self.namespace.items("pods", selector):
            kill_container(pod, "gpuslice")
        self.assert_limits_hold()

        def is_back(pod):
            return is_ready(pod) and pod["status"]["initContainerStatuses"][0]["restartCount"] > 0

        wait_until(
            lambda: all(map(is_back, self.namespace.items("pods", selector))), "the sidecars", patience=180
        )

    def stop_api_server(self):
        with self.api_server.stopped():
            end = time.monotonic() + (60 if self.full else 3)
            while time.monotonic() < end:
                self.assert_limits_hold()
                time.sleep(1)
        wait_until(lambda: self.namespace.kubectl("get", "--raw=/readyz"), "the API server")

    def force_delete(self):
        wait_until(self.churn.force_delete, "pods to delete")

    def reboot(self):
        node = self.nodes[-1]
        mark = node.path("/run/gpuslice-pods/mark")
        mark.touch()
        node.reboot()
        wait_until(
            lambda: not any(w.alive for w in self.standing if w.report["node"] == node.name),
            "its pods to die",
        )
        self.standing = self.witnesses.await_living("standing", len(self.nodes))
        assert not mark.exists(), "the tmpfs must have been lost"


@pytest.mark.timeout(2400)
def test_the_cluster_recovers_from_every_blow(namespace, witnesses, install, nodes, api_server, full):
    cluster = Cluster(namespace, witnesses, install, nodes, api_server, full)
    every = [cluster.force_delete, cluster.kill_plugins, cluster.kill_controllers, cluster.kill_kubelet]
    # Sidecars come last. A kubelet that starts before the plugin has registered may take a container's
    # dead forerunner for the container, and then fails its pod. See docs/operations.md.
    every += [cluster.stop_api_server, cluster.kill_sidecars]
    # The short form saves time by not waiting for a recovery between blows.
    rounds = [[blow] for blow in every] if full else [every]
    with cluster.churn.meanwhile():
        for blows in [[], *rounds, [cluster.reboot]]:
            began = time.monotonic()
            for blow in blows:
                blow()
                cluster.assert_limits_hold()
            cluster.await_new_pods()
            cluster.assert_limits_hold()
            print(f"{[blow.__name__ for blow in blows]}: recovered in {time.monotonic() - began:.0f} s")

    failures = cluster.churn.failures
    print(f"{cluster.churn.completed} pods ran, and {len(failures)} failed:", *failures.items(), sep="\n")
    assert witnesses.verdict.faults == []
    assert {name: why for name, why in failures.items() if not re.search(f"{NO_PLUGIN}|{CUT_OFF}", why)} == {}
    namespace.kubectl("delete", "deployments,pods", "--all")
    await_clean(install, nodes)
    install.await_serving()
