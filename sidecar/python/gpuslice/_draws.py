"""The global random generators, which a caller hands over to its call so that its seeds apply there."""

from __future__ import annotations

import random
from typing import Any

import numpy as np

from gpuslice._tensors import loaded_torch

PYTHON, NUMPY, CPU, CUDA = "python", "numpy", "cpu", "cuda"


def _torch_generator(kind: str) -> Any:
    torch = loaded_torch()
    if torch is None or (kind == CUDA and not torch.cuda.is_initialized()):
        return None
    return (
        torch.default_generator if kind == CPU else torch.cuda.default_generators[torch.cuda.current_device()]
    )


def hand_over(kind: str) -> Any:
    """A generator's state, if there is one. Until it is back, other threads here draw other numbers."""
    state: Any
    if kind == PYTHON:
        state = random.getstate()
        random.seed()
        return np.array(state[1], np.uint32), state[0], state[2]
    if kind == NUMPY:
        state = np.random.get_state()
        np.random.seed()
        return state
    generator = _torch_generator(kind)
    if generator is None:
        return None
    state = generator.get_state().numpy()
    generator.seed()
    return state


def take_back(states: dict[str, Any]) -> None:
    for kind, state in states.items():
        if kind == PYTHON:
            random.setstate((state[1], tuple(state[0].tolist()), state[2]))
        elif kind == NUMPY:
            np.random.set_state(state)
        else:
            _torch_generator(kind).set_state(loaded_torch().from_numpy(state))
