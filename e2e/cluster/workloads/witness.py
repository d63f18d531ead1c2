"""Takes its share of each card, tells the test what it was given, and holds on.

Its other end is e2e/kit/cluster/witnesses.py.

    witness.py HOST PORT SHARE_MIB BEYOND_MIB

It talks to the test directly, in lines of JSON, so the test hears it with any part of Kubernetes down.
"""

import ctypes
import json
import os
import re
import signal
import socket
import sys
from pathlib import Path

OUT_OF_MEMORY = 2
host, port, share, beyond = sys.argv[1], *map(int, sys.argv[2:])
cuda = ctypes.CDLL("libcuda.so.1")
mark = os.urandom(64)


def check(result: int) -> None:
    if result != 0:
        raise RuntimeError(f"CUDA error {result}")


class Card:
    def __init__(self, ordinal: int) -> None:
        self.context, self.block = ctypes.c_void_p(), ctypes.c_uint64()
        uuid = ctypes.create_string_buffer(16)
        check(cuda.cuDeviceGetUuid(uuid, ordinal))
        self.uuid = "GPU-" + re.sub("(.{8})(.{4})(.{4})(.{4})", r"\1-\2-\3-\4-", uuid.raw.hex(), count=1)
        check(cuda.cuDevicePrimaryCtxRetain(ctypes.byref(self.context), ordinal))
        check(self.allocate(self.block, share))
        check(cuda.cuMemcpyHtoD_v2(self.block, mark, ctypes.c_size_t(len(mark))))

    def allocate(self, block: ctypes.c_uint64, mib: int) -> int:
        check(cuda.cuCtxSetCurrent(self.context))
        return int(cuda.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(mib << 20)))

    def is_limited_and_intact(self) -> bool:
        limited = self.allocate(ctypes.c_uint64(), beyond) == OUT_OF_MEMORY
        found = ctypes.create_string_buffer(len(mark))
        check(cuda.cuMemcpyDtoH_v2(found, self.block, ctypes.c_size_t(len(mark))))
        return limited and found.raw == mark


def take_cards() -> list[Card]:
    count = ctypes.c_int()
    check(cuda.cuInit(0))
    check(cuda.cuDeviceGetCount(ctypes.byref(count)))
    return [Card(ordinal) for ordinal in range(count.value)]


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    line = socket.create_connection((host, port)).makefile("rw")
    report: dict[str, object] = {
        name: os.environ[name] for name in ("pod", "uid", "node", "container", "asked")
    }
    mounts = Path("/proc/self/mountinfo").read_text()
    report["folders"] = re.findall(r"(pod-\w+)/\w+ /run/gpuslice/(?:grant|shared) ", mounts)
    report["devices"] = [int(path.name[6:]) for path in Path("/dev").glob("nvidia[0-9]*")]
    try:
        report["grant"] = json.loads(Path("/run/gpuslice/grant/grant.json").read_text())["cards"]
        cards = take_cards()
        report["cards"] = [card.uuid for card in cards]
    except (OSError, RuntimeError) as error:
        report["error"] = str(error)
    print(json.dumps(report), file=line, flush=True)
    while line.readline() == "check\n":
        print(json.dumps(all(card.is_limited_and_intact() for card in cards)), file=line, flush=True)


if __name__ == "__main__":
    main()
