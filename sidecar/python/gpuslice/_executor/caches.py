"""What the user's `functools` caches hold. A cache may fill unseen, but a change to a result is state."""

from __future__ import annotations

import collections
import functools
import gc
from typing import Any

from gpuslice._kinds import is_constant
from gpuslice._objects import Graph
from gpuslice._ownership import is_own
from gpuslice._tensors import is_lazy

# A cache that outgrows this, with no change to any result so far, is taken to have no state.
_MOST_ENTRIES = 32
# The most bytes of an array in a result that are compared after every call.
_COMPARED = 1 << 20

Name = tuple[str, int]
# A call's arguments, its keywords and its result.
Saved = list[tuple[Any, Any, Any]]


class _Entry:
    def __init__(self, args: Any, kwargs: Any, result: Any) -> None:
        self.args, self.kwargs, self.result = args, kwargs, result
        self.was_changed = False
        self._note()

    def _note(self) -> None:
        self._graph = graph = Graph(self.result, code=False)
        self._opaque = [
            node for node in graph.opaque if node.fingerprint and node.fingerprint[0] <= _COMPARED
        ]
        tensors = [node.value for node in graph.tensors]
        self._counted = [each for each in tensors if not (is_lazy(each) or each.is_inference())]
        self._versions = [each._version for each in self._counted]

    def has_changed(self) -> bool:
        if not self._graph.changes(self._opaque) and self._versions == [t._version for t in self._counted]:
            return False
        self.was_changed = True
        self._note()
        return True


class _Filler:
    """Stands between a cache and its function, and so sees each result before the model can change it."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self.cache: Any = None
        self._entries: dict[Any, _Entry] = {}
        self._given: list[Any] = []
        self._changes = 0
        self._size: int | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self._given.pop() if self._given else self._function(*args, **kwargs)
        if not is_constant(type(result)):
            if len(self._entries) >= _MOST_ENTRIES and not self._changes:
                self.count_changes()
            if self._changes or self.cache.cache_info().currsize < _MOST_ENTRIES:
                key = args, tuple(kwargs.items()), tuple(map(type, args))
                self._entries[key], self._size = _Entry(args, kwargs, result), None
            else:
                self._entries.clear()
        return result

    def count_changes(self) -> int:
        if not self._entries:
            return self._changes
        self._changes += sum(entry.has_changed() for entry in list(self._entries.values()))
        size = self.cache.cache_info().currsize
        if size != self._size:
            self._size = size
            # Nothing else shows a cache's contents. One without a bound keeps them in a dict.
            parts = gc.get_referents(self.cache)
            held = {id(each) for part in parts if type(part) is dict for each in list(part.values())}
            held.update(map(id, parts))
            for key, entry in list(self._entries.items()):
                if id(entry.result) not in held:
                    self._changes += entry.was_changed
                    self._entries.pop(key, None)
        return self._changes

    def saved(self) -> Saved:
        return [(entry.args, entry.kwargs, entry.result) for entry in self._entries.values()]

    def restore(self, saved: Saved) -> None:
        self.cache.cache_clear()
        self._entries.clear()
        self._changes += 1
        for args, kwargs, result in saved:
            self._given = [result]
            self.cache(*args, **kwargs)
        self._given = []
        for entry in self._entries.values():
            entry.was_changed = True


class Caches:
    """Those that one model can reach."""

    def __init__(self, caches: list[Any]) -> None:
        self._fillers: dict[Name, _Filler] = {}
        self._changed: set[_Filler] = set()
        self.follow(caches)
        # What a load has changed, the next load will change too.
        self._counts = {filler: filler.count_changes() for filler in self._fillers.values()}

    def follow(self, caches: list[Any]) -> None:
        self._fillers, met = {}, collections.Counter[str]()
        for cache in caches:
            name = f"{cache.__module__}:{getattr(cache, '__qualname__', '')}"
            met[name] += 1
            for part in gc.get_referents(cache):
                if type(part) is _Filler:
                    self._fillers[name, met[name]] = part

    def have_changed(self) -> bool:
        have_changed = False
        for filler in self._fillers.values():
            count = filler.count_changes()
            if count != self._counts.get(filler, 0):
                self._counts[filler], have_changed = count, True
                self._changed.add(filler)
        return have_changed

    def saved(self) -> dict[Name, Saved]:
        return {name: filler.saved() for name, filler in self._fillers.items() if filler in self._changed}

    def restore(self, saved: dict[Name, Saved]) -> bool:
        """Returns whether the model has all of these caches."""
        if not saved.keys() <= self._fillers.keys():
            return False
        for name, entries in saved.items():
            self._fillers[name].restore(entries)
        self.have_changed()
        return True


def prepare() -> None:
    usual = functools.lru_cache

    @functools.wraps(usual)
    def lru_cache(maxsize: Any = 128, typed: bool = False) -> Any:
        if callable(maxsize):
            return lru_cache(typed=typed)(maxsize)
        decorate = usual(maxsize, typed)

        def watched(function: Any) -> Any:
            if maxsize == 0 or not is_own(getattr(function, "__module__", "functools")):
                return decorate(function)
            filler = _Filler(function)
            filler.cache = decorate(functools.wraps(function, updated=())(filler))
            return functools.update_wrapper(filler.cache, function)

        return watched

    functools.lru_cache = lru_cache
