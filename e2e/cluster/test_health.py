"""Each card is offered or withheld by itself, and comes back."""

import subprocess
import sys
from pathlib import Path

import pytest
from kit.cluster.kube import is_ready
from kit.cluster.plugin import Plugin
from kit.sizes import WHOLE_CARD
from kit.waiting import wait_until

RIVAL = Path(__file__).with_name("workloads") / "rival.py"
DRA_DRIVER = RIVAL.with_name("dra_driver.py")


@pytest.fixture
def plugin(install, node):
    plugin = Plugin(install, node.name)
    plugin.await_offer(*[WHOLE_CARD] * 4)
    yield plugin
    for card in range(4):
        node.simctl("set", str(card), "healthy")
    plugin.await_offer(*[WHOLE_CARD] * 4)
    plugin.await_allocatable(4 * WHOLE_CARD)


def test_a_hardware_xid_withholds_its_card_for_a_while_and_an_applications_does_not(plugin, node):
    for card, xid in enumerate([13, 31, 43, 48]):
        node.simctl("xid", str(card), str(xid))
    assert "Xid 48" in plugin.await_offer(WHOLE_CARD, WHOLE_CARD, WHOLE_CARD, 0)[3]
    plugin.await_offer(*[WHOLE_CARD] * 4)


def test_a_lost_card_takes_none_of_its_siblings_room(plugin, node, namespace, pods):
    whole = f"{WHOLE_CARD * 256}Mi"
    namespace.start(pods.pod("stranded", memory=whole))
    lost = node.uuids().index(namespace.status("stranded")["cards"][0]["uuid"])
    node.simctl("set", str(lost), "lost")
    notes = plugin.await_offer(*(0 if card == lost else WHOLE_CARD for card in range(4)))
    assert "does not answer" in notes[lost]
    plugin.await_metric("gpuslice_card_healthy", 0, card=node.uuids()[lost])
    namespace.start(pods.pod("rest", memory=whole, cards="3"))


def test_a_plugin_whose_cards_are_all_lost_is_not_ready(plugin, install, node):
    for card in range(4):
        node.simctl("set", str(card), "lost")
    wait_until(lambda: not any(map(is_ready, install.pods("node", node.name))), "the probe to fail")
    node.simctl("set", "0", "healthy")
    plugin.await_metric("gpuslice_node_offering_cards", 1)


def test_cards_that_cannot_be_shared_or_are_anothers_are_left_out_with_the_reason(plugin, install, node):
    for card, condition in enumerate(["mig", "no-memory-query", "reset-required"]):
        node.simctl("set", str(card), condition)
    folder = "/var/lib/kubelet/device-plugins"
    with subprocess.Popen(
        node.command(sys.executable, RIVAL, folder, node.uuids()[3]), stdin=subprocess.PIPE
    ):
        notes = plugin.await_offer(0, 0, 0, 0)
        plugin.await_allocatable(0)
    reasons = ["MIG mode", "size of its memory", "reset", "offers it as nvidia.com/gpu"]
    log = install.log("node", node.name)
    assert all(reason in note and note in log for reason, note in zip(reasons, notes)), notes

    # A new plugin starts with those cards as they are, and has never seen the rival.
    install.namespace.kubectl("delete", "pod", install.plugin(node.name)["metadata"]["name"])
    plugin.await_offer(0, 0, 0, WHOLE_CARD)


def test_an_exclusive_card_and_one_that_a_dra_pod_holds_are_left_out(plugin, install, node, namespace, pods):
    def create(kind, **spec):
        head = {"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": {"name": "nvidia"}}
        return namespace.create(head | {"spec": spec})

    node.simctl("set", "0", "exclusive")
    create("DeviceClass")
    claim = create(
        "ResourceClaim", devices={"requests": [{"name": "card", "exactly": {"deviceClassName": "nvidia"}}]}
    )
    pool = {"name": node.name, "generation": 1, "resourceSliceCount": 1}
    pod = pods.pod("claimant", pods.container(resources={"claims": [{"name": "card"}]}))
    pod["spec"]["resourceClaims"] = [{"name": "card", "resourceClaimName": "nvidia"}]
    driver = node.command(sys.executable, "-B", DRA_DRIVER, claim["metadata"]["uid"], node.name, "gpu-2")
    with subprocess.Popen(driver, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as running:
        # A pod that comes before the driver is tried again only after a minute.
        assert "NotifyRegistrationStatus\n" in running.stdout
        create(
            "ResourceSlice",
            driver="gpu.nvidia.com",
            nodeName=node.name,
            pool=pool,
            devices=[{"name": "gpu-2"}],
        )
        namespace.start(pod)
        notes = plugin.await_offer(0, WHOLE_CARD, 0, WHOLE_CARD)
        namespace.kubectl("delete", "pod/claimant", "deviceclass/nvidia", "resourceslice/nvidia")
    assert "allows one process" in notes[0] and "ResourceClaim" in notes[2]
    # A new plugin does not wait for the rival to stay away.
    install.namespace.kubectl("delete", "pod", install.plugin(node.name)["metadata"]["name"])
