"""An unmodified PyTorch process that does one thing on each command and is idle between them.

Sizes are in bytes. It makes no CUDA call before its first command.
"""

from __future__ import annotations

import ctypes
import os
import threading
import time

import torch
from talk import MIB, Reply, serve

CACHED_BLOCK = 256 * MIB

live: list[torch.Tensor] = []


def empty(size: int) -> torch.Tensor:
    return torch.empty(size // 8, dtype=torch.int64, device="cuda")


def card() -> Reply:
    free, total = torch.cuda.mem_get_info()
    return {"free": free, "total": total, "property": torch.cuda.get_device_properties(0).total_memory}


def hold(size: int) -> Reply:
    """Keeps random data, different in each process."""
    torch.manual_seed(os.getpid())
    live.append(empty(size).random_(1 << 30))
    return checksum()


def checksum() -> Reply:
    started = time.perf_counter()
    try:
        total = sum(int(block.sum()) for block in live)
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
        total = None
    return {"sum": total, "seconds": time.perf_counter() - started}


def hoard(size: int) -> None:
    """Leaves that much in the allocator's cache."""
    blocks = [empty(CACHED_BLOCK) for _ in range(size // CACHED_BLOCK)]
    blocks.clear()
    torch.cuda.synchronize()


def allocate(size: int) -> Reply:
    """Times one allocation, which then goes to the cache."""
    started = time.perf_counter()
    try:
        empty(size)
        granted = True
    except torch.OutOfMemoryError:
        granted = False
    return {"granted": granted, "seconds": time.perf_counter() - started}


def empty_cache() -> Reply:
    started = time.perf_counter()
    torch.cuda.empty_cache()
    return {"seconds": time.perf_counter() - started}


def synchronize() -> Reply:
    started = time.perf_counter()
    torch.cuda.synchronize()
    return {"seconds": time.perf_counter() - started}


def pinned_copy(size: int) -> Reply:
    """The baseline for swapping: the seconds that one copy takes in each direction."""
    host, on_card, seconds = torch.empty(size // 8, dtype=torch.int64, pin_memory=True), empty(size), {}
    for name, target, source in 2 * [("to_host", host, on_card), ("to_card", on_card, host)]:
        started = time.perf_counter()
        target.copy_(source)
        torch.cuda.synchronize()
        seconds[name] = time.perf_counter() - started
    return seconds


def keep_busy() -> None:
    """From now on a thread launches kernels without a break. It allocates nothing."""
    scratch = empty(MIB).zero_()

    def launch() -> None:
        while threading.main_thread().is_alive():
            scratch.zero_()
            torch.cuda.synchronize()

    threading.Thread(target=launch).start()


def checkpoint_api(*steps: str) -> Reply:
    driver = ctypes.CDLL("libcuda.so.1")
    default_options = ctypes.create_string_buffer(256)
    started = time.perf_counter()
    for step in steps:
        if result := driver[f"cuCheckpointProcess{step}"](os.getpid(), default_options):
            raise RuntimeError(f"cuCheckpointProcess{step} returned {result}")
    return {"seconds": time.perf_counter() - started}


def driver_checkpoint() -> Reply:
    """With `driver_restore`, the baseline for parking and waking. Not for use under gpuslice."""
    return checkpoint_api("Lock", "Checkpoint")


def driver_restore() -> Reply:
    return checkpoint_api("Restore", "Unlock")


if __name__ == "__main__":
    serve(
        card,
        hold,
        checksum,
        hoard,
        allocate,
        empty_cache,
        synchronize,
        pinned_copy,
        keep_busy,
        driver_checkpoint,
        driver_restore,
    )
