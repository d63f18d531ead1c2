"""Random draws come from the caller's generators, so its seeds apply and no other caller's do.

A generator is handed over at the first draw from it, and so a call that draws nothing pays nothing.
"""

from __future__ import annotations

import contextlib
import functools
import random
import threading
from collections.abc import Iterator
from typing import Any, Callable

import numpy as np

from gpuslice import _draws
from gpuslice._draws import CPU, CUDA, NUMPY, PYTHON
from gpuslice._executor import kernels
from gpuslice._executor.caller import Caller, current
from gpuslice._tensors import is_tensor, loaded_torch

# PyTorch's default generators are the process's, so a caller's state is in one only for one draw.
_swapping = threading.RLock()
_interception: kernels.Interception | None = None
_numpys_own = vars(np.random.mtrand)["_rand"]


class Thread(threading.local):
    # The model was on the host at `share`, so the plain one draws there.
    draws_on_host = False
    # Whether the caller is one that can be asked.
    may_ask = False
    is_swapped = False


thread = Thread()


def _generator(caller: Caller, kind: str) -> Any:
    caller.has_drawn = True
    if kind not in caller.generators:
        state = caller.ask(_draws.hand_over, kind) if thread.may_ask else None
        make, state_of = _KINDS[kind]
        caller.generators[kind] = make(caller, state), None if state is None else state_of
    return caller.generators[kind][0]


def _python(caller: Caller, state: Any) -> random.Random:
    generator = random.Random()
    if state is not None:
        generator.setstate((state[1], tuple(state[0].tolist()), state[2]))
    return generator


def _python_state(generator: random.Random) -> Any:
    version, words, rest = generator.getstate()
    return np.array(words, np.uint32), version, rest


def _numpy(caller: Caller, state: Any) -> Any:
    generator = np.random.RandomState()
    if state is not None:
        generator.set_state(state)
    return generator


def _torch(device: str, caller: Caller, state: Any) -> Any:
    torch = loaded_torch()
    generator = torch.Generator(device)
    if state is not None:
        generator.set_state(torch.from_numpy(state))
    elif device == "cpu":
        generator.seed()
    else:
        # The caller has no context, and so its seed is only in its host's generator.
        generator.manual_seed(
            int(torch.randint(1 << 62, (), generator=_generator(caller, CPU), device="cpu"))
        )
    return generator


def _torch_state(generator: Any) -> Any:
    return generator.get_state().numpy()


_KINDS: dict[str, tuple[Callable[[Caller, Any], Any], Callable[[Any], Any]]] = {
    PYTHON: (_python, _python_state),
    NUMPY: (_numpy, lambda generator: generator.get_state()),
    CPU: (functools.partial(_torch, "cpu"), _torch_state),
    CUDA: (functools.partial(_torch, "cuda"), _torch_state),
}


def _redirected(module: Any, name: str, usual: Any, kind: str) -> Any:
    def draw(*args: Any, **kwargs: Any) -> Any:
        caller = current.caller
        return (usual if caller is None else getattr(_generator(caller, kind), name))(*args, **kwargs)

    draw.__name__ = draw.__qualname__ = name
    draw.__module__ = module.__name__
    return draw


def _redirect(module: Any, hidden: Any, kind: str) -> None:
    """A module's functions are methods of a hidden generator."""
    for name, usual in list(vars(module).items()):
        is_method = getattr(usual, "__self__", None) is hidden or name in ("seed", "get_state", "set_state")
        if is_method and hasattr(hidden, name):
            setattr(module, name, _redirected(module, name, getattr(hidden, name), kind))


def hidden_states() -> object:
    """Of the generators behind `random` and `numpy.random`, which some packages use directly."""
    _, words, *rest = _numpys_own.get_state()
    return vars(random)["_inst"].getstate(), words.tobytes(), rest


def prepare() -> None:
    _redirect(random, vars(random)["_inst"], PYTHON)
    _redirect(np.random, _numpys_own, NUMPY)
    # scikit-learn and SciPy draw from the hidden generator itself.
    names = [name for name in dir(_numpys_own) if not name.startswith("_") and hasattr(np.random, name)]
    methods = {name: staticmethod(getattr(np.random, name)) for name in names}
    cls = type("RandomState", (np.random.RandomState,), {**methods, "_is_outside": True})
    vars(np.random.mtrand)["_rand"] = cls(_numpys_own._bit_generator)


@contextlib.contextmanager
def _swapped(caller: Caller, *kinds: str) -> Iterator[None]:
    torch = loaded_torch()
    thread.is_swapped = True
    try:
        pairs = [
            (
                torch.default_generator if kind == CPU else torch.cuda.default_generators[0],
                _generator(caller, kind),
            )
            for kind in kinds
        ]
        with _swapping:
            usual = [default.get_state() for default, _ in pairs]
            for default, own in pairs:
                default.set_state(own.get_state())
            try:
                yield
            finally:
                for (default, own), state in zip(pairs, usual):
                    own.set_state(default.get_state())
                    default.set_state(state)
    finally:
        thread.is_swapped = False


def _draw(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    caller, named = current.caller, kernels.named_arguments(op, args, kwargs)
    is_idle = any(named.get(name, 1) in (0, False) for name in ("dropout_p", "dropout", "train", "training"))
    if caller is None or thread.is_swapped or (is_idle and named.get("train", True) is not None):
        return op(*args, **kwargs)
    caller.has_drawn = True
    tensors = [each for each in kernels.items(named) if is_tensor(each)]
    device = named.get("device") or (tensors[0].device if tensors else None)
    on_card, given = device is not None and device.type == "cuda", named.get("generator")
    if given is not None:
        return _on_host(op, named, device) if on_card and given.device.type == "cpu" else op(*args, **kwargs)
    if on_card and not (thread.draws_on_host and _runs_on_host(op)):
        with _swapped(caller, CUDA):
            return op(*args, **kwargs)
    with _swapped(caller, CPU):
        return _on_host(op, named, device) if on_card else op(*args, **kwargs)


def _runs_on_host(op: Any) -> bool:
    return not any(word in op.__name__ for word in ("attention", "cudnn", "fused"))


def _on_host(op: Any, named: dict[str, Any], device: Any) -> Any:
    """The numbers that the same operation gives with its tensors on the host."""
    moved = kernels.mapped(named, lambda each: each.cpu() if is_tensor(each) else each)
    if moved.get("device") is not None:
        moved["device"] = "cpu"
    declared = op._schema.arguments
    positional = [moved[each.name] for each in declared if not each.kwarg_only]
    keywords = {each.name: moved[each.name] for each in declared if each.kwarg_only}
    results = op(*positional, **{name: value for name, value in keywords.items() if value is not None})
    written = {}
    for each in declared:
        if each.alias_info is not None and each.alias_info.is_write:
            target, value = named[each.name], moved[each.name]
            written[id(value)] = (
                target if target.shape == value.shape else target.resize_(value.shape)
            ).copy_(value)
    return kernels.mapped(results, lambda each: written[id(each)] if id(each) in written else each.to(device))


def _seeding(usual: Any, kinds: Callable[[], tuple[str, ...]]) -> Any:
    @functools.wraps(usual)
    def of_caller(*args: Any, **kwargs: Any) -> Any:
        caller = current.caller
        with contextlib.nullcontext() if caller is None or thread.is_swapped else _swapped(caller, *kinds()):
            return usual(*args, **kwargs)

    return of_caller


def prepare_torch(torch: Any) -> None:
    global _interception
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    has_kernel, composite = torch._C._dispatch_has_kernel_for_dispatch_key, "CompositeImplicitAutograd"
    operations = [
        kernels.operation(name)
        for name in names
        if "backward" not in name and not has_kernel(name, composite)
    ]
    seeded = [op for op in operations if op is not None and torch.Tag.nondeterministic_seeded in op.tags]
    _interception = kernels.Interception("TESTING_ONLY_GenericMode", seeded, _draw)

    def on_card() -> tuple[str, ...]:
        return (CUDA,) if torch.cuda.is_initialized() else ()

    for name in ("manual_seed", "seed", "initial_seed", "get_rng_state", "set_rng_state"):
        kinds = (lambda: (CPU, *on_card())) if name in ("manual_seed", "seed") else (lambda: (CPU,))
        replaced = _seeding(getattr(torch, name), kinds)
        setattr(torch, name, replaced)
        setattr(torch.random, name, replaced)
        for card_name in {name, f"{name}_all"} & set(vars(torch.cuda)):
            setattr(torch.cuda, card_name, _seeding(getattr(torch.cuda, card_name), on_card))


def begin_on_this_thread() -> None:
    if _interception is not None:
        _interception.switch(on=True)
