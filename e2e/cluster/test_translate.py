"""Pods that were written for other tools, on cards that offer 7680 MiB."""

import pytest
from kit.commands import Refused
from kit.waiting import wait_for, wait_until

# Annotations, limits and the scheduler, and then the MiB that the author meant on each card.
FORMS = {
    "nvidia": ({}, {"nvidia.com/gpu": 1}, "default-scheduler", [7680]),
    "hami": (
        {"nvidia.com/use-gputype": "A100,Simulated", "hami.io/gpu-scheduler-policy": "binpack"},
        {"nvidia.com/gpu": 2, "nvidia.com/gpumem": 3000, "nvidia.com/gpucores": 30, "nvidia.com/priority": 0},
        "hami-scheduler",
        [3072, 3072],
    ),
    "kai": ({"gpu-fraction": "0.5"}, {}, "kai-scheduler", [3840]),
    "runai": (
        {
            "nvidia.com/container.app.gpu-memory.request": "1G",
            "nvidia.com/container.app.gpu-memory.limit": "4Gi",
        },
        {},
        "runai-scheduler",
        [1024],
    ),
    "aliyun": ({}, {"aliyun.com/gpu-mem": 2}, "default-scheduler", [2048]),
}


def written_for(pods, tool):
    annotations, limits, scheduler, _ = FORMS[tool]
    pod = pods.anywhere().pod(tool, pods.container(resources={"limits": dict(limits)}))
    pod["metadata"]["annotations"] = annotations
    pod["spec"]["schedulerName"] = scheduler
    return pod


def translating(namespace, pods):
    namespace.kubectl("label", "namespace", namespace.name, "gpuslice.io/translate=true")
    wait_until(
        lambda: "initContainers" in namespace.admit(written_for(pods, "nvidia"))["spec"], "the label to count"
    )


def test_each_tools_pod_runs_unchanged_with_the_budget_that_was_meant(own_cluster, namespace, pods):
    translating(namespace, pods)
    namespace.start(*(written_for(pods, tool) for tool in FORMS))
    budgets = {tool: [card["budget"] >> 20 for card in namespace.status(tool)["cards"]] for tool in FORMS}
    assert budgets == {tool: form[-1] for tool, form in FORMS.items()}
    written = namespace.get("pod", "hami")["metadata"]["annotations"]
    assert (written["gpuslice.io/compute-weight"], written["gpuslice.io/priority"]) == ("30", "high")
    wait_for(lambda: namespace.status("runai")["cards"][0]["limit"], 4 << 30)

    namespace.kubectl("annotate", "namespace", namespace.name, "gpuslice.io/default-memory=1280Mi")
    replica = pods.anywhere().pod(
        "shared", pods.container(resources={"limits": {"nvidia.com/gpu.shared": 1}})
    )
    admitted = wait_until(lambda: namespace.admit(replica), "the default to count")
    assert admitted["metadata"]["annotations"]["gpuslice.io/memory"] == "1280Mi"


def test_a_cap_on_compute_is_refused_and_only_where_pods_are_translated(own_cluster, namespace, pods):
    pod = written_for(pods, "hami")
    pod["spec"]["containers"][0]["env"] = [{"name": "GPU_CORE_UTILIZATION_POLICY", "value": "force"}]
    assert namespace.admit(pod)["spec"]["schedulerName"] == "hami-scheduler"
    translating(namespace, pods)
    with pytest.raises(Refused, match="GPU_CORE_UTILIZATION_POLICY cannot be translated"):
        namespace.admit(pod)
