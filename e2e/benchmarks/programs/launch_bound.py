"""Two models whose kernels are too small to keep the card busy."""

from __future__ import annotations

import torch
import torchvision
from decoder import decoder_of
from passes import serve_passes

torch.set_grad_enabled(False)
torch.manual_seed(0)
with torch.device("cuda"):
    classifier = torchvision.models.resnet50().eval()
    image = torch.randn(1, 3, 224, 224)
    decoder = decoder_of(layers=12, width=512, heads=8, inner=1024, context=64, words=4096)
    token = torch.zeros(1, dtype=torch.int64)

serve_passes(
    lambda: classifier(image).argmax().item(),
    lambda: token.copy_(decoder(token).argmax(dim=1)).item(),
)
