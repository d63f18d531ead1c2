"""Runs a function through torch.compile, then a hand-written Triton kernel."""

import torch
import triton
import triton.language as tl
from talk import conclude, digest

BLOCK = 1024


@torch.compile(fullgraph=True)
def gated(inputs: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return torch.sigmoid(inputs @ weights) * inputs + 1


# Triton reads the annotations, and takes an argument without one as a value known at run time.
@triton.jit
def square_in_place(cells, block: tl.constexpr) -> None:
    addresses = cells + tl.program_id(0) * block + tl.arange(0, block)
    values = tl.load(addresses)
    tl.store(addresses, values * values)


torch.manual_seed(0)
output = gated(torch.randn(256, 256, device="cuda"), torch.randn(256, 256, device="cuda"))
expected = output * output
square_in_place[(output.numel() // BLOCK,)](output, BLOCK)
assert torch.equal(output, expected)
conclude(digest=digest(output.cpu().numpy()))
