"""Iterates a function that torch.compile has turned into kernels of its own and a graph."""

from typing import Any

import torch
from stepping import Pause, serve_steps

torch.manual_seed(0)
weights = torch.randn(1024, 1024, device="cuda") / 16
state = torch.randn(1024, 1024, device="cuda")


@torch.compile(fullgraph=True, mode="reduce-overhead")
def advance(state: torch.Tensor) -> torch.Tensor:
    return torch.tanh(state @ weights) + torch.sin(state)


def step(index: int, pause: Pause) -> Any:
    result = advance(state)
    pause()
    state.copy_(result)
    pause()
    return state.sum(dim=1).cpu().numpy()


serve_steps(step)
