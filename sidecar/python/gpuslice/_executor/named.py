"""Calls over gRPC, whose tensors have names in place of a structure."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gpuslice._errors import InvalidCall
from gpuslice._layout import Array, Leaf
from gpuslice._structure import Flat, as_leaf
from gpuslice._tensors import describe, is_module, is_tensor, plain


def bind(model: Any, names: Sequence[str], is_declared: bool) -> list[int | str]:
    """For each input, its keyword or its position."""
    try:
        parameters = list(inspect.signature(model.forward if is_module(model) else model).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    keywords = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    # A `**kwargs` beside other parameters would swallow a misspelt name.
    takes_any = [p.kind for p in parameters] == [inspect.Parameter.VAR_KEYWORD]
    if takes_any or set(names) <= set(keywords):
        return list(names)
    if is_declared or len(names) == 1:
        return list(range(len(names)))
    numbers = [int(found[1]) for name in names if (found := re.fullmatch(r"(?i)input_*(\d+)", name))]
    if sorted(numbers) == list(range(len(names))):
        return list(numbers)
    unknown = next(name for name in names if name not in keywords)
    raise InvalidCall(
        f"the model has no input {unknown!r}; it takes {', '.join(keywords) or 'input0, input1...'}"
    )


def read_strings(content: Array, shape: tuple[int, ...]) -> Array:
    """Each string is its length in four bytes, and then itself."""
    data, strings, at = content.tobytes(), [], 0
    while at < len(data):
        start, at = at + 4, at + 4 + int.from_bytes(data[at : at + 4], "little")
        strings.append(data[start:at])
    return np.array(strings, object).reshape(shape)


def _outputs(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _outputs(item, f"{path}.{key}" if path else str(key))
    elif isinstance(value, (tuple, list)) and not all(
        isinstance(item, (str, bytes, int, float)) for item in value
    ):
        for index, item in enumerate(value):
            yield from _outputs(item, f"{path}.{index}" if path else f"output{index}")
    elif value is not None:
        yield path or "output0", value


def flatten(value: Any, declared: Sequence[str]) -> tuple[Flat, list[Any]]:
    """Also, for each leaf, the object that the value held."""
    outputs = dict(_outputs(value, ""))
    if declared and set(declared) <= set(outputs):
        outputs = {name: outputs[name] for name in declared}
    elif len(declared) == len(outputs):
        outputs = dict(zip(declared, outputs.values()))
    elif declared:
        raise TypeError(f"the model returns {list(outputs)}, and declares the outputs {list(declared)}")
    leaves, values = [], []
    for name, output in outputs.items():
        output = plain(output) if is_tensor(output) else as_leaf(output)
        if describe(output) is None:
            output = np.asarray(output, object if isinstance(output, bytes) else None)
        leaf = describe(output)
        if leaf is None:
            leaf, output = _write_strings(name, output)
        leaves.append(leaf._replace(name=name))
        values.append(output)
    return Flat(b"", tuple(leaves), values), list(outputs.values())


def _write_strings(name: str, array: Array) -> tuple[Leaf, Array]:
    strings = [item.encode() if isinstance(item, str) else item for item in array.flat]
    if not all(isinstance(string, bytes) for string in strings):
        raise TypeError(f"the output {name} holds neither numbers nor strings")
    data = b"".join(len(string).to_bytes(4, "little") + string for string in strings)
    return Leaf("strings", "uint8", 1, (len(data),), strings=array.shape), np.frombuffer(data, np.uint8)
