"""Fills the card with PyTorch tensors, or with `graphs`, with the private pools of CUDA graphs."""

from __future__ import annotations

import sys

import torch
from filling import SIZES, serve_filler

counter = torch.zeros(1, device="cuda").add_(1)


def tensor(size: int) -> torch.Tensor | None:
    try:
        return torch.ones(size, dtype=torch.uint8, device="cuda")
    except torch.OutOfMemoryError:
        return None


def graph(size: int) -> object | None:
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        # Keeps the graph from being empty when the tensor is refused.
        counter.add_(1)
        output = tensor(size)
    if output is None:
        return None
    captured.replay()
    torch.cuda.synchronize()
    return captured, output


if sys.argv[1:] == ["graphs"]:
    serve_filler(graph, torch.cuda.empty_cache, SIZES[:2])
else:
    serve_filler(tensor, torch.cuda.empty_cache)
