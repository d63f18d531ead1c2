"""The scheduler and its extender, on two nodes of four cards of 30 slices."""

import json
import os
import socket
import ssl
import subprocess
from base64 import b64decode
from pathlib import Path

import pytest
from kit.cluster.install import CHART
from kit.cluster.kube import is_ready
from kit.cluster.plugin import PLAN, RECORD, Plugin
from kit.cluster.pods import deployment
from kit.cluster.process import process
from kit.commands import Refused, output
from kit.paths import ROOT
from kit.waiting import eventually, wait_for, wait_until

HUB = """\
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
leaderElection: {leaderElect: false}
profiles: [{schedulerName: hub}]
"""
pytestmark = pytest.mark.usefixtures("empty_cards")


def kubectl_gpuslice(kubeconfig, *options):
    path = f"PATH={ROOT / 'dist/bin'}:{os.environ['PATH']}"
    return output("env", path, f"KUBECONFIG={kubeconfig}", "kubectl", "gpuslice", *options)


def cards(namespace, name):
    """Waits until the pod's node says that it gave the planned cards, and returns them."""

    def given_as_planned():
        pod = namespace.get("pod", name)
        if "nodeName" not in pod["spec"]:
            return None
        record = json.loads(namespace.get("node", pod["spec"]["nodeName"])["metadata"]["annotations"][RECORD])
        given = set(record["given"].get(pod["metadata"]["uid"], []))
        assert not given or given == set(pod["metadata"]["annotations"][PLAN].split(","))
        return given

    return wait_until(given_as_planned, f"{name} to be given its cards")


def place(namespace, pod, **spec):
    namespace.create(pod | {"spec": pod["spec"] | spec})
    return cards(namespace, pod["metadata"]["name"])


def replicas(install):
    """Waits until exactly one of two says that it leads, and returns it and the other."""

    def ranked():
        leads = {
            install.namespace.metrics(pod["metadata"]["name"]).value("gpuslice_leader"): pod
            for pod in install.pods("controller")
            if is_ready(pod)
        }
        return set(leads) == {0, 1} and (leads[1], leads[0])

    return wait_until(ranked, "one leader")


def test_pods_are_packed_on_the_fullest_card_that_has_room(namespace, pods):
    sizes = {"first": "4Gi", "too-large": "5Gi", "tight": "2Gi", "rest": "3Gi"}
    first, too_large, tight, rest = (
        place(namespace, pods.anywhere().pod(name, memory=size)) for name, size in sizes.items()
    )
    assert first == rest != too_large == tight


@pytest.mark.parametrize(("annotations", "used"), [({}, 3), ({"placement": "pack"}, 1)])
def test_replicas_get_different_cards_unless_they_ask_to_be_packed(namespace, pods, annotations, used):
    namespace.create(deployment(pods.pod("web", memory="1Gi", **annotations), replicas=3))
    wait_until(lambda: len(namespace.items("pods")) == 3, "the replicas")
    given = [cards(namespace, pod["metadata"]["name"]) for pod in namespace.items("pods")]
    assert len(set().union(*given)) == used


def test_borrowers_that_would_compete_and_urgent_pods_get_different_cards(namespace, pods):
    def placed(name, **annotations):
        return place(namespace, pods.pod(name, memory="1Gi", **annotations))

    first, fits, competes = (
        placed(f"b{n}", **{"memory-limit": limit}) for n, limit in enumerate(["4Gi", "2Gi", "4Gi"])
    )
    assert first == fits != competes
    assert placed("urgent", priority="high") != placed("also-urgent", priority="high")


def test_a_loan_shows_in_the_nodes_record_and_in_kubectl_gpuslice(install, namespace, pods, node, kubeconfig):
    def used():
        return {card["uuid"] for card in Plugin(install, node.name).record()["cards"] if card["used"] >= 16}

    def shows_the_loan():
        (card,) = (
            card for card in json.loads(kubectl_gpuslice(kubeconfig, "--json"))["cards"] if card["pods"]
        )
        assert [card["limits"], card["borrowed"]] == [12 << 30, own["used"] - (1 << 30)]
        # Of what is borrowed, 512 MiB are promised to nobody.
        assert card["lent"] >= card["borrowed"] - (768 << 20)

    packed = {"placement": "pack", "memory-limit": "6Gi"}
    cards = place(namespace, pods.pod("lender", memory="6Gi", **packed))
    assert place(namespace, pods.pod("borrower", memory="1Gi", **packed)) == cards
    namespace.await_ready("lender", "borrower")
    with process(namespace, "borrower") as app:
        assert app("allocate 4096") == 0
        (own,) = namespace.status("borrower")["cards"]
        wait_for(used, cards)
        eventually(shows_the_loan)


def test_a_pod_chooses_or_avoids_cards(namespace, pods, nodes):
    wanted = nodes[1].uuids()[2]
    assert place(namespace, pods.anywhere().pod("p", memory="1Gi", **{"card-models": wanted})) == {wanted}
    namespace.create(pods.pod("q", memory="1Gi", **{"avoid-card-models": "simulated"}))
    wait_until(lambda: "among the models that it allows" in namespace.events("q"), "the reason")


def test_a_pending_pod_is_told_the_largest_room_and_starts_when_there_is_enough(namespace, pods):
    assert len(place(namespace, pods.pod("wide", memory="5Gi", cards="4"))) == 4
    namespace.create(pods.pod("split", memory="3Gi"))
    namespace.create(pods.anywhere().pod("huge", memory="8Gi", cards="4"))
    for name, message in [
        ("split", "needs 3072Mi on one card, and the largest room is 2560Mi"),
        ("huge", "needs 8192Mi on each of 4 cards, and the largest room is 7680Mi, on node2"),
    ]:
        wait_until(lambda name=name, message=message: message in namespace.events(name), message)
    namespace.kubectl("delete", "pod", "wide", "--wait=false")
    namespace.await_ready("split")


def test_kubectl_gpuslice_shows_each_card_and_why_a_pod_waits(namespace, pods, kubeconfig):
    def shows_both():
        overview = json.loads(kubectl_gpuslice(kubeconfig, "--json"))
        (card,) = (card for card in overview["cards"] if card["pods"])
        assert len(overview["cards"]) == 8
        assert [card[name] for name in ("uuid", "promised", "free")] == [own["uuid"], 2 << 30, 5632 << 20]
        share = {"pod": f"{namespace.name}/p", "promised": 2 << 30, "limit": 2 << 30, "used": own["used"]}
        assert card["pods"] == [share]
        assert card["used"] >= own["used"] > 512 << 20

    namespace.start(pods.pod("p", memory="2Gi"))
    namespace.create(pods.pod("huge", memory="9Gi"))
    with process(namespace, "p") as app:
        assert app("allocate 512") == 0
        (own,) = namespace.status("p")["cards"]
        eventually(shows_both)
    reason = "huge  the pod needs 9216Mi on one card, and the largest room is 7680Mi"
    wait_until(lambda: reason in kubectl_gpuslice(kubeconfig), reason)


@pytest.fixture
def priority(namespace):
    namespace.kubectl("create", "priorityclass", namespace.name, "--value=1000")
    yield namespace.name
    namespace.kubectl("delete", "priorityclass", namespace.name)


def names(namespace):
    return {pod["metadata"]["name"] for pod in namespace.items("pods")}


def test_a_higher_priority_preempts_when_that_makes_room(namespace, pods, priority):
    place(namespace, pods.pod("low", memory="5Gi", cards="4"))
    place(namespace, pods.pod("high", memory="6Gi", cards="2"), priorityClassName=priority)
    # A victim's room is free once it has ended, which is before it is deleted.
    wait_for(lambda: names(namespace), {"high"})


def test_one_unprotected_pod_is_evicted_for_room_on_a_card_and_its_replacement_waits(
    namespace, pods, priority
):
    """The node has enough slices in all, so the scheduler by itself would evict nobody."""
    guarded = pods.pod("guarded", memory="4Gi", cards="2")
    guarded["metadata"]["labels"] = {"app": "guarded"}
    namespace.start(guarded)
    namespace.kubectl("create", "poddisruptionbudget", "b", "--selector=app=guarded", "--min-available=1")
    namespace.create(deployment(pods.pod("web", memory="5Gi"), replicas=2))
    namespace.kubectl("rollout", "status", "--timeout=90s", "deployment/web")
    before = names(namespace)

    place(namespace, pods.pod("high", memory="6Gi"), priorityClassName=priority)

    (victim,) = wait_until(lambda: before - names(namespace), "a pod to be deleted")
    assert victim.startswith("web")
    events = wait_until(lambda: namespace.items("events", "--field-selector=reason=Preempted"), "the event")
    assert [event["involvedObject"]["name"] for event in events] == [victim]


def test_the_other_replica_takes_over_and_knows_what_was_bound(install, namespace, pods):
    taken = place(namespace, pods.pod("before", memory="5Gi", cards="3"))
    leader, _ = replicas(install)
    install.namespace.kubectl("delete", "pod", leader["metadata"]["name"], "--wait=false")
    assert not taken & place(namespace, pods.pod("after", memory="3Gi"))
    successor, _ = replicas(install)
    assert install.namespace.metrics(successor["metadata"]["name"]).value(
        "gpuslice_binds_total", outcome="bound"
    )


def test_the_port_that_binds_is_closed_to_the_network(install):
    address = install.pods("controller")[0]["status"]["podIP"]
    socket.create_connection((address, 8443)).close()
    for port in (19480, 8444):
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((address, port))


def assert_limits_are_bounded_at_one_card_and_pods_lend(namespace, pods, card):
    def borrower(name, limit):
        return pods.pod(name, memory="1Gi", **{"memory-limit": limit, "card-models": card})

    place(namespace, borrower("first", "6Gi"))
    namespace.create(borrower("second", "2Gi"))
    wait_until(lambda: "would exceed scheduler.maxLimitRatio" in namespace.events("second"), "the reason")
    namespace.annotate("first", "memory-limit=5Gi")
    assert cards(namespace, "second") == {card}
    with pytest.raises(Refused, match="scheduler.maxLimitRatio allows; write at most 5632Mi"):
        namespace.annotate("first", "memory-limit=6Gi")

    assert namespace.get("pod", "ours")["metadata"]["annotations"]["gpuslice.io/lend"] == "true"
    namespace.annotate("ours", "lend=false")


def test_other_values_and_a_listed_scheduler_that_reaches_the_standby(
    install, namespace, pods, kubeconfig, tmp_path
):
    """One change of the values serves all, as it takes long."""
    values = ["scheduler.policy=spread", "scheduler.maxLimitRatio=1", "pods.lend=true"]
    with install.values(*values, "scheduler.others.callingExtender={hub}"):
        _, standby = replicas(install)
        url = f"https://{standby['status']['podIP']}:8444"
        secret = wait_until(
            lambda: install.namespace.get("secret", "gpuslice-extender").get("data"), "a certificate"
        )
        for name, content in secret.items():
            (tmp_path / name).write_bytes(b64decode(content))

        stranger = ssl.create_default_context(cafile=tmp_path / "tls.crt")
        stranger.check_hostname = False
        connection = socket.create_connection((standby["status"]["podIP"], 8444))
        with (
            stranger.wrap_socket(connection) as tls,
            pytest.raises(ssl.SSLError, match="certificate required"),
        ):
            tls.recv(1)

        example = Path(CHART, "examples/other-scheduler.yaml").read_text()
        example = example.replace("https://gpuslice.gpuslice.svc:8444", url)
        example = example.replace("/etc/gpuslice-extender", str(tmp_path))
        example = example.replace(".gpuslice.svc", f".{install.namespace.name}.svc")
        (tmp_path / "config").write_text(f"{HUB}clientConnection: {{kubeconfig: {kubeconfig}}}\n{example}")
        with subprocess.Popen(["kube-scheduler", f"--config={tmp_path}/config", "--secure-port=0"]) as hub:
            try:
                ours = place(namespace, pods.pod("ours", memory="1Gi", cards="2"))
                theirs = place(namespace, pods.pod("theirs", memory="1Gi", cards="2"), schedulerName="hub")
            finally:
                hub.kill()
        assert len(ours | theirs) == 4
        assert namespace.get("pod", "theirs")["spec"]["schedulerName"] == "hub"
        namespace.kubectl("delete", "pod", "theirs")
        assert_limits_are_bounded_at_one_card_and_pods_lend(namespace, pods, min(theirs))
