"""The guide's JupyterHub settings, as they are written but for the image and the command."""

from kit.cluster.plugin import PLAN
from kit.cluster.pods import IDLE
from kit.cluster.process import process
from kit.commands import output
from kit.manual import examples
from kit.paths import ROOT, TOOLS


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
