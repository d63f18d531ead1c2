"""Judges what a container was given, by what its pod asked for and by the kubelet's own account."""

from __future__ import annotations

import base64
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ..sizes import CARD_MIB, SLICE_MIB
from .install import SLICES
from .kube import Object
from .machines import Node


class Shape(NamedTuple):
    """What a pod asks for. Its budget is whole slices."""

    mib: int
    cards: int = 1
    containers: int = 1


@dataclass
class Verdict:
    faults: list[str] = field(default_factory=list)
    # The most MiB of budgets that one card's running pods ever had together.
    fullest: int = 0
    # Pods that were deleted by force. The kubelet forgets them at once, while they may still start.
    forgotten: set[str] = field(default_factory=set)
    _owners: dict[str, str] = field(default_factory=dict)

    def weigh(self, report: Object, running: list[Object]) -> None:
        if report["pod"] in self.forgotten:
            return
        faults = [report["error"]] if "error" in report else self._faults(report, running)
        self.faults += [f"{report['pod']}: {fault}; it reported {report}" for fault in faults]

    def _faults(self, report: Object, running: list[Object]) -> Iterator[str]:
        shape, node, cards = Shape(*json.loads(report["asked"])), Node(report["node"]), set(report["cards"])
        if len(cards) != shape.cards:
            yield "it sees the wrong number of cards"
        if {card["uuid"]: card["bytes"] for card in report["grant"]} != dict.fromkeys(cards, shape.mib << 20):
            yield "its grant is not its budget on each of its cards"
        if set(report["devices"]) != {card["index"] for card in node.cards() if card["uuid"] in cards}:
            yield "its device nodes are not its cards'"

        slices, folder = _given_to_sidecar(node, report["uid"])
        if slices != dict.fromkeys(cards, shape.mib // SLICE_MIB):
            yield f"the kubelet gave its pod these slices of each card: {slices}"
        if report["folders"] != [folder] * 2:
            yield f"its sidecar's grant and ledger are in {folder}"
        if self._owners.setdefault(folder, report["uid"]) != report["uid"]:
            yield "another pod had the same folder"

        for card in cards:
            sharing = (other for other in [report, *running] if card in other.get("cards", []))
            budgets = {other["pod"]: json.loads(other["asked"])[0] for other in sharing}
            self.fullest = max(self.fullest, sum(budgets.values()))
            if sum(budgets.values()) > CARD_MIB:
                yield f"{card} is over its capacity, with {budgets}"


def _given_to_sidecar(node: Node, pod_uid: str) -> tuple[dict[str, int], str]:
    """How many slices of each card the kubelet noted for the pod, and the folder that came with them."""
    checkpoint = json.loads(
        node.path("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint").read_text()
    )
    for entry in checkpoint["Data"]["PodDeviceEntries"] or []:
        if (entry["PodUID"], entry["ResourceName"]) == (pod_uid, SLICES):
            ids = (name for names in entry["DeviceIDs"].values() for name in names)
            # The reply to Allocate is protobuf, in which the mounts' paths are plain text.
            (folder,) = set(re.findall(rb"/(pod-\w+)/", base64.b64decode(entry["AllocResp"])))
            return Counter(name.partition("_")[0] for name in ids), folder.decode()
    return {}, "no folder"
