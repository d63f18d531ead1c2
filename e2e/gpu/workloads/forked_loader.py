"""Feeds a model from a DataLoader whose workers are forked after CUDA has started."""

import torch
from talk import conclude, digest
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
model = torch.nn.Linear(512, 16).to("cuda")
loader = DataLoader(
    TensorDataset(torch.randn(256, 512)),
    batch_size=32,
    shuffle=True,
    num_workers=3,
    pin_memory=True,
    multiprocessing_context="fork",
)
with torch.no_grad():
    # The second epoch forks again, after the first workers have exited.
    outputs = [model(batch.to("cuda", non_blocking=True)) for _ in range(2) for (batch,) in loader]
conclude(digest=digest(torch.cat(outputs).cpu().numpy()))
