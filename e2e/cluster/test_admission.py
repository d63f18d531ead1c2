"""What the webhooks refuse, as kubectl's user sees it."""

import pytest
from kit.cluster.install import ACCESS, SLICES
from kit.cluster.pods import memory_limit
from kit.commands import Refused
from kit.waiting import eventually, wait_until


def refusal(namespace, pod):
    with pytest.raises(Refused) as refused:
        namespace.admit(pod)
    return str(refused.value)


def held(pod):
    """No scheduler takes it."""
    pod["spec"]["schedulingGates"] = [{"name": "example.com/held"}]
    return pod


@pytest.mark.parametrize(
    ("size", "cause", "spelling"),
    [
        ("", "is empty", "4Gi"),
        ("0", "is zero", "4Gi"),
        ("-8Gi", "is negative", "did you mean 8Gi?"),
        ("4096", "has no unit", "did you mean 4096Mi?"),
        ("500m", "m is milli", "did you mean "),
        ("99999999999999999999Gi", "is too large", "4Gi"),
        ("2Mi", "smaller than one CUDA context", "did you mean 2Gi?"),
    ],
)
def test_a_bad_size_is_refused_with_its_cause_and_spelling(module_namespace, pods, size, cause, spelling):
    message = refusal(module_namespace, pods.pod("p", memory=size))
    assert "gpuslice.io/memory: " in message and cause in message and spelling in message


def test_an_unknown_annotation_is_refused_with_the_nearest(module_namespace, pods):
    message = refusal(module_namespace, pods.pod("p", memroy="4Gi"))
    assert "gpuslice.io/memroy: no such annotation; did you mean gpuslice.io/memory?" in message


def test_an_unlisted_scheduler_is_refused_with_the_fix(module_namespace, pods):
    pod = pods.pod("p", memory="1Gi")
    pod["spec"]["schedulerName"] = "volcano"
    assert "scheduler.others.singleCard" in refusal(module_namespace, pod)


@pytest.mark.parametrize(("kind", "resource"), [("containers", ACCESS), ("initContainers", SLICES)])
def test_a_request_by_hand_with_no_annotation_is_refused(module_namespace, pods, kind, resource):
    pod = pods.pod("p")
    pod["spec"][kind] = [pods.container("own", resources={"limits": {resource: "0"}})]
    module_namespace.admit(pod)
    pod["spec"][kind][0]["resources"]["limits"][resource] = "1"
    assert f"requests {resource}, and the pod has no" in refusal(module_namespace, pod)


def test_a_pod_is_steered_to_the_cards_and_cannot_choose_one(module_namespace, pods):
    pod = pods.pod("p", memory="1Gi")
    del pod["spec"]["tolerations"]
    pod["metadata"]["annotations"]["placement.gpuslice.io/plan"] = "GPU-mine"
    admitted = module_namespace.admit(pod)
    assert admitted["spec"]["schedulerName"] == "gpuslice"
    assert {"key": "nvidia.com/gpu", "operator": "Exists"} in admitted["spec"]["tolerations"]
    assert admitted["metadata"]["annotations"].keys().isdisjoint(["placement.gpuslice.io/plan"])


def test_a_spec_that_asks_to_see_every_card_is_refused(module_namespace, pods):
    app = pods.container(env=[{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}])
    assert "sets NVIDIA_VISIBLE_DEVICES" in refusal(module_namespace, pods.pod("p", app, memory="1Gi"))


def test_a_network_card_of_nvidias_may_be_requested_and_a_whole_gpu_may_not(module_namespace, pods):
    def requesting(resource):
        return pods.pod("p", pods.container(resources={"limits": {resource: "1"}}), memory="1Gi")

    (app,) = module_namespace.admit(requesting("nvidia.com/hostdev"))["spec"]["containers"]
    assert app["resources"]["limits"] == {"nvidia.com/hostdev": "1", ACCESS: "1"}
    assert "requests nvidia.com/gpu" in refusal(module_namespace, requesting("nvidia.com/gpu"))


@pytest.mark.parametrize(
    "annotations", [{"memory": "125Gi", "cards": "2"}, {"cards": "0"}, {"memory": "1Gi", "models": "a: m:f"}]
)
def test_a_copy_of_an_admitted_pod_is_admitted_unchanged(module_namespace, pods, annotations):
    admitted = module_namespace.admit(pods.pod("p", **annotations))
    assert admitted["spec"]["initContainers"][-1]["name"] == "gpuslice"
    assert module_namespace.admit(admitted)["spec"] == admitted["spec"]


def test_the_budget_is_counted_once_and_rounded_up(module_namespace, pods):
    spec = module_namespace.admit(pods.pod("p", pods.container("a"), pods.container("b"), memory="1025Mi"))[
        "spec"
    ]
    limits = [container["resources"]["limits"] for container in spec["initContainers"] + spec["containers"]]
    assert [(each.get(SLICES), each.get(ACCESS)) for each in limits] == [
        ("5", None),
        (None, "1"),
        (None, "1"),
    ]


@pytest.mark.parametrize(
    ("before", "change"),
    [({}, "memory=1Gi"), ({"memory": "1Gi"}, "memory=2Gi"), ({"memory": "1Gi"}, "memory-")],
)
def test_annotating_an_existing_pod_is_refused(namespace, pods, before, change):
    namespace.create(held(pods.pod("p", **before)))
    namespace.kubectl("annotate", "pod", "p", "example.com/note=allowed")
    with pytest.raises(Refused, match="take effect when a pod is created"):
        namespace.annotate("p", change)


def test_the_terms_of_an_existing_pod_may_be_edited_but_not_spoilt(namespace, pods):
    namespace.create(held(pods.pod("p", memory="2Gi")))
    namespace.annotate(
        "p", "memory-limit=4Gi", "lend=false", "max-pause=1m", "priority=high", "compute-weight=5"
    )
    for change, cause in [
        ("memory-limit=1Gi", "1024 MiB is less than the budget of 2048 MiB"),
        ("memory-limit=900Gi", "more than the largest card that the pod may get"),
        ("priority=urgent", "is not a priority"),
        ("priorty=low", "did you mean gpuslice.io/priority?"),
    ]:
        with pytest.raises(Refused, match=cause):
            namespace.annotate("p", change)
    namespace.annotate("p", "memory-limit-", "priority-")


def test_a_limit_above_every_card_is_refused_and_one_with_no_room_to_swap_gets_a_warning(
    module_namespace, pods
):
    too_large = pods.pod("p", memory="1Gi", **{"memory-limit": "900Gi"})
    assert "more than the largest card" in refusal(module_namespace, too_large)

    def admit_strictly(host_mib):
        pod = pods.pod(
            "p", pods.container(resources=memory_limit(host_mib)), memory="1Gi", **{"memory-limit": "5Gi"}
        )
        module_namespace.create(pod, "--dry-run=server", "--warnings-as-errors")

    admit_strictly(6144)
    with pytest.raises(Refused, match="too little to swap out the 5120 MiB that it may use"):
        admit_strictly(2048)


def test_a_namespace_gives_defaults_and_maximums(namespace, pods):
    policy = ["default-memory=2Gi", "max-memory=4Gi", "default-memory-limit=5Gi", "max-memory-limit=6Gi"]
    policy = [f"gpuslice.io/{each}" for each in [*policy, "max-priority=normal"]]
    namespace.kubectl("annotate", "namespace", namespace.name, *policy)
    admitted = wait_until(lambda: namespace.create(held(pods.pod("p", cards="1"))), "the default")
    assert admitted["spec"]["initContainers"][0]["resources"]["limits"][SLICES] == "8"
    assert admitted["metadata"]["annotations"]["gpuslice.io/memory-limit"] == "5Gi"
    assert "allows at most 4096 MiB" in refusal(namespace, pods.pod("q", memory="5Gi"))
    assert "allows at most normal" in refusal(namespace, pods.pod("q", priority="high"))
    for change, cause in [("memory-limit=7Gi", "at most 6144 MiB"), ("priority=high", "at most normal")]:
        with pytest.raises(Refused, match=cause):
            namespace.annotate("p", change)


def test_the_sidecar_fits_a_limit_range(namespace, pods):
    limits = [{"type": "Container", "min": {"memory": "128Mi"}, "max": {"memory": "1Gi", "cpu": "500m"}}]
    namespace.create(
        {"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "r"}, "spec": {"limits": limits}}
    )

    def sidecars_memory(**annotations):
        admitted = namespace.admit(pods.pod("p", **annotations))
        return admitted["spec"]["initContainers"][-1]["resources"]["limits"]["memory"]

    def both_fit():
        assert [sidecars_memory(cards="0"), sidecars_memory(memory="1Gi", engine="true")] == ["128Mi", "1Gi"]

    eventually(both_fit)


def test_the_sidecar_fits_a_pod_whose_own_resources_its_app_uses_up(module_namespace, pods):
    resources = {"limits": {"cpu": "1", "memory": "1Gi"}}
    pod = pods.pod("p", pods.container(resources=resources), memory="1Gi")
    pod["spec"]["resources"] = resources
    admitted = module_namespace.admit(pod)
    assert admitted["spec"]["resources"]["requests"] == {"cpu": "1100m", "memory": "1088Mi"}
    assert admitted["status"]["qosClass"] == "Guaranteed"
