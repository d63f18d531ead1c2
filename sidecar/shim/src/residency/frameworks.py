"""Empties the caches of the frameworks that a program has loaded. It runs inside that program.

It imports nothing: an import on a foreign thread can deadlock, and would change the program. The shim
gives it `modules`, which is `sys.modules`.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    modules: "dict[str, Any]" = {}

# How long an exit or a fork waits for a sweep, in seconds.
PATIENCE = 10
# The references to code that is not running: its function's, and that of the call that counts them.
UNUSED_CODE = 2


class Guard:
    """Keeps sweeps apart from exits and forks.

    An interpreter that shuts down ends other threads where they stand, which aborts the process if one
    stands in C++. A child that is forked during a sweep inherits the allocator's lock, held for good.
    """

    def __init__(self) -> None:
        self.sweeping = modules["_thread"].allocate_lock()
        self.holds = 1 if is_exiting() else 0
        if "atexit" in modules:
            modules["atexit"].register(self.hold)
        modules["posix"].register_at_fork(
            before=self.hold, after_in_parent=self.resume, after_in_child=self.reset
        )

    def hold(self) -> None:
        self.holds += 1
        if self.sweeping.acquire(timeout=PATIENCE):
            self.sweeping.release()

    def resume(self) -> None:
        self.holds = max(self.holds - 1, 0)

    def reset(self) -> None:
        self.sweeping = modules["_thread"].allocate_lock()
        self.holds = 0


def is_exiting() -> bool:
    """Whether exit handlers may have begun, so that one registered now would never run."""
    threading = modules.get("threading")
    if threading is None or not getattr(threading, "_SHUTTING_DOWN", False):
        return False
    main = threading.main_thread()
    return all(thread is main or thread.daemon for thread in threading.enumerate())


guard = Guard()


def guarded(sweep: "Callable[[list[int]], None]", devices: "list[int]") -> None:
    with guard.sweeping:
        if not guard.holds:
            sweep(devices)


def loaded(name: str) -> "Any":
    """A module, unless it is absent or still being imported."""
    module = modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


def active_torch() -> "Any":
    torch = loaded("torch")
    return torch if torch is not None and torch.cuda.is_initialized() else None


def has_caches() -> bool:
    return active_torch() is not None or loaded("cupy") is not None


def has_no_private_pool() -> bool:
    """Whether no thread is inside `torch.cuda.use_mem_pool`.

    PyTorch has no query for that. But each such block is a generator, which holds a reference to its code.
    """
    block = getattr(getattr(active_torch().cuda, "use_mem_pool", None), "__wrapped__", None)
    return block is None or bool(modules["sys"].getrefcount(block.__code__) <= UNUSED_CODE)


def relieve_pressure(devices: "list[int]") -> None:
    client = loaded("gpuslice")
    if client is not None and hasattr(client, "_relieve_pressure"):
        client._relieve_pressure()


def empty_caches(devices: "list[int]") -> None:
    torch = active_torch()
    try:
        if torch is not None and devices:
            # A tensor that was sent to another process is freed only here.
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()
    finally:
        empty_cupy(devices)


def move_idle_models(devices: "list[int]") -> None:
    executor = loaded("gpuslice._executor.models")
    if executor is not None:
        executor.move_idle_to_host()


def empty_cupy(devices: "list[int]") -> None:
    cupy = loaded("cupy")
    if cupy is None or not devices:
        return
    pools = (cupy.get_default_memory_pool(), getattr(cupy.cuda.get_allocator(), "__self__", None))
    for device in devices:
        cupy.cuda.Device(device).use()
        for pool in pools:
            if pool is not None and hasattr(pool, "free_all_blocks"):
                pool.free_all_blocks()


def empty_pinned_caches(devices: "list[int]") -> None:
    torch = active_torch()
    if torch is not None and hasattr(torch._C, "_host_emptyCache"):
        torch._C._host_emptyCache()
    cupy = loaded("cupy")
    if cupy is not None:
        cupy.get_default_pinned_memory_pool().free_all_blocks()
