"""What a container is given, and that the usual ways of losing a preloaded library do not lose the limit."""

import json
import re
import shlex

import pytest
from kit.cluster.pods import IDLE
from kit.cluster.process import READ_MAPS, WORKLOAD, answers, fills_budget, process
from kit.commands import Refused
from kit.waiting import wait_until

BUDGET_MIB = 2048


@pytest.fixture(scope="module")
def running(module_namespace, pods):
    """The namespace of the pod `p`, once its `entrypoint` container has filled the budget and let go."""
    script = f"export LD_PRELOAD=libm.so.6; {shlex.join(WORKLOAD)} fill; echo ended; exec {shlex.join(IDLE)}"
    containers = [
        pods.container("app"),
        pods.container("entrypoint", command=["sh", "-c", script]),
        pods.container("static", image=pods.static_image),
        pods.container("bystander"),
    ]
    module_namespace.start(pods.pod("p", *containers, memory="2Gi", containers="app,entrypoint,static"))
    wait_until(
        lambda: "ended" in module_namespace.kubectl("logs", "p", "--container=entrypoint"), "the entrypoint"
    )
    return module_namespace


def test_the_limit_holds_when_the_entrypoint_sets_its_own_preload(running):
    assert fills_budget(*answers(running.kubectl("logs", "p", "--container=entrypoint")), BUDGET_MIB)


@pytest.mark.parametrize("prefix", [[], ["env", "-i"]], ids=["exec", "env -i"])
def test_the_limit_holds_under(running, prefix):
    assert fills_budget(*answers(running.exec("p", *prefix, *WORKLOAD, "fill")), BUDGET_MIB)


def test_a_static_container_starts_with_the_preload_file_in_place(running):
    assert (
        running.exec("p", "cat", "/etc/ld.so.preload", container="static")
        == "/run/gpuslice/lib/libgpuslice.so\n"
    )


def test_the_grant_and_the_shim_are_mounted_read_only(running):
    mounts = dict(
        re.findall(r"^\S+ (\S+) \S+ (r[ow])", running.exec("p", "cat", "/proc/mounts"), re.MULTILINE)
    )
    paths = ["/run/gpuslice/grant", "/run/gpuslice/lib", "/etc/ld.so.preload", "/run/gpuslice/shared"]
    assert [mounts[path] for path in paths] == ["ro", "ro", "ro", "rw"]


def test_an_images_wish_to_see_every_card_is_overridden(running):
    (card,) = running.status("p")["cards"]
    show = ["sh", "-c", "echo $NVIDIA_VISIBLE_DEVICES; ls /dev"]
    variable, *nodes = running.exec("p", *show).split()
    assert variable in ("void", card["uuid"])
    assert len([node for node in nodes if re.fullmatch(r"nvidia\d+", node)]) == 1

    variable, *nodes = running.exec("p", *show, container="bystander").split()
    assert variable == "void" and not [node for node in nodes if node.startswith("nvidia")]
    with pytest.raises(Refused, match="libcuda.so.1: cannot open"):
        running.exec("p", *WORKLOAD, "fill", container="bystander")


def test_init_containers_use_the_card_within_the_budget(namespace, pods):
    pod = pods.pod("p", memory="1Gi", containers="fetch,warm,app")
    pod["spec"]["initContainers"] = [
        pods.container(name, command=[*WORKLOAD, "fill"]) for name in ("fetch", "warm")
    ]
    namespace.start(pod)
    for name in ("fetch", "warm"):
        assert fills_budget(*answers(namespace.kubectl("logs", "p", f"--container={name}")), 1024)
    assert fills_budget(*answers(namespace.exec("p", *WORKLOAD, "fill")), 1024)


def test_a_container_with_no_card_has_no_preload(running):
    assert "libgpuslice" in running.exec("p", *READ_MAPS)
    assert "libgpuslice" not in running.exec("p", *READ_MAPS, container="bystander")


def test_another_tools_preload_file_and_ours_both_load(namespace, pods):
    """As Datadog does it: an init container writes the file, and the app mounts that alone."""
    mount = {"name": "etc", "mountPath": "/etc/ld.so.preload", "subPath": "preload", "readOnly": True}
    pod = pods.pod("p", pods.container(volumeMounts=[mount]), memory="1Gi")
    write = ["sh", "-c", "echo libcuda.so.1 >/out/preload"]
    pod["spec"]["initContainers"] = [
        pods.container("tracer", command=write, volumeMounts=[{"name": "etc", "mountPath": "/out"}])
    ]
    pod["spec"]["volumes"] = [{"name": "etc", "emptyDir": {}}]
    namespace.start(pod)
    maps = namespace.exec("p", *READ_MAPS)
    assert "libgpuslice.so" in maps and "libcuda.so" in maps
    assert fills_budget(*answers(namespace.exec("p", *WORKLOAD, "fill")), 1024)


def test_a_copy_made_by_kubectl_debug_has_a_budget_of_its_own(namespace, pods):
    namespace.start(pods.pod("p", memory="1Gi"))
    debugger = [
        f"--image={pods.static_image}",
        "--image-pull-policy=Never",
        "--container=debugger",
        "--profile=restricted",
    ]
    custom = json.dumps({"securityContext": {"runAsUser": 12345}})
    namespace.kubectl(
        "debug", "p", "--copy-to=copy", *debugger, "--custom=/dev/stdin", "--", *IDLE, stdin=custom
    )
    namespace.await_ready("copy")
    with process(namespace, "p") as original:
        assert original("allocate 256") == 0
        assert fills_budget(*answers(namespace.exec("copy", *WORKLOAD, "fill")), 1024)


def test_cuda_is_where_triton_looks_for_it(running):
    script = "cd $TRITON_LIBCUDA_PATH && ls libcuda.so libcuda.so.1"
    assert running.exec("p", "sh", "-c", script).split() == ["libcuda.so", "libcuda.so.1"]


def test_the_sidecars_metrics_show_the_budget_and_its_use(running):
    def mib(metric):
        return running.metrics("p", "gpuslice").value(metric) / 2**20

    assert mib("gpuslice_budget_bytes") == BUDGET_MIB
    wait_until(lambda: mib("gpuslice_used_bytes") == 0, "earlier processes' charges to end")
    with process(running, "p") as app:
        assert app("allocate 1024") == 0
        wait_until(lambda: 1024 < mib("gpuslice_used_bytes") < BUDGET_MIB, "the allocation to show")


def test_the_sidecar_gets_cuda_and_the_python_package_but_no_preload_file(running):
    paths = ["/usr/lib/libcuda.so.1", "/run/gpuslice/python/gpuslice/__init__.py", "/etc/ld.so.preload"]
    script = f"for path in {' '.join(paths)}; do [ -f $path ] && echo $path; done; true"
    assert running.exec("p", "sh", "-c", script).split() == paths
    assert running.exec("p", "sh", "-c", script, container="gpuslice").split() == paths[:2]
