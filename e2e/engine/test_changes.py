"""A change to a model takes effect, lasts, and reaches nobody who shared another."""

import contextlib
import copy
import ctypes
import enum
import functools
import os
import random
import types

import gpuslice
import numpy as np
import pytest
import torch
from nets import Apply, mlp
from tools import ON_CARD, assert_close, assert_same_answers, entry, status, together, wait_until
from torch import nn
from torch.optim.sgd import sgd


def forward(self, x):
    y = (
        self.net(x.to(self.net[0].weight.dtype)) * self.config.scale
        + sum(self.config.offsets)
        + self.table["bias"]
    )
    return self.act(y) + self.shift


def build():
    torch.manual_seed(0)
    config = types.SimpleNamespace(scale=1.0, offsets=[0.5])
    model = Apply(forward, net=mlp(8, 8), config=config, table={"bias": 0}, act=torch.tanh)
    model.register_buffer("shift", torch.zeros(8))
    return model


def polyak(model):
    for parameter in model.parameters():
        parameter.data.mul_(0.5).add_(0.1)


def descend(model):
    for parameter in model.parameters():
        parameter.data -= 0.1


def tie(model):
    model.net[2].bias = model.net[0].bias = nn.Parameter(torch.ones(1))
    model.net[2].bias = model.net[0].bias
    model.net[2].bias += 1


def wrap(model):
    model.net[2] = nn.Sequential(model.net[2], nn.ReLU())


def write_after_a_load(model):
    bias = model.net[2].bias
    model.load_state_dict({"net.2.bias": torch.ones(8)}, strict=False)
    bias *= 2


CHANGES = {
    "attribute": lambda model: setattr(model.config, "scale", 3.0),
    "function": lambda model: setattr(model, "act", lambda y: y * 2),
    "list": lambda model: model.config.offsets.append(1.0),
    "dict": lambda model: model.table.update(bias=2),
    "buffer": lambda model: model.register_buffer("shift", torch.ones(8)),
    "row": lambda model: model.net[2].weight[0].zero_(),
    "item": lambda model: model.shift.__setitem__(slice(2), 5.0),
    "weights": lambda model: model.net.state_dict()["2.bias"].add_(1),
    "initialiser": lambda model: model.apply(
        lambda part: type(part) is nn.Tanh or [nn.init.constant_(p, 0.1) for p in part.parameters(False)]
    ),
    "vector": lambda model: nn.utils.vector_to_parameters(torch.linspace(-1, 1, 552), model.parameters()),
    "part": lambda model: model.net.load_state_dict({"2.bias": torch.ones(8)}, strict=False),
    "type": lambda model: model.double(),
    "layer": lambda model: model.net.append(nn.ReLU()),
    "deletion": lambda model: model.net.__delitem__(1),
    **{function.__name__: function for function in (polyak, descend, tie, wrap, write_after_a_load)},
}


def crash():
    restarts = status()["engine"]["restarts"]
    with contextlib.suppress(gpuslice.Unavailable):
        gpuslice.share(lambda: os._exit(1))()
    wait_until(lambda: status()["engine"]["restarts"] > restarts)


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_through_the_proxy_counts_in_the_next_batch(name):
    local, calls = build(), list(torch.randn(6, 1, 8))
    shared, before = gpuslice.share(local), local(calls[0])
    assert_same_answers(shared, local, calls)
    CHANGES[name](local), CHANGES[name](shared)
    assert local(calls[0]).tolist() != before.tolist()
    assert_same_answers(shared, local, calls)


def learn(self, x):
    self.calls += 1
    self.history.append(x + self.draws.random())
    self.mean += x.cpu().numpy()
    self.norm(torch.stack([x, x * 3]))
    return self.calls, sum(self.history), self.mean.tolist(), self.norm.running_mean.clone()


def test_changes_by_proxies_and_by_calls_survive_restarts():
    x = torch.randn(1, 8)
    pairs = {name: (build(), gpuslice.share(build(), name=name)) for name in CHANGES}
    for name, pair in pairs.items():
        list(map(CHANGES[name], pair))
    learner = Apply(
        learn, calls=0, history=[], draws=random.Random(1), mean=np.zeros(8), norm=nn.BatchNorm1d(8)
    ).train()
    shared = gpuslice.share(learner)
    for _ in range(2):
        for _ in range(3):
            assert_close(shared(x[0]), learner(x[0]))
        # Any operation of a proxy's waits for the changes to be saved.
        assert shared.calls == learner.calls
        crash()
    assert_close(shared(x[0]), learner(x[0]))
    assert_close(
        {name: pair[1](x) for name, pair in pairs.items()}, {name: pair[0](x) for name, pair in pairs.items()}
    )


def counting_in_a_cache(maxsize, make):
    @functools.lru_cache(maxsize)
    def counter(name, step):
        return make()

    def count():
        counter("calls", step=1)[0] += 1
        return int(counter("calls", step=1)[0])

    return count


def counting_on_an_enum():
    class Mode(enum.IntEnum):
        FAST = 1

    def count():
        Mode.FAST.calls = getattr(Mode.FAST, "calls", 0) + 1
        return Mode.FAST.calls

    return count


def counting_by_class():
    class Counter:
        calls = 0

        def __call__(self):
            self.__class__ = steps[self.calls]
            return self.calls

    steps = [type(f"Step{calls}", (Counter,), {"calls": calls}) for calls in range(1, 5)]
    return Counter()


def counting_through_numpy(size, view=lambda tensor: tensor.numpy()):
    def count(self):
        view(self.weight.detach())[-1] += 1
        return int(self.weight[-1])

    return Apply(count, weight=nn.Parameter(torch.zeros(size)))


def counting_in_a_locked_array():
    table = np.zeros(1000)
    table.flags.writeable = False
    head = table[:1]

    def count():
        assert not table.flags.writeable
        table.flags.writeable = True
        table[0] += 1
        table.flags.writeable = False
        return int(head[0])

    return count


def counting_through_a_new_view(self):
    if not hasattr(self, "head"):
        self.head = self.table[:1]
    self.table += 1
    return int(self.head[0])


def counting_in_a_gradient(self):
    with torch.enable_grad():
        self.weight.sum().backward()
    return int(self.weight.grad)


def counting_frozen_weights(self):
    next(each for each in self.weights if each.requires_grad).requires_grad_(False)
    return sum(not each.requires_grad for each in self.weights)


def counting_beside_a_stale_gradient(self):
    if self.weight.grad is None:
        self.weight.grad = torch.zeros_like(self.weight)
    self.weight.data = self.weight.new_zeros(len(self.weight) + 1)
    return len(self.weight) - 1


def counting_through_a_kept_view(self):
    self.head = self.weight[:1]
    self.weight += 1
    return int(self.head)


def counting_in_a_lazy_layer(self):
    if type(self.layer) is nn.LazyLinear:
        self.layer(torch.ones(1, device=self.layer.weight.device))
        self.layer.bias.zero_()
    return int(self.layer.bias.add_(1)) * self.layer.weight.numel()


class Counting(torch.optim.SGD):
    def __init__(self):
        super().__init__([nn.Parameter(torch.zeros(1))])
        self.calls = 0

    def __call__(self):
        self.calls += 1
        return self.calls


class Unseen(torch.optim.Optimizer):
    """As another package's kernel does, it writes to a weight by its address."""

    def step(self):
        for weight in self.param_groups[0]["params"]:
            ctypes.c_float.from_address(weight.data_ptr()).value += 1


def counting_by_steps(step):
    def count(self):
        self.weight.grad = -torch.ones_like(self.weight)
        step(self.weight)
        self.weight.grad = None
        return round(self.weight.item())

    return Apply(count, weight=nn.Parameter(torch.zeros(1)))


def step_with_no_optimizer(weight):
    unused = {"weight_decay": 0, "momentum": 0, "dampening": 0, "nesterov": False, "maximize": False}
    sgd([weight], [weight.grad], [None], fused=True, lr=1, **unused)


def test_state_in_odd_places_survives_restarts():
    models = {
        "list": counting_in_a_cache(None, lambda: [0]),
        "array": counting_in_a_cache(4, lambda: np.zeros(1)),
        "tensor": counting_in_a_cache(4, lambda: torch.zeros(1)),
        "enum": counting_on_an_enum(),
        "class": counting_by_class(),
        "locked": counting_in_a_locked_array(),
        "view": Apply(counting_through_a_new_view, table=np.zeros(1000)),
        "gradient": Apply(counting_in_a_gradient, weight=nn.Parameter(torch.zeros(1))),
        "frozen": Apply(counting_frozen_weights, weights=nn.ParameterList(torch.zeros(3, 1).unbind())),
        "stale": Apply(counting_beside_a_stale_gradient, weight=nn.Parameter(torch.zeros(1))),
        "kept": Apply(counting_through_a_kept_view, weight=nn.Parameter(torch.zeros(2))),
        "lazy": Apply(counting_in_a_lazy_layer, layer=nn.LazyLinear(1)),
        "optimizer": Counting(),
        "fused": counting_by_steps(lambda weight: torch.optim.Adam([weight], lr=1, fused=True).step()),
        "kernel": counting_by_steps(step_with_no_optimizer),
    }
    if not ON_CARD:  # There, the host cannot reach a weight.
        models["dlpack"] = counting_through_numpy(1, lambda tensor: np.from_dlpack(tensor))
        models["unseen"] = counting_by_steps(lambda weight: Unseen([weight], {}).step())
        models.update(small=counting_through_numpy(1), large=counting_through_numpy(1 << 19))
    shared = {name: gpuslice.share(model) for name, model in models.items()}
    for calls in (1, 2):
        assert {name: model() for name, model in shared.items()} == dict.fromkeys(shared, calls)
        # Any operation of a proxy's waits for the changes to be saved.
        assert not any(hasattr(model, "absent") for model in shared.values())
        crash()
    assert {name: model() for name, model in shared.items()} == dict.fromkeys(shared, 3)


def test_a_large_read_only_table_cannot_be_changed_unseen():
    table = np.zeros(1 << 14)
    table.flags.writeable = False
    with pytest.raises(gpuslice.ModelError, match="WRITEABLE"):
        gpuslice.share(lambda: table.setflags(write=True))()


def test_a_change_that_cannot_be_saved_is_never_silently_lost():
    shared = gpuslice.share(
        Apply(lambda self: next(vars(self).setdefault("numbers", (n for n in range(9))))), name="lost"
    )
    assert [shared(), shared()] == [0, 1]
    wait_until(lambda: "would be lost" in str(entry("lost")["notes"]))
    crash()
    with pytest.raises(gpuslice.Unavailable, match="were lost when the executor restarted"):
        shared()


def test_what_cannot_be_written_through_raises():
    shared = gpuslice.share(Apply(forward, table=np.zeros(2), net=mlp(), config=types.SimpleNamespace()))
    for array in (shared.table, shared.net[0].bias.numpy()):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1
    config, shared.config = shared.config, None
    with pytest.raises(gpuslice.InvalidCall, match="no longer part"):
        config.scale = 2


def test_a_hook_runs_in_its_caller_until_it_is_removed():
    def features(model):
        seen = []
        handle = model[0].register_forward_hook(
            lambda module, inputs, output: seen.append(output) or output * 2
        )
        hooked = model(torch.ones(1, 8))
        handle.remove()
        return seen, hooked, model(torch.ones(1, 8))

    local = mlp()
    assert_close(features(gpuslice.share(local)), features(local))


def test_a_load_that_fails_halfway_changes_nothing():
    local, x = mlp(), torch.randn(1, 8)
    shared, weights = gpuslice.share(local), copy.deepcopy(mlp().state_dict())
    weights["2.weight"] = weights["2.weight"].to_sparse()
    with pytest.raises(RuntimeError):
        shared.load_state_dict(weights)
    assert_close(shared(x), local(x))


def copies():
    return sum(model["name"].startswith("equal") for model in status()["engine"]["models"])


def test_equal_models_are_one_copy_until_one_of_them_changes():
    local, calls = build(), list(torch.randn(4, 1, 8))
    first, second, third = (gpuslice.share(build(), name="equal") for _ in range(3))
    for shared in (first, second, third):
        assert_same_answers(shared, local, calls)
    assert copies() == 1
    second.config.scale = 0.0
    for shared in (first, third, gpuslice.model("equal")):
        assert_same_answers(shared, local, calls)
    assert (copies(), second.config.scale) == (2, 0)


@pytest.mark.parametrize("size", [1, 1 << 18], ids=["small", "large"])
def test_equal_models_with_state_each_count_their_own_calls(size):
    def tally(self, x):
        self.counts[-1] += 1
        return int(self.counts[-1])

    pair = [gpuslice.share(Apply(tally, counts=np.zeros(size))) for _ in range(2)]
    for shared in pair:
        assert sorted(together(shared, [torch.ones(1)] * 5, rounds=1)[0]) == [1, 2, 3, 4, 5]
