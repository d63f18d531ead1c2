"""One step for many calls at once. A value that depends on the call has one more axis, the first.

The meaning is always that of a loop over the calls. A rule gives the same in one kernel: one of those here,
where the operation treats the leading axis of an argument as independent rows, or else `torch.vmap`'s.
"""

from __future__ import annotations

import warnings
from typing import Any, Callable

from gpuslice._executor.batching.steps import Step, Value, name_of
from gpuslice._executor.failures import Refused, is_out_of_memory
from gpuslice._executor.kernels import items, named_arguments
from gpuslice._tensors import import_torch

torch = import_torch()
aten = torch.ops.aten

Rule = Callable[[Step, dict[Value, Any], int], list[Any]]

warnings.filterwarnings("ignore", "There is a performance drop because we have not yet implemented")


def look_up(table: Any, index: Any) -> Any:
    return table.index_select(0, index.reshape(-1)).reshape(index.shape + table.shape[1:])


# For each operation, the argument that may have any leading axes.
_LEADING = {"linear": 0, "layer_norm": 0, "embedding": 1, "look_up": 1}
# For each operation, the argument whose first axis has independent rows, and that argument's least rank.
_FOLDING = {"convolution": (0, 3), "mm": (0, 2), "addmm": (1, 2), "batch_norm": (0, 2)}
_FOLDING |= {name: (0, 3) for name in ("max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d")}
_FOLDING |= {"_transformer_encoder_layer_fwd": (0, 3)}
# vmap's rules for these lay the calls' tables end to end, where a bad index would reach another's.
_INDEXING = {"embedding", "_embedding_bag", "_embedding_bag_forward_only", "take", "put_", "put"}


def _as_it_is(step: Step, tensors: dict[Value, Any], count: int) -> list[Any]:
    return step.run(tensors)


def _reshaped(step: Step, tensors: dict[Value, Any], count: int) -> list[Any]:
    return [step.op(tensors[step.args[0]], (count, *step.args[1]))]


def _transposed(step: Step, tensors: dict[Value, Any], count: int) -> list[Any]:
    source, *axes = step.args
    return [tensors[source].transpose(*[axis % len(source.shape) + 1 for axis in axes])]


def _folded(step: Step, tensors: dict[Value, Any], count: int) -> list[Any]:
    own = {each: tensors[each].flatten(0, 1) if each.is_of_call else tensors[each] for each in step.inputs()}
    return [each.unflatten(0, (count, -1)) for each in step.run(own)]


def _attention(step: Step, tensors: dict[Value, Any], count: int) -> list[Any]:
    rows = step.args[0].shape[0]

    def folded(value: Value) -> Any:
        shape = (1,) * (4 - len(value.shape)) + value.shape
        tensor = tensors[value].reshape(count if value.is_of_call else 1, *shape)
        return tensor.expand(count, rows, *shape[1:]).flatten(0, 1)

    (result,) = step.run({value: folded(value) for value in step.inputs()})
    return [result.unflatten(0, (count, rows))]


def _recurrent(step: Step, tensors: dict[Value, Any], count: int) -> list[Any]:
    """The rows of a hidden state are on its second axis."""
    axis = 0 if named_arguments(step.op, step.args, step.kwargs)["batch_first"] else 1
    own = {value: tensors[value] for value in step.inputs()}
    for value, rows_at in [(step.args[0], axis), *((each, 1) for each in items(step.args[1]))]:
        spread = tensors[value].expand(count, *value.shape)
        own[value] = spread.movedim(0, rows_at).flatten(rows_at, rows_at + 1).contiguous()
    results = step.run(own)
    return [each.unflatten(at, (count, -1)).movedim(at, 0) for each, at in zip(results, (axis, 1, 1))]


def _mapped(step: Step, tensors: dict[Value, Any], count: int) -> list[Any]:
    inputs = step.inputs()
    own = list(dict.fromkeys(value for value in inputs if value.is_of_call))
    shared = {value: tensors[value] for value in inputs}
    run = torch.vmap(lambda *slices: tuple(step.run({**shared, **dict(zip(own, slices))})))
    return list(run(*[tensors[value] for value in own]))


def _looped(step: Step, tensors: dict[Value, Any], count: int) -> list[Any]:
    inputs = step.inputs()
    calls = [
        step.run({each: tensors[each][n] if each.is_of_call else tensors[each] for each in inputs})
        for n in range(count)
    ]
    results = []
    for value, parts in zip(step.results, zip(*calls)):
        target = next(
            (each for each in step.written if value is not None and each.memory is value.memory), None
        )
        results.append(None if value is None else torch.stack(parts) if target is None else tensors[target])
    return results


def _rules(step: Step) -> list[Rule]:
    """Those that may be tried, the fastest first."""
    name, inputs = name_of(step.op), step.inputs()
    own = [value for value in inputs if value.is_of_call]
    if not own:
        return [_as_it_is]
    only = (
        next((place for place, each in enumerate(step.args) if each is own[0]), None)
        if len(own) == 1
        else None
    )
    if only is not None and _LEADING.get(name) == only:
        return [_as_it_is]
    if step.op in (aten.reshape.default, aten.view.default):
        return [_reshaped]
    if step.op is aten.transpose.int and own[0].shape:
        return [_transposed]
    named = named_arguments(step.op, step.args, step.kwargs)
    if _may_fold(name, only, own[0], named):
        return [_folded, _looped]
    if name == "scaled_dot_product_attention":
        is_usual = {(len(each.shape), each.shape[0]) for each in step.args[:3]} == {
            (4, step.args[0].shape[0])
        }
        return [_attention, _looped] if is_usual else [_looped]
    if name in ("lstm", "gru"):
        has_own_weights = any(each.is_of_call for each in step.args[2])
        return [_looped] if has_own_weights else [_recurrent, _looped]
    # A tensor with no axes counts for less when types are combined, and in a batch it has one.
    if any(not each.shape for each in own) and len({each.dtype for each in inputs}) > 1:
        return [_looped]
    ranks = {len(each.shape) for each in own + step.outputs()}
    if torch.Tag.pointwise in step.op.tags and len(ranks) == 1:
        return [_as_it_is, _looped]
    return [_looped] if name in _INDEXING or not step.outputs() else [_mapped, _looped]


def _may_fold(name: str, only: int | None, value: Value, named: dict[str, Any]) -> bool:
    place, rank = _FOLDING.get(name, (-1, 0))
    has_row_bias = name == "addmm" and len(named["self"].shape) == 2 and named["self"].shape[0] != 1
    is_mixing = named.get("training") or named.get("mask") is not None or has_row_bias
    return place == only and len(value.shape) >= rank and not is_mixing


class Replayed:
    def __init__(self, step: Step) -> None:
        values = step.inputs() + step.outputs()
        self._touches_writes = any(each.memory.is_written for each in values)
        # A batch may lie in memory in another order. With no writes, nobody can tell a copy from a view.
        if name_of(step.op) in ("view", "_unsafe_view", "_reshape_alias") and isinstance(
            step.args[1], (list, tuple)
        ):
            op = aten.view.default if self._touches_writes else aten.reshape.default
            step = step._replace(op=op, args=(step.args[0], step.results[0].shape))
        self._step, self._rules = step, _rules(step)
        self._is_spread = self._rules != [_as_it_is] or any(each.is_of_call for each in step.inputs())

    def run(self, tensors: dict[Value, Any], count: int) -> None:
        step = self._step
        if count == 1:
            results = self._checked(step.run(tensors), ())
        elif not self._is_spread:
            results = self._checked(step.run(tensors), ())
            results = [
                each.expand(count, *each.shape) if value is not None and value.is_of_call else each
                for value, each in zip(step.results, results)
            ]
        else:
            results = self._by_a_rule(tensors, count)
        for value, tensor in zip(step.results, results):
            if value is not None:
                tensors[value] = self._placed(value, tensor, tensors) if self._touches_writes else tensor

    def _by_a_rule(self, tensors: dict[Value, Any], count: int) -> list[Any]:
        for place, rule in enumerate(self._rules):
            try:
                results = self._checked(rule(self._step, tensors, count), (count,))
            except Exception as error:
                if (
                    rule is self._rules[-1]
                    or is_out_of_memory(error)
                    or isinstance(error, IndexError)
                    and self._step.written
                ):
                    raise
            else:
                del self._rules[:place]
                return results
        raise AssertionError

    def _checked(self, results: list[Any], first: tuple[int, ...]) -> list[Any]:
        for value, tensor in zip(self._step.results, results):
            if value is not None and (tensor.shape, tensor.dtype) != (first + value.shape, value.dtype):
                raise Refused(f"{name_of(self._step.op)} gave another shape or type than it had")
        return results

    def _placed(self, value: Value, tensor: Any, tensors: dict[Value, Any]) -> Any:
        """Where there are writes, tensors must share memory exactly as they did in the recording."""
        storage = tensor.untyped_storage()._cdata
        sharing = [each for each in self._step.inputs() if tensors[each].untyped_storage()._cdata == storage]
        if any(each.memory is value.memory for each in self._step.inputs()):
            if value.memory.is_written and not sharing and tensor.numel():
                raise Refused(f"{name_of(self._step.op)} gave a copy in place of a view")
            return tensor
        if not value.memory.is_written or value.strides is None:
            return tensor.clone() if sharing else tensor
        span = 1 + sum((size - 1) * step for size, step in zip(value.shape, value.strides))
        strides = (span,) * (tensor.dim() - len(value.shape)) + value.strides
        is_right = all(
            size == 1 or has == wants for size, has, wants in zip(tensor.shape, tensor.stride(), strides)
        )
        if is_right and not sharing:
            return tensor
        return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(
            tensor
        )
