"""An optimizer's fused kernel writes to tensors without raising their versions, so that is done for it."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from gpuslice._executor.kernels import items
from gpuslice._tensors import import_torch, is_tensor

_KERNELS = ("_fused_adam_", "_fused_adamw_", "_fused_adagrad_", "_fused_sgd_")


def _count_as_written(held: Any) -> None:
    for each in items(held):
        if is_tensor(each) and not each.is_inference():
            import_torch().autograd.graph.increment_version(each)


def _after_step(optimizer: Any, *_: Any) -> None:
    """This also covers the kernels of other packages."""
    stepped = [each for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
    _count_as_written([stepped, [optimizer.state.get(each) for each in stepped]])


def _counted(kernel: Any) -> Any:
    """For those who call PyTorch's kernel with no optimizer."""

    @functools.wraps(kernel)
    def run(*args: Any, **kwargs: Any) -> None:
        kernel(*args, **kwargs)
        _count_as_written([each for each in args if isinstance(each, (list, tuple))])

    return run


def prepare_torch(torch: Any) -> None:
    if hasattr(torch.autograd.graph, "increment_version"):
        importlib.import_module("torch.optim.optimizer").register_optimizer_step_post_hook(_after_step)
        for name in filter(vars(torch).__contains__, _KERNELS):
            setattr(torch, name, _counted(getattr(torch, name)))
