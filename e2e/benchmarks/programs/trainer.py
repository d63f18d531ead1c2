"""Trains a ResNet-18 on a data set that it keeps on the card, with deterministic kernels."""

from __future__ import annotations

import os
import time

import torch
import torchvision
from talk import Reply, digest, serve

BATCH, IMAGE = 128, (3, 224, 224)

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)


def train(size: int, steps: int) -> Reply:
    """Starts from scratch, with `size` bytes of images, and leaves nothing on the card."""
    started = time.perf_counter()
    result = fingerprint_after(size, steps)
    torch.cuda.empty_cache()
    return {"digest": result, "seconds": time.perf_counter() - started}


def fingerprint_after(size: int, steps: int) -> str:
    torch.manual_seed(0)
    model = torchvision.models.resnet18(num_classes=10).to("cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    images = torch.randn(size // (4 * torch.Size(IMAGE).numel()), *IMAGE, device="cuda")
    labels = torch.randint(10, (len(images),), device="cuda")
    for _ in range(steps):
        batch = torch.randint(len(images), (BATCH,), device="cuda")
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    assert all(weight.isfinite().all() for weight in model.parameters()), "training diverged"
    return digest(*(weight.detach().cpu().numpy() for weight in model.parameters()))


serve(train)
