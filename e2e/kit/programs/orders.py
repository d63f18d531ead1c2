"""Runs in a pod: a CUDA program that knows nothing of gpuslice.

It takes orders from its arguments, or else from lines of input, and answers each with one number.

    allocate MIB   CUDA's result
    load MIB       the same, for a module whose variables take that much
    fill           the MiB that it got, in blocks of 16, before CUDA said out of memory
    intact         how many of its blocks still begin with what it wrote there
    work           0, and from then on a thread keeps the card busy
"""

import ctypes
import os
import sys
import threading
import time

OUT_OF_MEMORY = 2
cuda = ctypes.CDLL("libcuda.so.1")
blocks: dict[int, bytes] = {}


def check(result: int) -> None:
    if result != 0:
        sys.exit(f"CUDA error {result}")


def allocate(mib: int) -> int:
    address = ctypes.c_uint64()
    result: int = cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(mib << 20))
    if result == 0:
        mark = blocks[address.value] = os.urandom(64)
        check(cuda.cuMemcpyHtoD_v2(address, mark, ctypes.c_size_t(len(mark))))
    return result


def load(mib: int) -> int:
    module = ctypes.c_void_p()
    return int(cuda.cuModuleLoadData(ctypes.byref(module), f".global .b8 data[{mib << 20}];".encode()))


def fill() -> int:
    got = 0
    while (result := allocate(16)) != OUT_OF_MEMORY:
        check(result)
        got += 16
    return got


def intact() -> int:
    count = 0
    for address, mark in blocks.items():
        found = ctypes.create_string_buffer(len(mark))
        check(cuda.cuMemcpyDtoH_v2(found, ctypes.c_uint64(address), ctypes.c_size_t(len(mark))))
        count += found.raw == mark
    return count


def work() -> int:
    def loop() -> None:
        cuda.cuCtxSetCurrent(context)
        while True:
            intact()
            time.sleep(0.02)

    threading.Thread(target=loop, daemon=True).start()
    return 0


context = ctypes.c_void_p()
check(cuda.cuInit(0))
check(cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
check(cuda.cuCtxSetCurrent(context))
for order in sys.argv[1:] or sys.stdin:
    verb, *numbers = order.split()
    print("answer", globals()[verb](*map(int, numbers)), flush=True)
