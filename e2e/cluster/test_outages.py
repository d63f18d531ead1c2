"""With a part of gpuslice or Kubernetes down, nothing runs unlimited and nothing else is held up."""

import time

import pytest
from kit.cluster.process import READ_MAPS, WORKLOAD, answers, fills_budget
from kit.commands import Refused
from kit.waiting import wait_until


def is_held_to(namespace, pod, mib):
    return fills_budget(*answers(namespace.exec(pod, *WORKLOAD, "fill")), mib)


def test_with_the_webhook_down_plain_pods_start_and_annotated_ones_are_refused(namespace, pods, install):
    namespace.create(pods.pod("earlier", memory="1Gi"))
    with install.without_controller():
        with pytest.raises(Refused, match='failed calling webhook "inject.gpuslice.io"'):
            namespace.create(pods.pod("annotated", memory="1Gi"))
        namespace.start(pods.pod("plain"))
        namespace.kubectl("label", "pod", "earlier", "still=editable")


def test_with_no_plugin_limits_hold_and_a_pod_of_no_cards_gets_the_shim(namespace, pods, install):
    namespace.start(pods.pod("earlier", memory="1Gi"))
    with install.without_plugin():
        assert is_held_to(namespace, "earlier", 1024)
        namespace.start(pods.pod("no-card", cards="0"))
        assert "/run/gpuslice/lib/libgpuslice.so" in namespace.exec("no-card", *READ_MAPS)
        assert namespace.status("no-card")["cards"] == []
    statuses = namespace.get("pod", "no-card")["status"]["initContainerStatuses"]
    assert [(list(status["state"]), status["restartCount"]) for status in statuses] == [
        (["terminated"], 0),
        (["running"], 0),
    ]


def test_after_the_kubelet_restarts_old_and_new_pods_have_their_limits(namespace, pods, install, node):
    def registrations():
        return install.log("node", node.name).count(" is registered")

    namespace.start(pods.pod("earlier", memory="1Gi"))
    before = wait_until(registrations, "the plugin's log")
    node.kubelet.restart()
    wait_until(lambda: registrations() >= before + 2, "both resources to register again")
    namespace.start(pods.pod("later", memory="2Gi"))
    assert is_held_to(namespace, "earlier", 1024) and is_held_to(namespace, "later", 2048)


def test_a_plugin_that_hears_of_a_pod_late_still_gives_it_all_its_cards(namespace, pods, install, node):
    with node.deafened(install.plugin(node.name)):
        namespace.create(pods.pod("wide", memory="1Gi", cards="4"))
        wait_until(lambda: "nodeName" in namespace.get("pod", "wide")["spec"], "the pod to be bound")
        time.sleep(5)
        assert "startTime" not in namespace.get("pod", "wide")["status"], "the kubelet must be kept waiting"
    namespace.await_ready("wide")
    assert len(namespace.status("wide")["cards"]) == 4
