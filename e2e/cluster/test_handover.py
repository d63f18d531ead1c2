"""A node that is set up the other way in every respect. One change of values serves all, as each is slow."""

import pytest
from kit.cluster.plugin import Plugin
from kit.cluster.process import WORKLOAD, answers, fills_budget, process, stranger
from kit.sizes import WHOLE_CARD
from kit.waiting import wait_until

CARD = WHOLE_CARD - 4
VALUES = [
    "driver.handover=cdi",
    # Without its device nodes, the plugin could not have given a card itself.
    "driver.deviceDir=/nowhere",
    "node.holdBack=1Gi",
    "node.paths.pods=/run/other-pods",
    "node.paths.builds=/var/lib/other-builds",
    "node.audit.enabled=false",
    "node.audit.evict=false",
]


@pytest.fixture(scope="module")
def plugin(install, node):
    with install.values(*VALUES):
        yield Plugin(install, node.name)


@pytest.fixture(scope="module")
def running(plugin, module_namespace, pods):
    """The namespace of the pod `p`."""
    module_namespace.start(pods.pod("p", memory="1Gi", cards="2"))
    yield module_namespace
    module_namespace.kubectl("delete", "pod", "p")


@pytest.fixture(scope="module")
def granted(running, node):
    return [node.uuids().index(card["uuid"]) for card in running.status("p")["cards"]]


def test_cdi_gives_the_pods_cards_and_no_others(running, granted):
    for container in ("app", "gpuslice"):
        devices = running.exec("p", "ls", "/dev", container=container).split()
        assert [name for name in devices if name[-1].isdigit()] == [f"nvidia{card}" for card in granted]
    assert fills_budget(*answers(running.exec("p", *WORKLOAD, "fill")), 1024)


def test_the_pods_files_come_from_the_chosen_folders(running):
    mounts = (line.split() for line in running.exec("p", "cat", "/proc/self/mountinfo").splitlines())
    sources = {fields[4]: fields[3] for fields in mounts}
    assert "/other-pods/" in sources["/run/gpuslice/shared"]
    assert "/other-builds/" in sources["/run/gpuslice/lib"]


def test_with_no_audit_a_stranger_still_lowers_the_offer_and_a_pod_does_not(plugin, running, granted, node):
    assert "hostPID" not in plugin.install.plugin(node.name)["spec"]
    plugin.await_offer(*[CARD] * 4)
    other = min({0, 1, 2, 3} - set(granted))
    labels = {"namespace": running.name, "pod": "p", "card": node.uuids()[granted[0]]}
    with process(running, "p") as app, stranger(node, node.uuids()[other]) as outsider:
        assert [app("allocate 256"), outsider("allocate 2048")] == [0, 0]
        # With its context, the stranger holds ten slices. The plugin allows the driver 64 MiB or so of that.
        plugin.await_offer(*(CARD - 9 if card == other else CARD for card in range(4)))
        wait_until(lambda: plugin.metrics().value("gpuslice_pod_used_bytes", **labels), "the pod's figure")
        assert plugin.metrics().value("gpuslice_pod_audited_bytes", **labels) is None
