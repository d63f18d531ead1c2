"""Forty workers that repeat a step, and the count of their steps over time."""

from __future__ import annotations

import gc
import json
import multiprocessing
import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

WORKERS = int(os.environ.get("WORKERS", 40))
fork = multiprocessing.get_context("fork")
Step = Callable[[], object]

_TICK = 0.1
# A rate is steady once three spans in a row are this close to their mean.
_TOLERANCE = 0.04
# Each worker's count has a cache line of its own.
_APART = 8


def tell(name: str, setup: str, **figures: float) -> None:
    """A line of JSON, after which the memory is held until a line comes back."""
    print(json.dumps([name, setup, figures]), flush=True)
    if not sys.stdin.readline():
        sys.exit(1)


class Crowd:
    """It forks at once. After each `start`, every worker repeats what `prepare` makes of the order."""

    def __init__(self, prepare: Callable[[Any], Step]) -> None:
        self._words = memoryview(fork.RawArray("q", _APART * (WORKERS + 1))).cast("B").cast("q")
        self._orders, self._stopped = fork.SimpleQueue(), fork.Barrier(WORKERS + 1)
        self._workers = [
            fork.Process(target=self._work, args=(n, prepare), daemon=True) for n in range(WORKERS)
        ]
        for worker in self._workers:
            worker.start()
        self._samples: list[tuple[float, int]] = []

    def _work(self, number: int, prepare: Callable[[Any], Step]) -> None:
        random.seed(number)
        torch.default_generator.manual_seed(number)
        gc.freeze()
        words, own = self._words, number * _APART
        while True:
            step = prepare(self._orders.get())
            while not words[-1]:
                step()
                words[own] += 1
            words[own], step = 0, list
            gc.collect()
            torch.cuda.empty_cache()
            self._stopped.wait()

    def start(self, order: Any) -> None:
        self._words[-1], self._samples = 0, []
        for _ in self._workers:
            self._orders.put(order)

    def stop(self) -> None:
        self._words[-1] = 1
        self._stopped.wait(60)

    def sample(self) -> bool:
        """Returns whether every worker has made a step."""
        assert all(worker.is_alive() for worker in self._workers), "a worker has failed"
        counts = self._words[:-_APART:_APART].tolist()
        self._samples.append((time.monotonic(), sum(counts)))
        return all(counts)

    def await_all(self) -> None:
        while not self.sample():
            time.sleep(_TICK)

    def rate(self, first: int, last: int = -1) -> float:
        """Between two samples."""
        (began, before), (ended, after) = self._samples[first], self._samples[last]
        return (after - before) / (ended - began)

    def steady_rate(self, span: float, patience: float) -> float:
        """Over the last two spans, once three agree or the patience is spent. Both are in seconds."""
        self.await_all()
        ticks, first, deadline = round(span / _TICK), len(self._samples), time.monotonic() + patience
        while True:
            time.sleep(_TICK)
            self.sample()
            if len(self._samples) >= first + 3 * ticks:
                rates = [self.rate(-1 - ticks * (back + 1), -1 - ticks * back) for back in range(3)]
                mean = statistics.mean(rates)
                # The first calls are evenly slow too.
                if mean * span > 5 * WORKERS and all(abs(rate - mean) < _TOLERANCE * mean for rate in rates):
                    break
                if time.monotonic() > deadline:
                    print("the rate did not settle", file=sys.stderr)
                    break
        halves = [round(self.rate(at, at + 5)) for at in range(0, len(self._samples) - 5, 5)]
        print("rates, by half seconds:", *halves, file=sys.stderr)
        return self.rate(-1 - 2 * ticks)

    def reached(self, rate: float) -> float:
        """When the first half second with this rate began."""
        return next(when for at, (when, _) in enumerate(self._samples) if self.rate(at, at + 5) >= rate)
