"""How fast swap moves memory, beside one pinned copy and beside parking."""

from __future__ import annotations

import argparse
import os
import statistics

from kit.machine import Host
from kit.sizes import GIB

LARGE = 16 * GIB
PATIENCE = 120


def row(measure: str, ours: float, baseline: float, target: float) -> None:
    """The two are times, and the target is the most that their ratio may be."""
    verdict = "met" if ours <= target * baseline else "MISSED"
    print(
        f"| {measure} | {baseline:.2f} s | {ours:.2f} s | {ours / baseline:.2f} | {target:.2f} | {verdict} |"
    )


def bus(host: Host) -> None:
    with host.baseline() as plain:
        pinned = plain.workload("notebook").ready().ask("pinned_copy", LARGE, patience=PATIENCE)
    with host.run(memory=20 * GIB, swap="true") as run:
        notebook = run.workload("notebook").ready()
        checksum = notebook.ask("hold", LARGE)["sum"]
        run.reclaim("swap")
        out = run.counters()["swap_out"]
        wake = notebook.ask("synchronize")["seconds"]
        assert out["bytes"] >= LARGE and notebook.ask("checksum")["sum"] == checksum
    row("Wake 16 GiB, beside one pinned copy", wake, pinned["to_card"], 1 / 0.7)
    row("Swap out 16 GiB the first time, beside one pinned copy", out["seconds"], pinned["to_host"], 1 / 0.33)


def turn(host: Host, swap: str, count: int, size: int, budget: int) -> float:
    """The median time until a process has its first result, when they take turns."""
    with host.run(memory=budget, swap=swap, max_wait="100s") as run:
        notebooks = [run.workload("notebook") for _ in range(count)]
        checksums = [notebook.ready().ask("hold", size, patience=PATIENCE)["sum"] for notebook in notebooks]
        answers = [notebook.ask("checksum", patience=PATIENCE) for notebook in notebooks]
    assert None not in checksums and [answer["sum"] for answer in answers] == checksums
    return float(statistics.median(answer["seconds"] for answer in answers))


def switch(host: Host) -> None:
    ours, parking = (turn(host, swap, 2, LARGE, 20 * GIB) for swap in ("true", "false"))
    row("Two processes of 16 GiB under 20 GiB, beside parking", ours, parking, 1 / 10)


def eight(host: Host) -> None:
    ours, parking = (turn(host, swap, 8, 2 * GIB, 6 * GIB) for swap in ("true", "false"))
    row("Eight processes of 2 GiB under 6 GiB, beside parking", ours, parking, 1 / 3)


def main() -> None:
    rows = {measure.__name__: measure for measure in (bus, switch, eight)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=rows, default=list(rows))
    chosen = parser.parse_args().rows
    print(f"{len(os.sched_getaffinity(0))} CPUs\n")
    print("| Measure | Baseline | Swap | Ratio | At most | Verdict |\n|---|---|---|---|---|---|")
    with Host(os.environ) as host:
        for name in chosen:
            rows[name](host)


if __name__ == "__main__":
    main()
