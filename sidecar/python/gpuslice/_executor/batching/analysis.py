"""What each tensor of a recording depends on, and what the model's Python read from its tensors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gpuslice._executor.batching.program import Guards
from gpuslice._executor.batching.steps import Level, Recording, Step, Value, name_of
from gpuslice._executor.failures import Refused
from gpuslice._tensors import import_torch

torch = import_torch()


def prepare(recording: Recording) -> tuple[Recording, Guards | None, bool]:
    """The steps to replay, the calls that they are right for, and whether they outlast new weights."""
    steps = recording.steps
    _find_levels(steps)
    reads = [step for step in steps if step.reads()]
    shaped = [step for step in steps if _shape_depends_on_data(step)]
    for step in shaped:
        if step.level() is Level.CALL:
            raise Refused(f"the shape that {name_of(step.op)} gives depends on the data")
    checks = _needed_for([step for step in reads if step.level() is Level.CALL], steps)
    is_live = not any(step.level() is Level.MODEL for step in (*reads, *shaped, *checks))
    is_live &= not any(value.memory.level is Level.MODEL for step in checks for value in step.inputs())
    guards = _guards(recording, checks) if checks else None
    # A step whose results go unused stays, since it may raise for some data.
    only_checks = set(map(id, checks + reads))
    roots = [step for step in steps if id(step) not in only_checks]
    return recording._replace(steps=_needed_for(roots, steps, recording.outputs)), guards, is_live


def _find_levels(steps: list[Step]) -> None:
    """A write can raise the level of a memory that earlier steps have used, so this may go round again."""
    links = [
        ([each.memory for each in step.inputs()], [each.memory for each in step.outputs() + step.written])
        for step in steps
    ]
    has_changed = True
    while has_changed:
        has_changed = False
        for sources, targets in links:
            level = max((memory.level for memory in sources + targets), default=Level.FIXED)
            for memory in targets:
                wanted = max(level, Level.MODEL if memory.is_written else Level.FIXED)
                if memory.level < wanted:
                    if memory.is_given:
                        raise Refused("it views one of its tensors in a way that depends on the data")
                    memory.level, has_changed = wanted, True


def _shape_depends_on_data(step: Step) -> bool:
    if torch.Tag.dynamic_output_shape not in getattr(step.op, "tags", ()):
        return False
    if name_of(step.op) == "index":
        masks = [
            each for each in step.args[1] if each is not None and each.dtype in (torch.bool, torch.uint8)
        ]
        return bool(masks)
    return step.kwargs.get("output_size") is None


def _needed_for(roots: list[Step], steps: list[Step], values: Iterable[Value] = ()) -> list[Step]:
    chosen, wanted, found = set(map(id, roots)), set(values), []
    for step in reversed(steps):
        if id(step) in chosen or not wanted.isdisjoint(step.outputs()):
            wanted.update(step.inputs())
            found.append(step)
    return found[::-1]


def _guards(recording: Recording, checks: list[Step]) -> Guards:
    """A yes or no about whole numbers, such as whether a mask is all ones, comes out the same on the host."""
    for step in checks:
        values = step.inputs() + step.outputs()
        is_exact = not any(each.dtype.is_floating_point or each.dtype.is_complex for each in values)
        is_yes_or_no = not step.reads() or all(type(each) is bool for each in step.results)
        if any(each.memory.is_written for each in values) or not (is_exact and is_yes_or_no):
            raise Refused("its Python code reads the data, as in a branch")
    tensors: dict[Value, Any] = dict(recording.given)
    for step in checks:
        if step.level() is not Level.CALL:
            step.run_into(tensors)
    own = [step for step in checks if step.level() is Level.CALL]
    used = {value: tensors[value].cpu() for step in own for value in step.inputs() if not value.is_of_call}
    on_host = [
        step._replace(kwargs={**step.kwargs, "device": "cpu"}) if "device" in step.kwargs else step
        for step in own
    ]
    return Guards(recording.inputs, used, on_host)
