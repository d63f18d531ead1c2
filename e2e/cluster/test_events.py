"""What `kubectl describe` and one scrape of the node say about a pod that runs out."""

from kit.cluster.plugin import Plugin, warnings
from kit.cluster.process import process
from kit.waiting import wait_until
from kit.worker import OUT_OF_MEMORY


def test_refusals_make_one_event_and_the_pods_figures_last_as_long_as_it(install, namespace, pods, node):
    plugin, labels = Plugin(install, node.name), {"namespace": namespace.name, "pod": "p"}
    namespace.start(pods.pod("p", memory="2Gi"))
    with process(namespace, "p") as app:
        assert [app("allocate 1024"), app("allocate 1024")] == [0, OUT_OF_MEMORY]
        wait_until(lambda: "GpuOutOfMemory" in namespace.kubectl("describe", "pod", "p"), "the event")
        assert [app("allocate 4096") for _ in range(20)] == [OUT_OF_MEMORY] * 20
        plugin.await_metric("gpuslice_pod_refusals_total", 21, **labels)
        metrics, (card,) = plugin.metrics(), namespace.status("p")["cards"]
        (really,) = (real["used"] for real in node.cards() if real["uuid"] == card["uuid"])

    figures = ["budget", "used", "peak", "audited", "context", "parked"]
    scraped = [metrics.value(f"gpuslice_pod_{name}_bytes", **labels, card=card["uuid"]) for name in figures]
    assert scraped == [2 << 30, really, card["peak"], really, really - (1 << 30), 0]
    assert metrics.value("gpuslice_pod_unenforced", **labels) == 0
    (message,) = warnings(namespace, "p", "GpuOutOfMemory")
    assert f"{really >> 20} MiB of 2048 MiB on {card['uuid']}" in message and '"python3" (pid' in message
    assert "of 1024 MiB, was refused" in message and "No other process holds memory" in message

    namespace.kubectl("delete", "pod", "p")
    plugin.await_metric("gpuslice_pod_budget_bytes", None, **labels)
