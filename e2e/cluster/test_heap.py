"""A pod with no card gives back the heap that real PyTorch leaves, before Kubernetes kills it."""

import re

from kit.waiting import wait_until

# The models take about 1,100 MiB and the tensor 1,000. On top of PyTorch itself either fits, and both do not.
LIMIT_MIB = 2048


def figures(torch, pod):
    return {stage: int(mib) for stage, mib in re.findall(r"^(\w+) (\d+)$", torch.log(pod), re.MULTILINE)}


def test_a_program_that_is_oom_killed_without_gpuslice_finishes_with_it(torch, capsys):
    torch.create("without", ["lstms.py"], LIMIT_MIB)
    torch.create("with", ["lstms.py"], LIMIT_MIB, cards="0")
    reasons = {pod: torch.await_end(pod) for pod in ("without", "with")}
    mib = {pod: figures(torch, pod) for pod in reasons}
    with capsys.disabled():
        for pod, reason in reasons.items():
            stages = ", ".join(f"{stage} {resident}" for stage, resident in mib[pod].items())
            print(f"\n{pod} gpuslice: {reason}; resident MiB: {stages}; limit {LIMIT_MIB}")

    assert reasons == {"without": "OOMKilled", "with": "Completed"}, torch.log("with")
    assert list(mib["without"])[-1] == "dropped", "it is the tensor that must not fit"
    assert mib["with"]["filled"] >= 1000
    assert mib["with"]["end"] <= 1.1 * mib["with"]["start"]


def test_an_idle_program_far_below_its_limit_gives_its_heap_back(torch):
    workload = ["lstms.py", "--tensor=0", "--idle=600"]
    torch.create("p", workload, 2 * LIMIT_MIB, cards="0", **{"idle-after": "1s"})
    wait_until(lambda: "dropped" in figures(torch, "p"), "the models to be dropped", patience=240)
    mib = figures(torch, "p")
    assert mib["built"] >= mib["start"] + 1000

    def resident_mib():
        (kib,) = re.findall(r"VmRSS:\s*(\d+)", torch.namespace.exec("p", "cat", "/proc/1/status"))
        return int(kib) >> 10

    wait_until(lambda: resident_mib() <= 1.1 * mib["start"], "the heap to go back")
    wait_until(
        lambda: torch.namespace.status("p")["counters"]["reclaims"]["trim"]["bytes"] >= 900 << 20,
        "it to be counted",
    )
