"""Drives programs/orders.py, in a pod or on the node."""

from __future__ import annotations

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Callable

from ..paths import KIT_PROGRAMS
from ..sizes import CONTEXT_ROOM_MIB
from .kube import Namespace
from .machines import Node

Orders = Callable[[str], int]
WORKLOAD = ["/usr/local/bin/python3", "-c", (KIT_PROGRAMS / "orders.py").read_text()]
# Runs its arguments under a loader that reads no preload file, as a static or musl program's does not.
UNSHIMMED = """
import os, sys
loader = os.memfd_create("loader")
os.write(loader, open("/lib64/ld-linux-x86-64.so.2", "rb").read().replace(b"so.preload", b"so.nothing"))
os.execve(loader, ["loader", *sys.argv[1:]], os.environ)
"""
READ_MAPS = ["python3", "-c", "print(open('/proc/self/maps').read())"]


def answers(output: str) -> list[int]:
    return [int(number) for number in re.findall(r"^answer (\d+)$", output, re.MULTILINE)]


def fills_budget(got_mib: int, budget_mib: int) -> bool:
    """Whether `fill` got the budget less one context, which takes 100 to 640 MiB on any card."""
    return budget_mib - CONTEXT_ROOM_MIB <= got_mib <= budget_mib - 100


def process(namespace: Namespace, pod: str, container: str = "app") -> AbstractContextManager[Orders]:
    """Starts the workload, and gives a function that sends it an order. It holds its memory until the end."""
    return _in_pod(namespace, pod, container, WORKLOAD)


def stranger(node: Node, card: str) -> AbstractContextManager[Orders]:
    """The same on a node's card of that UUID, outside every pod and so under no budget."""
    return _drive(node.name, node.command(f"CUDA_VISIBLE_DEVICES={card}", sys.executable, *WORKLOAD[1:]))


def unshimmed(namespace: Namespace, pod: str) -> AbstractContextManager[Orders]:
    """The same in a pod, but without the shim, so that only the audit sees its memory."""
    return _in_pod(namespace, pod, "app", [*WORKLOAD[:2], UNSHIMMED, *WORKLOAD])


def _in_pod(
    namespace: Namespace, pod: str, container: str, program: list[str]
) -> AbstractContextManager[Orders]:
    arguments = ["exec", "--stdin", pod, f"--container={container}", "--", *program]
    # Over WebSockets, kubectl cannot close an input that has been idle for a minute.
    spdy = ["env", "KUBECTL_REMOTE_COMMAND_WEBSOCKETS=false"]
    return _drive(pod, spdy + namespace.command("kubectl", *arguments))


@contextmanager
def _drive(place: str, command: list[str]) -> Iterator[Orders]:
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:

        def order(text: str) -> int:
            assert child.stdin and child.stdout
            print(text, file=child.stdin, flush=True)
            answer = answers(child.stdout.readline())
            assert answer, f"the workload on {place} ended at {text!r}"
            return answer[0]

        yield order
