"""Watching the code that unpickles a call's arguments and pickles its results.

A replay runs none of it, so whatever it read from a tensor would stay as it was in the recorded call.
"""

from __future__ import annotations

import sys
from typing import Any

from gpuslice._executor.watch import is_ours
from gpuslice._tensors import import_torch

# These neither read nor write a tensor's elements. `__get__` is any property.
_HARMLESS = {
    *("__get__", "__len__", "dim", "size", "numel", "stride", "storage_offset", "element_size"),
    *("is_inference", "is_floating_point", "detach", "as_subclass"),
}


class PickleWatch(import_torch().overrides.TorchFunctionMode):  # type: ignore[misc]
    refusal = ""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "an operation")
        # This package looks at a result's storage to see whether it is the model's own.
        if name not in _HARMLESS and not (name == "untyped_storage" and is_ours(sys._getframe(1))):
            self.refusal = self.refusal or f"the pickling of its arguments or results calls {name}()"
        return function(*args, **(kwargs or {}))
