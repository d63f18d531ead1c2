"""Two models whose kernels are too small to keep the card busy."""

from __future__ import annotations

import torch
import torchvision
from passes import serve_passes
from torch import Tensor, nn

WIDTH = 512
HEADS = 8
LAYERS = 12
VOCABULARY = 4096
CONTEXT = 64


class DecoderLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )
        self.keys, self.values = torch.randn(2, 1, HEADS, CONTEXT, WIDTH // HEADS)

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = self.project(hidden).view(3, 1, HEADS, 1, -1)
        # Always the last position, so that every pass does the same work.
        self.keys[:, :, -1:] = key
        self.values[:, :, -1:] = value
        attended = nn.functional.scaled_dot_product_attention(query, self.keys, self.values)
        hidden = hidden + self.merge(attended.reshape(1, WIDTH))
        return hidden + self.feed(hidden)


torch.set_grad_enabled(False)
torch.manual_seed(0)
with torch.device("cuda"):
    classifier = torchvision.models.resnet50().eval()
    image = torch.randn(1, 3, 224, 224)
    layers = [DecoderLayer() for _ in range(LAYERS)]
    decoder = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY)).eval()
    token = torch.zeros(1, dtype=torch.int64)

serve_passes(
    lambda: classifier(image).argmax().item(),
    lambda: token.copy_(decoder(token).argmax(dim=1)).item(),
)
