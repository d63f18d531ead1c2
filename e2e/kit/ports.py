"""The ports that a run serves, on loopback."""

from __future__ import annotations

import contextlib
import http.client
import socket

from .metrics import Metrics
from .waiting import PATIENCE

# Below those that the kernel gives to outgoing connections.
_PORTS = range(20_000, 32_768)
_claims: list[socket.socket] = []


def free_port() -> int:
    """A port that no other test is given while this process lives, though nothing listens on it yet."""
    claim = socket.socket(socket.AF_UNIX)
    _claims.append(claim)
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.socket() as trial:
            trial.bind(("127.0.0.1", port))
            claim.bind(f"\0gpuslice-e2e-port-{port}")
            return port
    raise OSError(f"every port of {_PORTS} is taken")


def metrics(port: int) -> Metrics:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        connection.request("GET", "/metrics")
        response = connection.getresponse()
        assert response.status == 200 and response.getheader("Content-Type", "").startswith("text/plain")
        return Metrics(response.read().decode())


def scrape(port: int) -> dict[str, float]:
    """Each sample, by its name and labels as they are written, less the `gpuslice_`."""
    samples = (line.split() for line in metrics(port).text.splitlines() if not line.startswith("#"))
    return {name.removeprefix("gpuslice_"): float(value) for name, value in samples}
