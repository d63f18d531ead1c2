"""A CUDA program that runs the Python that it is sent, a JSON string a line, and answers in JSON.

It imports nothing of gpuslice's unless it is told to.
"""

import ctypes
import functools
import json
import os
import select
import sys
import threading
import time
from ctypes import c_uint64

library = functools.cache(ctypes.CDLL)


def call(name, *arguments):
    """Returns a driver function's code, and what it wrote. See ../worker.py for the arguments."""

    def convert(value):
        if value is None:
            return (c_uint64 * 1)()
        if isinstance(value, list):
            return (c_uint64 * len(value))(*value)
        if isinstance(value, int):
            return c_uint64(value)
        return value.encode() if isinstance(value, str) else value

    converted = [convert(value) for value in arguments]
    code = library("libcuda.so.1" if name.startswith("cu") else "libnvidia-ml.so.1")[name](*converted)
    words = [out[0] for value, out in zip(arguments, converted) if value is None]
    arrays = [list(out) for value, out in zip(arguments, converted) if isinstance(value, list)]
    return code, (arrays + words or [None])[-1]


def launch(function, stream, arguments):
    words = [c_uint64(value) for value in arguments]
    pointers = [ctypes.addressof(word) for word in words]
    return call("cuLaunchKernel", function, 1, 1, 1, 1, 1, 1, 0, stream, pointers, 0)


class IpcHandle(ctypes.Structure):
    _fields_ = [("words", c_uint64 * 8)]


def open_ipc(words):
    return call("cuIpcOpenMemHandle_v2", None, IpcHandle(tuple(words)), 1)


def look_up(name, version):
    """A function from `cuGetProcAddress`."""
    code, address = call("cuGetProcAddress_v2", name, None, version, 0, 0)
    assert code == 0 and address
    return ctypes.CFUNCTYPE(ctypes.c_int)(address)


# What each call of `repeat`'s thread returned.
repeated = []


def repeat(name, *arguments):
    """Makes a call every few milliseconds from now on, on another thread."""
    context = call("cuCtxGetCurrent", None)[1] if name.startswith("cu") else None

    def loop():
        if context:
            call("cuCtxSetCurrent", context)
        while True:
            repeated.append(call(name, *arguments))
            time.sleep(0.01)

    threading.Thread(target=loop, daemon=True).start()


def fork(work="None", linger=False):
    """Evaluates `work` in a child, which then exits in full, or lingers until the input is closed.

    Returns the child's pid and its value.
    """
    heard, told = os.pipe()
    pid = os.fork()
    if pid == 0:
        os.write(told, json.dumps(eval(work)).encode())
        if linger:
            hangup = select.poll()
            hangup.register(0, select.POLLHUP)
            hangup.poll()
        library(None).exit(0)
    os.close(told)
    value = json.loads(os.read(heard, 1 << 16))
    os.close(heard)
    if not linger:
        assert os.waitpid(pid, 0)[1] == 0
    return pid, value


def say(value):
    os.write(1, json.dumps(value).encode() + b"\n")


def hold_the_gil():
    """Says so, and keeps the GIL until an empty line comes."""
    libc = ctypes.PyDLL(None)
    libc.write(1, b"true\n", 5)
    libc.read(0, ctypes.create_string_buffer(1), 1)


def serve():
    for line in sys.stdin:
        source = json.loads(line)
        try:
            code = compile(source, "<test>", "eval")
        except SyntaxError:
            code = compile(source, "<test>", "exec")
        say(eval(code, globals()))


if __name__ == "__main__":
    serve()
