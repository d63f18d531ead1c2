"""The state of opaque objects: arrays, generators and other native ones."""

from __future__ import annotations

import array
import copy
import io
import pickle
import random
import types
import zlib
from typing import Any

import numpy as np

from gpuslice._tensors import is_tensor, loaded_torch, plain

# A read-only array of up to this many bytes may be unlocked. A larger one is taken never to change.
UNLOCKABLE = 64 << 10


def hidden_state(value: Any) -> Any:
    """What an opaque object holds, in a form that `set_hidden_state` takes. It may raise."""
    if is_tensor(value):
        return plain(value)
    if isinstance(value, np.ndarray):
        return copy.copy(value), value.flags.writeable
    if isinstance(value, (bytearray, array.array)):
        return copy.copy(value)
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, random.Random):
        return value.getstate()
    if hasattr(value, "get_state") and hasattr(value, "set_state"):
        return value.get_state()
    state = (*value.__reduce_ex__(4), None)[2] if hasattr(value, "__setstate__") else None
    if state is None:
        raise TypeError(f"the state of a {type(value).__name__} cannot be set")
    return state


def set_hidden_state(value: Any, state: Any, may_unlock: bool) -> None:
    """Unless it `may_unlock`, a read-only array raises."""
    if is_tensor(value):
        value.data = state
    elif isinstance(value, np.ndarray):
        _set_array(value, *state, may_unlock=may_unlock)
    elif isinstance(value, (bytearray, array.array)):
        value[:] = state
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = state
    elif isinstance(value, random.Random):
        value.setstate(state)
    elif hasattr(value, "get_state") and hasattr(value, "set_state"):
        value.set_state(state.cpu() if is_tensor(state) else state)
    else:
        value.__setstate__(state)


def _set_array(target: Any, elements: Any, is_writable: bool, *, may_unlock: bool) -> None:
    """numpy unlocks a view only after its base, and some writable arrays cannot be set writable."""
    if not (target.flags.writeable or is_writable) and target.tobytes() == elements.tobytes():
        return
    locked, each = [], target
    while may_unlock and isinstance(each, np.ndarray) and not each.flags.writeable:
        locked.append(each)
        each = each.base
    for each in reversed(locked):
        each.flags.writeable = True
    if target.flags.writeable or target.tobytes() != elements.tobytes():
        target[...] = elements
    for each in locked[1:] + [target] * (not is_writable):
        each.flags.writeable = False


def fingerprint(value: Any) -> tuple[int, object] | None:
    """How many bytes it takes to tell whether an opaque object has changed, and what to compare."""
    home, name = type(value).__module__, type(value).__name__
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        is_locked = not value.flags.writeable and not isinstance(value.base, np.ndarray)
        if is_locked and value.nbytes > UNLOCKABLE:
            return 0, None
        checksum = zlib.crc32(np.asarray(value).ravel("K").view(np.uint8).data)
        return 0 if is_locked else value.nbytes, (value.shape, value.flags.writeable, checksum)
    if home == "itertools" or type(value) is types.GeneratorType:
        # A count shows where it is. Nothing shows whether the others have moved on.
        return 0, repr(value) if name == "count" else object()
    if home == "tokenizers" and name == "Tokenizer":
        # Its padding and truncation are set anew for each text.
        return 0, value.get_vocab_size()
    if name == "ScriptModule" and home.startswith("torch"):
        return 0, [id(each) if is_tensor(each) else repr(each) for each in script_attributes(value)]
    try:
        is_torch_generator = type(value) is getattr(loaded_torch(), "Generator", None)
        data = value.get_state().numpy().tobytes() if is_torch_generator else _pickled(value)
    except Exception:
        return None
    return len(data), zlib.crc32(data)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """The user's code cannot be found by its name here, and this pickle is never read."""
        is_code = isinstance(value, (type, types.FunctionType)) and value is not int
        return (int, (id(value),)) if is_code else NotImplemented


def _pickled(value: Any) -> bytes:
    try:
        return pickle.dumps(value, 4)
    except (pickle.PicklingError, AttributeError):
        file = io.BytesIO()
        _Pickler(file, 4).dump(value)
        return file.getvalue()


def script_attributes(script: Any) -> list[Any]:
    torch = loaded_torch()
    found = torch._C._jit_debug_module_iterators(script)["named_attributes"]
    return [value for _, value in found if not isinstance(value, torch.ScriptObject)]
