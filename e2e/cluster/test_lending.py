"""Pods that lend each other memory, all on one card."""

import os
import random
import signal
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from kit.cluster.builds import OLD_BUILD, altered_copy, installed
from kit.cluster.install import LITTLE_CPU
from kit.cluster.kube import is_ready
from kit.cluster.machines import container_id, kill_container
from kit.cluster.plugin import Plugin, warnings
from kit.cluster.pods import memory_limit
from kit.cluster.process import fills_budget, process
from kit.cluster.tenants import Tenants, one_card
from kit.commands import Refused
from kit.sizes import GIB
from kit.waiting import wait_for, wait_until
from kit.worker import OUT_OF_MEMORY

# The simulator copies every byte in a swap and none in a park, so the large pods park.
PARKS = {"swap": "false"}
STOP = "import os, signal; os.kill(-1, signal.SIGSTOP)"
LEDGER = "ledger = open('/run/gpuslice/shared/ledger', 'r+b')\n"
# The place of the charges is in sidecar/ledger/tests/layout-v1.txt.
LIE = LEDGER + "ledger.seek(12288); ledger.write(bytes(131072))"
TRUNCATE = LEDGER + "ledger.truncate(0)"


@pytest.fixture(scope="module")
def plugin(install, node):
    plugin = Plugin(install, node.name)
    with one_card(plugin, node, 16):
        yield plugin
        wait_for(lambda: node.cards()[0]["used"], 0)


@pytest.fixture(autouse=True)
def never_overfilled(plugin, node):
    wait_for(lambda: node.cards()[0]["used"], 0)
    before = node.cards()[0]["refusals"]
    yield
    assert node.cards()[0]["refusals"] == before, "the card itself had to refuse"


def evictions(namespace):
    events = namespace.items("events")
    return [event["involvedObject"]["name"] for event in events if event["reason"].endswith("Eviction")]


def send(node, pod, container, number):
    node.ctr("tasks", "kill", f"--signal={int(number)}", container_id(pod, container))


@contextmanager
def stopped(node, pod, container):
    send(node, pod, container, signal.SIGSTOP)
    try:
        yield
    finally:
        send(node, pod, container, signal.SIGCONT)


def test_twenty_pods_with_limits_of_5_gib_all_work_on_one_card(namespace, pods, node, install):
    names = [f"notebook-{number}" for number in range(20)]
    notebook = {"memory": "768Mi", "memory-limit": "5Gi"} | PARKS
    with install.values(LITTLE_CPU):
        namespace.start(*(pods.pod(name, **notebook) for name in names))
    with ExitStack() as stack:
        notebooks = [stack.enter_context(process(namespace, name)) for name in names]
        assert [[order("allocate 1024") for _ in range(4)] for order in notebooks] == [[0] * 4] * 20
        assert [order("intact") for order in 2 * notebooks] == [4] * 40
        assert node.cards()[0]["used"] > 13 * GIB
    assert evictions(namespace) == []


def test_terms_follow_edits_and_a_paused_pod_hears_who_needed_its_memory(namespace, pods, plugin):
    namespace.start(pods.pod("owner", memory="14Gi", **PARKS), pods.pod("guest", memory="1Gi", **PARKS))

    def guest():
        return namespace.status("guest")["cards"][0]

    with process(namespace, "guest") as borrow, process(namespace, "owner") as own:
        assert borrow("allocate 8192") == OUT_OF_MEMORY
        namespace.annotate("guest", "memory-limit=10Gi")
        namespace.annotate("owner", "lend=true")
        wait_until(lambda: borrow("allocate 8192") == 0, "the edits to take effect")
        plugin.await_metric("gpuslice_pod_borrowed_bytes", guest()["borrowed"], pod="guest")
        assert guest()["borrowed"] > 7 * GIB
        wait_until(lambda: plugin.metrics().value("gpuslice_pod_lent_bytes", pod="owner"), "the loan to show")

        borrow("work")
        assert own("allocate 12288") == 0
        (why,) = wait_until(lambda: warnings(namespace, "guest", "GpuPaused"), "an event")
        assert f"{namespace.name}/owner needs" in why
        assert (borrow("intact"), own("intact")) == (1, 1)

        with pytest.raises(Refused, match="less than the budget"):
            namespace.annotate("guest", "memory-limit=900Mi")
        namespace.annotate("guest", "memory-limit=2Gi", "priority=low")
        wait_until(lambda: guest()["used"] <= guest()["limit"] == 2 * GIB, "the lower limit to hold")
        assert namespace.status("guest")["terms"]["priority"] == "low"


def test_a_pod_that_could_not_be_parked_in_its_host_memory_does_not_borrow(namespace, pods):
    app = pods.container(resources=memory_limit(1024))
    namespace.start(pods.pod("tight", app, memory="3Gi", **{"memory-limit": "6Gi"}, **PARKS))
    with process(namespace, "tight") as order:
        assert [order("allocate 2300"), order("allocate 512")] == [0, OUT_OF_MEMORY]
        wait_until(
            lambda: "too little host memory" in namespace.exec("tight", "gpuslice", "status"), "a note"
        )


def test_borrowers_that_will_not_give_back_are_evicted_and_the_owner_is_served(namespace, pods):
    faults = {"liar": LIE, "stopped": "", "truncater": TRUNCATE}
    guests = [pods.pod(name, memory="768Mi", **{"memory-limit": "5Gi"}, **PARKS) for name in faults]
    namespace.start(pods.pod("owner", memory="13Gi", lend="true", **PARKS), *guests)
    with ExitStack() as stack:
        for name in faults:
            assert stack.enter_context(process(namespace, name))("allocate 3072") == 0
        for name, fault in faults.items():
            namespace.exec(name, "python3", "-c", f"{STOP}\n{fault}")
        with process(namespace, "owner") as own:
            assert own("allocate 12672") == 0
    wait_for(lambda: sorted(evictions(namespace)), sorted(faults))
    assert f"{namespace.name}/owner needs" in warnings(namespace, "stopped", "GpuLoanEviction")[0]


KINDS = {
    "owner": (4096, 3400, {"lend": "true"} | PARKS),
    "plain": (1024, 256, {}),
    "swapper": (768, 384, {"memory-limit": "2Gi"}),
    "large": (1024, 7000, {"memory-limit": "10Gi"} | PARKS),
    "middle": (2048, 6000, {"memory-limit": "10Gi"} | PARKS),
    "small": (768, 4000, {"memory-limit": "10Gi"} | PARKS),
}


@pytest.mark.timeout(3000)
def test_a_soak_of_kills_stops_edits_and_an_upgrade_harms_no_other_pod(
    namespace, pods, node, install, full, tmp_path
):
    seed = int(os.environ.get("LENDING_SEED", "1"))
    chance, tenants = random.Random(seed), Tenants(namespace, pods, seed)

    def any_pod():
        """A ready one, as the kubelet waits longer each time before it restarts a sidecar."""

        def ready():
            return [
                pod
                for pod in namespace.items("pods")
                if is_ready(pod) and pod["metadata"]["name"] in tenants.names
            ]

        return chance.choice(wait_until(ready, "a ready pod"))

    def replace_pod():
        pod = any_pod()
        name = pod["metadata"]["name"]
        tenants.latest(name)
        kill_container(pod, "app")
        namespace.kubectl("delete", "pod", name, "--wait=false")
        tenants.names.remove(name)
        tenants.add(kind := name.partition("-")[0], *KINDS[kind])

    def stop(pod, container):
        with stopped(node, pod, container):
            time.sleep(chance.uniform(1, 7 if full else 4))

    def lower_limit():
        name = chance.choice([name for name in tenants.names if name.startswith(("large", "middle"))])
        namespace.annotate(name, "memory-limit=3Gi")
        time.sleep(chance.uniform(1, 3))
        namespace.annotate(name, "memory-limit=10Gi")

    def stop_lending():
        name = chance.choice([name for name in tenants.names if not name.startswith("plain")])
        namespace.annotate(name, "lend=false")
        time.sleep(chance.uniform(1, 3))
        namespace.annotate(name, "lend=true")

    blows = [
        replace_pod,
        lower_limit,
        stop_lending,
        lambda: kill_container(any_pod(), "gpuslice"),
        lambda: kill_container(install.plugin(node.name), "node"),
        lambda: stop(any_pod(), "app"),
        lambda: stop(any_pod(), "gpuslice"),
        lambda: stop(install.plugin(node.name), "node"),
    ]

    def strike():
        for blow in chance.sample(blows, len(blows)):
            blow()
            time.sleep(chance.uniform(0, 1))
            install.plugin(node.name)
        tenants.await_rounds(1)
        if full:
            # The kubelet restarts a new pod's container at once.
            install.namespace.kubectl("delete", "pod", install.plugin(node.name)["metadata"]["name"])
            install.await_serving()

    with installed(install, altered_copy(tmp_path)):
        for kind, shape in KINDS.items():
            tenants.add(kind, *shape)
        tenants.await_rounds(1)
        for _ in range(5 if full else 1):
            strike()
    for _ in range(5 if full else 0):
        strike()
    tenants.await_rounds(2)
    assert evictions(namespace) == []
    assert namespace.items("events", "--field-selector=reason=GpuPaused")


@pytest.mark.skipif(not OLD_BUILD, reason="it needs GPUSLICE_TEST_OLD_BUILD, a release that cannot lend")
def test_a_pod_of_an_earlier_release_keeps_its_budget_and_has_no_more(namespace, pods, install):
    with installed(install, Path(OLD_BUILD)):
        namespace.start(pods.pod("old", memory="8Gi"))
    with pytest.raises(Refused, match="created under an earlier gpuslice"):
        namespace.annotate("old", "lend=true")
    namespace.start(pods.pod("new", memory="1Gi", **{"memory-limit": "15Gi"}, **PARKS))
    with process(namespace, "new") as new, process(namespace, "old") as old:
        assert [new("allocate 7000"), new("allocate 1024")] == [0, OUT_OF_MEMORY]
        assert fills_budget(old("fill"), 8192) and namespace.status("new")["counters"]["wakes"] == 0
