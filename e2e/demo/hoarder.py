"""Uses 2.5 GiB, frees it, and waits. PyTorch keeps the blocks in its cache."""

import sys

import torch

tensors = [torch.empty(256 << 20, dtype=torch.uint8, device="cuda") for _ in range(10)]
del tensors
print(
    f"4. The hoarder frees its tensors and sleeps on {torch.cuda.memory_reserved() >> 20} MiB of cache.",
    flush=True,
)
sys.stdin.read()
