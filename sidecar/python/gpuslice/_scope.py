"""Rebuilding the user's code. Each model has modules and classes of its own, as they were at its `share`."""

from __future__ import annotations

import builtins
import functools
import importlib
import importlib.util
import sys
import types
import weakref
from typing import Any, Callable

from gpuslice import _classes
from gpuslice._errors import Error
from gpuslice._ownership import MAIN, is_own_module

SCOPE = "__gpuslice_scope__"


class Scope:
    def __init__(self, imports: bool) -> None:
        # Whether a class that it lacks may be imported by its name.
        self.imports = imports
        self.modules: dict[str, types.ModuleType] = {}
        self.classes: dict[str, type] = {}
        # What the model refers to weakly, and the rest of its sharer's process may have kept alive.
        self.kept: list[Any] = []
        self._sentinels: dict[tuple[str, str], object] = {}
        self._rebuilt: set[type] = set()
        self._unfilled: set[type] = set()
        self._keys: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()

    def knows(self, cls: type) -> bool:
        return cls in self._keys

    def key_of(self, cls: type) -> str:
        """A class's name in pickles. A second class of one name, as from a cell run twice, gets another."""
        key = self._keys.get(cls)
        if key is None:
            key = f"{'__main__' if cls.__module__ in MAIN else cls.__module__}:{cls.__qualname__}"
            while self.classes.setdefault(key, cls) is not cls:
                key += "'"
            self._keys[cls] = key
        return key

    def name_of(self, cls: type) -> str:
        """Its key if it has one, or else the name that it is imported by."""
        return self.key_of(cls) if self.knows(cls) else f"{cls.__module__}:{cls.__qualname__}"

    def loaded_class(self, key: str) -> Any:
        """Nobody can catch, or test for, a class whose module has not been imported."""
        if key in self.classes:
            return self.classes[key]
        module, _, name = key.rstrip("'").partition(":")
        found = sys.modules.get(module)
        for step in name.split("."):
            found = getattr(found, step, None)
        return found if isinstance(found, type) else None

    def find_class(self, key: str) -> type | None:
        if key in self.classes:
            return self.classes[key]
        module, _, name = key.partition(":")
        if not self.imports or (module in MAIN and self is not of_this_process):
            return None
        try:
            found: type = look_up(module, name.rstrip("'") if self is of_this_process else name)
        except (AttributeError, ImportError):
            return None
        return found

    def make_class(self, key: str, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
        cls = self.find_class(key)
        if cls is None:
            cls = self.classes[key] = _classes.empty(make, arguments, self._rebuilt)
            self._rebuilt.add(cls)
            self._keys[cls] = key
            self._unfilled.add(cls)
        return cls

    def fill_class(self, cls: type, state: Any) -> None:
        if cls in self._unfilled:
            self._unfilled.remove(cls)
            _classes.fill(cls, state)

    def place_of(self, sentinel: object) -> tuple[str, str] | None:
        """A global of the user's that has this bare object, which is nothing but its identity."""
        places = [place for place, each in self._sentinels.items() if each is sentinel]
        for name, module in list(sys.modules.items()) if self.imports and not places else ():
            if type(module) is types.ModuleType and is_own_module(module):
                name = "__main__" if name in MAIN else name
                places += [(name, key) for key, each in list(vars(module).items()) if each is sentinel]
        if not places:
            return None
        self._sentinels[min(places)] = sentinel
        return min(places)

    def sentinel(self, place: tuple[str, str]) -> object:
        found = getattr(sys.modules.get(place[0]), place[1], None) if self.imports else None
        return found if type(found) is object else self._sentinels.setdefault(place, object())

    def module(self, name: str, identity: dict[str, Any]) -> types.ModuleType:
        if name not in self.modules:
            self.modules[name] = types.ModuleType(name)
            vars(self.modules[name]).update(identity, **{SCOPE: self})
        return self.modules[name]


of_this_process = Scope(imports=True)


def look_up(module: str, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def make_class(scope: Scope, key: str, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    return scope.make_class(key, make, arguments)


def fill_class(cls: type, state: tuple[Scope, Any]) -> None:
    state[0].fill_class(cls, state[1])


def fill_module(module: types.ModuleType, attributes: dict[str, Any]) -> None:
    vars(module).update(attributes)


def missing_class(key: str) -> Error:
    name = key.rstrip("'").partition(":")[2]
    return Error(f"the result is a {name}, which this process ({sys.argv[0]}) does not define")


def serve_imports() -> None:
    """From now on, `import` in a rebuilt function gives its model's own version of a module."""
    usual = builtins.__import__

    def scoped(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        scope = globals.get(SCOPE) if type(globals) is dict else None
        if scope is not None:
            whole = importlib.util.resolve_name("." * level + name, globals.get("__package__"))
            module = scope.modules.get(whole)
            if module is not None and all(item in vars(module) for item in fromlist or ()):
                return module if fromlist else scope.modules.get(whole.partition(".")[0], module)
        return usual(name, globals, locals, fromlist, level)

    builtins.__import__ = scoped
