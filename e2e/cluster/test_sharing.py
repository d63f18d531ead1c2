"""The main job: pods share a card, each within its budget."""

import json

from kit.cluster.machines import OWN_CLUSTER, Node
from kit.cluster.pods import template_of
from kit.cluster.process import WORKLOAD, answers, fills_budget, process
from kit.sizes import SLICE_MIB
from kit.waiting import wait_until
from kit.worker import OUT_OF_MEMORY


def card_of(namespace, pod, container="app"):
    (card,) = namespace.status(pod, container)["cards"]
    return card


def test_a_greedy_pod_is_refused_its_neighbour_is_untouched_and_a_third_waits(namespace, pods, install):
    cards = len(Node.all()[0].cards()) if OWN_CLUSTER else 1
    whole = install.slices() // cards * SLICE_MIB
    rest = whole - 2048
    if cards > 1:
        namespace.start(*(pods.pod(f"filler{number}", memory=f"{whole}Mi") for number in range(1, cards)))
    namespace.start(pods.pod("greedy", memory="2Gi"), pods.pod("neighbour", memory=f"{rest}Mi"))
    assert card_of(namespace, "greedy")["uuid"] == card_of(namespace, "neighbour")["uuid"]

    with process(namespace, "neighbour") as neighbour:
        assert neighbour("allocate 256") == 0
        with process(namespace, "greedy") as greedy:
            assert fills_budget(greedy("fill"), 2048)
            assert greedy("allocate 256") == OUT_OF_MEMORY
            filled = neighbour("fill")
            assert fills_budget(256 + filled, rest)

        namespace.create(pods.pod("third", memory="1Gi"))
        wait_until(
            lambda: "Insufficient gpuslice.io/slices" in namespace.events("third"), "the scheduler's verdict"
        )
        third = namespace.get("pod", "third")
        assert third["status"]["phase"] == "Pending" and "nodeName" not in third["spec"]

        namespace.kubectl("delete", "pod", "greedy", "--wait=false")
        namespace.await_ready("third")
        assert fills_budget(*answers(namespace.exec("third", *WORKLOAD, "fill")), 1024)
        assert neighbour("intact") == 1 + filled // 16


def two_users(pods, **annotations):
    containers = pods.container("a", user=1001), pods.container("b", user=2002)
    return pods.pod("p", *containers, memory="3Gi", **annotations)


def test_two_containers_share_their_pods_budget(namespace, pods):
    namespace.start(two_users(pods, reclaim="off"))
    with process(namespace, "p", "b") as second:
        with process(namespace, "p", "a") as first:
            assert first("allocate 1792") == 0
            assert second("allocate 1280") == OUT_OF_MEMORY
        wait_until(lambda: second("allocate 1280") == 0, "the first one's memory to be free")


def test_an_idle_container_makes_room_for_another_and_keeps_its_data(namespace, pods):
    namespace.start(two_users(pods))
    with process(namespace, "p", "a") as first, process(namespace, "p", "b") as second:
        assert first("allocate 1792") == 0
        assert second("allocate 1280") == 0
        assert card_of(namespace, "p", "a")["used"] <= 3072 << 20
        assert first("intact") == 1


def test_pods_created_together_each_get_their_own_grant(namespace, pods):
    budgets = {f"p{mib}": mib for mib in (768, 1024, 1280, 1536)}
    items = [pods.pod(name, memory=f"{mib}Mi") for name, mib in budgets.items()]
    namespace.kubectl("create", "--filename=-", stdin="\n".join(map(json.dumps, items)))
    namespace.await_ready(*budgets)
    assert {name: card_of(namespace, name)["budget"] >> 20 for name in budgets} == budgets


def test_a_job_completes(namespace, pods):
    pod = pods.pod("job", pods.container(command=[*WORKLOAD, "allocate 128", "allocate 1024"]), memory="1Gi")
    job = {"backoffLimit": 0, "template": template_of(pod)}
    namespace.create({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "job"}, "spec": job})
    namespace.kubectl("wait", "--for=condition=Complete", "--timeout=90s", "job/job")
    assert answers(namespace.kubectl("logs", "job/job", "--container=app")) == [0, OUT_OF_MEMORY]
    (ended,) = namespace.get("pods")["items"]
    assert ended["status"]["initContainerStatuses"][0]["state"]["terminated"]["exitCode"] == 0
