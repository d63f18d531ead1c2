"""Runs NCCL collectives in a group of one, on loopback."""

import os

import torch
import torch.distributed as dist
from talk import conclude, digest

os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")
dist.init_process_group(
    "nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda:0")
)
torch.manual_seed(0)
values = torch.randn(1 << 20, device="cuda")
gathered = torch.zeros_like(values)
dist.all_reduce(values)
dist.all_gather_into_tensor(gathered, values)
assert torch.equal(gathered, values)
conclude(digest=digest(gathered.cpu().numpy()))
dist.destroy_process_group()
