"""Reads one scrape in Prometheus's text format."""

from __future__ import annotations

import re
from dataclasses import dataclass

_SAMPLE = re.compile(r"^(\w+)(?:{(.*)})? (\S+)$", re.MULTILINE)
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


@dataclass(frozen=True)
class Metrics:
    text: str

    def samples(self, metric: str, /, **labels: str) -> list[tuple[dict[str, str], float]]:
        """The labels and value of each sample that has these labels."""
        named = (sample for sample in _SAMPLE.findall(self.text) if sample[0] == metric)
        samples = ((dict(_LABEL.findall(found)), float(value)) for _, found, value in named)
        return [sample for sample in samples if labels.items() <= sample[0].items()]

    def value(self, metric: str, /, **labels: str) -> float | None:
        """Their sum, or None if there are none."""
        values = [value for _, value in self.samples(metric, **labels)]
        return sum(values) if values else None
