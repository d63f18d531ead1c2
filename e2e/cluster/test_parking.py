"""A process is parked only where its container has room, and woken only where its card has."""

from kit.cluster.pods import memory_limit
from kit.cluster.process import process, stranger
from kit.waiting import wait_until
from kit.worker import OUT_OF_MEMORY


def park(namespace, pod):
    """Asks for everything back, and returns what `status` then says of the pod's one process."""
    namespace.exec(pod, "gpuslice", "reclaim", "--force")
    (report,) = namespace.status(pod)["processes"]
    return report


def test_a_process_that_its_containers_memory_limit_has_no_room_for_is_not_parked(namespace, pods):
    limits = {"tight": 512, "half": 896, "roomy": 2048}
    containers = {name: pods.container(resources=memory_limit(mib)) for name, mib in limits.items()}
    namespace.start(*(pods.pod(name, container, memory="2Gi") for name, container in containers.items()))
    with process(namespace, "tight") as tight, process(namespace, "roomy") as roomy:
        assert tight("allocate 1024") == 0 and roomy("allocate 1024") == 0
        assert park(namespace, "roomy")["state"] == "parked"

        report = park(namespace, "tight")
        assert report["state"] != "parked" and report["cards"][0]["total"] >= 1024 << 20
        assert report["cannot_park"] == ["host-memory"]
        assert "raise the memory limit" in namespace.exec("tight", "gpuslice", "status")
        assert tight("intact") == 1 and roomy("intact") == 1
    # It has room for one piece at a time.
    with process(namespace, "half") as half:
        assert half("allocate 1024") == 0
        assert park(namespace, "half")["cards"][0]["swapped"] >= 512 << 20 and half("intact") == 1


def test_a_wake_onto_a_card_that_a_stranger_has_filled_is_refused_and_later_succeeds(namespace, pods, node):
    namespace.start(pods.pod("p", memory="2Gi", **{"max-wait": "500ms"}))
    with process(namespace, "p") as app:
        assert app("allocate 1024") == 0
        assert park(namespace, "p")["state"] == "parked"
        with stranger(node, namespace.status("p")["cards"][0]["uuid"]) as outsider:
            assert outsider("fill") > 2048
            assert app("allocate 16") == OUT_OF_MEMORY
            assert namespace.status("p")["processes"][0]["state"] == "parked"
        wait_until(lambda: app("allocate 16") == 0, "the card to have room")
        assert app("intact") == 2
