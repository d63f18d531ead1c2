"""What a node still has of pods."""

from __future__ import annotations

from ..waiting import eventually
from .install import Install
from .machines import Node
from .plugin import Plugin


def _leftovers(install: Install, node: Node) -> dict[str, object]:
    plugin = Plugin(install, node.name)
    record, metrics = plugin.record(), plugin.metrics()
    found = {
        "folders": node.pod_folders(),
        "files": [
            *node.path("/run/gpuslice-pods/trash").glob("*"),
            *node.path("/var/lib/gpuslice/pairings").glob("*"),
        ],
        "processes": [process for card in node.cards() for process in card["processes"]],
        "recorded pods": record["given"],
        "pods' metrics": [line for line in metrics.text.splitlines() if line.startswith("gpuslice_pod_")],
        "granted bytes": metrics.value("gpuslice_card_granted_bytes"),
    }
    return {what: value for what, value in found.items() if value}


def await_clean(install: Install, nodes: list[Node]) -> None:
    def clean() -> None:
        left = {node.name: _leftovers(install, node) for node in nodes}
        assert not any(left.values()), left

    eventually(clean, patience=120)
