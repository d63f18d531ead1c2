"""Replays a CUDA graph that feeds its output back to its input."""

from typing import Any

import torch
from stepping import Pause, serve_steps

torch.manual_seed(0)
weights = torch.randn(1024, 1024, device="cuda") / 16
state = torch.randn(256, 1024, device="cuda")


def advance() -> None:
    state.copy_(torch.tanh(state @ weights))


advance()
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    advance()


def step(index: int, pause: Pause) -> Any:
    graph.replay()
    pause()
    graph.replay()
    pause()
    return state.sum(dim=1).cpu().numpy()


serve_steps(step)
