"""Arrays that lie in another array's or a tensor's memory. A plain pickle would part them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from gpuslice._hidden import UNLOCKABLE
from gpuslice._reducers import Reduced
from gpuslice._tensors import bytes_of


class Views:
    """A first pickling shows which arrays overlap, and only then is a second one needed."""

    def __init__(self) -> None:
        self.met: list[Any] = []
        # For each overlapping array, the array or the storage that it lies in. The first keeps its id valid.
        self._homes: dict[int, tuple[Any, Any]] | None = None

    def reduce(self, array: Any) -> Reduced | None:
        self.met.append(array)
        _, home = (self._homes or {}).get(id(array), (None, None))
        if home is None:
            return None if array.flags.writeable else (_locked, (array.copy("K"),))
        is_array = isinstance(home, np.ndarray)
        offset = array.ctypes.data - (home.ctypes.data if is_array else home.data_ptr())
        place = array.shape, array.dtype, offset, array.strides
        return _view, (home if is_array else bytes_of(home), place, array.flags.writeable)

    def find(self, storages: Iterable[Any]) -> bool:
        """Returns whether it found any that were not known."""
        if self._homes is not None:
            return False
        self._homes = {}
        on_host = [(each.data_ptr(), each.nbytes(), each) for each in storages if each.device.type == "cpu"]
        groups: dict[int, list[Any]] = {}
        for array in self.met:
            if not array.size or array.dtype.hasobject:
                continue
            start, end = _span(array)
            storage = next((each for at, size, each in on_host if at <= start and end <= at + size), None)
            if storage is None:
                groups.setdefault(id(_whole(array)), []).append(array)
            else:
                self._homes[id(array)] = array, storage
        for group in groups.values():
            spans, whole = sorted(map(_span, group)) if len(group) > 1 else [], _whole(group[0])
            if any(start < end for (_, end), (start, _) in zip(spans, spans[1:])):
                self._homes.update({id(each): (each, whole) for each in group if each is not whole})
        return bool(self._homes)


def _whole(array: Any) -> Any:
    base = array.base
    if type(base) is not np.ndarray or not base.flags.forc:
        return array
    return base if base.flags.writeable or base.nbytes <= UNLOCKABLE else array


def _span(array: Any) -> tuple[int, int]:
    reaches, start = [(size - 1) * step for size, step in zip(array.shape, array.strides)], array.ctypes.data
    return start + sum(min(each, 0) for each in reaches), start + sum(max(each, 0) for each in reaches) + 1


def _view(home: Any, place: tuple[Any, ...], is_writable: bool) -> Any:
    shape, dtype, offset, strides = place
    is_array = isinstance(home, np.ndarray)
    view: Any = np.ndarray(shape, dtype, home.ravel("K") if is_array else home.cpu().numpy(), offset, strides)
    # A write could not reach a tensor that has moved to the card.
    return view if is_writable and (is_array or not home.is_cuda) else _read_only(view)


def _locked(array: Any) -> Any:
    """numpy refuses to unlock an array that lies in a pickle's bytes. A large one is left so."""
    return _read_only(array.copy("K") if array.nbytes <= UNLOCKABLE else array)


def _read_only(array: Any) -> Any:
    array.flags.writeable = False
    return array
