"""Takes as many MiB as each line of input says, and answers with the seconds that it took."""

import sys
import time

import torch

tensors = []
for line in sys.stdin:
    began = time.perf_counter()
    tensors.append(torch.empty(int(line) << 20, dtype=torch.uint8, device="cuda"))
    print(f"{time.perf_counter() - began:.1f}", flush=True)
