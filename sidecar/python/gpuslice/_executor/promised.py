"""`batch: true`: the user's promise that the model may run once on several calls' rows, put end to end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuslice._executor.failures import Refused
from gpuslice._executor.requests import Request
from gpuslice._executor.route import RAGGED, Route
from gpuslice._layout import Leaf
from gpuslice._structure import Flat
from gpuslice._tensors import to_array


def join(route: Route, requests: Sequence[Request]) -> Flat:
    """Single examples gain an axis."""
    if route.layout.stacked and any(len(leaf.shape) > 2 for leaf in route.layout.leaves):
        raise Refused(RAGGED)
    each = [route.layout.placement(r.rows, r.length).views(r.segment.memory) for r in requests]
    arrays = [np.concatenate(parts) for parts in zip(*each)]
    leaves = tuple(leaf._replace(shape=array.shape) for leaf, array in zip(route.layout.leaves, arrays))
    return Flat(route.structure, leaves, arrays)


def split(route: Route, results: Flat, requests: Sequence[Request]) -> list[Flat]:
    """Each call's part. The rows are on the axis where the results differ from those of a call by itself."""
    assert route.lone is not None
    own_rows, structure, own_leaves = route.lone
    rows = sum(request.rows for request in requests)
    if (results.structure, len(results.leaves)) != (structure, len(own_leaves)):
        raise Refused("its results for a batch are of another form than those for one call")
    cuts = [_cut(own, own_rows, leaf, rows) for own, leaf in zip(own_leaves, results.leaves)]
    arrays, parts, start = list(map(to_array, results.values, results.leaves)), [], 0
    for request in requests:
        values = [_part(array, cut, start, request.rows) for array, cut in zip(arrays, cuts)]
        leaves = tuple(leaf._replace(shape=value.shape) for leaf, value in zip(results.leaves, values))
        parts.append(Flat(structure, leaves, values))
        start += request.rows
    return parts


def _cut(own: Leaf, own_rows: int, leaf: Leaf, rows: int) -> tuple[int, bool] | None:
    """The axis of the rows, and whether one call's result has that axis. None if all get the whole."""
    if own.shape == leaf.shape:
        return None
    for axis, size in enumerate(leaf.shape):
        before, after = leaf.shape[:axis], leaf.shape[axis + 1 :]
        if size == rows and own.shape == (*before, own_rows, *after):
            return axis, True
        if size == rows and own_rows == 1 and own.shape == (*before, *after):
            return axis, False
    raise Refused(f"it returns {leaf} for {rows} rows, and {own} for {own_rows}")


def _part(array: Any, cut: tuple[int, bool] | None, start: int, rows: int) -> Any:
    if cut is None:
        return array
    axis, is_kept = cut
    return array[(slice(None),) * axis + (slice(start, start + rows) if is_kept else start, ...)]
