"""Every way to take card memory. Each takes about `size` bytes, and returns a function to give them back."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from .worker import OUT, Worker

GiveBack = Callable[[], object]

# The start of a CUmemAllocationProp or a CUmemPoolProps: pinned memory on device 0.
ON_CARD = [1, 1] + [0] * 9
# An array's format and channels: four floats, or 16 bytes, an element.
FOUR_FLOATS = 0x20 | 4 << 32
ROW = 1024
RELEASE_THRESHOLD = 4
GLOBAL_CAPTURE = 0


def plain(worker: Worker, size: int) -> GiveBack:
    return partial(worker.free, worker.allocate(size))


def pitched(worker: Worker, size: int) -> GiveBack:
    """Each row is a byte over a multiple of the pitch's step, so it takes twice what it asks for."""
    return partial(worker.free, worker.cuMemAllocPitch_v2(OUT, [0], 513, size // 1024, 4))


def managed(worker: Worker, size: int) -> GiveBack:
    address = worker.cuMemAllocManaged(OUT, size, 1)
    worker.write(address, 1)
    return partial(worker.free, address)


def array(worker: Worker, size: int) -> GiveBack:
    handle = worker.cuArrayCreate_v2(OUT, [ROW, size // 16 // ROW, FOUR_FLOATS])
    return partial(worker.cuArrayDestroy, handle)


def volume(worker: Worker, size: int) -> GiveBack:
    """Its sides are odd, so its tiles take well over the sum of its elements."""
    handle = worker.cuArray3DCreate_v2(OUT, [33, 33, size // 16 // 36 // 40, FOUR_FLOATS, 0])
    return partial(worker.cuArrayDestroy, handle)


def mipmapped(worker: Worker, size: int) -> GiveBack:
    handle = worker.cuMipmappedArrayCreate(OUT, [ROW, size * 3 // 4 // 16 // ROW, 0, FOUR_FLOATS, 0], 8)
    return partial(worker.cuMipmappedArrayDestroy, handle)


def created(worker: Worker, size: int) -> GiveBack:
    return partial(worker.cuMemRelease, worker.cuMemCreate(OUT, size, ON_CARD, 0))


def map_handle(worker: Worker, handle: int, size: int) -> int:
    address: int = worker.cuMemAddressReserve(OUT, size, 0, 0, 0)
    worker.cuMemMap(address, size, 0, handle, 0)
    return address


def mapped(worker: Worker, size: int) -> GiveBack:
    """Only the mapping keeps it."""
    handle = worker.cuMemCreate(OUT, size, ON_CARD, 0)
    address = map_handle(worker, handle, size)
    worker.cuMemRelease(handle)
    return partial(worker.cuMemUnmap, address, size)


def free_in_stream(worker: Worker, address: int, suffix: str = "") -> None:
    worker.call(f"cuMemFreeAsync{suffix}", address, 0)
    worker.cuCtxSynchronize()


def stream_ordered(worker: Worker, size: int, suffix: str = "") -> GiveBack:
    return partial(free_in_stream, worker, worker.call(f"cuMemAllocAsync{suffix}", OUT, size, 0), suffix)


def own_pool(worker: Worker, size: int, suffix: str = "") -> GiveBack:
    pool = worker.cuMemPoolCreate(OUT, ON_CARD)
    address = worker.call(f"cuMemAllocFromPoolAsync{suffix}", OUT, size, pool, 0)

    def give_back() -> None:
        free_in_stream(worker, address, suffix)
        worker.cuMemPoolDestroy(pool)

    return give_back


def allocating_graph(worker: Worker, size: int) -> tuple[int, int]:
    """A graph of one allocation, and the address that it will have."""
    graph = worker.cuGraphCreate(OUT, 0)
    return graph, worker.cuGraphAddMemAllocNode([0], graph, 0, 0, [*ON_CARD, 0, 0, size, 0])[-1]


def free_graph_memory(worker: Worker, address: int) -> None:
    worker.free(address)
    worker.cuDeviceGraphMemTrim(0)


def graph_node(worker: Worker, size: int, suffix: str = "") -> GiveBack:
    graph, address = allocating_graph(worker, size)
    worker.call(f"cuGraphLaunch{suffix}", worker.cuGraphInstantiateWithFlags(OUT, graph, 0), 0)
    return partial(free_graph_memory, worker, address)


def captured(worker: Worker, size: int) -> GiveBack:
    stream = 2  # CU_STREAM_PER_THREAD
    worker.cuStreamBeginCapture_v2(stream, GLOBAL_CAPTURE)
    address = worker.cuMemAllocAsync(OUT, size, stream)
    graph = worker.cuStreamEndCapture(stream, OUT)
    worker.cuGraphLaunch(worker.cuGraphInstantiateWithFlags(OUT, graph, 0), stream)
    return partial(free_graph_memory, worker, address)


def stack(worker: Worker, size: int) -> GiveBack:
    threads = 132 * 2048
    before = worker.cuCtxGetLimit(OUT, 0)
    worker.cuCtxSetLimit(0, before + size // threads // 16 * 16)
    return partial(worker.cuCtxSetLimit, 0, before)


def leave_idle_in_pool(worker: Worker, size: int) -> None:
    """Leaves memory that the driver keeps and the program does not use."""
    worker.cuMemPoolSetAttribute(worker.cuDeviceGetDefaultMemPool(OUT, 0), RELEASE_THRESHOLD, [2**64 - 1])
    stream_ordered(worker, size)()


def leave_idle_in_graphs(worker: Worker, size: int) -> None:
    graph, address = allocating_graph(worker, size)
    worker.cuGraphLaunch(worker.cuGraphInstantiateWithFlags(OUT, graph, 0), 0)
    worker.free(address)


TAKERS: dict[str, Callable[[Worker, int], GiveBack]] = {
    taker.__name__: taker
    for taker in (plain, pitched, managed, array, volume, mipmapped, created, mapped)
    + (stream_ordered, own_pool, graph_node, captured, stack)
} | {
    f"{taker.__name__}_per_thread": partial(taker, suffix="_ptsz")
    for taker in (stream_ordered, own_pool, graph_node)
}
