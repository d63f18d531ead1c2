"""A CUDA program that works in bursts, checks its own data, and knows nothing of gpuslice.

    tenant.py SEED SAFE_MIB MOST_MIB

In each round it grows or shrinks to a random size of up to MOST_MIB, works, reports, and rests.
It fails at the first word that is not as it left it, and if it is refused while it needs SAFE_MIB or less.
Any other refusal is counted, and it goes on.
"""

from __future__ import annotations

import ctypes
import itertools
import json
import random
import signal
import sys
import time
from ctypes import byref, c_size_t, c_uint32, c_uint64

OUT_OF_MEMORY = 2
MOST_BLOCKS = 8

cuda = ctypes.CDLL("libcuda.so.1")
seed, safe_mib, most_mib = map(int, sys.argv[1:])
chance, block_mib = random.Random(seed), most_mib // MOST_BLOCKS // 2 * 2
# For each block, the words at its two ends, by their addresses.
blocks: list[dict[int, int]] = []


class Refused(Exception):
    pass


def check(result: int, more_blocks: int = 0) -> None:
    needed = (len(blocks) + more_blocks) * block_mib
    if result == OUT_OF_MEMORY and needed > safe_mib:
        raise Refused
    if result != 0:
        sys.exit(f"CUDA error {result}, when it needed {needed} MiB")


def write(block: dict[int, int], address: int) -> None:
    word = chance.getrandbits(32)
    check(cuda.cuMemsetD32_v2(c_uint64(address), c_uint32(word), c_size_t(1)))
    block[address] = word


def work() -> None:
    for block in blocks:
        for address, expected in list(block.items()):
            found = c_uint32()
            check(cuda.cuMemcpyDtoH_v2(byref(found), c_uint64(address), c_size_t(4)))
            if found.value != expected:
                sys.exit(f"the word at {address:#x} is {found.value:#x}, and was {expected:#x}")
            write(block, address)


def resize(count: int) -> None:
    while len(blocks) > count:
        check(cuda.cuMemFree_v2(c_uint64(min(blocks[-1]))))
        blocks.pop()
    while len(blocks) < count:
        address = c_uint64()
        check(cuda.cuMemAlloc_v2(byref(address), c_size_t(block_mib << 20)), more_blocks=1)
        blocks.append({})
        write(blocks[-1], address.value)
        write(blocks[-1], address.value + (block_mib << 20) - 4)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    context, refusals = ctypes.c_void_p(), 0
    check(cuda.cuInit(0))
    check(cuda.cuDevicePrimaryCtxRetain(byref(context), 0))
    check(cuda.cuCtxSetCurrent(context))
    for number in itertools.count(1):
        try:
            work()
            resize(chance.randint(1, MOST_BLOCKS))
            for _ in range(chance.randint(1, 20)):
                work()
                time.sleep(0.02)
            report = {"number": number, "mib": len(blocks) * block_mib, "refusals": refusals}
            print(json.dumps({"event": "round", **report}), flush=True)
        except Refused:
            refusals += 1
        time.sleep(chance.uniform(0, 1.5))


main()
