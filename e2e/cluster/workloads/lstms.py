"""Builds many small LSTMs on the CPU, drops them together, then fills one large tensor. It needs only torch.

glibc keeps the heap that the models leave and maps the tensor afresh, so the process needs room for both.
After each stage it prints the stage's name and its resident MiB, and at the end the most that it ever had.
"""

import argparse
import gc
import re
import time
from pathlib import Path

import torch  # type: ignore[import-not-found, unused-ignore]


def mib(field: str = "VmRSS") -> int:
    (kib,) = re.findall(rf"^{field}:\s*(\d+) kB", Path("/proc/self/status").read_text(), re.MULTILINE)
    return int(kib) >> 10


def report(stage: str, field: str = "VmRSS") -> None:
    print(stage, mib(field), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensor", type=int, default=1000, metavar="MIB", help="the tensor's size")
    parser.add_argument("--idle", type=float, default=1, metavar="SECONDS", help="the rest before `end`")
    arguments = parser.parse_args()

    report("start")
    models = [torch.nn.LSTM(102, 64, 4) for _ in range(2000)]
    report("built")
    del models
    gc.collect()
    report("dropped")
    tensor = torch.ones(arguments.tensor << 20, dtype=torch.uint8)
    report("filled")
    del tensor
    time.sleep(arguments.idle)
    report("end")
    report("peak", "VmHWM")


if __name__ == "__main__":
    main()
