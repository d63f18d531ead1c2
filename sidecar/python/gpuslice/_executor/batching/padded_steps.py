"""The steps for padded rows, as they are made from those of one length's recording."""

from __future__ import annotations

import math
from typing import Any, Callable

import numpy as np

from gpuslice._executor import kernels
from gpuslice._executor.batching.replay import look_up
from gpuslice._executor.batching.steps import Axes, Level, Memory, Recording, Step, Value, name_of
from gpuslice._executor.failures import Refused
from gpuslice._executor.kernels import mapped
from gpuslice._tensors import import_torch

torch = import_torch()
aten = torch.ops.aten

ALONG = (1, 1)


class Builder:
    def __init__(
        self, recording: Recording, length: int, width: int, rule: Callable[[Builder, Step], None]
    ) -> None:
        if length == 1:
            raise Refused("a length of 1 cannot be told from an axis that is broadcast")
        # How many lengths may have this width. `sidecar/engine/src/layout.rs` groups them.
        self.span = width if width <= 128 else 32 if width <= 256 else 128
        self.length, self.width = length, width
        self.shortest = width - self.span + 1
        self.steps: list[Step] = []
        self.key: list[Any] = []
        self.constants: dict[Value, Any] = {}
        # Each table, with this length's row of it.
        self.rows: dict[Value, Any] = {}
        self._numbers: dict[Value, int] = {}
        self._shared = dict(recording.given)
        self._masks: dict[Any, Value] = {}
        self.axes: dict[Value, Axes] = {}
        self._new: dict[Value, Value] = {}
        # Those of the padded values, apart from the ones whose padding has been set.
        self.padded_axes: dict[Value, Axes] = {}
        # Those that are another one, with some of its padding set to a number.
        self.fillings: set[Value] = set()
        for value in recording.inputs:
            self._define(value, tuple(ALONG if axis == 1 else None for axis in range(len(value.shape))))
        lengths = self._value((), torch.int64, recording.inputs[0].device)
        self.inputs = [*self._new.values(), lengths]
        self._row = self._emit(
            aten.sub.Scalar, (lengths, self.shortest), self._value((), torch.int64, lengths.device)
        )
        self._viewed = {
            each.memory for step in recording.steps if not step.written for each in step.outputs()
            if any(source.memory is each.memory for source in step.inputs())
        }  # fmt: skip
        for step in recording.steps:
            if step.level() is Level.CALL:
                self._follow(step, rule)
            else:
                step.run_into(self._shared)
        self.outputs = [self.operand(value) for value in recording.outputs]
        self.output_axes = [self.axes_of(value) for value in recording.outputs]
        if any(axis not in (None, ALONG) for axes in self.output_axes for axis in axes):
            raise Refused("a result has the length folded into another axis")
        self.key.append([self._numbers[value] for value in self.outputs])

    def _follow(self, step: Step, rule: Callable[[Builder, Step], None]) -> None:
        if step.written:
            op = kernels.out_of_place(step.op)
            if op is None or step.written[0].memory in self._viewed:
                raise Refused(f"it writes in place with {name_of(step.op)}")
            step = step._replace(op=op, written=[])
        if name_of(step.op) == "expand" or any(any(self.axes_of(each)) for each in step.inputs()):
            return rule(self, step)
        self.finish(step, [(None,) * len(each.shape) for each in step.outputs()])

    def shared(self, value: Value) -> Any:
        return self._shared[value]

    def axes_of(self, value: Value) -> Axes:
        return self.axes.get(value) or (None,) * len(value.shape)

    def padded(self, shape: Any, axes: Axes) -> tuple[int, ...]:
        return tuple(axis[0] * self.width * axis[1] if axis else size for size, axis in zip(shape, axes))

    def _value(self, shape: Any, dtype: Any, device: Any, level: Level = Level.CALL) -> Value:
        value = Value(shape, None, dtype, device, Memory(level))
        self._numbers[value] = len(self._numbers)
        self.key.append((value.shape, dtype, device, level))
        return value

    def _define(self, old: Value, axes: Axes) -> Value:
        new = self._new[old] = self._value(self.padded(old.shape, axes), old.dtype, old.device)
        self.axes[old] = self.padded_axes[new] = axes
        return new

    def _add(self, op: Any, args: Any, results: list[Any], kwargs: dict[str, Any]) -> None:
        self.steps.append(Step(op, tuple(args), kwargs, list(results), []))
        self.key.append(
            (
                op,
                repr(
                    mapped(
                        (args, kwargs), lambda each: self._numbers[each] * 1j if type(each) is Value else each
                    )
                ),
            )
        )

    def _emit(self, op: Any, args: Any, result: Value) -> Value:
        self._add(op, args, [result], {})
        return result

    def finish(self, step: Step, axes: list[Axes], /, **replaced: Any) -> None:
        """Adds the step itself, with some arguments replaced, and with these axes for its results."""
        names = [each.name for each in step.op._schema.arguments] if replaced else []
        given = {**dict(zip(names or range(len(step.args)), step.args)), **step.kwargs}
        given = {
            name: replaced[name] if name in replaced else mapped(held, self._operand_if_value)
            for name, held in given.items()
        }
        args = list(given.values())[: len(step.args)]
        kwargs = dict(list({**given, **replaced}.items())[len(args) :])
        remaining = iter(axes)
        results = [None if each is None else self._define(each, next(remaining)) for each in step.results]
        self._add(step.op, args, results, kwargs)

    def _operand_if_value(self, held: Any) -> Any:
        return self.operand(held) if type(held) is Value else held

    def operand(self, value: Value, axes: Axes = ()) -> Value:
        """The padded value. One that is the same for all calls of this length gets these axes."""
        if value.is_of_call:
            return self._new[value]
        tensor = self._shared[value]
        if any(axes):
            made = self._table(tensor, axes, 0)
            self.padded_axes[made] = axes
            return made
        level = Level.FIXED if value.memory.level is Level.FIXED else Level.MODEL
        made = self._value(value.shape, value.dtype, value.device, level)
        self.constants[made] = tensor.clone() if value.memory.is_written else tensor
        return made

    def _table(self, tensor: Any, axes: Axes, filling: Any) -> Value:
        def split(length: int) -> list[int]:
            return [
                n
                for size, axis in zip(tensor.shape, axes)
                for n in ((axis[0], length, axis[1]) if axis else (size,))
            ]

        row = tensor.new_full(split(self.width), filling)
        row[tuple(map(slice, split(self.length)))] = tensor.reshape(split(self.length))
        row = row.reshape(self.padded(tensor.shape, axes))
        table = self._value((self.span, *row.shape), row.dtype, row.device, Level.MODEL)
        self.rows[table] = row
        return self._emit(look_up, (table, self._row), self._value(row.shape, row.dtype, row.device))

    def mask(self, axes: Axes, device: Any, dtype: Any = torch.bool) -> Value:
        """True, or minus infinity, for the padding of these axes. Other axes have a size of 1."""
        if (axes, device, dtype) not in self._masks:
            shape = [axis[0] * self.length * axis[1] if axis else 1 for axis in axes]
            real = torch.zeros(shape, dtype=dtype, device=device)
            self._masks[axes, device, dtype] = self._table(real, axes, dtype == torch.bool or -math.inf)
        return self._masks[axes, device, dtype]

    def filled(self, value: Value, axes: Axes, along: Any, filling: Any) -> Value:
        """The padded value, with `filling` in the padding of the axes `along`."""
        padded, chosen = (
            self.operand(value, axes),
            tuple(axis if n in along else None for n, axis in enumerate(axes)),
        )
        if any(chosen):
            padded = self.fill(padded, self.mask(chosen, value.device), filling)
            self.fillings.add(padded)
        return padded

    def fill(self, padded: Value, mask: Value, filling: Any) -> Value:
        shape = np.broadcast_shapes(padded.shape, mask.shape)
        return self._emit(
            aten.masked_fill.Scalar, (padded, mask, filling), self._value(shape, padded.dtype, padded.device)
        )

    def broadcast(
        self, values: list[Value], shape: tuple[int, ...], known: Axes | None = None
    ) -> tuple[Axes, dict[Value, Value]]:
        """The axes of a result of this shape that these are broadcast to, and their padded values."""
        axes = list(known or ())
        for back in range(-len(shape), 0) if known is None else ():
            own = [
                each
                for each in values
                if each.is_of_call and len(each.shape) >= -back and each.shape[back] != 1
            ]
            axes.append(self.axes_of(own[0])[back] if own else ALONG if shape[back] == self.length else None)
        operands = {}
        for value in values:
            tail = axes[len(axes) - len(value.shape) :]
            wanted = tuple(None if size == 1 else axis for size, axis in zip(value.shape, tail))
            if value.is_of_call and self.axes_of(value) != wanted:
                raise Refused("the length meets another axis of the same size")
            operands[value] = self.operand(value, wanted)
        return tuple(axes), operands
