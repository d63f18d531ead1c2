"""What a model has warned of, given again in its caller, whose filters decide what comes of it."""

from __future__ import annotations

import functools
import sys
import types
import warnings
from collections.abc import Iterable
from typing import Any

from gpuslice import _scope

# The text, the keys of the category and of its ancestors, the file and the line.
Warned = tuple[str, tuple[str, ...], str, int]


@functools.lru_cache(maxsize=1024)
def _origin(file: str) -> tuple[str, dict[Any, Any]]:
    """The name of a file's module, and its record of the warnings that have been shown."""
    for name, module in list(sys.modules.items()):
        if type(module) is types.ModuleType and vars(module).get("__file__") == file:
            return name, vars(module).setdefault("__warningregistry__", {})
    return file.removesuffix(".py"), {}


def repeat(warned: Iterable[Warned]) -> None:
    for text, keys, file, line in warned:
        category = next(filter(None, map(_scope.of_this_process.loaded_class, keys)), Warning)
        # Its constructor may want other arguments than the text.
        warnings.warn_explicit(category.__new__(category, text), category, file, line, *_origin(file))
