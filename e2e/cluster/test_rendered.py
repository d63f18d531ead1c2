"""What the chart renders for systems that the test cluster lacks. These need no cluster."""

import re

from kit.cluster.install import CHART
from kit.commands import output


def render(template, *options):
    return output(
        "helm", "template", CHART, "--kube-version=1.34.0", f"--show-only=templates/{template}", *options
    )


def example(name):
    return f"--values={CHART}/examples/values-{name}.yaml"


def test_on_gke_the_plugin_hands_over_the_device_nodes_of_dev():
    node = render("node.yaml", example("gke"))
    (view,) = re.findall(r"--device-view=(\S+)", node)
    assert f"{{name: devices, mountPath: {view}, readOnly: true}}" in node
    assert re.search(r'name: devices\n *hostPath: \{path: "/dev"', node) and '"--device-dir=/dev"' in node


def test_the_plugin_asks_for_every_card_by_a_mount_as_bottlerocket_wants():
    node = render("node.yaml", example("eks"))
    assert "{name: all-cards, mountPath: /var/run/nvidia-container-devices/all}" in node
    assert re.search(r"name: all-cards\n *hostPath: \{path: /dev/null\}", node)
