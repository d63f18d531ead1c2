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


def test_the_gpu_operator_can_take_the_plugin_off_a_node_for_a_driver_upgrade():
    selector = render("node.yaml", example("gpu-operator")).partition("nodeSelector:")[2]
    assert 'nvidia.com/gpu.deploy.client: "true"' in selector and 'gpuslice.io/enabled: "true"' in selector
    assert re.search(
        r"gpu.deploy.client\n *operator: NotIn\n *values: .paused-for-driver-upgrade", render("node.yaml")
    )


def test_on_openshift_the_plugin_has_its_type_and_rights_and_the_scheduler_no_fixed_user():
    openshift = [example("openshift"), "--api-versions=security.openshift.io/v1"]
    assert 'seLinuxOptions: {type: "spc_t", level: s0}' in render("node.yaml", *openshift)
    assert "securitycontextconstraints" in render("node-rbac.yaml", *openshift)
    assert "securitycontextconstraints" not in render("node-rbac.yaml")
    assert "runAsUser" not in render("controller.yaml", *openshift)
