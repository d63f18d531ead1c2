"""Priorities and weights between pods, from the manifests of the guide."""

import re
import time

from kit.manual import examples
from kit.waiting import wait_until

# Keeps the card busy, and says how many steps it has taken.
WORK = """
import ctypes, itertools, signal, sys
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
cuda, (context, module, kernel) = ctypes.CDLL("libcuda.so.1"), (ctypes.c_void_p() for _ in range(3))
micros = ctypes.c_uint(5000)
cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0), cuda.cuCtxSetCurrent(context)
cuda.cuModuleLoadData(ctypes.byref(module), b"-")
cuda.cuModuleGetFunction(ctypes.byref(kernel), module, b"sim_work")
arguments = (ctypes.c_void_p * 1)(ctypes.addressof(micros))
for step in itertools.count():
    print(step, flush=True)
    for _ in range(4):
        assert cuda.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, None, arguments, None) == 0
    cuda.cuCtxSynchronize()
"""
PODS = ("service", "training")


def test_the_guides_service_goes_first_and_weights_follow_an_edit_and_outlast_the_plugin(
    empty_cards, namespace, pods, install, own_cluster
):
    (manifests,) = examples("guides/service-beside-training.md", "yaml")
    command = f"command: [python3, -c, 'exec(bytes.fromhex(\"{WORK.encode().hex()}\"))']"
    manifests = re.sub(
        r"command: .*", command, re.sub(r"image: .*", f"image: {pods.python_image}", manifests)
    )
    for name, manifest in zip(PODS, manifests.split("---\n")):
        namespace.kubectl("create", "--filename=-", stdin=manifest)
        namespace.await_ready(name)
    assert len({namespace.status(name)["cards"][0]["uuid"] for name in PODS}) == 1

    def steps():
        return [int(namespace.kubectl("logs", name, "--container=app", "--tail=1") or 0) for name in PODS]

    def service_gets(least, most):
        before = steps()
        time.sleep(1.5)
        service, training = (after - start for after, start in zip(steps(), before))
        return training > 0 and least < service / (service + training) < most

    wait_until(lambda: service_gets(0.85, 1), "the service to go first")
    assert namespace.status("training")["compute"]["held_seconds"] > 0
    status, edits = examples("guides/service-beside-training.md", "sh")
    line = "the longest kernel or graph of a lower priority takes"
    wait_until(lambda: line in namespace.kubectl(*status.split()[1:]), line)

    for line in edits.splitlines():
        namespace.kubectl(*line.split()[1:])
    wait_until(lambda: service_gets(0.68, 0.82), "shares of 75 and 25")

    def socket():
        return namespace.exec(
            "service",
            "python3",
            "-c",
            "import os; print(os.stat('/run/gpuslice/grant/compute-0.sock').st_mtime_ns)",
        )

    before, node = socket(), namespace.get("pod", "service")["spec"]["nodeName"]
    install.kill("node", node)
    wait_until(lambda: socket() != before, "the new plugin")
    wait_until(lambda: service_gets(0.68, 0.82), "the same shares")
    install.await_serving()
