"""The work of a pool: a 400 MB model on the card, and tasks that each run it once."""

from __future__ import annotations

import os
import pickle
from collections.abc import Sequence

import torch
from talk import digest

WIDTH = 4096
TASKS_AT_A_TIME = 2

# The worker's pid and the digest of its output.
Outcome = tuple[int, str]


def build_model() -> torch.nn.Module:
    torch.manual_seed(0)
    layers = [torch.nn.Linear(WIDTH, WIDTH, device="cuda") for _ in range(6)]
    return torch.nn.Sequential(*layers).requires_grad_(False)


def task(model: torch.nn.Module, number: int, empty_cache: bool = False) -> Outcome:
    inputs = torch.randn(64, WIDTH, generator=torch.Generator().manual_seed(number))
    output = model(inputs.to("cuda")).cpu().numpy()
    if empty_cache:
        torch.cuda.empty_cache()
    return os.getpid(), digest(output)


def task_from_handles(handles: bytes, number: int) -> Outcome:
    return task(pickle.loads(handles), number)


def numbers_of_round(index: int) -> range:
    return range(index * TASKS_AT_A_TIME, (index + 1) * TASKS_AT_A_TIME)


def summarize(model: torch.nn.Module, outcomes: Sequence[Outcome]) -> dict[str, int]:
    """Checks each outcome against the same task run in this process."""
    right = sum(output == task(model, number)[1] for number, (_, output) in enumerate(outcomes))
    return {"right": right, "workers_used": len({pid for pid, _ in outcomes})}
