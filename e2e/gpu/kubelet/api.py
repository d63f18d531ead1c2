"""As much of an API server as the plugin needs to read the static pods' annotations and to send events."""

from __future__ import annotations

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

NODE = "node"
_ADDRESS = ("127.0.0.1", 6443)

# The manifests that the kubelet was given, and the events that the plugin has sent.
pods: list[dict[str, Any]] = []
events: list[dict[str, Any]] = []


def _mirror(pod: dict[str, Any]) -> dict[str, Any]:
    """The kubelet adds the node's name to a static pod's."""
    name = f"{pod['metadata']['name']}-{NODE}"
    return pod | {"metadata": pod["metadata"] | {"name": name, "namespace": "default"}}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        if "watch=true" in self.path:
            # The plugin lists the pods whenever its watch is behind the kubelet.
            threading.Event().wait()
        self._answer({"metadata": {"resourceVersion": "1"}, "items": list(map(_mirror, pods))})

    def do_PATCH(self) -> None:
        self._answer({"metadata": self._body()["metadata"]})

    def do_POST(self) -> None:
        events.append(self._body())
        self._answer(events[-1])

    def _body(self) -> Any:
        return json.loads(self.rfile.read(int(self.headers["Content-Length"])))

    def _answer(self, body: object) -> None:
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


def serve(kubeconfig: Path) -> None:
    cluster = {"name": NODE, "cluster": {"server": f"http://{_ADDRESS[0]}:{_ADDRESS[1]}"}}
    context = {"name": NODE, "context": {"cluster": NODE, "user": NODE}}
    kubeconfig.write_text(json.dumps({"clusters": [cluster], "contexts": [context], "current-context": NODE}))
    threading.Thread(target=ThreadingHTTPServer(_ADDRESS, _Handler).serve_forever, daemon=True).start()
