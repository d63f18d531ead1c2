"""Times the built controller's extender and webhook over loopback, beside a pod that they leave alone."""

from __future__ import annotations

import argparse
import base64
import json
import os
import random
import re
import socket
import ssl
import statistics
import subprocess
import tempfile
import time
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path

import fleet
from fleet import Fleet, Object
from kit.paths import PLUGIN
from kit.ports import free_port
from kit.waiting import wait_until

PODS_A_NODE = 10
START_SECONDS = 300


@dataclass
class Call:
    """One request, sent again and again on a connection that stays open."""

    title: str
    target_ms: int | None
    connection: HTTPConnection
    path: str
    body: bytes
    samples: list[float] = field(default_factory=list)

    def send(self) -> bytes:
        self.connection.request("POST", self.path, self.body, {"Content-Type": "application/json"})
        return self.connection.getresponse().read()

    def time(self) -> None:
        began = time.perf_counter()
        self.send()
        self.samples.append((time.perf_counter() - began) * 1000)

    def row(self) -> str:
        cuts, answer = statistics.quantiles(self.samples, n=100), json.loads(self.send())
        if isinstance(answer, list):
            outcome = f"{sum(each['Score'] > 0 for each in answer):,} nodes score"
        elif "response" in answer:
            outcome = (
                "patched" if "patch" in answer["response"] else f"allowed: {answer['response']['allowed']}"
            )
        else:
            outcome = f"{len(answer['NodeNames']):,} nodes pass"
        verdict = "baseline"
        if self.target_ms:
            verdict = f"{self.target_ms} ms: {'met' if cuts[98] <= self.target_ms else 'MISSED'}"
        return f"| {self.title} | {outcome} | {cuts[49]:.2f} ms | {cuts[98]:.2f} ms | {verdict} |"


def filters(port: int, names: list[str]) -> list[Call]:
    connection, choosy = HTTPConnection("127.0.0.1", port), fleet.admitted("p", 16)
    choosy["metadata"]["annotations"]["gpuslice.io/card-models"] = "A100,H100"
    return [
        Call(f"Filter, {title}", target, connection, "/filter", encode({"Pod": pod, "NodeNames": names}))
        for title, target, pod in [
            ("no slices", None, fleet.pod("p", 0)),
            ("4Gi", 20, fleet.admitted("p", 16)),
            ("17Gi on 4 cards", 20, fleet.admitted("p", 68, cards=4)),
            ("1Gi with a limit of 16Gi", 20, fleet.admitted("p", 4, limit="16Gi")),
            ("4Gi on other models", 20, choosy),
            ("22Gi", 20, fleet.admitted("p", 88)),
        ]
    ]


def scores(port: int, names: list[str]) -> Call:
    question = {"Pod": fleet.admitted("p", 4, limit="16Gi"), "NodeNames": names}
    connection = HTTPConnection("127.0.0.1", port)
    return Call("Scores, 1Gi with a limit of 16Gi", 20, connection, "/prioritize", encode(question))


def reviews(port: int, secret: Object) -> list[Call]:
    trust = ssl.create_default_context(cadata=base64.b64decode(secret["data"]["tls.crt"]).decode())
    trust.check_hostname = False
    connection = HTTPSConnection("127.0.0.1", port, context=trust)

    def review(pod: Object, old: Object | None = None) -> bytes:
        core = {"group": "", "version": "v1"}
        request = {"uid": "1", "kind": core | {"kind": "Pod"}, "resource": core | {"resource": "pods"}}
        rest = {"operation": "UPDATE" if old else "CREATE", "userInfo": {}, "object": pod, "oldObject": old}
        return encode(
            {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request | rest}
        )

    borrower, raised = (fleet.admitted("p", 4, limit=limit) for limit in ("8Gi", "16Gi"))
    return [
        Call("Webhook, no annotation", None, connection, "/mutate", review(fleet.pod("p", 0))),
        Call("Webhook, 4Gi", 5, connection, "/mutate", review(fleet.pod("p", 16))),
        Call("Webhook, a higher limit", 5, connection, "/validate", review(raised, old=borrower)),
    ]


def encode(body: Object) -> bytes:
    return json.dumps(body, separators=(",", ":")).encode()


def await_lists(controller: subprocess.Popen[bytes], port: int) -> None:
    def has_listed() -> bool:
        if controller.poll() is not None:
            raise SystemExit("the controller ended")
        return "Error" not in json.loads(filters(port, [])[1].send())

    wait_until(has_listed, "the controller to list the cluster", START_SECONDS, ConnectionRefusedError)


def await_webhook(port: int) -> None:
    """It listens only once its certificate is in the Secret, which may be after the cluster is listed."""

    def listens() -> bool:
        with socket.create_connection(("127.0.0.1", port)):
            return True

    wait_until(listens, "the webhook to listen", despite=ConnectionRefusedError)


def measure(api: Fleet, kubeconfig: Path, rounds: int) -> None:
    webhook, extender = free_port(), free_port()
    flags = [
        f"--listen=127.0.0.1:{webhook}",
        f"--extender-port={extender}",
        "--own-metrics-port=0",
        "--image=i",
        "--max-limit-ratio=4",
    ]
    began = time.monotonic()
    with subprocess.Popen([PLUGIN, "controller", *flags], env={"KUBECONFIG": str(kubeconfig)}) as controller:
        try:
            await_lists(controller, extender)
            listed = time.monotonic() - began
            await_webhook(webhook)
            calls = [
                *filters(extender, api.names),
                scores(extender, api.names),
                *reviews(webhook, api.secret),
            ]
            for _ in range(rounds):
                for call in random.sample(calls, len(calls)):
                    call.time()
            print("| Call | Answer | Median | p99 | Target |\n|---|---|---|---|---|")
            print(*(call.row() for call in calls), sep="\n")
            (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{controller.pid}/status").read_text())
            print(f"\nIt listed the cluster in {listed:.1f} s, and took {int(peak) >> 10} MiB at its peak.")
        finally:
            controller.kill()


def main() -> None:
    parser = argparse.ArgumentParser(prog="e2e/benchmarks/controller", description=__doc__)
    parser.add_argument("--nodes", type=int, default=5000, help="each has 8 cards and 10 pods")
    parser.add_argument("--rounds", type=int, default=1000)
    options = parser.parse_args()
    if not PLUGIN.exists():
        parser.error("dist/ is missing: run make dist")
    if options.nodes < 1 or options.rounds < 100:
        parser.error("it takes at least 1 node, and 100 rounds for a p99")
    cores = len(os.sched_getaffinity(0))
    pods = options.nodes * PODS_A_NODE
    print(f"{options.nodes:,} nodes, {pods:,} pods, {options.rounds:,} rounds, {cores} cores\n")
    with Fleet(options.nodes, PODS_A_NODE) as api, tempfile.TemporaryDirectory() as folder:
        kubeconfig = {
            "current-context": "fleet",
            "contexts": [{"name": "fleet", "context": {"cluster": "fleet"}}],
            "clusters": [{"name": "fleet", "cluster": {"server": f"http://127.0.0.1:{api.server_port}"}}],
        }
        Path(folder, "config").write_bytes(encode(kubeconfig))
        measure(api, Path(folder, "config"), options.rounds)


if __name__ == "__main__":
    main()
