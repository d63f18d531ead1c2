"""A real Prometheus scrapes the cluster under load, with the chart's configuration, rules and dashboards."""

import re
from collections import Counter
from contextlib import ExitStack

import pytest
from kit.cluster.churn import Churn
from kit.cluster.dashboards import Dashboard
from kit.cluster.inference import Inference
from kit.cluster.kube import new_namespace
from kit.cluster.process import process, stranger
from kit.cluster.prometheus import Prometheus
from kit.cluster.witnesses import Witnesses
from kit.paths import ROOT
from kit.sizes import CARD_MIB, CONTEXT_MIB, MIB
from kit.waiting import eventually, wait_for, wait_until
from kit.worker import OUT_OF_MEMORY

UNUSED = "Unused budget, and what to ask for"
MODEL = "def load(): return lambda rows: rows * 2"
CALLER = """
import gpuslice, numpy, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
double = gpuslice.model("double")
while double(numpy.ones((1, 4))).sum() == 8:
    time.sleep(0.2)
"""


@pytest.fixture(scope="module")
def prometheus(kubeconfig, own_cluster, pods, install):
    with (
        new_namespace(kubeconfig, "privileged") as namespace,
        Prometheus.running(namespace, pods, install) as prometheus,
    ):
        wait_until(lambda: len(prometheus.query("gpuslice_card_healthy", "card")) == 8, "the first scrapes")
        yield prometheus


@pytest.fixture(scope="module")
def namespace(kubeconfig, install):
    with new_namespace(kubeconfig, "privileged") as namespace:
        yield namespace


@pytest.fixture(scope="module")
def served(namespace, pods):
    """A pod that keeps calling a model in its engine."""
    inference = Inference(namespace, pods.on("node2"))
    caller = inference.container(command=["python3", "-c", CALLER])
    pod = inference.pod("served", caller, memory="1Gi", models="double: double:load")
    pod["metadata"]["annotations"]["gpuslice.io/engine-cpu"] = "100m"
    inference.modules(pod, {"double.py": MODEL})
    namespace.create(pod)


@pytest.fixture(scope="module")
def scene(served, prometheus, namespace, pods, nodes):
    """`roomy` uses little. In `tight` two processes evict each other, and then one asks for too much."""
    tight = pods.pod("tight", memory="2Gi")
    namespace.start(pods.on("node2").pod("roomy", memory="6Gi", cards="2"), tight)
    wait_until(
        lambda: (
            len(prometheus.query(f'gpuslice_pod_budget_bytes{{namespace="{namespace.name}"}}', "pod")) == 3
        ),
        "all three to be scraped",
    )
    with ExitStack() as stack:
        roomy, first, second = (
            stack.enter_context(process(namespace, pod)) for pod in ("roomy", "tight", "tight")
        )
        with Witnesses.listening(pods) as witnesses, Churn(namespace, witnesses, burst=4).meanwhile():
            assert roomy("allocate 1024") == first("allocate 1024") == second("allocate 1024") == 0
            wait_until(
                lambda: (
                    # Swaps make room enough, so the parks are forced.
                    namespace.exec("tight", "gpuslice", "reclaim", "--force")
                    and first("intact") == second("intact") == 1
                    and prometheus.query("increase(gpuslice_pod_wakes_total[1m]) > 0")
                ),
                "a wake to be scraped",
            )
            assert first("allocate 2048") == OUT_OF_MEMORY
        assert stack.enter_context(stranger(nodes[0], nodes[0].uuids()[-1]))("allocate 100") == 0
        yield namespace


def test_the_cards_figures_are_the_simulators(scene, prometheus, nodes):
    def agree():
        cards = {(node.name, card["uuid"]): card for node in nodes for card in node.cards()}
        granted = Counter({key: 0 for key in cards})
        for node, pod in [("node1", "tight"), ("node2", "roomy"), ("node2", "served")]:
            granted.update({(node, card["uuid"]): card["budget"] for card in scene.status(pod)["cards"]})
        strangers = dict.fromkeys(cards, 0) | {("node1", nodes[0].uuids()[-1]): (CONTEXT_MIB + 100) * MIB}
        shown = Dashboard.open(prometheus, "fleet")
        assert shown.column("Cards", "Capacity", "node", "card") == dict.fromkeys(cards, CARD_MIB * MIB)
        assert shown.column("Cards", "Used", "node", "card") == {
            key: card["used"] for key, card in cards.items()
        }
        assert shown.column("Cards", "Granted", "node", "card") == dict(granted)
        assert shown.column("Cards", "Strangers", "node", "card") == strangers

    eventually(agree)


@pytest.mark.parametrize("pod", ["roomy", "tight"])
def test_a_pods_figures_are_the_simulators(scene, prometheus, nodes, pod):
    (pid_namespace,) = re.findall(r"\d+", scene.exec(pod, "readlink", "/proc/self/ns/pid"))

    def agree():
        held = Counter()
        for card in (card for node in nodes for card in node.cards()):
            held[card["uuid"],] = sum(
                one["used"] for one in card["processes"] if one["pid_namespace"] == int(pid_namespace)
            )
        for metric in ("pod_used_bytes", "pod_audited_bytes", "used_bytes"):
            scraped = prometheus.query(
                f'gpuslice_{metric}{{namespace="{scene.name}", pod="{pod}"}} > 0', "card"
            )
            assert scraped and scraped == dict(+held), metric

    eventually(agree)


def test_the_fleet_view_ranks_pods_by_unused_budget_and_suggests_a_size(scene, prometheus):
    fleet = Dashboard.open(prometheus, "fleet", namespace=scene.name)

    def ranked():
        unused, suggested = (fleet.column(UNUSED, heading, "pod") for heading in ("Unused", "Suggested"))
        assert max(unused, key=unused.get) == ("roomy",)
        assert unused["roomy",] == (2 * 6144 - CONTEXT_MIB - 1024) * MIB
        assert (suggested["roomy",], suggested["tight",]) == (1792 * MIB, 3072 * MIB)

    eventually(ranked)


@pytest.mark.parametrize(("name", "pod"), [("fleet", "tight"), ("pod", "tight"), ("engine", "served")])
def test_every_query_of_a_dashboard_returns_data(scene, prometheus, name, pod):
    dashboard = Dashboard.open(prometheus, name, namespace=scene.name, pod=pod)

    def full():
        assert dashboard.empty() == []

    eventually(full)


def test_the_pod_that_ran_out_fires_its_alert_and_nothing_else_is_amiss(scene, prometheus):
    def fired():
        alerts = prometheus.query('ALERTS{pod!~"churn.*"}', "alertname", "alertstate", "namespace", "pod")
        # An earlier test's pods may have been scraped as they ended.
        assert {alert for alert in alerts if alert[2] in (scene.name, None)} == {
            ("GpuslicePodOutOfMemory", "firing", scene.name, "tight"),
            ("GpusliceStrangerOnCard", "pending", None, None),
        }

    eventually(fired)
    plugins = 'up{app_kubernetes_io_name="gpuslice", app_kubernetes_io_component="node"}'
    wait_for(lambda: prometheus.query(plugins, "node"), {("node1",): 1, ("node2",): 1})


def test_the_docs_and_the_rules_name_the_metrics_that_there_are(scene, prometheus):
    scraped = {name for name in prometheus.ask("metadata") if name.startswith("gpuslice_")}
    docs = (ROOT / "docs/metrics.md").read_text()
    rows = "".join(re.findall(r"^\| (`gpuslice_[^|]*)\|", docs, re.MULTILINE))
    assert scraped == set(re.findall(r"gpuslice_\w+", rows))
    rules = "".join(rule["query"] for group in prometheus.ask("rules")["groups"] for rule in group["rules"])
    assert set(re.findall(r"gpuslice_\w+", rules)) <= scraped
