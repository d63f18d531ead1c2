"""Watching a call's Python for anything that reaches beyond its arguments and its model.

Python code can reach the world only through native functions. So each native function that the call uses must
be one that is known to do nothing but compute.
"""

from __future__ import annotations

import ctypes
import functools
import os
import re
import sys
import types
from typing import Any

from gpuslice._tensors import is_tensor

# A longer call is not worth the cost of watching it.
_MOST_CALLS = 400_000
_PACKAGE = os.path.dirname(os.path.dirname(__file__))


def _of_python(name: str, result: Any) -> Any:
    return ctypes.PYFUNCTYPE(result)((name, ctypes.pythonapi)) if hasattr(ctypes.pythonapi, name) else None


# From Python 3.12 on, `sys.setprofile` rewrites all code that runs afterwards. These only set a flag.
_thread_state = _of_python("PyThreadState_Get", ctypes.c_void_p)
_suspend, _resume = (_of_python(f"PyThreadState_{name}Tracing", None) for name in ("Enter", "Leave"))

_COMPUTING = {
    *(
        "builtins",
        "math",
        "cmath",
        "_operator",
        "_functools",
        "itertools",
        "_collections",
        "collections",
        "_abc",
    ),
    *("_heapq", "_bisect", "_sre", "re", "_json", "_struct", "_string", "unicodedata", "_codecs", "_weakref"),
    *(
        "_contextvars",
        "_warnings",
        "_typing",
        "typing",
        "types",
        "_thread",
        "sys",
        "numpy",
        "optree",
        "_decimal",
    ),
}
_EXCEPT = {
    *("print", "open", "input", "breakpoint", "start_new_thread", "start_joinable_thread", "exit"),
    *("fromfile", "tofile", "dump", "getrefcount", "setprofile", "settrace", "memmap", "from_file"),
}
# These give Python a tensor's elements or its place in memory, with no operation to show for it.
_READING = {
    *("tolist", "numpy", "data_ptr", "untyped_storage", "_typed_storage", "storage_offset", "apply_", "map_"),
    *("map2_", "_to_dlpack", "_to_dlpack_versioned", "const_data_ptr", "is_set_to", "frombuffer", "asarray"),
    *("record_stream", "register_hook", "retain_grad"),
}
_TORCH_OPERATIONS = re.compile(r"torch(\._C\.(_nn|_linalg|_fft|_special)|\._ops.*)?")
_TORCH_QUERIES = re.compile(
    r"_*(is|get|has|len|cuda_is|cuda_get(Device|Arch|Current)|jit_get|log_api|set_grad|remove_worker|are_functorch"
    r"|dispatch_(is|has|tls_local)|(set_)?autocast|clear_autocast|enter__|exit__|parse_to|infer_size|jit_is"
    r"|maybe_current_level|unwrap_if_dead|peek_interpreter|accelerator_get|set_fwd_grad|autocast|current_graph_task).*",
)


@functools.lru_cache(maxsize=8192)
def _computes(home: str, name: str) -> bool:
    if name in _EXCEPT or ".random" in home:
        return False
    if home.partition(".")[0] != "torch":
        return home.partition(".")[0] in _COMPUTING
    return name not in _READING and bool(_TORCH_OPERATIONS.fullmatch(home) or _TORCH_QUERIES.fullmatch(name))


def only_computes(function: Any) -> bool:
    owner, home = function.__self__, function.__module__
    if is_tensor(owner) or type(owner).__name__ == "Size":
        home = "torch"
    elif home is None:
        classes = (owner if isinstance(owner, type) else type(owner)).__mro__
        home = next((cls for cls in classes if function.__name__ in vars(cls)), type).__module__
    return _computes(home, function.__name__)


def name_of(function: Any) -> str:
    return f"{function.__module__}.{function.__name__}" if function.__module__ else str(function.__qualname__)


class Watch:
    def __init__(self) -> None:
        # What the call did that a replay would not.
        self.refusal = ""
        # It did nothing that could be seen from outside.
        self.is_quiet = True
        self._left = _MOST_CALLS
        self._import: types.FrameType | None = None

    def __enter__(self) -> None:
        self._usual, self._thread = sys.getprofile(), ctypes.c_void_p(_thread_state())
        sys.setprofile(self._see)

    def __exit__(self, *raised: object) -> None:
        sys.setprofile(self._usual)

    def pause(self) -> None:
        """While this package's own Python runs, which is most of a recording's."""
        if _suspend is None:
            sys.setprofile(self._usual)
        else:
            _suspend(self._thread)

    def resume(self) -> None:
        if _resume is not None:
            _resume(self._thread)
        elif self.is_quiet:
            sys.setprofile(self._see)

    def _see(self, frame: types.FrameType, event: str, function: Any) -> None:
        if self._import is not None:
            if event == "return" and frame is self._import:
                self._import = None
        elif event == "call":
            # A module is imported once, whichever call comes first.
            if frame.f_code.co_name == "_find_and_load":
                self._import = frame
        elif event == "c_call":
            self._left -= 1
            if self._left < 0:
                self._stop("a call runs too much Python")
            elif not only_computes(function) and not is_ours(frame):
                if function.__name__ in _READING:
                    self.refusal = self.refusal or f"it reads a tensor with {function.__name__}()"
                else:
                    self._stop(f"it calls {name_of(function)}()")

    def _stop(self, why: str) -> None:
        self.refusal, self.is_quiet = self.refusal or why, False
        sys.setprofile(self._usual)


def is_ours(frame: types.FrameType | None) -> bool:
    """Whether this package is at work here, by itself or through PyTorch, and not the model."""
    while frame is not None and frame.f_globals.get("__name__", "").startswith(
        ("torch._ops", "torch.utils._python_d")
    ):
        frame = frame.f_back
    return (
        frame is not None
        and frame.f_code.co_filename.startswith(_PACKAGE)
        and "arrays" not in frame.f_code.co_filename
    )
