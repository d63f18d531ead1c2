"""Takes all of the card but for the bytes that its argument names, and holds it until its input ends."""

import ctypes
import sys

cuda = ctypes.CDLL("libcuda.so.1")
context, address, free, total = ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_size_t(), ctypes.c_size_t()
failed = (
    cuda.cuInit(0)
    or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    or cuda.cuCtxSetCurrent(context)
    or cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    or cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(free.value - int(sys.argv[1])))
)
if failed:
    sys.exit(f"CUDA error {failed}")
print("held", flush=True)
sys.stdin.read()
