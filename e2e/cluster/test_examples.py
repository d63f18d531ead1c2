"""The examples in manifests/, as they are but for the image."""

import re

from kit.cluster.install import SLICES
from kit.paths import ROOT
from kit.waiting import wait_until


def apply(namespace, pods, kind):
    text = (ROOT / f"manifests/example-{kind}.yaml").read_text()
    namespace.kubectl(
        "apply", "--filename=-", stdin=re.sub(r"image: .*", f"image: {pods.python_image}", text)
    )


def test_the_pod_sees_its_share_of_the_card(namespace, pods):
    apply(namespace, pods, "pod")
    namespace.kubectl(
        "wait", "--for=jsonpath={.status.phase}=Succeeded", "--timeout=90s", "pod/gpuslice-example"
    )
    (mib,) = re.findall(
        r"card has (\d+) MiB", namespace.kubectl("logs", "gpuslice-example", "--container=app")
    )
    assert 2048 - 640 <= int(mib) < 2048


def test_each_pod_of_the_deployment_sees_two_cards(namespace, pods):
    apply(namespace, pods, "deployment")
    namespace.kubectl("rollout", "status", "--timeout=90s", "deployment/gpuslice-example")
    logs = ["logs", "--selector=app=gpuslice-example", "--container=app"]
    wait_until(lambda: namespace.kubectl(*logs).count("this pod sees") == 2, "both to speak")
    assert namespace.kubectl(*logs) == "this pod sees 2 cards\n" * 2


def test_the_job_ends_and_its_slices_are_counted_once(namespace, pods):
    namespace.kubectl("create", "quota", "slices", f"--hard=requests.{SLICES}=4")
    wait_until(lambda: namespace.get("quota", "slices").get("status"), "the quota to count")
    apply(namespace, pods, "job")
    namespace.kubectl("wait", "--for=condition=Complete", "--timeout=90s", "job/gpuslice-example")
    (pod,) = namespace.items("pods")
    assert pod["spec"]["initContainers"][0]["resources"]["limits"][SLICES] == "4"
    assert SLICES not in pod["spec"]["containers"][0]["resources"]["limits"]
