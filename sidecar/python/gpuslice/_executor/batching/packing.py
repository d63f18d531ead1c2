"""Leaving a batch's padding out of the steps that compute each token by itself.

For such a step, a token is a call of length 1. So the real tokens of all calls are packed along the first
axis, and the step is replayed for that many calls. Before any other step they are spread out again. A call's
padding then holds its own last token, or the number that the next step would set it to. The padded steps are
right whatever the padding holds.
"""

from __future__ import annotations

import enum
import math
from typing import Any

from gpuslice._executor.batching.steps import Axes, Level, Memory, Step, Value, name_of
from gpuslice._executor.kernels import mapped
from gpuslice._tensors import import_torch

torch = import_torch()

# These are worth packing for. Each works on the last axis of the argument at this place.
_PRODUCTS = {"linear": 0, "mm": 0, "addmm": 1}
_ON_LAST_AXES = {**_PRODUCTS, "layer_norm": 0, "native_layer_norm": 0}
# These move a token's elements about, and its length's axis with them.
_REARRANGING = {"reshape": 0, "transpose": 0, "permute": 0}
_ON_ELEMENTS = {"_to_copy", "clone", "alias", "detach", "where", "masked_fill", "gelu", "hardswish"}


class Over(enum.Enum):
    """What the first axis of a step's tensors counts."""

    CALLS = enum.auto()
    TOKENS = enum.auto()
    # It goes from one to the other, and runs as it is.
    BOTH = enum.auto()


def _places(lengths: Any, width: int, tokens: int) -> tuple[Any, Any, Any]:
    """Where each packed token lies in the padded rows, and where each padded one lies among the packed.

    The third is like the second, but has the padding just past the packed tokens.
    """
    flat, device = lengths.reshape(-1), lengths.device
    ends = flat.cumsum(0)
    starts = ends - flat
    token = torch.minimum(torch.arange(tokens, device=device), ends[-1:] - 1)
    call = torch.searchsorted(ends, token, right=True)
    along = torch.arange(width, device=device)
    spread = starts[:, None] + torch.minimum(along, flat[:, None] - 1)
    filled = spread.masked_fill(along >= flat[:, None], tokens)
    packed = call * width + token - starts.index_select(0, call)
    return packed, spread.view(*lengths.shape, width), filled.view(*lengths.shape, width)


def _pack(padded: Any, places: Any, sizes: tuple[int, int, int], shape: tuple[int, ...]) -> Any:
    before, _, after = sizes
    rows = padded.reshape(-1, *sizes).transpose(1, 2).reshape(-1, before * after)
    return rows.index_select(0, places).view(-1, *shape)


def _spread(packed: Any, places: Any, sizes: tuple[int, int, int], shape: tuple[int, ...]) -> Any:
    before, width, after = sizes
    rows = packed.reshape(-1, before * after).index_select(0, places.view(-1))
    return rows.view(-1, width, before, after).transpose(1, 2).reshape(*places.shape[:-1], *shape)


def _spread_filled(packed: Any, places: Any, sizes: tuple[int, int, int], shape: Any, filling: Any) -> Any:
    rows = packed.reshape(-1, sizes[0] * sizes[2])
    return _spread(torch.cat([rows, rows.new_full(rows[:1].shape, filling)]), places, sizes, shape)


class Packing:
    """`axes` leaves out the values whose padding has been set, so those are never packed."""

    def __init__(self, axes: dict[Value, Axes], fillings: set[Value], lengths: Value, width: int) -> None:
        self._axes, self._fillings, self._lengths, self.width = axes, fillings, lengths, width
        # A replay gives this the count of packed tokens. It may be more than the calls have.
        self.tokens, self._to_pack, self._to_spread, self._to_fill = (
            self._value(lengths, ()) for _ in range(4)
        )
        self._steps: list[tuple[Step, Over]] = []
        self._packed: dict[Value, Value] = {}
        self._only_packed: set[Value] = set()

    def rewrite(self, steps: list[Step], outputs: list[Value]) -> list[tuple[Step, Over]]:
        """No steps, if nothing would be gained."""
        places = [self._to_pack, self._to_spread, self._to_fill]
        self._steps = [(Step(_places, (self._lengths, self.width, self.tokens), {}, places, []), Over.BOTH)]
        for step in steps:
            is_wanted = name_of(step.op) in _PRODUCTS or not self._only_packed.isdisjoint(step.inputs())
            if is_wanted and self._is_by_token(step):
                self._add_packed(step)
            elif self._fillings.intersection(step.outputs()) and step.args[0] in self._only_packed:
                source, _, filling = step.args
                args = self._packed[source], self._to_fill, self._sizes(source), source.shape, filling
                self._steps.append((Step(_spread_filled, args, {}, step.results, []), Over.BOTH))
            else:
                self._spread(step.inputs())
                self._steps.append((step, Over.CALLS))
        self._spread(outputs)
        return self._steps if self._packed else []

    def _is_by_token(self, step: Step) -> bool:
        name, own = name_of(step.op), [value for value in step.inputs() if value.is_of_call]
        if (place := (_ON_LAST_AXES | _REARRANGING).get(name)) is not None:
            has_rule = own == [step.args[place]]
        else:
            has_rule = name in _ON_ELEMENTS or torch.Tag.pointwise in getattr(step.op, "tags", ())
        return has_rule and bool(own) and all(map(self._has_one_length, own + step.outputs()))

    def _has_one_length(self, value: Value) -> bool:
        count = sum(axis is not None for axis in self._axes.get(value, ()))
        return count == 1 and 0 not in value.shape and value.device == self._lengths.device

    def _add_packed(self, step: Step) -> None:
        args, kwargs = mapped(
            (step.args, step.kwargs),
            lambda each: self._pack(each) if type(each) is Value and each.is_of_call else each,
        )
        results = [None if each is None else self._one_token(each) for each in step.results]
        if name_of(step.op) == "reshape":
            args = args[0], self._packed[step.results[0]].shape
        self._only_packed.update(step.outputs())
        self._steps.append((Step(step.op, args, kwargs, results, []), Over.TOKENS))

    def _pack(self, value: Value) -> Value:
        if value not in self._packed:
            packed = self._one_token(value)
            args = value, self._to_pack, self._sizes(value), packed.shape
            self._steps.append((Step(_pack, args, {}, [packed], []), Over.BOTH))
        return self._packed[value]

    def _spread(self, values: list[Value]) -> None:
        for value in values:
            if value in self._only_packed:
                self._only_packed.remove(value)
                args = self._packed[value], self._to_spread, self._sizes(value), value.shape
                self._steps.append((Step(_spread, args, {}, [value], []), Over.BOTH))

    def _sizes(self, value: Value) -> tuple[int, int, int]:
        """Of all that comes before its length, of that, and of all that comes after."""
        place, (outer, inner) = next((place, axis) for place, axis in enumerate(self._axes[value]) if axis)
        return (
            math.prod(value.shape[:place]) * outer,
            self.width,
            inner * math.prod(value.shape[place + 1 :]),
        )

    def _one_token(self, value: Value) -> Value:
        shape = [size // self.width if axis else size for size, axis in zip(value.shape, self._axes[value])]
        self._packed[value] = self._value(value, shape)
        return self._packed[value]

    @staticmethod
    def _value(like: Value, shape: Any) -> Value:
        return Value(shape, None, like.dtype, like.device, Memory(Level.CALL))
