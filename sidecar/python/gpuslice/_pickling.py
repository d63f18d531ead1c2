"""cloudpickle, told which code goes by value and where that code lives once it is rebuilt."""

from __future__ import annotations

import contextlib
import dis
import functools
import importlib.util
import io
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any

from gpuslice import _classes, _cloudpickle, _held, _reducers, _scope
from gpuslice._ownership import MAIN, is_own, is_own_class, is_own_module
from gpuslice._reducers import Made, Reduced
from gpuslice._scope import SCOPE, Scope

cloudpickle = _cloudpickle.library

PROTOCOL = 4
_IDENTITY = ("__package__", "__file__")
# A kernel of these packages is compiled from its module's source.
_COMPILED = ("triton.", "torch._library.")
# Code with one of these words may reach a global that it does not name.
_INDIRECT = frozenset(("globals", "vars", "eval", "exec", "modules", "__dict__"))


class Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, scope: Scope) -> None:
        super().__init__(file)
        self.scope = scope

    def persistent_load(self, reference: Any) -> Any:
        return self.scope if reference == SCOPE else reference

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(cloudpickle.__name__ if module in _cloudpickle.NAMES else module, name)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc, name-defined]
    """The user's functions go by value, each with copies of the globals that it names."""

    def __init__(self, file: Any, scope: Scope) -> None:
        super().__init__(file, PROTOCOL)
        self.scope = scope

    def persistent_id(self, value: Any) -> Any:
        return SCOPE if type(value) is Scope else None

    def by_value(self, code: Any) -> bool:
        """Whether this function or class is one that the other side cannot import."""
        if isinstance(code, type):
            is_imported = self.scope.imports and self.scope is not _scope.of_this_process
            return self.scope.knows(code) or (is_own_class(code) and not is_imported)
        return is_own(code.__module__)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, type):
            reduced = cloudpickle._dynamic_class_reduce(value) if self.by_value(value) else None
            return self._class(value, reduced or super().reducer_override(value))
        if kind is types.FunctionType:
            reduced = self._dynamic_function_reduce(value) if self.by_value(value) else None
            reduced = reduced or super().reducer_override(value)
            return reduced if reduced is NotImplemented else self._function(value, reduced)
        if kind is object and (place := self.scope.place_of(value)):
            return Scope.sentinel, (self.scope, place)
        if kind is types.CellType:
            return _cell(value)
        if kind is types.CodeType:
            return _code, (Made(*self.dispatch_table[kind](value)), value.co_filename)
        return _reducers.reduce(value, self.by_value) or NotImplemented

    def _class(self, cls: type, reduced: Any) -> Any:
        """The scope replaces cloudpickle's table of classes, whose random keys differ between workers."""
        if reduced is NotImplemented or len(reduced) == 2:
            return reduced
        make, (*arguments, _tracking, extra), state, *_ = reduced
        members = _classes.reduce(cls, arguments, state[0])
        made = self.scope, self.scope.key_of(cls), make, (*arguments, None, extra)
        return _scope.make_class, made, (self.scope, (state, members)), None, None, _scope.fill_class

    def _function(self, function: types.FunctionType, reduced: Reduced) -> Reduced:
        make, (code, namespace, name, defaults, _), (attributes, slots), *rest = reduced
        # Functions that share a variable of their maker's go on sharing it.
        closure, slots["__closure__"] = function.__closure__, None
        module = sys.modules.get(function.__globals__.get("__name__", ""))
        if module is not None and vars(module) is function.__globals__ and not is_own_module(module):
            namespace, slots["__globals__"] = Made(vars, (module,)), {}
        else:
            namespace = self.own_globals(function, slots) or namespace
        return (make, (code, namespace, name, defaults, closure), (attributes, slots), *rest)

    def own_globals(self, function: types.FunctionType, slots: dict[str, Any]) -> Made | None:
        """What stands for the globals of a user's function. A copy does, unless this says otherwise."""
        return None


class SnapshotPickler(Pickler):
    """Keeps the user's modules as modules, so that all of their functions see one set of globals."""

    def __init__(self, file: Any, scope: Scope, imported: set[tuple[str, str]]) -> None:
        super().__init__(file, scope)
        # Globals that cannot be pickled, and are taken from a new import of their module.
        self._imported = imported
        self.globals: dict[tuple[str, str], Any] = {}
        self.packages: set[Any] = set()
        self._lists_subclasses = False

    def reducer_override(self, value: Any) -> Any:
        reduced = _held.reduce(value, self.scope)
        if reduced:
            return reduced
        if isinstance(value, types.ModuleType) and is_own_module(value):
            return self._module(value, None).reduced
        if isinstance(value, (type, types.FunctionType, types.ModuleType)):
            self.packages.add(value)
        reduced = _reducers.reduce_singleton(value, self._can_pickle)
        return reduced if reduced and self.by_value(value) else super().reducer_override(value)

    def _can_pickle(self, value: Any) -> bool:
        return can_pickle(value, self.scope, is_held=True)

    def subclasses(self) -> list[type]:
        """The user's classes that the code so far can find with `__subclasses__`, and that it has not met."""
        met = [each for each in self.packages if isinstance(each, type) and is_own_class(each)]
        known: list[list[type]] = [type.__subclasses__(cls) for cls in met]
        found = [each for group in known for each in group if each not in self.packages]
        return sorted(found, key=self.scope.name_of) if self._lists_subclasses else []

    def own_globals(self, function: types.FunctionType, slots: dict[str, Any]) -> Made | None:
        home, words = function.__globals__, _words(function.__code__)
        module = sys.modules.get(home.get("__name__", ""))
        if module is None or vars(module) is not home:
            return None
        self._lists_subclasses |= "__subclasses__" in words
        names = _public(home) if words & _INDIRECT else slots["__globals__"]
        slots["__globals__"] = self._attributes(module, names, words, {module})
        imports = [other for other in _imports(function) if is_own_module(other)]
        used = [other for other in slots["_cloudpickle_submodules"] if not is_own_module(other)]
        slots["_cloudpickle_submodules"] = used + [self._module(other, words) for other in imports]
        if {"torch", "ops"} <= words and module.__name__ not in MAIN:
            # The user's own operators are registered by an import, and by nothing that a pickle holds.
            slots["_cloudpickle_submodules"].append(Made(_import_if_possible, (module.__name__,)))
        return Made(vars, (self._module(module, frozenset()),))

    def _module(self, module: Any, words: frozenset[str] | None, seen: Any = frozenset()) -> Made:
        """The module, with the attributes that code with these words can reach. None reaches all."""
        name = "__main__" if module.__name__ in MAIN else module.__name__
        identity = {key: vars(module)[key] for key in _IDENTITY if key in vars(module)}
        is_all = words is None or bool(words & (_INDIRECT | {"getattr", "hasattr"}))
        names = () if module in seen else _public(vars(module)) if is_all else sorted(words or ())
        attributes = self._attributes(module, names, words, {*seen, module})
        return Made(Scope.module, (self.scope, name, identity), attributes, None, None, _scope.fill_module)

    def _attributes(self, module: Any, names: Any, words: frozenset[str] | None, seen: Any) -> dict[str, Any]:
        found = {
            name: vars(module)[name] for name in names if name in vars(module) and name != "__builtins__"
        }
        for name, value in found.items():
            place = module.__name__, name
            is_compiled = type(value).__module__.startswith(_COMPILED) and module.__name__ not in MAIN
            if place in self._imported or is_compiled:
                found[name] = Made(_scope.look_up, place)
            elif words is not None and isinstance(value, types.ModuleType) and is_own_module(value):
                found[name] = self._module(value, words, seen)
            else:
                self.globals[place] = value
        return found


def dumps(value: Any, scope: Scope) -> bytes:
    file = io.BytesIO()
    Pickler(file, scope).dump(value)
    return file.getvalue()


def loads(data: bytes, scope: Scope) -> Any:
    return Unpickler(io.BytesIO(data), scope).load()


def can_pickle(value: Any, scope: Scope, is_held: bool = False) -> bool:
    """Whether its data can be. Code and tensors are not looked into."""

    class Trial(Pickler):
        def persistent_id(self, value: Any) -> Any:
            is_code = isinstance(value, (type, types.FunctionType, types.ModuleType))
            return 0 if is_code or type(value) is Scope or hasattr(type(value), "__dlpack__") else None

        def reducer_override(self, value: Any) -> Any:
            return (is_held and _held.reduce(value, scope)) or super().reducer_override(value)

    try:
        Trial(io.BytesIO(), scope).dump(value)
    except Exception:
        return False
    return True


def _import_if_possible(name: str) -> None:
    with contextlib.suppress(Exception):
        importlib.import_module(name)


def _public(names: dict[str, Any]) -> list[str]:
    return [name for name in names if not name.startswith("__")]


def _all_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _all_code(constant)


@functools.lru_cache(maxsize=1024)
def _words(code: types.CodeType) -> frozenset[str]:
    return frozenset(word for part in _all_code(code) for word in part.co_names)


def _imports(function: types.FunctionType) -> Iterator[types.ModuleType]:
    """The loaded modules that its `import` statements name, and their packages."""
    for part in _all_code(function.__code__):
        steps = [step for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG"]
        for level, step in zip(steps, steps[2:]):
            if step.opname == "IMPORT_NAME":
                with contextlib.suppress(ImportError, TypeError):
                    relative = "." * level.argval + step.argval
                    name = importlib.util.resolve_name(relative, function.__globals__.get("__package__"))
                    while name in sys.modules:
                        yield sys.modules[name]
                        name = name.rpartition(".")[0]


def _cell(cell: Any) -> Reduced:
    try:
        return cloudpickle._make_empty_cell, (), (cell.cell_contents,), None, None, _fill_cell
    except ValueError:
        return cloudpickle._make_empty_cell, ()


def _fill_cell(cell: Any, contents: tuple[Any]) -> None:
    (cell.cell_contents,) = contents


def _code(code: types.CodeType, file: str) -> types.CodeType:
    """With its file's name again, for tracebacks."""
    return code.replace(co_filename=file)
