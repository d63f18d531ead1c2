"""A machine with simulated cards. Its figures come from the cards, and owe nothing to gpuslice."""

import json
from pathlib import Path

from .paths import SIMULATE
from .place import Place
from .run import Run, flags


class Machine(Place):
    def __init__(self, host, **settings):
        super().__init__(host._enter(SIMULATE, *flags(settings)), host._children)
        self.driver = Path(self.environment["GPU_SIMULATOR_STATE"]).parent

    def card(self, index=0):
        return json.loads(self.output(self.driver / "simctl", "status"))["cards"][index]

    def used(self, card=0):
        return self.card(card)["used"]

    def peak(self, card=0):
        return self.card(card)["peak"]

    def held_by(self, child, card=0):
        return sum(entry["used"] for entry in self.card(card)["processes"] if entry["pid"] == child.pid)

    def run(self, **settings):
        return Run(self, **settings)
