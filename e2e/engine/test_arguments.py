"""Arguments, seeds and autocast behave as in a local call."""

import collections
import dataclasses
import functools
import queue
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import gpuslice
import numpy as np
import pytest
import torch
from nets import Apply, mlp
from tools import assert_close, together
from torch import nn


def run(function, *args, **kwargs):
    return gpuslice.share(function)(*args, **kwargs)


@dataclasses.dataclass
class Memory:
    steps: int = 0
    past: list = dataclasses.field(default_factory=list)


class Slotted:
    __slots__ = ("count", "extra")

    def __init__(self):
        self.count = 0


class Guarded:
    """Its pickle holds a stand-in for its list, and no lock."""

    def __init__(self):
        self.items, self.lock = [], threading.Lock()

    def __getstate__(self):
        return {"items": list(self.items)}

    def __setstate__(self, state):
        self.items, self.lock = state["items"], threading.Lock()


def remember(memory):
    memory.steps += 1
    memory.past.append(memory.steps)


def count(slotted):
    slotted.count += 1
    slotted.extra = "set"


CHANGES = {
    "nested": (lambda: {"a": [(1, [2])]}, lambda v: v["a"][0][1].append(3), repr),
    "deleted": (lambda: collections.OrderedDict(a=1, b=2), lambda v: v.pop("a"), repr),
    "set": (lambda: {1}, lambda v: v.add(2), sorted),
    "deque": (lambda: collections.deque([1, 2], 2), lambda v: v.append(3), repr),
    "counter": (collections.Counter, lambda v: v.update("aab"), repr),
    "bytes": (lambda: bytearray(b"a"), lambda v: v.extend(b"b"), repr),
    "object": (Memory, remember, repr),
    "slots": (Slotted, count, lambda v: (v.count, v.extra)),
    "stand-in": (Guarded, lambda v: v.items.append(1), lambda v: v.items),
    "array": (lambda: np.zeros((2, 3)).T, lambda v: v[0].fill(1), np.ndarray.tolist),
    "words": (lambda: np.array(["a", "b"]), lambda v: v.fill("c"), np.ndarray.tolist),
    "data": (lambda: torch.zeros(2), lambda v: v.data.add_(1), torch.Tensor.tolist),
    "resized": (lambda: torch.zeros(0), lambda v: torch.ones(3, out=v), torch.Tensor.tolist),
    "module": (
        lambda: nn.BatchNorm1d(1),
        lambda v: v(torch.tensor([[1.0], [3.0]])),
        lambda v: v.running_mean.item(),
    ),
    "python-draws": (lambda: random.Random(1), lambda v: v.random(), lambda v: v.random()),
    "numpy-draws": (lambda: np.random.default_rng(1), lambda v: v.random(), lambda v: v.random()),
    "torch-draws": (torch.Generator, lambda v: torch.rand(1, generator=v), lambda v: v.get_state().tolist()),
    "iterator": (lambda: iter([1, 2, 3]), next, list),
    "generator": (lambda: (n for n in range(3)), next, list),
    "queue": (queue.Queue, lambda v: v.put(1), lambda v: v.qsize()),
}


@pytest.mark.parametrize("name", CHANGES)
def test_what_a_call_changes_in_place_is_written_back(name):
    make, change, look = CHANGES[name]
    shared, got, wanted = gpuslice.share(lambda v: [change(v)].clear()), make(), make()
    shared(got), change(wanted)
    assert look(got) == look(wanted)


def test_objects_keep_their_identity():
    x, inner = torch.zeros(2), []
    outer = [x, inner]
    result = run(lambda outer, same: (outer.append(same.add_(1) is outer[0]), outer)[1], outer, x)
    assert result is outer and outer[0] is x and outer[1] is inner
    assert (outer[2], x.tolist()) == (True, [1, 1])


def test_a_change_is_written_back_when_the_call_then_raises():
    notes = []
    with pytest.raises(ZeroDivisionError):
        run(lambda notes: notes.append(1) or 1 / 0, notes)
    assert notes == [1]


def test_a_change_that_cannot_be_written_back_names_its_argument():
    x = np.zeros(4)
    with pytest.raises(gpuslice.InvalidCall, match="argument out .* shares its memory"):
        run(lambda whole, out: out.fill(1), x, out=x[:2])
    with pytest.raises(gpuslice.InvalidCall, match="argument 1 .* cannot be written back"):
        run(lambda notes: notes.append(threading.Event()), [])


def test_callbacks_run_in_the_caller_and_their_answers_return():
    seen = []

    def halve(x):
        seen.append(x.tolist())
        return x / 2

    shared = gpuslice.share(Apply(lambda self, x, steps, done: done(steps[0](steps[1](x)).sum().item())))
    shared(torch.ones(1) * 8, [halve, functools.partial(halve)], done=seen.append)
    assert seen == [[8], [4], 2]


def test_a_callback_may_change_its_arguments_raise_and_call_the_model():
    shared = gpuslice.share(Apply(lambda self, x, on=None: (on and on(x), x * 2)[1]))
    assert shared(torch.ones(1), lambda x: x.add_(shared(x.clone()))).item() == 6
    stop = KeyError("enough")

    def raising(x):
        raise stop

    with pytest.raises(KeyError) as caught:
        shared(torch.ones(1), raising)
    assert caught.value is stop


def test_a_callback_that_the_model_keeps_raises_later_and_names_its_argument():
    shared = gpuslice.share(Apply(lambda self, on=None: setattr(self, "on", on) if on else self.on()))
    shared(on=lambda: 1)
    with pytest.raises(gpuslice.InvalidCall, match="argument on of a call that has ended"):
        shared()


def test_callbacks_reach_asyncio_callers():
    seen = []
    together(gpuslice.share(lambda n, on: on(n)), [{"n": n, "on": seen.append} for n in range(4)], rounds=1)
    assert sorted(seen) == [0, 1, 2, 3]


def draws(self, x):
    dropped = nn.functional.dropout(x, 0.5, training=True)
    return dropped + torch.randn_like(x) + torch.multinomial(x, 1), random.random(), np.random.rand()


def reseeding(self, x):
    with torch.random.fork_rng([]):
        torch.manual_seed(3)
        fixed = torch.rand(2)
    return fixed, torch.rand(2)


@pytest.mark.parametrize("function", [draws, reseeding])
def test_the_callers_seeds_apply_and_its_generators_go_on(function):
    def twice(model):
        torch.manual_seed(7), random.seed(7), np.random.seed(7)
        return [model(torch.ones(1, 8)) for _ in range(4)], torch.rand(1), random.random(), np.random.rand()

    assert_close(twice(gpuslice.share(Apply(function))), twice(Apply(function)))


def test_threads_that_call_at_once_get_different_draws():
    shared = gpuslice.share(Apply(lambda self: torch.rand((), dtype=torch.float64).item()))
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: shared(), range(200)))) == 200


def test_autocast_applies_to_its_own_calls_alone():
    local, calls = mlp(), list(torch.randn(8, 1, 8))
    shared = gpuslice.share(local)
    with torch.autocast("cpu", torch.bfloat16):
        for results in together(shared, calls):
            torch.testing.assert_close(results, [local(call) for call in calls], atol=0.02, rtol=0.02)
    assert_close(shared(calls[0]), local(calls[0]))


class Mask(torch.Tensor):
    pass


def test_a_function_gets_and_gives_the_types_that_were_sent():
    values = (
        torch.ones(1),
        np.ones(1, np.int64),
        torch.ones(1).as_subclass(Mask),
        nn.Parameter(torch.ones(1), False),
    )
    names, echoed = run(lambda *values: ([type(each).__name__ for each in values], values), *values)
    assert names == ["Tensor", "ndarray", "Mask", "Parameter"]
    assert list(map(type, echoed)) == list(map(type, values)) and type(echoed[1][0]) is np.int64
    assert type(run(torch.from_numpy, np.ones(1))) is torch.Tensor


def test_a_module_says_whether_it_wants_arrays_where_that_matters():
    x, spread = np.arange(4.0), Apply(lambda self, x: float((x - x.mean()).std()))
    with pytest.raises(gpuslice.InvalidCall, match="arrays=True or tensors=True"):
        gpuslice.share(spread)(x)
    assert gpuslice.share(spread, arrays=True)(x) == pytest.approx(spread(x))
    assert gpuslice.share(spread, tensors=True)(x) == pytest.approx(spread(torch.from_numpy(x)))
    with pytest.raises(TypeError, match="arrays=True"):
        gpuslice.share(Apply(lambda self, x: torch.from_numpy(x)))(x)


def test_a_module_that_the_call_converts_is_converted_for_its_caller():
    layer = torch.nn.Linear(1, 1)
    weight, before = layer.weight, layer.weight.item()
    gpuslice.share(lambda layer: layer.double() and None)(layer)
    assert (layer.weight is weight, weight.dtype, weight.item()) == (True, torch.float64, before)


def test_a_module_that_the_call_converts_and_freezes_is_frozen_too():
    layer = torch.nn.Linear(1, 1)
    gpuslice.share(lambda layer: layer.double().requires_grad_(False) and None)(layer)
    assert (layer.weight.dtype, layer.weight.requires_grad) == (torch.float64, False)


def test_a_gradient_is_written_back_but_never_over_one_that_was_not_sent():
    def differentiate(layer):
        with torch.enable_grad():
            (layer.weight * 3).sum().backward()

    shared, layer = gpuslice.share(differentiate), torch.nn.Linear(1, 1)
    shared(layer)
    with pytest.raises(gpuslice.InvalidCall, match="gradient in argument 1"):
        shared(layer)
    assert layer.weight.grad.item() == 3
