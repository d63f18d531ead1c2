"""Priorities and weights, beside the driver's time slices and beside MPS."""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kit.machine import Host
from kit.paths import WORKLOADS
from kit.run import Group, Run
from kit.sizes import GIB
from kit.waiting import wait_for
from kit.workload import Workload
from serving import mps

PROGRAM = Path(__file__).with_name("programs") / "tenant.py"
EAGER, GRAPH = 0, 1
RESNET, DECODER = 0, 1
# The model and its form, how many trainers run beside it, and the most that its p99 may grow.
SERVICES = {
    "ResNet-50, graph": (RESNET, GRAPH, 3, 1.5),
    "ResNet-50, eager": (RESNET, EAGER, 3, 1.5),
    "Decoder, graph": (DECODER, GRAPH, 1, 1.25),
    "Decoder, eager": (DECODER, EAGER, 1, 1.25),
}
WARM_UP = 0.2


@dataclass
class Result:
    median: float
    p99: float
    steps: float


def tenant(place: Group, role: str, **variables: str) -> Workload:
    return place.workload(PROGRAM, role, PYTHONPATH=str(WORKLOADS), **variables)


def rate(trainer: Workload, span: Sequence[float]) -> float:
    """Its steps a second, over those that lie wholly within the span."""
    ends = [end for end in trainer.expect("stop")["ends"] if span[0] <= end <= span[1]]
    return float((len(ends) - 1) / (ends[-1] - ends[0])) if len(ends) > 1 else 0.0


def start(trainers: Sequence[Workload], forms: Sequence[int]) -> None:
    for trainer, form in zip(trainers, forms):
        trainer.ask("start", form)
    time.sleep(WARM_UP)


def stop(trainers: Sequence[Workload], span: Sequence[float]) -> list[float]:
    for trainer in trainers:
        trainer.send("stop")
    return [rate(trainer, span) for trainer in trainers]


def train(trainers: Sequence[Workload], forms: Sequence[int], seconds: float) -> list[float]:
    start(trainers, forms)
    began = time.monotonic()
    time.sleep(seconds)
    return stop(trainers, [began, time.monotonic()])


def serve(service: Workload, trainers: Sequence[Workload], name: str, seconds: float) -> Result:
    model, form, count, _ = SERVICES[name]
    start(trainers[:count], [EAGER] * len(trainers[:count]))
    # Tokens follow each other, so there are soon enough of them.
    answer = service.ask("measure", model, form, int(seconds * (600 if model == DECODER else 1000)))
    times, steps = sorted(answer["times"]), sum(stop(trainers[:count], answer["span"]))
    return Result(times[len(times) // 2] * 1e3, times[int(0.99 * (len(times) - 1))] * 1e3, steps)


def settle(runs: Sequence[Run], in_force: bool) -> None:
    for run in runs:
        wait_for(lambda run=run: run.status()["compute"]["in_force"], in_force)  # type: ignore[misc]


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


class Bench:
    """A service and three trainers, each in its own run. The same processes serve as their own baseline."""

    def __init__(self, host: Host, seconds: float) -> None:
        self.seconds = seconds
        self.runs = [host.run(memory=12 * GIB, reclaim="off") for _ in range(4)]
        self.service = tenant(self.runs[0], "service")
        self.trainers = [tenant(run, "trainer") for run in self.runs[1:]]

    def prioritize(self, service: str, trainers: str) -> None:
        for run, priority in zip(self.runs, [service, *[trainers] * 3]):
            run.set(priority=priority)
        settle(self.runs, service != trainers)

    def latency(self, under_mps: Sequence[Workload]) -> None:
        def measure(service: Workload, trainers: Sequence[Workload]) -> dict[str, Result]:
            return {name: serve(service, trainers, name, self.seconds) for name in SERVICES}

        alone, sliced = measure(self.service, []), measure(self.service, self.trainers)
        setups = {"Alone": alone, "Time slices": sliced}
        if under_mps:
            setups["MPS, low priority"] = measure(under_mps[0], under_mps[1:])
        self.prioritize("high", "low")
        setups["`high` and `low`"] = ours = measure(self.service, self.trainers)
        print("| Service | Set-up | Median | p99 | p99 over alone | Trainers' steps/s | Over time slices |")
        print("|---|---|---|---|---|---|---|")
        for name, (*_, most) in SERVICES.items():
            for setup, results in setups.items():
                found = results[name]
                late, kept = found.p99 / alone[name].p99, found.steps / sliced[name].steps
                judged = [
                    f" ({verdict(late <= most)})",
                    f" ({verdict(kept >= 0.85)})" * name.startswith("Res"),
                ]
                first, second = judged if results is ours else ("", "")
                cells = f"{found.median:.2f} ms | {found.p99:.2f} ms | {late:.2f}{first} | {found.steps:.1f}"
                print(f"| {name} | {setup} | {cells} | {kept:.2f}{second} |")

    def cost(self, baseline: Workload, name: str) -> None:
        """Each side takes short turns with the baseline, because a card slows as it warms."""
        print(f"\n| One trainer | Steps/s | With {name} | Ratio |\n|---|---|---|---|")
        cases = {
            "No priorities": ("normal", "normal"),
            "`low`, with no other priority on the card": ("low", "low"),
            "`low`, beside an idle `high`": ("high", "low"),
        }
        for case, priorities in cases.items():
            self.prioritize(*priorities)
            self.service.ask("measure", RESNET, GRAPH, 1)
            sides = [self.trainers[0], baseline, baseline, self.trainers[0]]
            first, second, third, fourth = (train([side], [EAGER], self.seconds / 8)[0] for side in sides)
            ours, base = (first + fourth) / 2, (second + third) / 2
            print(f"| {case} | {ours:.2f} | {base:.2f} | {ours / base:.3f} |")

    def weights(self) -> None:
        """A trainer's time on the card is its rate over the rate that it has alone."""
        self.prioritize("low", "low")
        pair, seconds = self.trainers[:2], self.seconds / 2
        for trainer in pair:
            trainer.ask("capture")
        full = [train(pair[:1], [form], seconds / 2)[0] for form in (EAGER, GRAPH)]
        cases = {
            "eager, eager": (EAGER, EAGER),
            "eager, graph": (EAGER, GRAPH),
            "graph, eager": (GRAPH, EAGER),
        }

        def parts(forms: Sequence[int]) -> list[float]:
            return [steps / full[form] for steps, form in zip(train(pair, forms, seconds), forms)]

        sliced = {name: parts(forms) for name, forms in cases.items()}
        for run, weight in zip(self.runs[1:], (75, 25)):
            run.set(compute_weight=weight)
        settle(self.runs, True)
        time.sleep(1)
        print("\n| Weights 75 and 25 | First's share in time slices | With weights | Work done | Verdict |")
        print("|---|---|---|---|---|")
        for name, forms in cases.items():
            before, after = sliced[name], parts(forms)
            share, work = 100 * after[0] / sum(after), sum(after) / sum(before)
            cells = f"{100 * before[0] / sum(before):.1f}% | {share:.1f}% | {work:.3f}"
            print(f"| {name} | {cells} | {verdict(abs(share - 75) <= 5 and work >= 0.95)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rows", nargs="+", choices=(rows := ["latency", "mps", "cost", "weights"]), default=rows
    )
    parser.add_argument("--seconds", type=float, default=6, help="how long one latency is measured")
    parser.add_argument("--beside", metavar="GPUSLICE", help="the baseline of `cost`, in place of no shim")
    chosen = parser.parse_args()
    with mps() as pipe, Host(os.environ) as host:
        bench, plain = Bench(host, chosen.seconds), host.baseline()
        roles = [("service", "0"), *[("trainer", "1")] * 3] if "mps" in chosen.rows else []
        under_mps = [
            tenant(plain, role, CUDA_MPS_PIPE_DIRECTORY=pipe, CUDA_MPS_CLIENT_PRIORITY=low)
            for role, low in roles
        ]
        other = (chosen.beside, "run", "--memory", "12Gi", "--reclaim", "off", "--") if chosen.beside else ()
        variables = {"PYTHONPATH": str(WORKLOADS), "OMP_NUM_THREADS": "1"}
        baseline = plain.start_as(Workload, *other, sys.executable, PROGRAM, "trainer", env=variables)
        for process in (bench.service, *bench.trainers, *under_mps, baseline):
            process.ready()
        if "latency" in chosen.rows:
            bench.latency(under_mps)
        if "cost" in chosen.rows:
            bench.cost(baseline, "the other build" if other else "no shim")
        if "weights" in chosen.rows:
            bench.weights()


if __name__ == "__main__":
    main()
