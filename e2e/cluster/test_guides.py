"""The guides' manifests, as they are written but for their images and commands."""

import re

from kit.cluster.plugin import PLAN
from kit.cluster.pods import IDLE
from kit.cluster.process import process
from kit.commands import output
from kit.manual import examples
from kit.paths import ROOT, TOOLS
from kit.waiting import wait_until

SHOW_THE_CARD = """
import ctypes, signal, sys
cuda, uuid = ctypes.CDLL("libcuda.so.1"), ctypes.create_string_buffer(16)
assert cuda.cuInit(0) == 0 and cuda.cuDeviceGetUuid(uuid, 0) == 0
print(uuid.raw.hex(), flush=True)
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
signal.pause()
"""


def card_of_new(namespace, pods, manifest):
    command = f"command: [python3, -c, 'exec(bytes.fromhex(\"{SHOW_THE_CARD.encode().hex()}\"))']"
    manifest = re.sub(r"command: .*", command, re.sub(r"image: .*", f"image: {pods.python_image}", manifest))
    name = namespace.kubectl("create", "--filename=-", "--output=name", stdin=manifest).strip()
    namespace.kubectl("wait", "--for=condition=Ready", "--timeout=90s", name)
    container = re.search(r"- name: (\w+)", manifest)[1]
    return wait_until(lambda: namespace.kubectl("logs", name, f"--container={container}"), "its card")


def test_the_hubs_notebooks_take_turns_on_a_card_that_cannot_hold_both(
    empty_cards, privileged_namespace, pods, kubeconfig
):
    namespace, (config,) = privileged_namespace, examples("guides/notebooks.md", "python")
    config += f"""
c.KubeSpawner.image, c.KubeSpawner.cmd = {pods.python_image!r}, {IDLE!r}
c.KubeSpawner.extra_annotations["gpuslice.io/placement"] = "pack"
"""
    hub = [TOOLS / "torch/bin/python3", ROOT / "e2e/cluster/workloads/hub.py", namespace.name, "ada", "bo"]
    output("env", f"KUBECONFIG={kubeconfig}", f"PYTHONPATH={TOOLS / 'kubespawner'}", *hub, stdin=config)
    assert len({pod["metadata"]["annotations"][PLAN] for pod in namespace.items("pods")}) == 1

    with (
        process(namespace, "jupyter-ada", "notebook") as ada,
        process(namespace, "jupyter-bo", "notebook") as bo,
    ):
        assert [ada("allocate 4096"), bo("allocate 4096")] == [0, 0]
        assert [ada("intact"), bo("intact")] == [1, 1]


def test_the_service_and_the_training_share_a_card(namespace, pods):
    (manifests,) = examples("guides/service-beside-training.md", "yaml")
    service, training = (card_of_new(namespace, pods, each) for each in manifests.split("---\n"))
    assert service == training
