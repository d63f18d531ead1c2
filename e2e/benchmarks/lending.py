"""What lending gains and costs. Runs stand in for pods, and a ballast process leaves them 20 GiB."""

from __future__ import annotations

import argparse
import contextlib
import os
import random
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from driver import PROGRAMS
from kit.machine import Host
from kit.paths import WORKLOADS
from kit.run import Run
from kit.sizes import GIB, MIB
from kit.watch import describe_counters
from kit.workload import Workload
from table import chosen_rows, row

HEADER = "| Measure | Baseline | With lending | Target | Verdict |\n|---|---|---|---|---|"
CARD = 20 * GIB
PATIENCE = 120
NOTEBOOKS, NOTEBOOK_DATA, CELLS = 16, 5 * GIB, 40
# How long a user thinks between two cells, on average.
THINKING = 1.0
TRAINING_DATA, TRAINING_STEPS = 9 * GIB, 400


def judged(measure: str, baseline: str, ours: str, target: str, is_met: bool) -> str:
    return row(measure, baseline, ours, target, "met" if is_met else "MISSED")


def listed(seconds: list[float]) -> str:
    return " ".join(f"{each:.2f}" for each in seconds)


@contextlib.contextmanager
def runs(host: Host, count: int, **settings: object) -> Iterator[list[Run]]:
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(host.run(**settings)) for _ in range(count)]


def fit_with_fixed_budgets(host: Host) -> int:
    """How many notebooks get their data when each has a budget that holds it. The driver refuses the next."""
    with runs(host, CARD // NOTEBOOK_DATA, memory=6 * GIB, max_wait="1s") as fixed:
        notebooks = [run.workload("notebook") for run in fixed]
        return sum(notebook.ready().ask("allocate", NOTEBOOK_DATA)["granted"] for notebook in notebooks)


def notebooks(host: Host) -> Iterator[str]:
    """Two users each run a cell in a random notebook of their own eight, and think."""
    fixed = fit_with_fixed_budgets(host)
    with runs(host, NOTEBOOKS, memory=GIB, memory_limit=8 * GIB) as lending:
        books = [run.workload("notebook") for run in lending]
        sums = {book: book.ready().ask("hold", NOTEBOOK_DATA, patience=PATIENCE)["sum"] for book in books}

        def work(user: int) -> list[float]:
            chance, seconds = random.Random(user), []
            for _ in range(CELLS // 2):
                time.sleep(chance.uniform(0, 2 * THINKING))
                book = chance.choice(books[user::2])
                answer = book.ask("checksum", patience=PATIENCE)
                assert answer["sum"] == sums[book] is not None
                seconds.append(answer["seconds"])
            return seconds

        with ThreadPoolExecutor() as pool:
            cells = sorted(cell for user in pool.map(work, range(2)) for cell in user)
        parks = sum(run.counters()["reclaims"]["park"]["count"] for run in lending)
    p95 = statistics.quantiles(cells, n=20)[-1]
    ours = f"{len(sums)} run; a cell takes {statistics.median(cells):.2f} s, and {p95:.2f} s at p95"
    yield judged("Notebooks with 5 GiB of data", f"{fixed} run", ours, "1 s at p95", p95 <= 1)
    yield row(f"Their cells, with {parks} parks: {listed(cells)}")


def take_back(host: Host) -> Iterator[str]:
    """Both swaps go into fresh host memory, as a wake gives it back."""
    swaps, returns = [], []
    with host.run(memory=10 * GIB, lend="true") as own, host.run(memory=9 * GIB, memory_limit=CARD) as guest:
        owner, borrower = own.workload("notebook"), guest.workload("notebook")
        owner.ready().ask("hold", MIB)
        borrower.ready().ask("hold", 8 * GIB)
        for _ in range(3):
            before = guest.counters()["swap_out"]["seconds"]
            guest.reclaim("swap")
            swaps.append(guest.counters()["swap_out"]["seconds"] - before)
            borrower.ask("checksum")
        free = CARD - sum(own.held().values()) - sum(guest.held().values())
        checksum = borrower.ask("hold", (free - 256 * MIB) // (2 * MIB) * 2 * MIB)["sum"]
        borrower.ask("keep_busy")
        for _ in range(3):
            time.sleep(0.5)
            answer = owner.ask("allocate", 8 * GIB)
            assert answer["granted"]
            returns.append(answer["seconds"])
            owner.ask("empty_cache")
            assert borrower.ask("checksum")["sum"] == checksum
        counted = describe_counters(guest.counters())
    base, ours = statistics.median(swaps), statistics.median(returns)
    shown = f"{ours:.3f} s, {ours / base:.2f} ×"
    yield judged("An owner takes back 8 GiB", f"{base:.3f} s to swap it", shown, "1.5 ×", ours <= 1.5 * base)
    yield row(f"Swaps: {listed(swaps)}; returns: {listed(returns)}; {counted}")


def borrow(host: Host) -> Iterator[str]:
    """Each block is larger than the room that a borrower is given ahead, so each must be asked for."""
    block, count = 256 * MIB, 24
    with host.run(memory=8 * GIB) as inside, host.run(memory=768 * MIB, memory_limit=8 * GIB) as beyond:
        workers, times = [run.worker() for run in (inside, beyond)], list[list[float]]([[], []])
        for worker in workers:
            worker.allocate(block)
        for _ in range(count):
            for worker, own in zip(workers, times):
                began, code, ended = worker.do(
                    f"time.perf_counter(), call('cuMemAlloc_v2', None, {block})[0], time.perf_counter()"
                )
                assert code == 0
                own.append(1e3 * (ended - began))
                time.sleep(0.02)
        assert beyond.status()["cards"][0]["borrowed"] >= count * block
    base, ours = map(statistics.median, times)
    shown = f"{ours:.2f} ms, and {max(times[1]):.2f} at most"
    yield judged("Allocating 256 MiB", f"{base:.2f} ms in the budget", shown, "2 ms more", ours <= base + 2)


def trainers(host: Host) -> Iterator[str]:
    def train(*together: Workload) -> tuple[float, list[str]]:
        began = time.perf_counter()
        for trainer in together:
            trainer.send("train", TRAINING_DATA, TRAINING_STEPS)
        digests = [trainer.expect("train", PATIENCE)["digest"] for trainer in together]
        return time.perf_counter() - began, digests

    with runs(host, 2, memory=2 * GIB, memory_limit=18 * GIB) as both:
        pair = [run.workload(PROGRAMS / "trainer.py", PYTHONPATH=str(WORKLOADS)) for run in both]
        for trainer in pair:
            trainer.ready().ask("train", GIB // 4, 3, patience=PATIENCE)
        (first, one), (second, other) = map(train, pair)
        ours, digests = train(*pair)
        counters = [run.counters() for run in both]
    assert digests == one + other and all(each["paused_seconds"] > 1 for each in counters)
    base = first + second
    shown = f"{ours:.1f} s, {ours / base:.2f} ×, same bits"
    yield judged(
        "Two trainers that do not fit", f"{base:.1f} s in turn", shown, "1.25 ×", ours <= 1.25 * base
    )
    yield row("; ".join(map(describe_counters, counters)))


def main() -> None:
    rows = {measure.__name__: measure for measure in (borrow, take_back, trainers, notebooks)}
    chosen = chosen_rows(argparse.ArgumentParser(description=__doc__), rows)
    print(f"{len(os.sched_getaffinity(0))} CPUs.\n\n{HEADER}")
    with Host(os.environ) as host:
        host.start(sys.executable, PROGRAMS / "ballast.py", CARD).line()
        for name in chosen:
            for line in rows[name](host):
                print(line)


if __name__ == "__main__":
    main()
