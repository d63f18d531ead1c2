"""The proxy as a `torch.nn.Module`. PyTorch's own methods work on it, as its attributes are the engine's."""

from __future__ import annotations

from typing import Any, NoReturn

from gpuslice._errors import InvalidCall
from gpuslice._proxy import Model
from gpuslice._tensors import import_torch

torch = import_torch()


def _hook(method: str) -> Any:
    def register(self: ModuleProxy, hook: Any, **options: Any) -> Any:
        """The hook runs in this process, during this process's calls."""
        handle, number, _ = self._gpuslice
        removable = torch.utils.hooks.RemovableHandle(handle.hooks)
        handle.hooks[removable.id] = number, method, hook, options
        return removable

    return register


def _adding(method: str) -> Any:
    def add(self: ModuleProxy, *args: Any, **kwargs: Any) -> None:
        handle, number, _ = self._gpuslice
        handle.operate(number, "?!call", method, *args, **kwargs)

    return add


class ModuleProxy(Model, torch.nn.Module):  # type: ignore[misc, name-defined]
    register_forward_hook = _hook("register_forward_hook")
    register_forward_pre_hook = _hook("register_forward_pre_hook")

    register_buffer, register_parameter = _adding("register_buffer"), _adding("register_parameter")
    add_module = register_module = _adding("add_module")

    def _refuse_hook(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InvalidCall("a shared model takes only forward hooks; add this hook before gpuslice.share")

    register_backward_hook = register_full_backward_hook = register_full_backward_pre_hook = _refuse_hook
    register_state_dict_pre_hook = register_state_dict_post_hook = _refuse_hook
    register_load_state_dict_pre_hook = register_load_state_dict_post_hook = _refuse_hook

    compile = Model._nothing_to_do

    def apply(self, *args: Any, **kwargs: Any) -> Any:
        handle, number, _ = self._gpuslice
        if handle.operate(number, "?overrides", "apply"):
            return handle.call(number, "apply", args, kwargs)
        return torch.nn.Module.apply(self, *args, **kwargs)

    def requires_grad_(self, requires_grad: bool = True) -> Model:
        handle, number, _ = self._gpuslice
        handle.trainable.update({each: requires_grad for _, each in handle.operate(number, "?parameters")})
        return self

    def state_dict(self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        handle, number, _ = self._gpuslice
        found = handle.operate(number, "?weights", prefix, keep_vars)
        if destination is None:
            return found
        destination.update(found)
        getattr(destination, "_metadata", {}).update(getattr(found, "_metadata", {}))
        return destination

    def _apply(self, function: Any, recurse: bool = True) -> Model:
        """A module that holds this one is being moved or converted. A conversion changes one of these."""
        for dtype in (torch.float32, torch.float64):
            converted = function(torch.empty(0, dtype=dtype)).dtype
            if converted != dtype:
                return self.to(converted)
        return self

    def __dir__(self) -> list[str]:
        handle, number, _ = self._gpuslice
        return sorted({*handle.operate(number, "?apply", dir), *dir(Model)})
