"""Getting a model into the engine, and finding one that is there."""

from __future__ import annotations

import re
from typing import Any

from gpuslice import _scope, _snapshot
from gpuslice._connection import IS_EXECUTOR, Connection
from gpuslice._handle import Handle, checked_timeout
from gpuslice._hold import Hold, interpreter
from gpuslice._kinds import is_constant
from gpuslice._proxy import Model, proxy
from gpuslice._tensors import is_module, is_tensor

DEFAULT_TIMEOUT = 600.0


def share(
    model: Any,
    *,
    name: str | None = None,
    batch: bool | None = None,
    graphs: bool | None = None,
    max_batch: int | None = None,
    max_queue: int | None = None,
    arrays: bool = False,
    tensors: bool = False,
    timeout: float | None = DEFAULT_TIMEOUT,
) -> Model:
    """Loads a snapshot of `model` into the engine, and returns a proxy that any worker can call.

    The model stays until its last proxy has gone.

    - `name` lets `gpuslice.model` and gRPC callers find it.
    - `batch`: False never batches, and True is your promise that no row of a call affects another.
    - `graphs`: False never replays CUDA graphs.
    - `max_batch` is the most rows in a batch (32), and `max_queue` the most calls that wait (1024).
    - `arrays`: a module gets arrays as arrays. `tensors`: any model gets them as tensors.
    - `timeout` is how many seconds loading, and each call, may take. None is no limit.
    """
    if isinstance(model, Model):
        return model
    is_data = is_constant(type(model)) or is_tensor(model) or isinstance(model, (dict, list, tuple))
    if is_data and not callable(model):
        raise TypeError(
            f"share takes a module, a function or an object with methods, not {type(model).__name__}"
        )
    checked_timeout(timeout)
    chosen = {"batch": batch, "graphs": graphs, "max-batch": max_batch, "max-queue": max_queue}
    chosen.update(arrays=arrays, tensors=tensors)
    request = {
        "op": "share",
        "name": name,
        "class": re.sub(r"[^A-Za-z0-9_]", "", getattr(model, "__name__", type(model).__name__))[:50]
        or "model",
        "options": {option: value for option, value in chosen.items() if value is not None},
        "python": interpreter(),
    }
    connection = Connection(timeout)
    file, digest = _snapshot.take(model)
    with file:
        hold = Hold(connection, connection.ask(timeout, file, digest=digest, **request))
    return proxy(
        Handle(hold.key, timeout, hold), 0, is_module(model), _scope.of_this_process.name_of(type(model))
    )


def model(name: str, *, timeout: float | None = DEFAULT_TIMEOUT) -> Model:
    """The model that the `models` annotation or `--model` declared, or that was shared under this name.

    It returns at once. A call waits for the model to load, for `timeout` seconds at most.
    """
    if not isinstance(name, str):
        raise TypeError(
            f"model takes a name, not {type(name).__name__}; to share a module, call gpuslice.share"
        )
    # The executor imports a declared model's module, which may also be where the program looks the model up.
    hold = None if IS_EXECUTOR else Hold.take(name, checked_timeout(timeout))
    return proxy(Handle(name if hold is None else hold.key, timeout, hold), 0, may_be_module=True)
