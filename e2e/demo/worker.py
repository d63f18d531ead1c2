"""Asks for more than is free, and then for more than the whole budget."""

import subprocess
import sys

import torch

tensor = torch.empty(2 << 30, dtype=torch.uint8, device="cuda")
print("5. The worker asks for 2048 MiB, and gets it: the hoarder's cache was reclaimed.", flush=True)
subprocess.run(["gpuslice", "status"], check=True)

print("\n6. The worker asks for 4096 MiB more.", flush=True)
try:
    torch.empty(4 << 30, dtype=torch.uint8, device="cuda")
except torch.OutOfMemoryError:
    print("The worker gets torch.OutOfMemoryError, and the budget holds.")
else:
    sys.exit("The allocation passed the budget.")
