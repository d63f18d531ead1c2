"""How soon the ledger follows what no call tells it of. These rows use simulated cards of their own."""

import random
import statistics
import time
from collections.abc import Callable, Iterator

from kit.machine import Host, Simulated
from kit.run import Group
from kit.sizes import BIG_FRAME, CONTEXT, PAGE
from kit.waiting import wait_for
from kit.worker import Worker
from table import row

ROUNDS = 20
TARGET_MS = 250
# The least time, of 20 tries, of 500 allocations that are each freed.
PAIRS = """
import timeit
def microseconds():
    pair = lambda: call("cuMemFree_v2", call("cuMemAlloc_v2", None, 4096)[1])
    return min(timeit.repeat(pair, number=500, repeat=20)) / 500 * 1e6
"""


def rows() -> Iterator[str]:
    with Host() as host:
        for measure, event, sidecar_is_up in [
            ("A killed process's bytes are back", death, True),
            ("The same with the sidecar down", death, False),
            ("Stack growth is charged", growth, True),
        ]:
            plain, run = host.simulate().baseline(), host.simulate().run()
            if not sidecar_is_up:
                run.take_sidecar_down()
            sides = [milliseconds(side, event) for side in (plain, run)]
            shown = (f"median {statistics.median(side):.0f} ms, at most {max(side):.0f} ms" for side in sides)
            verdict = "met" if max(sides[1]) <= TARGET_MS else "MISSED"
            yield row(measure, *shown, "", "", f"{TARGET_MS} ms", verdict)
        yield crowding_row(host.simulate())


def death(worker: Worker, _address: int) -> int:
    worker.kill()
    return -CONTEXT - PAGE


def growth(worker: Worker, address: int) -> int:
    worker.launch("sim_big_frame", address)
    return BIG_FRAME


def milliseconds(side: Group, event: Callable[[Worker, int], int]) -> list[float]:
    """From the event until another process's NVML shows the change that the event returns."""
    watcher, times = side.worker(), []
    for _ in range(ROUNDS):
        worker = side.worker()
        address = worker.allocate(PAGE)
        before = watcher.nvml_memory()["used"]
        # The event must fall at every phase of the product's own looks.
        time.sleep(random.uniform(0, TARGET_MS / 1000))
        began = time.monotonic()
        change = event(worker, address)
        wait_for(lambda: watcher.nvml_memory()["used"], before + change)
        times.append((time.monotonic() - began) * 1000)
        worker.kill()
        wait_for(lambda: watcher.nvml_memory()["used"], CONTEXT)
    return times


def crowding_row(machine: Simulated) -> str:
    """The `allocate` rows show nanoseconds only if the simulator itself does not slow down as it fills."""
    worker = machine.worker()
    worker.do(PAIRS)
    worker.allocate(1)
    alone = worker.do("microseconds()")
    worker.do("for n in range(100_000): call('cuMemAlloc_v2', None, 512 + n % 7 * 512)")
    worker.allocate(4096)
    ratio = worker.do("microseconds()") / alone
    measure = "Check: the simulator's own allocate + free, with 100,000 live allocations over one"
    return row(measure, "", "", f"{ratio:.2f} ×", "", "3 ×", "met" if ratio < 3 else "MISSED")
