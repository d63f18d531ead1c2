"""Drives workload.py in a pod."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Callable

from harness.kube import Namespace

OUT_OF_MEMORY = 2
WORKLOAD = ["/usr/local/bin/python3", "-c", Path(__file__).with_name("workload.py").read_text()]


def answers(output: str) -> list[int]:
    return [int(number) for number in re.findall(r"^answer (\d+)$", output, re.MULTILINE)]


def fills_budget(got_mib: int, budget_mib: int) -> bool:
    """Whether `fill` got the budget less one context, which takes 100 to 640 MiB on any card."""
    return budget_mib - 640 <= got_mib <= budget_mib - 100


@contextmanager
def process(namespace: Namespace, pod: str, container: str = "app") -> Iterator[Callable[[str], int]]:
    """Starts the workload, and gives a function that sends it an order. It holds its memory until the end."""
    command = namespace.command(
        "kubectl", "exec", "--stdin", pod, f"--container={container}", "--", *WORKLOAD
    )
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as kubectl:

        def order(text: str) -> int:
            assert kubectl.stdin and kubectl.stdout
            print(text, file=kubectl.stdin, flush=True)
            answer = answers(kubectl.stdout.readline())
            assert answer, f"the workload in {pod} ended at {text!r}"
            return answer[0]

        yield order
