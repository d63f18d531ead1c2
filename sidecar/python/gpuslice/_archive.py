"""A pickle and its tensors' storages, as a file in memory. The sidecar keeps these, to survive a crash.

The file has the storages' bytes, the pickle, a pickled table of both, and last where that table begins.
"""

from __future__ import annotations

import hashlib
import io
import mmap
import os
import pickle
from collections.abc import Mapping
from typing import Any, BinaryIO, Callable

import numpy as np

from gpuslice._segment import memory_file
from gpuslice._tensors import bytes_of, import_torch, loaded_torch, numpy_of

STORAGE = "storage"


def untyped(value: Any) -> tuple[Any, Any] | None:
    """For a storage that a tensor's pickle holds: its bytes and the type of its elements."""
    torch = loaded_torch()
    if torch is not None and type(value) is torch.storage.TypedStorage:
        return value._untyped_storage, value.dtype
    if torch is not None and type(value) is torch.UntypedStorage:
        return value, torch.uint8
    return None


def typed(storage: Any, dtype: Any) -> Any:
    return import_torch().storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def write(pickled: bytes, storages: Mapping[int, Any], digest: hashlib._Hash | None = None) -> BinaryIO:
    file, table = memory_file(), {}

    def add(data: Any) -> tuple[int, int]:
        if digest is not None:
            digest.update(data)
        return file.tell(), file.write(data)

    try:
        for number, storage in storages.items():
            table[number] = (*add(numpy_of(bytes_of(storage).cpu()).data), storage.device.type)
        pickle_at = add(pickled)
        table_at, _ = add(pickle.dumps((pickle_at, table), 4))
        add(table_at.to_bytes(8, "little"))
        file.flush()
    except BaseException:
        file.close()
        raise
    return file


class Archive:
    def __init__(self, file: BinaryIO) -> None:
        # Mapped and not read, since two copies of a model may load from one descriptor at once.
        self._map = mmap.mmap(file.fileno(), os.fstat(file.fileno()).st_size, mmap.MAP_PRIVATE)
        (start, size), table = pickle.loads(self._map[int.from_bytes(self._map[-8:], "little") :])
        self.pickle = io.BytesIO(self._map[start : start + size])
        self.storages: dict[int, tuple[int, int, str]] = table

    def read(self, number: int, device: Callable[[str], str]) -> Any:
        """A storage, on the device that is chosen for one that was on its own."""
        torch, (start, size, was_on) = import_torch(), self.storages[number]
        made = torch.empty(size, dtype=torch.uint8, device=device(was_on))
        if size:
            made.copy_(torch.from_numpy(np.frombuffer(self._map, np.uint8, size, start)))
        return made.untyped_storage()
