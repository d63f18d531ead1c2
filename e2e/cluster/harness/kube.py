"""kubectl and helm, always against the one cluster that was named."""

from __future__ import annotations

import json
import subprocess
import time
from dataclasses import dataclass
from typing import Any, Callable, TypeVar

T = TypeVar("T")
Object = dict[str, Any]


class Refused(Exception):
    """kubectl or helm failed. The message is what it printed."""


def until(what: str, condition: Callable[[], T | None], seconds: float = 90) -> T:
    """Waits for `condition` to give something true, and returns that. A refusal counts as not yet."""
    deadline = time.monotonic() + seconds
    while True:
        refusal = None
        try:
            if result := condition():
                return result
        except Refused as error:
            refusal = error
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}") from refusal
        time.sleep(0.3)


@dataclass(frozen=True)
class Namespace:
    """One namespace of one cluster."""

    kubeconfig: str
    name: str

    def command(self, program: str, *arguments: str) -> list[str]:
        return [program, f"--kubeconfig={self.kubeconfig}", f"--namespace={self.name}", *arguments]

    def kubectl(self, *arguments: str, stdin: str = "") -> str:
        return _output(self.command("kubectl", *arguments), stdin)

    def helm(self, *arguments: str) -> str:
        return _output(self.command("helm", *arguments), "")

    def get(self, *arguments: str) -> Object:
        found: Object = json.loads(self.kubectl("get", "--output=json", *arguments))
        return found

    def create(self, manifest: Object, *options: str) -> Object:
        arguments = ["create", "--filename=-", "--output=json", "--validate=false", *options]
        created: Object = json.loads(self.kubectl(*arguments, stdin=json.dumps(manifest)))
        return created

    def admit(self, manifest: Object) -> Object:
        """The object as admission leaves it. Nothing is stored."""
        return self.create(manifest, "--dry-run=server")

    def start(self, *pods: Object) -> None:
        """Creates pods, and waits until all their containers run."""
        for pod in pods:
            self.create(pod)
        self.await_ready(*(pod["metadata"]["name"] for pod in pods))

    def await_ready(self, *pods: str) -> None:
        self.kubectl("wait", "--for=condition=Ready", "--timeout=120s", "pod", *pods)

    def exec(self, pod: str, *command: str, container: str = "app") -> str:
        return self.kubectl("exec", pod, f"--container={container}", "--", *command)

    def status(self, pod: str, container: str = "app") -> Object:
        """What `gpuslice status` says in the pod."""
        report: Object = json.loads(self.exec(pod, "gpuslice", "status", "--json", container=container))
        return report

    def events(self, pod: str) -> str:
        events = self.get("events", f"--field-selector=involvedObject.name={pod}")["items"]
        return "\n".join(event["message"] for event in events)


def _output(command: list[str], stdin: str) -> str:
    result = subprocess.run(command, input=stdin, capture_output=True, text=True)
    if result.returncode != 0:
        raise Refused(result.stderr)
    return result.stdout
