"""Leaves a daemon behind, which allocates each size that it reads and answers with CUDA's code.

Usage: daemon.py bare|retitled. A bare one is started by a raw execve, without the run's variables.
A retitled one has written over its environment's first place, as setproctitle does.
"""

import ctypes
import os
import sys
from pathlib import Path

EXECVE = 59
libc = ctypes.CDLL(None)


def strings(*words):
    return (ctypes.c_char_p * (len(words) + 1))(*(word.encode() for word in words))


if sys.argv[1] != "serve":
    if os.fork():
        os._exit(0)
    os.setsid()
    if sys.argv[1] == "bare":
        variables = strings(f"LD_LIBRARY_PATH={os.environ['LD_LIBRARY_PATH']}")
        libc.syscall(EXECVE, sys.executable.encode(), strings(sys.executable, __file__, "serve"), variables)
    for name, value in os.environb.items():
        libc.setenv(name, value, 1)
    begin, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[47:49])
    ctypes.memset(begin, 0, end - begin)

print(os.getpid(), flush=True)
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
for line in sys.stdin:
    code = cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    code = code or cuda.cuCtxSetCurrent(context)
    print(code or cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(int(line))), flush=True)
