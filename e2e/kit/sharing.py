"""The two ways to share memory between processes. Each returns the functions with which each side lets go."""

from __future__ import annotations

from functools import partial

from .takers import GiveBack, map_handle
from .worker import OUT, Worker

# A CUmemAllocationProp for memory on device 0 that may be exported as a descriptor.
EXPORTABLE = [1 | 1 << 32, 1, 0, 0]
AS_DESCRIPTOR = 1


def open_in(importer: Worker, owner: Worker, address: int) -> int:
    """The importer's address for the owner's block."""
    importer.begin(f"open_ipc({owner.cuIpcGetMemHandle([0] * 8, address)})")
    return int(importer.end_call())


def by_ipc(owner: Worker, importer: Worker, size: int) -> tuple[GiveBack, GiveBack]:
    address = owner.keep(size, 7)
    opened = open_in(importer, owner, address)
    assert importer.read(opened) == 7
    return partial(owner.free, address), partial(importer.cuIpcCloseMemHandle, opened)


def by_descriptor(owner: Worker, importer: Worker, size: int) -> tuple[GiveBack, GiveBack]:
    handle = owner.cuMemCreate(OUT, size, EXPORTABLE, 0)
    descriptor = owner.cuMemExportToShareableHandle(OUT, handle, AS_DESCRIPTOR, 0)
    received = importer.do(f"os.open('/proc/{owner.pid}/fd/{descriptor}', os.O_RDWR)")
    imported = importer.cuMemImportFromShareableHandle(OUT, received, AS_DESCRIPTOR)
    address = map_handle(importer, imported, size)
    importer.cuMemRelease(imported)
    return partial(owner.cuMemRelease, handle), partial(importer.cuMemUnmap, address, size)
