"""What a recording is made of."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple, Optional

from gpuslice._executor.kernels import items, mapped

# For each axis of a padded value: None, or that its size is `outer * length * inner`, in that order.
Axes = tuple[Optional[tuple[int, int]], ...]


class Level(enum.IntEnum):
    """What a tensor depends on."""

    FIXED = 0
    # The model's tensors, whose elements may change.
    MODEL = 1
    CALL = 2


class Value:
    """One tensor, between two operations. Those that lie in one storage have one `Memory`."""

    __slots__ = ("device", "dtype", "memory", "shape", "strides")

    def __init__(self, shape: Any, strides: Any, dtype: Any, device: Any, memory: Memory) -> None:
        self.shape: tuple[int, ...] = tuple(shape)
        self.strides, self.dtype, self.device, self.memory = strides, dtype, device, memory

    @property
    def is_of_call(self) -> bool:
        return self.memory.level is Level.CALL


class Memory:
    __slots__ = ("is_given", "is_written", "level")

    def __init__(self, level: Level, is_given: bool = False) -> None:
        # It is given if it is an input's or the model's.
        self.level, self.is_given, self.is_written = level, is_given, False


class Step(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # One for each item of its result: a value, None, or a number that Python read.
    results: list[Any]
    written: list[Value]

    def inputs(self) -> list[Value]:
        given = items((self.args, self.kwargs) if self.kwargs else self.args)
        return [each for each in given if type(each) is Value]

    def outputs(self) -> list[Value]:
        return [each for each in self.results if type(each) is Value]

    def reads(self) -> bool:
        return any(each is not None and type(each) is not Value for each in self.results)

    def level(self) -> Level:
        return max((each.memory.level for each in self.inputs() + self.outputs()), default=Level.FIXED)

    def run(self, tensors: Any) -> list[Any]:
        """With these tensors for its values. Returns the items of its result."""
        args, kwargs = mapped(
            (self.args, self.kwargs), lambda each: tensors[each] if type(each) is Value else each
        )
        return items(self.op(*args, **kwargs))

    def run_into(self, tensors: dict[Value, Any]) -> None:
        tensors.update(
            {value: each for value, each in zip(self.results, self.run(tensors)) if type(value) is Value}
        )


class Recording(NamedTuple):
    inputs: list[Value]
    # The model's tensors and the constants.
    given: dict[Value, Any]
    steps: list[Step]
    outputs: list[Value]


def name_of(op: Any) -> str:
    """Without its overload."""
    return str(op.__name__).partition(".")[0]
