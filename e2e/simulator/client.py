"""A CUDA program for the simulator's tests: it evaluates each line of its input and prints the result."""

import ctypes
import json
import os
import random
import select
import sys
import time
from ctypes import byref, c_double, c_float, c_int64, c_uint32, c_uint64

MIB = 1 << 20
cuda = ctypes.CDLL("libcuda.so.1")
nvml = ctypes.CDLL("libnvidia-ml.so.1")


def call(function, *arguments):
    """Calls a function, passing every integer as 64 bits."""
    return function(*(c_uint64(value) if isinstance(value, int) else value for value in arguments))


def get(function, *arguments):
    """Calls a function that answers through its first argument."""
    out = c_uint64()
    code = call(function, byref(out), *arguments)
    assert code == 0, f"error {code}"
    return out.value


def start(device=0):
    assert cuda.cuInit(0) == 0
    return call(cuda.cuCtxSetCurrent, get(cuda.cuDevicePrimaryCtxRetain, device))


def allocate(size):
    """The address, or None if the card is full."""
    out = c_uint64()
    code = call(cuda.cuMemAlloc_v2, byref(out), size)
    assert code in (0, 2), f"error {code}"
    return out.value if code == 0 else None


def free(address):
    assert call(cuda.cuMemFree_v2, address) == 0


def sizes():
    """The size in MiB of each device."""
    assert cuda.cuInit(0) == 0
    return [get(cuda.cuDeviceTotalMem_v2, device) // MIB for device in range(get(cuda.cuDeviceGetCount))]


def card():
    device = c_uint64()
    assert nvml.nvmlInit_v2() == nvml.nvmlDeviceGetHandleByIndex_v2(0, byref(device)) == 0
    return device


def listed():
    """NVML's pid and bytes for each process."""
    count, rows = c_uint32(16), (c_uint64 * 3 * 16)()
    assert nvml.nvmlDeviceGetComputeRunningProcesses_v3(card(), byref(count), rows) == 0
    return [[row[0] & 0xFFFFFFFF, row[1]] for row in rows[: count.value]]


def checkpoint(step):
    """The step's return code, and how many seconds it took."""
    began = time.monotonic()
    return getattr(cuda, f"cuCheckpointProcess{step}")(os.getpid(), None), time.monotonic() - began


def export(address):
    handle = (c_uint64 * 8)()
    assert call(cuda.cuIpcGetMemHandle, handle, address) == 0
    return list(handle)


class IpcHandle(ctypes.Structure):
    _fields_ = [("words", c_uint64 * 8)]


def open_handle(words):
    return get(cuda.cuIpcOpenMemHandle_v2, IpcHandle(tuple(words)), 1)


def look_up(name, version):
    address = ctypes.c_void_p()
    assert call(cuda.cuGetProcAddress_v2, name, byref(address), version, 0, None) == 0
    return ctypes.cast(address, ctypes.CFUNCTYPE(ctypes.c_int))


def echo(function):
    out = (c_double * 11)()
    assert function(out, *(c_int64(-n) for n in range(10)), c_float(0.5)) == 0
    return list(out)


def fork(work=lambda: None):
    """Starts a child that does some work and lives until this process's input is closed."""
    done, tell = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            work()
            os.write(tell, b"x")
            os.close(tell)
            wait_for_hangup()
        finally:
            os._exit(0)
    os.close(tell)
    with os.fdopen(done, "rb") as result:
        assert result.read(1) == b"x"
    return pid


def wait_for_hangup():
    watcher = select.poll()
    watcher.register(0, select.POLLHUP)
    watcher.poll()


def churn(seed):
    """Allocates and frees until killed."""
    chance, held = random.Random(seed), []
    while True:
        held.append(allocate(chance.randrange(1, 200 * MIB)))
        if len(held) > 3:
            free(held.pop(chance.randrange(len(held))) or 0)


def seconds_a_pair():
    """The best time of an allocation and its free."""

    def trial():
        began = time.perf_counter()
        for _ in range(500):
            free(allocate(4096))
        return (time.perf_counter() - began) / 500

    return min(trial() for _ in range(20))


def resident():
    with open("/proc/self/statm") as figures:
        return int(figures.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(eval(line)), flush=True)
