"""Which code is the user's own. That travels by value, while an installed package is imported again."""

from __future__ import annotations

import functools
import glob
import os
import sys
import types

_STANDARD = os.path.dirname(os.path.realpath(os.__file__)) + os.sep
MAIN = ("__main__", "__mp_main__")


@functools.cache
def _installed_in(folder: str) -> frozenset[str]:
    """The packages that an installer put in a folder, as `pip install --target` does."""
    names: set[str] = set()
    for record in glob.glob(f"{glob.escape(folder)}/*.dist-info/RECORD"):
        with open(record, errors="replace") as lines:
            names.update(line.partition("/")[0].partition(".")[0] for line in lines)
    return frozenset(names)


@functools.lru_cache(maxsize=8192)
def _is_own_file(name: str, path: str) -> bool:
    real, top = os.path.realpath(path), name.partition(".")[0]
    if top == "gpuslice" or real.startswith(_STANDARD) or "-packages/" in path + real or path.endswith(".so"):
        return False
    depth = name.count(".") + os.path.basename(path).startswith("__init__.")
    return top not in _installed_in(path.rsplit("/", depth + 1)[0])


def is_own_module(module: types.ModuleType) -> bool:
    # Not by `getattr`, on which some modules import others.
    attributes = object.__getattribute__(module, "__dict__")
    name, path = attributes.get("__name__", ""), attributes.get("__file__")
    if name in MAIN or sys.modules.get(name) is not module and type(module) is types.ModuleType:
        # A native module may make others that it does not register.
        return name in MAIN or "." not in name or is_own(name.partition(".")[0])
    if not isinstance(path, str) and attributes.get("__spec__") and attributes["__spec__"].origin is None:
        path = next(iter(attributes["__spec__"].submodule_search_locations or ()), None)
    return isinstance(path, str) and _is_own_file(name, path)


def is_own(module_name: object) -> bool:
    """Whether a function or a class with this `__module__` is the user's."""
    if not isinstance(module_name, str):
        return True
    module = sys.modules.get(module_name)
    if module is None:
        top = module_name.partition(".")[0]
        return top == module_name or is_own(top)
    return isinstance(module, types.ModuleType) and is_own_module(module)


def is_own_class(cls: type) -> bool:
    is_python = cls.__flags__ & (1 << 9) and not cls.__flags__ & (1 << 8)  # On the heap, and not immutable.
    return bool(is_python) and type(cls).__module__ != "pybind11_builtins" and is_own(cls.__module__)
