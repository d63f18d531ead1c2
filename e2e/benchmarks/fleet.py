"""A stand-in API server that holds a large, unchanging cluster, and only what the controller reads of it."""

from __future__ import annotations

import json
import random
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs, urlsplit

from kit.sizes import SLICE_MIB

Object = dict[str, Any]
CARDS = 8
SLICES_A_CARD = 90


def pod(name: str, slices: int, cards: int = 1, limit: str = "") -> Object:
    """A pod as a user writes it, of about the size that a Deployment's is."""
    container = {
        "name": "app",
        "image": "registry.example/team/trainer:2026.1",
        "env": [{"name": f"SETTING_{index}", "value": "x" * 24} for index in range(20)],
        "volumeMounts": [{"name": f"data{index}", "mountPath": f"/data/{index}"} for index in range(4)],
        "resources": {"limits": {"cpu": "2", "memory": "8Gi"}, "requests": {"cpu": "2", "memory": "8Gi"}},
    }
    annotations = {"gpuslice.io/memory": f"{slices * SLICE_MIB}Mi", "gpuslice.io/cards": str(cards)}
    annotations |= {"gpuslice.io/memory-limit": limit} if limit else {}
    metadata = {"name": name, "namespace": "team", "uid": str(uuid.uuid5(uuid.NAMESPACE_DNS, name))}
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "r", "uid": name[-1], "controller": True}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata | {"annotations": annotations if slices else {}, "ownerReferences": [owner]},
        "spec": {
            "containers": [container],
            "volumes": [{"name": f"data{n}", "emptyDir": {}} for n in range(4)],
        },
    }


def admitted(name: str, slices: int, cards: int = 1, limit: str = "") -> Object:
    """The same with its sidecar."""
    result = pod(name, slices, cards, limit)
    limits = {"gpuslice.io/slices": str(slices * cards)}
    env = [{"name": "GPUSLICE_FOLLOWS_EDITS", "value": "true"}]
    result["spec"]["initContainers"] = [{"name": "gpuslice", "env": env, "resources": {"limits": limits}}]
    return result


class Fleet(ThreadingHTTPServer):
    """Every card holds at least one pod if there are enough to go round. Every other pod borrows."""

    def __init__(self, nodes: int, pods_a_node: int) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.names = [f"ip-10-{n // 250}-{n % 250}-17.eu-west-1.compute.internal" for n in range(nodes)]
        self.lists: dict[str, list[str]] = {"nodes": [], "pods": [], "namespaces": [], "limitranges": []}
        self.secret: Object = {"metadata": {"name": "gpuslice"}}
        chance = random.Random(6)
        for name in self.names:
            self._add_node(name, [chance.randint(4, SLICES_A_CARD // 2) for _ in range(pods_a_node)])
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def _add_node(self, name: str, sizes: list[int]) -> None:
        cards = [f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{name}/{index}')}" for index in range(CARDS)]
        given = {}
        for index, slices in enumerate(sizes):
            held, card = admitted(f"{name}-{index}", slices, limit="16Gi" * (index % 2)), cards[index % CARDS]
            held["metadata"]["annotations"]["placement.gpuslice.io/plan"] = card
            held["spec"]["nodeName"] = name
            held["status"] = {"phase": "Running", "startTime": "2026-01-01T00:00:00Z"}
            given[held["metadata"]["uid"]] = [card]
            self.lists["pods"].append(json.dumps(held))
        offers = [
            {"uuid": card, "slices": SLICES_A_CARD, "whole": SLICES_A_CARD, "model": "NVIDIA L4"}
            for card in cards
        ]
        record = {"version": 1, "sliceSize": SLICE_MIB << 20, "cards": offers, "given": given}
        metadata = {"name": name, "annotations": {"node.gpuslice.io/cards": json.dumps(record)}}
        self.lists["nodes"].append(json.dumps({"metadata": metadata}))


class _Handler(BaseHTTPRequestHandler):
    server: Fleet

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        kind, query = url.path.rsplit("/", 1)[1], parse_qs(url.query)
        if "watch" in query:
            self.rfile.read()
        elif kind in self.server.lists:
            items, start = self.server.lists[kind], int(query.get("continue", ["0"])[0])
            end = start + int(query["limit"][0])
            metadata = json.dumps(
                {"resourceVersion": "1", "continue": str(end) if end < len(items) else None}
            )
            self._answer(f'{{"metadata": {metadata}, "items": [{",".join(items[start:end])}]}}')
        else:
            self._answer(json.dumps(self.server.secret if "/secrets/" in url.path else {"metadata": {}}))

    def do_PUT(self) -> None:
        self.server.secret = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self._answer(json.dumps(self.server.secret))

    def _answer(self, text: str) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, format: str, *args: Any) -> None:
        pass
