"""Measures what the shim costs, paired with no shim in the same run, and prints a Markdown table."""

import argparse
import os
import time

import calls
import delays
import driver
import launches
import starts
from kit.paths import GPUSLICE
from table import HEADER, chosen_rows

ROWS = {
    "gate": calls.gate,
    "allocate": calls.allocate,
    "threads": calls.threads,
    "start": starts.small_program,
    "first-call": starts.first_call,
    "delays": delays.rows,
    "pytorch": launches.paired,
    "pytorch-apart": launches.separate,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="e2e/benchmarks/run", description=__doc__)
    names = chosen_rows(parser, ROWS)
    if not GPUSLICE.exists():
        parser.error("dist/ is missing: run make dist")

    print(f"{driver.describe()}, {len(os.sched_getaffinity(0))} cores\n\n{HEADER}")
    started = time.monotonic()
    for name in names:
        if name.startswith("pytorch") and driver.is_simulated():
            print("| Launch-bound PyTorch | | | | | | skipped: needs a real card |")
            continue
        for row in ROWS[name]():
            print(row)
    print(f"\nMeasured in {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()
