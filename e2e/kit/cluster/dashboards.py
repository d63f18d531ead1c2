"""Runs the queries of the chart's dashboards, as Grafana would."""

from __future__ import annotations

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from string import Template

from .install import CHART
from .kube import Object
from .prometheus import Prometheus


@dataclass(frozen=True)
class Dashboard:
    prometheus: Prometheus
    definition: Object
    variables: dict[str, str]

    @classmethod
    def open(cls, prometheus: Prometheus, name: str, **chosen: str) -> Dashboard:
        """Variables that are not chosen are at All."""
        definition = json.loads(Path(CHART, f"monitoring/dashboards/gpuslice-{name}.json").read_text())
        everything = {
            one["name"]: one["allValue"] for one in definition["templating"]["list"] if "allValue" in one
        }
        return cls(
            prometheus, definition, {"__range": "10m", "__rate_interval": "5m", **everything, **chosen}
        )

    def empty(self) -> list[str]:
        """The menus that offer nothing, and the queries that give no number."""
        menus = (one for one in self.definition["templating"]["list"] if one["type"] == "query")
        empty = [menu["query"] for menu in menus if not self._choices(menu["query"])]
        for panel in self.definition["panels"]:
            expressions = (self._fill(target["expr"]) for target in panel["targets"])
            empty += [f"{panel['title']}: {one}" for one in expressions if not self._has_number(one)]
        return empty

    def column(self, panel_title: str, heading: str, *labels: str) -> dict[tuple[str, ...], float]:
        """A table's column, by these labels."""
        (panel,) = (panel for panel in self.definition["panels"] if panel["title"] == panel_title)
        headings = panel["transformations"][-1]["options"]["renameByName"]
        (target,) = (one for one in panel["targets"] if headings[f"Value #{one['refId']}"] == heading)
        return self.prometheus.query(self._fill(target["expr"]), *labels)

    def _fill(self, text: str) -> str:
        return Template(text).substitute(self.variables)

    def _choices(self, query: str) -> list[str]:
        ((series, label),) = re.findall(r"^label_values\((.*), (\w+)\)$", self._fill(query))
        return list(self.prometheus.ask(f"label/{label}/values", **{"match[]": series}))

    def _has_number(self, expression: str) -> bool:
        found = self.prometheus.ask("query", query=expression)["result"]
        return any(math.isfinite(float(series["value"][1])) for series in found)
