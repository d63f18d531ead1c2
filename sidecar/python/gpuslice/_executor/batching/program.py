"""A recording that may stand in for the model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpuslice import _layout
from gpuslice._executor.batching.packing import Over, Packing
from gpuslice._executor.batching.replay import Replayed
from gpuslice._executor.batching.steps import Level, Recording, Step, Value
from gpuslice._executor.cuts import Cuts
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


class _Steps:
    """Each tensor is dropped after its last use."""

    def __init__(self, steps: list[tuple[Step, Over]], outputs: list[Value]) -> None:
        last_use = {
            value: place for place, (step, _) in enumerate(steps) for value in step.outputs() + step.inputs()
        }
        last_use.update(dict.fromkeys(outputs, len(steps)))
        self.values = last_use.keys()
        self._steps: list[tuple[Any, Over, list[Value]]] = [
            (step if over is Over.BOTH else Replayed(step), over, []) for step, over in steps
        ]
        for value, place in last_use.items():
            if place < len(steps):
                self._steps[place][2].append(value)

    def run(self, tensors: dict[Value, Any], count: int, tokens: int) -> None:
        for step, over, spent in self._steps:
            if over is Over.BOTH:
                step.run_into(tensors)
            else:
                step.run(tensors, count if over is Over.CALLS else tokens)
            for value in spent:
                del tensors[value]


class Program:
    def __init__(
        self, recording: Recording, structure: bytes, leaves: Sequence[Leaf], packing: Packing | None = None
    ) -> None:
        """With a `packing`, its rows are padded to the width of that."""
        self.width, self.tail = packing.width if packing else 0, _layout.encode(leaves, structure)
        # What the runner has for each size of batch.
        self.shapes: dict[Any, Any] = {}
        self._inputs, self._outputs = recording.inputs, recording.outputs
        self.input_devices = [value.device for value in recording.inputs]
        tensors, steps = dict(recording.given), []
        for step in recording.steps:
            if step.level() is Level.FIXED:
                step.run_into(tensors)
            else:
                steps.append(step)
        self._plain = self._packed = _Steps([(step, Over.CALLS) for step in steps], self._outputs)
        self._given = {value: tensor for value, tensor in tensors.items() if value in self._plain.values}
        if packing and (packed := packing.rewrite(steps, self._outputs)):
            self._packed, self._tokens = _Steps(packed, self._outputs), packing.tokens
        self.can_pack = self._packed is not self._plain
        self.cuts = Cuts(self.width)
        # A graph has a single number on the host built in, and can use nothing else there.
        on_host = [value for value in (*self._plain.values, *recording.inputs) if value.device.type != "cuda"]
        self.stays_on_card = not any(
            value.shape or value.memory.level is not Level.FIXED or value in recording.outputs
            for value in on_host
        )

    def replay(self, inputs: Sequence[Any], count: int, tokens: int) -> list[Any]:
        """Inputs and results have the calls along a first axis. Each result is one block.

        With `tokens`, which is at least the sum of the calls' lengths, it packs them.
        """
        tensors = {
            **self._given,
            **dict(zip(self._inputs, inputs if count > 1 else [each[0] for each in inputs])),
        }
        if tokens:
            tensors[self._tokens] = tokens
        with torch.no_grad(), torch._C.DisableTorchFunction():
            (self._packed if tokens else self._plain).run(tensors, count, tokens)
            return [
                tensors[value].detach().expand(count, *value.shape).resolve_conj().resolve_neg().contiguous()
                for value in self._outputs
            ]
