"""Asks the driver everything about plain memory, with good and bad arguments, and reports the answers.

Addresses are given from the start of their allocation, so the answers of two processes can be compared.
"""

from __future__ import annotations

import ctypes
from typing import Any

from talk import MIB, Reply, serve

Word = ctypes.c_uint64
UNTOUCHED = 0xAAAA_AAAA_AAAA_AAAA
SIZES = [2 * MIB, 5 * MIB + 4, 64 * MIB, 600 * MIB + 512, 4096]
ATTRIBUTES = range(23)
# The tokens for peer access, which are longer than a word, and the numbers that the driver makes up.
OPAQUE = {5, 7, 20}
DEVICE = 1

driver = ctypes.CDLL("libcuda.so.1")
context = Word()


def call(name: str, *arguments: Any) -> int:
    return int(driver[name](*(Word(value) if isinstance(value, int) else value for value in arguments)))


def words(*values: int) -> Any:
    return (Word * 8)(*values, *[UNTOUCHED] * (8 - len(values)))


def allocate(size: int) -> int:
    out = words()
    assert call("cuMemAlloc_v2", out, size) == 0
    return int(out[0])


def about(start: int, address: int) -> dict[str, Any]:
    def shown(value: int, attribute: int = -1) -> str:
        if value == context.value:
            return "the context"
        if attribute in OPAQUE and value not in (0, UNTOUCHED):
            return "a number"
        return f"start{value - start:+}" if abs(value - start) < 1 << 32 else hex(value)

    found: dict[str, Any] = {}
    for attribute in ATTRIBUTES:
        one, listed = words(), words()
        code = call("cuPointerGetAttribute", one, attribute, address)
        found[f"attribute {attribute}"] = code, shown(one[0], attribute)
        code = call("cuPointerGetAttributes", 1, words(attribute), words(ctypes.addressof(listed)), address)
        found[f"attributes {attribute}"] = code, shown(listed[0], attribute)
        found[f"attribute {attribute}, no room"] = call("cuPointerGetAttribute", 0, attribute, address)
    base, size = words(), words()
    found["range"] = call("cuMemGetAddressRange_v2", base, size, address), shown(base[0]), size[0]
    calls = {
        "range, no room": ("cuMemGetAddressRange_v2", 0, 0, address),
        "legacy handle": ("cuIpcGetMemHandle", 0, address),
        "close": ("cuIpcCloseMemHandle", address),
        "access": ("cuMemGetAccess", words(), words(DEVICE), address),
        "retain": ("cuMemRetainAllocationHandle", words(), address),
        "managed range": ("cuMemRangeGetAttribute", words(), 4, 1, address, 4),
        "advise": ("cuMemAdvise", address, 4, 1, 0),
        "host flags": ("cuMemHostGetFlags", words(), address),
        "host free": ("cuMemFreeHost", address),
        "set the size": ("cuPointerSetAttribute", words(1), 12, address),
    }
    return {**found, **{name: call(*arguments) for name, arguments in calls.items()}}


def about_sharing(start: int, size: int) -> dict[str, Any]:
    class Ticket(ctypes.Structure):
        _fields_ = (("bytes", ctypes.c_ubyte * 64),)

    first, inner = Ticket(), Ticket()
    return {
        "export": call("cuIpcGetMemHandle", ctypes.byref(first), start),
        "export from inside": call("cuIpcGetMemHandle", ctypes.byref(inner), start + size - 1),
        "open one's own": call("cuIpcOpenMemHandle_v2", words(), first, 1),
        "open with bad flags": call("cuIpcOpenMemHandle_v2", words(), first, 6),
        "open with no room": call("cuIpcOpenMemHandle_v2", 0, first, 1),
        "open rubbish": call("cuIpcOpenMemHandle_v2", words(), Ticket(), 1),
        "synchronous copies": call("cuPointerSetAttribute", words(1), 6, start),
        "copy": call("cuMemcpyDtoH_v2", words(), start + size - 8, 8),
        "set past the last page": call("cuMemsetD8_v2", start + size - 1, 0, 2 * MIB + 1),
        "free from inside": call("cuMemFree_v2", start + 512),
    }


def about_every_part(start: int, size: int) -> dict[str, Any]:
    places = {"start": 0, "middle": size // 2, "last": size - 1}
    if size % (2 * MIB):
        places["past the end"] = size + 4096
    return {
        f"{name} of the {at}": it for at in places for name, it in about(start, start + places[at]).items()
    }


def about_freeing(start: int, _size: int) -> dict[str, Any]:
    return {"once": call("cuMemFree_v2", start), "twice": call("cuMemFree_v2", start)}


def ask() -> Reply:
    stages = {
        "new": about_every_part,
        "sharing": about_sharing,
        "shared": about_every_part,
        "freeing": about_freeing,
        "freed": about_every_part,
    }
    answers = {}
    for stage, questions in stages.items():
        for size, start in blocks.items():
            answers.update(
                {f"{size} bytes, {stage}: {name}": it for name, it in questions(start, size).items()}
            )
    return {"answers": answers}


assert call("cuInit", 0) == call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0) == 0
assert call("cuCtxSetCurrent", context.value) == 0
blocks = {size: allocate(size) for size in SIZES}
serve(ask)
