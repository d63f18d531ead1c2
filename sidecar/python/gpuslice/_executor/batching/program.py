"""A recording that may stand in for the model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpuslice import _layout
from gpuslice._executor.batching.replay import Replayed
from gpuslice._executor.batching.steps import Level, Recording, Step, Value
from gpuslice._layout import Array, Leaf
from gpuslice._tensors import import_torch

torch = import_torch()


class Guards:
    """What the model's Python read from a call. The recording is right for calls that give the same."""

    def __init__(self, inputs: list[Value], constants: dict[Value, Any], steps: list[Step]) -> None:
        used = {value for step in steps for value in step.inputs()}
        self._inputs = [(place, value) for place, value in enumerate(inputs) if value in used]
        self._constants, self._steps = constants, [(step, step.reads()) for step in steps]

    def hold(self, arrays: Sequence[Array]) -> bool:
        tensors = {
            **self._constants,
            **{value: torch.from_numpy(arrays[place]) for place, value in self._inputs},
        }
        try:
            for step, reads in self._steps:
                if not reads:
                    step.run_into(tensors)
                elif step.run(tensors) != step.results:
                    return False
        except Exception:
            return False
        return True


class Program:
    def __init__(
        self, recording: Recording, structure: bytes, leaves: Sequence[Leaf], width: int = 0
    ) -> None:
        """With a `width`, its rows are padded to that."""
        self.width, self.tail = width, _layout.encode(leaves, structure)
        # What the runner has for each count of calls.
        self.shapes: dict[int, Any] = {}
        self._inputs, self._outputs = recording.inputs, recording.outputs
        self.input_devices = [value.device for value in recording.inputs]
        tensors, steps = dict(recording.given), []
        for step in recording.steps:
            if step.level() is Level.FIXED:
                step.run_into(tensors)
            else:
                steps.append(step)
        last_use = {
            value: place for place, step in enumerate(steps) for value in step.outputs() + step.inputs()
        }
        last_use.update(dict.fromkeys(recording.outputs, len(steps)))
        self._given = {value: tensor for value, tensor in tensors.items() if value in last_use}
        self._steps: list[tuple[Replayed, list[Value]]] = [(Replayed(step), []) for step in steps]
        for value, place in last_use.items():
            if place < len(steps):
                self._steps[place][1].append(value)
        # A graph has a single number on the host built in, and can use nothing else there.
        on_host = [value for value in (*last_use, *recording.inputs) if value.device.type != "cuda"]
        self.stays_on_card = not any(
            value.shape or value.memory.level is not Level.FIXED or value in recording.outputs
            for value in on_host
        )

    def replay(self, inputs: Sequence[Any], count: int) -> list[Any]:
        """Inputs and results have the calls along a first axis. Each result is one block."""
        tensors = {
            **self._given,
            **dict(zip(self._inputs, inputs if count > 1 else [each[0] for each in inputs])),
        }
        with torch.no_grad(), torch._C.DisableTorchFunction():
            for step, spent in self._steps:
                step.run(tensors, count)
                for value in spent:
                    del tensors[value]
            return [
                tensors[value].detach().expand(count, *value.shape).resolve_conj().resolve_neg().contiguous()
                for value in self._outputs
            ]
