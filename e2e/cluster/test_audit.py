"""What the node does about memory that no shim holds to a budget."""

import pytest
from kit.cluster.plugin import Plugin, warnings
from kit.cluster.process import UNSHIMMED, WORKLOAD, process, stranger
from kit.sizes import CONTEXT_MIB, MIB, WHOLE_CARD
from kit.waiting import wait_until


@pytest.fixture
def plugin(install, node):
    return Plugin(install, node.name)


def test_a_program_without_the_shim_is_named_and_its_pod_evicted_once_over_budget(plugin, namespace, pods):
    def holding(mib):
        program = [
            *WORKLOAD[:2],
            WORKLOAD[2] + "\nimport signal; signal.signal(15, lambda *_: sys.exit()); signal.pause()",
        ]
        return pods.container(command=["python3", "-c", UNSHIMMED, *program, f"allocate {mib}"])

    evictions = plugin.metrics().value("gpuslice_evictions_total")
    namespace.start(
        pods.pod("within", holding(256), memory="1Gi"), pods.pod("over", holding(1024), memory="1Gi")
    )
    plugin.await_metric("gpuslice_pod_over_budget", 1, namespace=namespace.name, pod="over")
    namespace.kubectl("wait", "--for=delete", "--timeout=90s", "pod/over")

    held = f"{1024 + CONTEXT_MIB} MiB of GPU-"
    for reason in ("GpuOverBudget", "GpuBudgetEviction"):
        (message,) = wait_until(lambda reason=reason: warnings(namespace, "over", reason), reason)
        assert held in message and "its budget is 1024 MiB" in message
    (message,) = wait_until(lambda: warnings(namespace, "within", "GpuBudgetUnenforced"), "the event")
    assert "(pid 1)" in message and not warnings(namespace, "within", "GpuOverBudget")
    metrics, within = plugin.metrics(), {"namespace": namespace.name, "pod": "within"}
    figures = ["unenforced", "over_budget", "used_bytes", "audited_bytes"]
    assert [metrics.value(f"gpuslice_pod_{name}", **within) for name in figures] == [
        1,
        0,
        0,
        (256 + CONTEXT_MIB) * MIB,
    ]
    plugin.await_metric("gpuslice_evictions_total", evictions + 1)


def test_a_tampered_ledger_is_reported_and_spares_the_neighbours_figures(plugin, namespace, pods):
    namespace.start(pods.pod("tamperer", memory="1Gi"), pods.pod("neighbour", memory="1280Mi"))
    with process(namespace, "tamperer") as app:
        assert app("allocate 256") == 0
        namespace.exec(
            "tamperer", "sh", "-c", "echo garbage | dd of=/run/gpuslice/shared/ledger conv=notrunc"
        )
        (message,) = wait_until(lambda: warnings(namespace, "tamperer", "GpuBudgetUnenforced"), "the event")
        assert "ledger was overwritten" in message
        ours = {"namespace": namespace.name}
        plugin.await_metric("gpuslice_pod_audited_bytes", (256 + CONTEXT_MIB) * MIB, **ours, pod="tamperer")
        metrics = plugin.metrics()
    assert [
        metrics.value("gpuslice_pod_used_bytes", **ours, pod=pod) for pod in ("tamperer", "neighbour")
    ] == [None, 0]


def test_a_strangers_memory_lowers_what_its_card_offers_while_it_is_held(plugin, node):
    card = node.uuids()[1]
    with stranger(node, card) as outsider:
        assert outsider("allocate 2048") == 0
        left = (8192 - 300 - 2048 - CONTEXT_MIB) // 256
        assert "outside every budget" in plugin.await_offer(WHOLE_CARD, left, WHOLE_CARD, WHOLE_CARD)[1]
        plugin.await_allocatable(3 * WHOLE_CARD + left)
        plugin.await_metric("gpuslice_card_stranger_bytes", (2048 + CONTEXT_MIB) * MIB, card=card)
    plugin.await_offer(*[WHOLE_CARD] * 4)
    plugin.await_allocatable(4 * WHOLE_CARD)


def test_a_pod_whose_driver_hides_its_processes_is_not_blamed_for_its_estimate(plugin, namespace, pods):
    old_driver = pods.container(env=[{"name": "GPU_SIMULATOR_NVML_PIDS", "value": "host"}])
    namespace.start(
        pods.pod("estimated", old_driver, memory="2Gi"), pods.pod("far-over", old_driver, memory="2Gi")
    )
    with process(namespace, "estimated") as near, process(namespace, "far-over") as far:
        assert near("fill") > 0 and far("fill") > 0
        assert near("load 400") == far("load 700") == 0
        plugin.await_metric("gpuslice_pod_over_budget", 1, pod="far-over")
        figures = plugin.metrics()
        assert figures.value("gpuslice_pod_audited_bytes", pod="estimated") > 2048 * MIB
        assert figures.value("gpuslice_pod_over_budget", pod="estimated") == 0
