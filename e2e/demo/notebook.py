"""Fills as many MiB as its first line of input says, and answers every line with their last byte."""

import sys

import torch

data = torch.empty(int(input()) << 20, dtype=torch.uint8, device="cuda").fill_(7)
print(data[-1].item(), flush=True)
for _ in sys.stdin:
    print(data[-1].item(), flush=True)
