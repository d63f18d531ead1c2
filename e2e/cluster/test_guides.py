"""The guides' manifests, as they are written but for their images and commands."""

import re

from kit.manual import examples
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


def test_notebooks_are_packed_onto_one_card(namespace, pods):
    (manifest,) = examples("guides/notebooks.md", "yaml")
    named = [manifest.replace("  name: notebook", f"  name: notebook-{number}") for number in range(2)]
    assert len({card_of_new(namespace, pods, each) for each in named}) == 1


def test_the_service_and_the_training_share_a_card(namespace, pods):
    (manifests,) = examples("guides/service-beside-training.md", "yaml")
    service, training = (card_of_new(namespace, pods, each) for each in manifests.split("---\n"))
    assert service == training
