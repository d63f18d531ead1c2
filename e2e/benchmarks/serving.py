"""The engine beside its baselines. `programs/serve.py` runs each set-up, and this reads the card's memory."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from kit.run import run_command

PROGRAM = Path(__file__).with_name("programs") / "serve.py"
MODELS = ["resnet", "encoder", "policy"]
SETUPS = ["copies", "mps", "graph", "eager", "shared", "nothing"]

Figures = dict[tuple[str, str], dict[str, float]]

UNITS = {"rate": "/s", "MiB": " MiB", "microseconds": " µs"}
# Each is a figure of the engine's over one of a baseline's.
RATIOS = [
    ("Requests/s against 40 copies", "shared", "copies", "rate", "at least 6"),
    ("Against 40 copies under MPS", "shared", "mps", "rate", "at least 2.2"),
    ("Against a batch-32 graph with no transport", "shared", "graph", "rate", "at least 0.9"),
    ("Against another build", "shared", "other", "rate", "at least 0.95"),
    ("Card memory against 40 copies", "shared", "copies", "MiB", "at most 0.05"),
    ("One worker's latency against its own eager copy", "alone", "eager", "microseconds", "at most 0.5"),
]


def card_memory() -> float:
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return float(subprocess.check_output(query))


@contextlib.contextmanager
def mps() -> Iterator[str]:
    """A control daemon of our own, which only processes with its folder use."""
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "CUDA_MPS_PIPE_DIRECTORY": folder, "CUDA_MPS_LOG_DIRECTORY": folder}
        subprocess.run(["nvidia-cuda-mps-control", "-d"], env=environment, check=True)
        try:
            yield folder
        finally:
            subprocess.run(["nvidia-cuda-mps-control"], input=b"quit\n", env=environment, timeout=30)


def measure(figures: Figures, wrapper: Sequence[object], steps: list[str]) -> None:
    if not steps:
        return
    command = [*map(str, wrapper), sys.executable, str(PROGRAM), *steps]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
    ) as child:
        assert child.stdin and child.stdout
        for line in child.stdout:
            model, setup, found = json.loads(line)
            figures[model, setup] = {**found, "MiB": card_memory()}
            print(model, setup, figures[model, setup], file=sys.stderr)
            child.stdin.write("\n")
    if child.returncode:
        sys.exit(f"{' '.join(steps)} failed")


def print_table(figures: Figures, models: Sequence[str]) -> None:
    rows = [["Model", "Measure", "Baseline", "Engine", "Ratio", "Target"], ["---"] * 6]
    for model in models:
        for name, ours, theirs, unit, target in RATIOS:
            if (model, ours) in figures and (model, theirs) in figures:
                engine, baseline = figures[model, ours][unit], figures[model, theirs][unit]
                both = [f"{figure:,.0f}{UNITS[unit]}" for figure in (baseline, engine)]
                rows.append([model, name, *both, f"{engine / baseline:.3f}", target * (model == "resnet")])
    for kind, name in [("array", "a function"), ("tensor", "a module on the card")]:
        if ("nothing", kind) in figures:
            time = f"{figures['nothing', kind]['microseconds']:.0f} µs"
            rows.append(["nothing", f"Round trip of 1 KiB through {name}", "", time, "", "at most 100 µs"])
    for row in rows:
        print(f"| {' | '.join(row)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=MODELS)
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=SETUPS)
    parser.add_argument("--beside", metavar="GPUSLICE", help="another build's program, to measure too")
    chosen = parser.parse_args()

    def steps(*setups: str) -> list[str]:
        return [f"{model}:{setup}" for model in chosen.models for setup in setups if setup in chosen.setups]

    figures: Figures = {}
    run = run_command(memory="16Gi")
    nothing = ["nothing:array", "nothing:tensor"] if "nothing" in chosen.setups else []
    # Each model has an engine of its own, so that its memory is its own.
    shared = [[step] for step in steps("shared")] or [[]]
    for own in [*shared[:-1], shared[-1] + nothing]:
        measure(figures, run, own)
    for step in steps("shared") if chosen.beside else ():
        other: Figures = {}
        measure(other, [chosen.beside, *run[1:]], [step])
        figures.update(
            {(model, "other"): found for (model, setup), found in other.items() if setup == "shared"}
        )
    measure(figures, [], steps("graph", "eager", "copies"))
    if steps("mps"):
        with mps() as folder:
            measure(figures, ["env", f"CUDA_MPS_PIPE_DIRECTORY={folder}"], steps("mps"))

    print_table(figures, chosen.models)


if __name__ == "__main__":
    main()
