"""Installs the chart on the test cluster, and prints each figure beside its baseline."""

import argparse
import os

from kit.cluster import images
from kit.cluster.install import TEST_VALUES, Install
from kit.cluster.kube import new_namespace
from kit.cluster.machines import Node, state
from kit.cluster.pods import Pods
from table import chosen_rows

from benchmarks import ready, registration, rest

ROWS = {"ready": ready.rows, "rest": rest.rows, "quiet": rest.quiet_rows, "registration": registration.rows}
HEADER = (
    "| Measure | Baseline | gpuslice | Cost | A/A control | Target | Verdict |\n|---|---|---|---|---|---|---|"
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="e2e/cluster/benchmark", description=__doc__)
    names = chosen_rows(parser, ROWS)

    kubeconfig, node = str(state() / "admin.conf"), Node.all()[0]
    pods = Pods(node.name, images.PYTHON, images.STATIC)
    loads = []
    with new_namespace(kubeconfig, "privileged") as system, Install.chart(system, TEST_VALUES) as install:
        print(HEADER)
        for name in names:
            with new_namespace(kubeconfig, "restricted") as namespace:
                print(*ROWS[name](namespace, pods, install, node), sep="\n")
            loads.append(f"{os.getloadavg()[0]:.1f} after {name}")
    print(f"\n{len(os.sched_getaffinity(0))} cores. The load average was {', '.join(loads)}.")


main()
