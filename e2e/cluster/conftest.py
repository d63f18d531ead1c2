"""Installs the chart once, and gives each test an empty `restricted` namespace."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import pytest
from kit.cluster import images
from kit.cluster.inference import Inference
from kit.cluster.install import TEST_VALUES, Install
from kit.cluster.kube import Namespace, new_namespace
from kit.cluster.machines import API_SERVER, OWN_CLUSTER, Daemon, Node
from kit.cluster.plugin import PLAN
from kit.cluster.pods import Pods
from kit.cluster.torch import Torch
from kit.cluster.witnesses import Witnesses
from kit.waiting import wait_until


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--full", action="store_true", help="the long forms of the churn, the outages and preemption"
    )
    group = parser.getgroup("gpuslice", "testing a cluster of your own")
    group.addoption("--kubeconfig", help="the cluster, on which the chart is installed and then removed")
    group.addoption("--values", help="the chart's values for it")
    group.addoption("--python-image", default="docker.io/library/python:3.12-slim")
    group.addoption("--static-image", default="docker.io/library/busybox:musl")
    group.addoption("--torch-image", help="an image whose python3 has PyTorch; a CPU build will do")


@pytest.fixture(scope="session")
def full(pytestconfig: pytest.Config) -> bool:
    return bool(pytestconfig.getoption("full"))


@pytest.fixture(scope="session")
def kubeconfig(pytestconfig: pytest.Config) -> str:
    path = f"{OWN_CLUSTER}/admin.conf" if OWN_CLUSTER else pytestconfig.getoption("kubeconfig")
    if not path:
        pytest.exit("these tests need a cluster: start them with e2e/cluster/run", returncode=2)
    return path


@pytest.fixture(scope="session")
def own_cluster() -> Path:
    """The state folder of the cluster that `run` started, for tests that reach into the node."""
    if not OWN_CLUSTER:
        pytest.skip("it reaches into the node")
    return Path(OWN_CLUSTER)


@pytest.fixture(scope="session")
def nodes(own_cluster: Path) -> list[Node]:
    return Node.all()


@pytest.fixture(scope="session")
def node(nodes: list[Node]) -> Node:
    """The one that `pods` makes pods for."""
    return nodes[0]


@pytest.fixture(scope="session")
def api_server(own_cluster: Path) -> Daemon:
    return API_SERVER


@pytest.fixture(scope="session")
def install(kubeconfig: str, pytestconfig: pytest.Config) -> Iterator[Install]:
    values = TEST_VALUES if OWN_CLUSTER else pytestconfig.getoption("values")
    with new_namespace(kubeconfig, "privileged") as namespace, Install.chart(namespace, values) as install:
        yield install


@pytest.fixture(scope="session")
def pods(install: Install, pytestconfig: pytest.Config) -> Pods:
    hostname = install.node()["metadata"]["labels"]["kubernetes.io/hostname"]
    if OWN_CLUSTER:
        return Pods(hostname, images.PYTHON, images.STATIC)
    return Pods(hostname, pytestconfig.getoption("python_image"), pytestconfig.getoption("static_image"))


@pytest.fixture
def torch(request: pytest.FixtureRequest, pods: Pods) -> Torch:
    if OWN_CLUSTER:
        return Torch.from_node(request.getfixturevalue("privileged_namespace"), pods)
    if not (image := request.config.getoption("torch_image")):
        pytest.skip("it needs PyTorch: pass --torch-image=IMAGE")
    return Torch(request.getfixturevalue("namespace"), pods, image)


@pytest.fixture
def inference(own_cluster: Path, privileged_namespace: Namespace, pods: Pods) -> Inference:
    return Inference(privileged_namespace, pods)


@pytest.fixture
def witnesses(own_cluster: Path, pods: Pods) -> Iterator[Witnesses]:
    with Witnesses.listening(pods) as witnesses:
        yield witnesses


@pytest.fixture
def empty_cards(install: Install, nodes: list[Node]) -> None:
    def holders() -> list[object]:
        running = install.namespace.items("pods", "--all-namespaces")
        return [pod for pod in running if PLAN in pod["metadata"].get("annotations", {})]

    wait_until(lambda: not holders(), "earlier tests' pods to go")


@pytest.fixture
def namespace(kubeconfig: str, install: Install) -> Iterator[Namespace]:
    with new_namespace(kubeconfig, "restricted") as namespace:
        yield namespace


@pytest.fixture(scope="module")
def module_namespace(kubeconfig: str, install: Install) -> Iterator[Namespace]:
    with new_namespace(kubeconfig, "restricted") as namespace:
        yield namespace


@pytest.fixture
def privileged_namespace(kubeconfig: str, install: Install) -> Iterator[Namespace]:
    """For pods that mount a folder of the host."""
    with new_namespace(kubeconfig, "privileged") as namespace:
        yield namespace


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Iterator[None]:
    """Shows the state of a failed test's pods, before they are deleted."""
    try:
        return (yield)
    except Exception:
        values = getattr(item, "funcargs", {}).values()
        held = (value.namespace if isinstance(value, (Torch, Inference)) else value for value in values)
        for namespace in {value for value in held if isinstance(value, Namespace)}:
            print(namespace.kubectl("get", "pods,events"))
        raise
