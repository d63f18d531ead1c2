"""Random models. Each layer takes the model, a tensor and the call's arguments, and keeps its shape."""

import random

import numpy as np
import torch
from torch import nn

WIDTH = 8


def along(function):
    return lambda m, x, call, axis, part: function(x, axis % x.dim())


def attend(m, x, call, axis, part):
    heads = x.reshape(len(x), -1, 2, WIDTH // 2).transpose(1, 2)
    mask = call["attention_mask"].bool()[:, None, None] if axis == 1 and "attention_mask" in call else None
    mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads, mask, is_causal=axis == 2)
    return mixed.transpose(1, 2).reshape(x.shape)


def attend_by_hand(m, x, call, axis, part):
    return (x @ part["linear"](x).transpose(-1, -2)).softmax(-1) @ x


def positions(m, x, call, axis, part):
    return x + part["table"](torch.arange(x.shape[-2], device=x.device) % 7)


def use_mask(m, x, call, axis, part):
    mask = call.get("attention_mask")
    if mask is None or (axis and mask.all()):
        return x + 1
    return x * mask[..., None] + x.sum(1, keepdim=True) / mask.sum(1)[:, None, None]


def write_through_view(m, x, call, axis, part):
    y = x * 1
    half = y[..., :4]
    y.mul_(2)
    half += y[..., 4:]
    return y + half.sum(-1, keepdim=True)


def write_into_zeros(m, x, call, axis, part):
    y = torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    before = y + 1
    y[0] = x[-1]
    y[x > 0.5] = 0.25
    return x + y + before


def write_in_place(m, x, call, axis, part):
    y = part["linear"](x)
    y += x
    return y.relu_()


def write_by_index(m, x, call, axis, part):
    y = x.clone()
    return (
        y.scatter_add_(-1, x.argsort(dim=-1, stable=True)[..., :1] * 0, x[..., :1])
        .transpose_(0, -1)
        .transpose(0, -1)
    )


def branch(m, x, call, axis, part):
    return x / 3 if x.max() > 1.5 else x + 0.5


def read_unseen(m, x, call, axis, part):
    ends = [
        torch.tensor([x.min(), x.max()], dtype=x.dtype),
        torch.tensor(x.flatten()[:2].tolist(), dtype=x.dtype),
    ]
    return x + ends[axis % 2].to(x.device).sum()


def select_by_data(m, x, call, axis, part):
    return x + x[x > 0.3].sum()


def complain(m, x, call, axis, part):
    if x.flatten()[0] > 0.9:
        raise ValueError("too large")
    return x


def count(m, x, call, axis, part):
    m.seen["rows"] += len(x)
    return x + m.seen["rows"] % 5


def count_rarely(m, x, call, axis, part):
    if call["x"].flatten()[0] > 1:
        m.log.append(x.shape[0])
    return x + len(m.log) % 3


def accumulate(m, x, call, axis, part):
    (m.total.data if axis else m.total).mul_(0.5).add_(x.reshape(-1, WIDTH).mean(0).tanh())
    return x + m.total


def append_to_argument(m, x, call, axis, part):
    call["notes"].append(x.sum())
    return x


def write_to_argument(m, x, call, axis, part):
    call["x"][..., 0] += 1
    return x * 2


def draw(m, x, call, axis, part):
    noise = [lambda: torch.randn(x.shape, dtype=x.dtype, device=x.device), random.random, np.random.rand]
    return x + noise[axis % 3]()


def draw_from_argument(m, x, call, axis, part):
    return x + torch.rand(x.shape, generator=call["generator"], dtype=x.dtype, device=x.device)


PURE = [
    lambda m, x, call, axis, part: part["linear"](x),
    lambda m, x, call, axis, part: part["norm"](x),
    lambda m, x, call, axis, part: x.tanh() * 2,
    lambda m, x, call, axis, part: x / len(x) + x.shape[axis % x.dim()] % 3,
    lambda m, x, call, axis, part: torch.maximum(x, x.max() - 1) + (x > 0.7).sum(),
    lambda m, x, call, axis, part: part["conv"](x.reshape(-1, 2, 4)).reshape(x.shape),
    lambda m, x, call, axis, part: part["gru"](x)[0],
    lambda m, x, call, axis, part: torch.cat(x.chunk(2, -1)[::-1], -1),
    along(lambda x, axis: x - x.mean(axis, keepdim=True)),
    along(lambda x, axis: x + x.sum(axis, keepdim=True) / 9),
    along(lambda x, axis: x - x.amax(axis, keepdim=True)),
    along(lambda x, axis: x + x.select(axis, 0).unsqueeze(axis) - x.select(axis, -1).unsqueeze(axis) / 2),
    along(lambda x, axis: x + x.select(axis, 0).unsqueeze(axis)),
    along(lambda x, axis: x.softmax(axis)),
    along(lambda x, axis: x.cumsum(axis) / 4),
    along(lambda x, axis: x.roll(1, axis) + x.flip(axis)),
    along(lambda x, axis: x.sort(axis).values),
    *(attend, attend, attend_by_hand, positions, use_mask),
    *(write_through_view, write_into_zeros, write_in_place, write_by_index),
]
STATEFUL = [count, count_rarely, accumulate]
IMPURE = [*STATEFUL, branch, read_unseen, select_by_data, complain]
IMPURE += [append_to_argument, write_to_argument, draw, draw_from_argument]


class Random(nn.Module):
    def __init__(self, seed):
        super().__init__()
        choose = random.Random(seed)
        torch.manual_seed(seed)
        layers = choose.choices(PURE, k=choose.randint(1, 5)) + choose.choices(
            IMPURE, k=choose.choice([0, 0, 0, 1, 2])
        )
        choose.shuffle(layers)
        self.layers = [(layer, choose.randrange(3)) for layer in layers]
        self.part = nn.ModuleDict(
            {
                "linear": nn.Linear(WIDTH, WIDTH),
                "norm": nn.LayerNorm(WIDTH),
                "conv": nn.Conv1d(2, 2, 3, padding=1),
                "gru": nn.GRU(WIDTH, WIDTH, batch_first=choose.random() < 0.5),
                "table": nn.Embedding(7, WIDTH),
            }
        )
        self.register_buffer("total", torch.zeros(WIDTH))
        self.seen, self.log, self.order = {"rows": 0}, [], []
        self.is_masked = choose.random() < 0.5
        self.double().eval()

    def has(self, *layers):
        return any(layer in layers for layer, _ in self.layers)

    def forward(self, **call):
        # Calls made at once run in any order, which the plain model must then be given too.
        if "number" in call:
            self.order.append(int(call["number"]))
        x = call["x"]
        for layer, axis in self.layers:
            x = layer(self, x, call, axis, self.part)
        return {"y": x, "first": x[:, 0]}

    def make_call(self, choose, number):
        """Some are far larger than most, and some have no finite number at all."""
        shape = (choose.choice([1, 1, 2]), choose.choice([2, 4, 5, 8]) if self.is_masked else 3, WIDTH)
        data = torch.Generator().manual_seed(choose.getrandbits(32))
        call = {"x": torch.rand(shape, dtype=torch.float64, generator=data) * choose.choice([1, 1, 1, 4])}
        if not self.has(*IMPURE) and choose.random() < 0.1:
            call["x"] *= torch.nan
        if self.is_masked:
            call["attention_mask"] = torch.ones(shape[:2], dtype=torch.long)
            call["attention_mask"][:, -1] = choose.random() < 0.7
        if self.has(*STATEFUL):
            call["number"] = number
        if self.has(append_to_argument):
            call["notes"] = ["before"]
        if self.has(draw_from_argument):
            call["generator"] = data
        return call
