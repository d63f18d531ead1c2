"""The engine beside its baselines. `programs/serve.py` runs each set-up, and this reads the card's memory."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from kit.run import run_command

PROGRAM = Path(__file__).with_name("programs") / "serve.py"
MODELS = ["policy", "trips", "cartpole", "resnet", "encoder"]
SETUPS = ["shared", "other", "graph", "eager", "cpu", "copies", "mps"]
# The set-ups of those that are no single model.
ONLY = {"trips": ["shared", "other"], "cartpole": ["shared", "cpu", "copies", "mps"]}

Figures = dict[tuple[str, str], dict[str, float]]

UNITS = {"rate": "{:,.0f}/s", "MiB": "{:,.0f} MiB", "seconds": "{:.1f} s"}
UNITS |= dict.fromkeys(["microseconds", "p99"], "{:,.0f} µs")
WARM_UP = dict.fromkeys(["resnet", "encoder"], "at most 0.5")
# Each is a figure of the engine's over one of a baseline's, with the target of each model that has one.
RATIOS: list[tuple[str, str, str, str, dict[str, str]]] = [
    ("Rate against 40 copies on the CPU", "shared", "cpu", "rate", {}),
    ("Rate against 40 copies", "shared", "copies", "rate", {"resnet": "at least 6"}),
    (
        "Rate against 40 copies under MPS",
        "shared",
        "mps",
        "rate",
        {"resnet": "at least 2.2", "policy": "at least 1.5"},
    ),
    (
        "Rate against a batch-32 graph",
        "shared",
        "graph",
        "rate",
        {"resnet": "at least 0.9", "encoder": "at least 0.85"},
    ),
    ("Rate against the other build", "shared", "other", "rate", {}),
    ("Card memory against 40 copies", "shared", "copies", "MiB", {"resnet": "at most 0.05"}),
    (
        "One worker's latency against its own copy",
        "alone",
        "eager",
        "microseconds",
        {"resnet": "at most 0.5"},
    ),
    (
        "Round trip of 1 KiB against the other build",
        "shared",
        "other",
        "microseconds",
        {"module": "at most 0.5"},
    ),
    (
        "p99 beside ResNet-50, against p99 alone plus one batch",
        "beside",
        "apart",
        "p99",
        {"policy": "at most 1"},
    ),
    ("From share to 0.9 of the rate, against the other build", "shared", "other", "seconds", WARM_UP),
]


def used_on_card() -> float:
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


def prepare(children: Sequence[subprocess.Popen[str]]) -> None:
    """They build their models side by side, then share them side by side, and then wait for their turns."""
    for child in children:
        hear(child)
    for child in children:
        answer(child)
    for child in children:
        hear(child)


def hear(child: subprocess.Popen[str]) -> str:
    assert child.stdout
    return child.stdout.readline()


def answer(child: subprocess.Popen[str]) -> None:
    assert child.stdin
    with contextlib.suppress(BrokenPipeError):
        os.write(child.stdin.fileno(), b"\n")


def await_release(held: float) -> float:
    """An executor ends a moment after its run. Returns what the card has in use then."""
    left, before, deadline = used_on_card(), math.inf, time.monotonic() + 10
    while (left < before or left >= held) and time.monotonic() < deadline:
        time.sleep(0.2)
        left, before = used_on_card(), left
    return left


def take_turn(child: subprocess.Popen[str]) -> Figures:
    """Its card memory is what the card had in use beyond what is left once it has ended."""
    figures: Figures = {}
    answer(child)
    while line := hear(child):
        model, setup, found = json.loads(line)
        figures[model, setup] = found | ({"MiB": used_on_card()} if "rate" in found else {})
        answer(child)
    child.wait()
    left = await_release(
        min(
            [each.get("MiB", math.inf) for (_, setup), each in figures.items() if setup != "cpu"],
            default=math.inf,
        )
    )
    for (model, setup), found in figures.items():
        if "MiB" in found:
            found["MiB"] -= left
        said = ", ".join(f"{name} {figure:.6g}" for name, figure in found.items())
        print(f"{model} {setup}: {said}", file=sys.stderr)
    return figures


def measure(plans: Sequence[tuple[Sequence[str], list[str]]], figures: Figures) -> list[str]:
    """Returns what failed."""
    pipe = subprocess.PIPE
    with contextlib.ExitStack() as stack:
        commands = [[*wrapper, sys.executable, str(PROGRAM), *steps] for wrapper, steps in plans]
        children = [
            stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True))
            for command in commands
        ]
        prepare(children)
        for child in children:
            figures |= take_turn(child)
    return [step for child, (_, steps) in zip(children, plans) if child.returncode for step in steps]


def print_table(figures: Figures) -> None:
    rows = [["Model", "Measure", "Baseline", "Engine", "Ratio", "Target"], ["---"] * 6]
    for model in dict.fromkeys(model for model, _ in figures):
        for name, ours, theirs, unit, targets in RATIOS:
            engine, baseline = (figures.get((model, setup), {}).get(unit) for setup in (ours, theirs))
            if engine and baseline:
                both = map(UNITS[unit].format, (baseline, engine))
                rows.append([model, name, *both, f"{engine / baseline:.3f}", targets.get(model, "")])
    for row in rows:
        print(f"| {' | '.join(row)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=SETUPS)
    parser.add_argument("--only", nargs="+", metavar="MODEL:SETUP", help="these, and no other pairs")
    parser.add_argument(
        "--beside", metavar="GPUSLICE", help="another build's program, for the set-up `other`"
    )
    chosen = parser.parse_args()

    def steps(setups: Sequence[str], models: Sequence[str] = MODELS) -> list[str]:
        return [
            f"{model}:{setup}"
            for model in models
            for setup in setups
            if model in chosen.models and setup in chosen.setups
            if (setup in ONLY[model] if model in ONLY else setup != "cpu")
            if not chosen.only or f"{model}:{setup}" in chosen.only
        ]

    run = run_command(memory="4Gi")
    builds = {"shared": run} | ({"other": (chosen.beside, *run[1:])} if chosen.beside else {})
    # Each model has an engine of its own, so that its memory and its warm-up are its own.
    plans: list[tuple[Sequence[str], list[str]]] = [
        (wrapper, steps([setup], models))
        for models in (MODELS[:3], ["resnet"], ["encoder"])
        for setup, wrapper in builds.items()
    ]
    plans += [([], steps(setups)) for setups in (["graph", "eager"], ["cpu"], ["copies"])]
    figures: Figures = {}
    with mps() if steps(["mps"]) else contextlib.nullcontext() as folder:
        plans.append((["env", f"CUDA_MPS_PIPE_DIRECTORY={folder}"], steps(["mps"])))
        failed = measure([plan for plan in plans if plan[1]], figures)
    print_table(figures)
    if failed:
        sys.exit(f"{' '.join(failed)} failed")


if __name__ == "__main__":
    main()
