"""Workers that use the stand-in for PyTorch, which caches what it frees and retries after a refusal."""

from __future__ import annotations

from .place import Place
from .worker import Worker


def torch_worker(run: Place) -> Worker:
    worker = run.python()
    worker.do("import torch; torch.cuda.set_device(0)")
    return worker


def hoarder(run: Place, size: int) -> Worker:
    """A worker that sits on a cache, and imports nothing of gpuslice's."""
    worker = torch_worker(run)
    worker.do(f"_ = torch.empty({size}); del _")
    return worker


def cached(worker: Worker) -> int:
    return int(worker.do("torch.cuda.memory_reserved()"))


def slow_sweeper(run: Place, size: int) -> Worker:
    """A hoarder whose next sweep says "sweeping", and then lasts until `proceed` is set."""
    worker = hoarder(run, size)
    worker.do(
        """
import gpuslice
proceed = threading.Event()

@gpuslice.on_pressure
def dawdle():
    if not proceed.is_set():
        say("sweeping")
        proceed.wait()
"""
    )
    return worker
