"""For each operation that the length may go through: where it comes out, and what keeps the padding out."""

from __future__ import annotations

import math
from typing import Any, Callable

from gpuslice._executor.batching.padded_steps import ALONG, Builder
from gpuslice._executor.batching.steps import Step, Value, name_of
from gpuslice._executor.failures import Refused
from gpuslice._executor.kernels import named_arguments
from gpuslice._tensors import import_torch

torch = import_torch()
aten = torch.ops.aten


def follow(builder: Builder, step: Step) -> None:
    rule = _RULES.get(name_of(step.op), _pointwise if torch.Tag.pointwise in step.op.tags else None)
    if rule is None:
        raise _refuse(step)
    rule(builder, step, named_arguments(step.op, step.args, step.kwargs))


def _refuse(step: Step) -> Refused:
    return Refused(f"the length goes through {name_of(step.op)}")


def _replaced(named: dict[str, Any], operands: dict[Value, Value]) -> dict[str, Any]:
    return {name: operands[held] for name, held in named.items() if type(held) is Value and held in operands}


def _pointwise(builder: Builder, step: Step, named: dict[str, Any]) -> None:
    axes, operands = builder.broadcast(step.inputs(), step.outputs()[0].shape)
    builder.finish(step, [axes] * len(step.outputs()), **_replaced(named, operands))


def _expand(builder: Builder, step: Step, named: dict[str, Any]) -> None:
    shape = step.results[0].shape
    axes, _ = builder.broadcast([step.args[0]], shape)
    builder.finish(step, [axes], size=builder.padded(shape, axes))


def _reshape(builder: Builder, step: Step, named: dict[str, Any]) -> None:
    """The elements keep their order, so a length lands in the axis that begins before it and ends after."""
    source, shape, length = step.args[0], step.results[0].shape, builder.length
    axes: list[Any] = [None] * len(shape)
    for place, axis in enumerate(builder.axes_of(source)):
        if axis:
            before = math.prod(source.shape[:place]) * axis[0]
            starts = [math.prod(shape[:n]) for n in range(len(shape) + 1)]
            fits = [
                n
                for n in range(len(shape))
                if starts[n] and before % starts[n] == 0 and starts[n + 1] % (before * length) == 0
            ]
            if not fits or axes[fits[0]] or source.dtype != step.results[0].dtype:
                raise _refuse(step)
            axes[fits[0]] = before // starts[fits[0]], starts[fits[0] + 1] // (before * length)
    reshape = step._replace(
        op=aten.reshape.default, args=(source, builder.padded(shape, tuple(axes))), kwargs={}
    )
    builder.finish(reshape, [tuple(axes)])


def _permute(builder: Builder, step: Step, named: dict[str, Any]) -> None:
    axes = builder.axes_of(step.args[0])
    order = list(named.get("dims") or range(len(axes)))
    if "dims" not in named:
        first, second = named.get("dim0", 0), named.get("dim1", -1)
        order[first], order[second] = order[second], order[first]
    builder.finish(step, [tuple(axes[place] for place in order)])


def _select(builder: Builder, step: Step, named: dict[str, Any]) -> None:
    axes = list(builder.axes_of(step.args[0]))
    if axes.pop(named["dim"]) is not None and (
        named.get("index", -1) < 0 or builder.axes_of(step.args[0])[named["dim"]] != ALONG
    ):
        raise _refuse(step)
    builder.finish(step, [tuple(axes)] * len(step.results))


def _slice(builder: Builder, step: Step, named: dict[str, Any]) -> None:
    source, axes, dim = step.args[0], builder.axes_of(step.args[0]), named["dim"]
    if step.results[0].shape == source.shape:
        return builder.finish(step._replace(op=aten.alias.default, args=(source,), kwargs={}), [axes])
    if axes[dim] is None:
        return builder.finish(step, [axes])
    # A part that is counted from the start is the same in the padded rows.
    if axes[dim] != ALONG or (named["start"] or 0) < 0 or not 0 <= (named["end"] or -1) < builder.length:
        raise _refuse(step)
    builder.finish(
        step, [tuple(None if place == dim % len(axes) else axis for place, axis in enumerate(axes))]
    )


def _along_another_axis(builder: Builder, step: Step, named: dict[str, Any]) -> None:
    axes = builder.axes_of(step.args[0])
    if axes[named["dim"]] is not None:
        raise _refuse(step)
    builder.finish(step, [axes] * len(step.results))


def _cumsum(builder: Builder, step: Step, named: dict[str, Any]) -> None:
    """The padding comes after all that counts."""
    axes = builder.axes_of(step.args[0])
    if axes[named["dim"]] not in (None, ALONG):
        raise _refuse(step)
    builder.finish(step, [axes])


def _cat(builder: Builder, step: Step, named: dict[str, Any]) -> None:
    parts = named["tensors"]
    axes = builder.axes_of(next(each for each in parts if any(builder.axes_of(each))))
    if any(
        len(each.shape) != len(axes) or (each.is_of_call and builder.axes_of(each) != axes) for each in parts
    ):
        raise _refuse(step)
    result = list(axes)
    if name_of(step.op) == "stack":
        result.insert(named["dim"] % (len(axes) + 1), None)
    elif axes[named["dim"]] is not None:
        raise _refuse(step)
    builder.finish(step, [tuple(result)], tensors=[builder.operand(each, axes) for each in parts])


def _last_axes(builder: Builder, step: Step, named: dict[str, Any]) -> None:
    """It works on the last axes of its first argument, each leading position by itself."""
    axes, count = builder.axes_of(step.args[0]), len(named.get("normalized_shape", [0]))
    if any(axes[-count:]) or any(any(builder.axes_of(each)) for each in step.inputs()[1:]):
        raise _refuse(step)
    builder.finish(step, [axes[: len(each.shape)] for each in step.outputs()])


def _embedding(builder: Builder, step: Step, named: dict[str, Any]) -> None:
    indices, axes = named["indices"], builder.axes_of(named["indices"])
    if named["weight"].is_of_call:
        raise _refuse(step)
    builder.finish(step, [(*axes, None)], indices=builder.filled(indices, axes, range(len(axes)), 0))


def _index(builder: Builder, step: Step, named: dict[str, Any]) -> None:
    source, indices = step.args
    is_plain = len(indices) == len(source.shape) and all(
        axis in (None, ALONG) for axis in builder.axes_of(source)
    )
    if not is_plain or any(
        each is None or each.is_of_call or builder.shared(each).min() < 0 for each in indices
    ):
        raise _refuse(step)
    axes, operands = builder.broadcast(indices, step.results[0].shape)
    builder.finish(step, [axes], indices=[operands[each] for each in indices])


def _product(builder: Builder, step: Step, named: dict[str, Any]) -> None:
    (left_name, left), (right_name, right) = [pair for pair in named.items() if type(pair[1]) is Value][-2:]
    lefts, rights = builder.axes_of(left), builder.axes_of(right)
    has_own_bias = name_of(step.op) == "addmm" and (
        len(step.args[0].shape) > 1 or rights[-1] or step.args[0].is_of_call
    )
    if has_own_bias or lefts[:-2] != rights[:-2] or lefts[-1] != rights[-2] or left is right:
        raise _refuse(step)
    operands = {
        left_name: builder.filled(left, lefts, [len(lefts) - 1], 0),
        right_name: builder.filled(right, rights, [len(rights) - 2], 0),
    }
    builder.finish(step, [(*lefts[:-1], rights[-1])], **operands)


def _softmax(builder: Builder, step: Step, named: dict[str, Any]) -> None:
    axes = builder.axes_of(step.args[0])
    builder.finish(
        step, [axes], self=builder.filled(step.args[0], axes, [named["dim"] % len(axes)], -math.inf)
    )


def _reduce(builder: Builder, step: Step, named: dict[str, Any]) -> None:
    source, name = step.args[0], name_of(step.op)
    if len(step.inputs()) > 1:
        return _pointwise(builder, step, named)
    axes, dims = builder.axes_of(source), named.get("dim")
    along = [each % len(axes) for each in ([dims] if isinstance(dims, int) else dims or range(len(axes)))]
    filling: float | None = {"sum": 0, "any": 0, "all": 1}.get(name)
    if source.dtype.is_floating_point:
        filling = {"amax": -math.inf, "max": -math.inf, "amin": math.inf, "min": math.inf}.get(name, filling)
    if filling is None and any(axes[place] for place in along):
        raise Refused(f"padding changes its results in {name}")
    kept = [
        None if place in along else axis
        for place, axis in enumerate(axes)
        if named.get("keepdim") or place not in along
    ]
    builder.finish(step, [tuple(kept)] * len(step.results), self=builder.filled(source, axes, along, filling))


def _attention(builder: Builder, step: Step, named: dict[str, Any]) -> None:
    query, key, value, mask = (named[name] for name in ("query", "key", "value", "attn_mask"))
    queries, keys = builder.axes_of(query), builder.axes_of(key)
    is_usual = len(queries) == len(keys) == 4 and keys == builder.axes_of(value)
    if not is_usual or any(
        axes[:2] + axes[3:] != (None,) * 3 or axes[2] not in (None, ALONG) for axes in (queries, keys)
    ):
        raise _refuse(step)
    if named["is_causal"] and queries != keys:
        raise _refuse(step)
    # A weight of zero does not cancel a value that is not finite.
    replaced = {"key": builder.filled(key, keys, [2], 0), "value": builder.filled(value, keys, [2], 0)}
    key_axes = (None, None, None, keys[2])
    if mask is not None:
        scores = (*query.shape[:3], key.shape[2])
        replaced["attn_mask"] = builder.broadcast([mask], scores, (*queries[:3], keys[2]))[1][mask]
        if keys[2]:
            nothing = False if mask.dtype == torch.bool else -math.inf
            replaced["attn_mask"] = builder.fill(
                replaced["attn_mask"], builder.mask(key_axes, key.device), nothing
            )
    elif keys[2] and not named["is_causal"]:
        replaced["attn_mask"] = builder.mask(key_axes, key.device, query.dtype)
    builder.finish(step, [queries], **replaced)


_RULES: dict[str, Callable[[Builder, Step, dict[str, Any]], None]] = {
    name: rule
    for names, rule in {
        "_to_copy clone alias detach where masked_fill gelu hardswish": _pointwise,
        "expand": _expand,
        "view _unsafe_view _reshape_alias squeeze unsqueeze": _reshape,
        "permute transpose t": _permute,
        "select unbind": _select,
        "slice": _slice,
        "split split_with_sizes": _along_another_axis,
        "cumsum": _cumsum,
        "cat stack": _cat,
        "linear layer_norm native_layer_norm": _last_axes,
        "embedding": _embedding,
        "index": _index,
        "mm addmm bmm": _product,
        "_softmax _safe_softmax _log_softmax": _softmax,
        "sum mean any all amax amin max min argmax argmin var std linalg_vector_norm": _reduce,
        "scaled_dot_product_attention": _attention,
    }.items()
    for name in names.split()
}
