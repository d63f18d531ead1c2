"""What models hold and cloudpickle does not take, or takes in a way that changes it."""

from __future__ import annotations

import functools
import importlib
import inspect
import io
import random
import sys
import types
from typing import Any, Callable

from gpuslice._kinds import CACHED
from gpuslice._scope import look_up
from gpuslice._tensors import best_device, import_torch, is_module, is_tensor, loaded_torch

Reduced = tuple[Any, ...]


class Made:
    """Is unpickled as what `reduced` describes."""

    def __init__(self, *reduced: Any) -> None:
        self.reduced = reduced

    def __reduce__(self) -> Reduced:
        return self.reduced


def reduce(value: Any, by_value: Callable[[Any], bool]) -> Reduced | None:
    kind = type(value)
    if kind is CACHED and by_value(value):
        return _cached_function, (value.__wrapped__, value.cache_parameters())
    if kind.__name__ == "RandomState" and value is look_up("numpy.random.mtrand", "_rand"):
        return look_up, ("numpy.random.mtrand", "_rand")
    if kind is functools.cached_property:
        return kind, (value.func,), {"attrname": value.attrname}
    if kind in (types.MethodType, types.BuiltinMethodType) or kind.__name__ == "cython_function_or_method":
        return _drawing_function(value)
    if kind.__module__ == "torch._ops" and kind.__name__ in (
        "_Ops",
        "_OpNamespace",
        "OpOverloadPacket",
        "OpOverload",
    ):
        name = value.__name__ if isinstance(value, types.ModuleType) else f"torch.ops.{value}"
        return look_up, tuple(name.split(".", 1))
    if kind is getattr(loaded_torch(), "Generator", None):
        # Its own pickle has a tensor, which would be moved to the card with the others.
        return _generator, (str(value.device), value.get_state().numpy().tobytes())
    if getattr(getattr(kind, "__getstate__", None), "__module__", "") == "torch.optim.optimizer":
        # Its own pickle drops all that a subclass has added. A scheduler's `step` refers to the original.
        return _blank, (kind,), {name: held for name, held in vars(value).items() if name != "step"}
    if isinstance(value, types.ModuleType) and sys.modules.get(value.__name__) is value:
        return importlib.import_module, (value.__name__,)
    return _module(value) if is_module(value) and not hasattr(kind, "_is_outside") else None


def _generator(device: str, state: bytes) -> Any:
    torch = import_torch()
    return torch.Generator(device).set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _cached_function(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class Singleton:
    """A cached function with no parameters, such as `get_settings`, with its result where it can be seen."""

    def __init__(self, function: Any, results: list[Any]) -> None:
        self.__wrapped__, self.results = function, results

    def __call__(self) -> Any:
        if not self.results:
            self.results.append(self.__wrapped__())
        return self.results[0]

    def cache_clear(self) -> None:
        self.results.clear()


def reduce_singleton(value: Any, can_pickle: Callable[[Any], bool]) -> Reduced | None:
    if type(value) is not CACHED or inspect.signature(value).parameters or value.cache_info().maxsize == 0:
        return None
    results = [value()] if value.cache_info().currsize else []
    attributes = vars(Singleton(value.__wrapped__, list(filter(can_pickle, results))))
    return _blank, (Singleton,), attributes


def _drawing_function(method: Any) -> Reduced | None:
    """`random.choice` is a method of a hidden generator, which must not be copied."""
    owner = getattr(method, "__self__", None)
    if owner is vars(random)["_inst"]:
        return look_up, ("random", method.__name__)
    if owner is not None and owner is getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None):
        return look_up, ("numpy.random", method.__name__)
    return None


def _module(module: Any) -> Reduced | None:
    torch = loaded_torch()
    if isinstance(module, torch.jit.ScriptModule):
        saved = io.BytesIO()
        torch.jit.save(module, saved)
        return load_script, (saved.getvalue(),)
    if type(module).__module__ == "torch.nn.utils.parametrize" and "parametrizations" in module._modules:
        # Its class forbids pickling only because a plain pickle could not name that class.
        return _blank, (type(module),), vars(module), None, None, _fill
    if type(module).__name__ == "GuardsFn" and "forward" in vars(module):
        # An exported module's checks, wrapped in settings for the compiler.
        attributes = {
            **vars(module),
            "forward": inspect.getclosurevars(module.forward).nonlocals.get("func", module.forward),
        }
        return _blank, (type(module),), attributes, None, None, _fill
    if isinstance(module, torch.fx.GraphModule):
        return _graph_module(module)
    return None


def _graph_module(module: Any) -> Reduced:
    """As a plain module with the generated code. Its own pickle traces that code again, which often fails."""
    torch = loaded_torch()
    attributes = {
        name: value for name, value in vars(module).items() if name not in ("_graph", "meta", "train", "eval")
    }
    hooks = attributes["_forward_pre_hooks"] = module._forward_pre_hooks.copy()
    for number, hook in hooks.items():
        # An exported module checks its inputs against its graph, unless it has generated code for that.
        if getattr(hook, "__name__", "") == "_check_input_constraints_pre_hook" and not hasattr(
            module, "_guards_fn"
        ):
            inputs = [node.meta.get("val") for node in module.graph.nodes if node.op == "placeholder"]
            hooks[number] = functools.partial(_check_inputs, [_fixed_part(each) for each in inputs])
    forward = type(module).forward
    names = {name: value for name, value in forward.__globals__.items() if name != "__name__"}
    names["__name__"] = "generated"
    forward = types.FunctionType(forward.__code__, names, "forward", forward.__defaults__)
    cls = type("GraphModule", (torch.nn.Module,), {"forward": forward, "__module__": "generated"})
    return _blank, (cls,), attributes, None, None, _fill


def _fixed_part(value: Any) -> Any:
    if is_tensor(value):
        return tuple(size if type(size) is int else None for size in value.shape)
    return value if type(value) in (bool, int, float, str) else None


def _check_inputs(wanted: list[Any], module: Any, args: Any, kwargs: Any) -> None:
    given = loaded_torch().fx._pytree.tree_flatten_spec((list(args), kwargs), module._in_spec)
    for fixed, value in zip(wanted, given):
        if is_tensor(value) and len(fixed) == value.dim():
            value = tuple(None if size is None else has for size, has in zip(fixed, value.shape))
        if fixed is not None and (is_tensor(value) or value != fixed):
            raise RuntimeError(f"the module was exported for an input of {fixed}, and got another")


def _blank(cls: type) -> object:
    return object.__new__(cls)


def _fill(instance: object, attributes: dict[str, Any]) -> None:
    vars(instance).update(attributes)


def load_script(saved: bytes, on_best_device: bool = False) -> Any:
    return import_torch().jit.load(io.BytesIO(saved), best_device() if on_best_device else None)
