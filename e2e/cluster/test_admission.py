"""What the webhooks refuse, as kubectl's user sees it."""

import pytest
from kit.cluster.install import ACCESS, SLICES
from kit.commands import Refused


def refusal(namespace, pod):
    with pytest.raises(Refused) as refused:
        namespace.admit(pod)
    return str(refused.value)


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
    assert [(held.get(SLICES), held.get(ACCESS)) for held in limits] == [
        ("5", None),
        (None, "1"),
        (None, "1"),
    ]


@pytest.mark.parametrize(
    ("before", "change"),
    [({}, "memory=1Gi"), ({"memory": "1Gi"}, "memory=2Gi"), ({"memory": "1Gi"}, "memory-")],
)
def test_annotating_an_existing_pod_is_refused(namespace, pods, before, change):
    pod = pods.pod("p", **before)
    pod["spec"]["schedulingGates"] = [{"name": "example.com/held"}]
    namespace.create(pod)
    namespace.kubectl("annotate", "pod", "p", "example.com/note=allowed")
    with pytest.raises(Refused, match="take effect when a pod is created"):
        namespace.kubectl("annotate", "--overwrite", "pod", "p", f"gpuslice.io/{change}")
