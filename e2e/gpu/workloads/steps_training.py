"""Trains a ResNet-18 on seeded noise, with deterministic kernels."""

import os
from typing import Any

import torch
import torchvision
from stepping import Pause, serve_steps

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)
torch.manual_seed(0)
model = torchvision.models.resnet18(num_classes=10).to("cuda")
if torch.cuda.get_allocator_backend() == "cudaMallocAsync":
    import cupy

    # Only a park takes that backend's pools, so the weights go where a swap can reach them.
    for weight in model.parameters():
        weight.data = torch.as_tensor(cupy.empty(weight.shape, "float32"), device="cuda").copy_(weight.data)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)


def step(index: int, pause: Pause) -> Any:
    images = torch.randn(8, 3, 64, 64, device="cuda")
    labels = torch.randint(10, (8,), device="cuda")
    optimizer.zero_grad()
    scores = model(images)
    pause()
    torch.nn.functional.cross_entropy(scores, labels).backward()
    pause()
    optimizer.step()
    assert scores.isfinite().all(), f"training diverged at step {index}"
    return scores.detach().cpu().numpy()


serve_steps(step)
