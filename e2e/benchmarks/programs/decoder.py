"""A decoder that makes one token in each pass."""

from __future__ import annotations

import torch
from torch import Tensor, nn


class Layer(nn.Module):
    def __init__(self, width: int, heads: int, inner: int, context: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width)
        )
        self.keys, self.values = map(nn.Buffer, torch.randn(2, 1, heads, context, width // heads))

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = self.project(hidden).view(3, 1, self.heads, 1, -1)
        # Always the last position, so that every pass does the same work.
        self.keys[:, :, -1:] = key
        self.values[:, :, -1:] = value
        attended = nn.functional.scaled_dot_product_attention(query, self.keys, self.values)
        hidden = hidden + self.merge(attended.reshape(1, -1))
        return hidden + self.feed(hidden)


def decoder_of(*, layers: int, width: int, heads: int, inner: int, context: int, words: int) -> nn.Module:
    stack = [Layer(width, heads, inner, context) for _ in range(layers)]
    return nn.Sequential(nn.Embedding(words, width), *stack, nn.Linear(width, words)).eval()
