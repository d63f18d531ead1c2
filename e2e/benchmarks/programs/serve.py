"""Runs each MODEL:SETUP, from host memory to host memory. The workers are forked before any of them."""

from __future__ import annotations

import copy
import functools
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from crowd import Crowd, Step, tell

Inputs = dict[str, torch.Tensor]
# For `Crowd.steady_rate`, in seconds. The engine records the larger models while it serves them.
BRIEFLY, PATIENTLY = (0.5, 3.0), (0.8, 20.0)


@functools.cache
def build(name: str) -> Any:
    if name == "resnet":
        import torchvision

        return torchvision.models.resnet50().eval()
    if name == "encoder":
        from transformers import BertConfig, BertModel

        return BertModel(BertConfig()).eval()
    if name == "cartpole":
        import learn

        return learn.Training()
    layers = [torch.nn.Linear(64, 256), torch.nn.Tanh(), torch.nn.Linear(256, 256), torch.nn.Tanh()]
    return torch.nn.Sequential(*layers, torch.nn.Linear(256, 8)).eval()


def request(name: str, rows: int = 1, length: int = 0) -> Inputs:
    if name == "encoder":
        shape = rows, length or random.randint(16, 128)
        return {
            "input_ids": torch.randint(1, 30_000, shape),
            "attention_mask": torch.ones(shape, dtype=torch.long),
        }
    return {"": torch.randn(rows, 3, 224, 224) if name == "resnet" else torch.randn(rows, 64)}


def caller(name: str, serve: Callable[[Inputs], object]) -> Step:
    stream = itertools.cycle([request(name) for _ in range(200 if name == "encoder" else 4)])
    return lambda: serve(next(stream))


def call(model: Any, inputs: Inputs) -> list[torch.Tensor]:
    return [model(inputs[""])] if "" in inputs else list(model(**inputs).values())


def on_own_copy(name: str) -> Step:
    # The weights that were inherited from the parent are not copied on the host.
    on_card = {id(each): torch.nn.Parameter(each.cuda()) for each in build(name).parameters()}
    model = copy.deepcopy(build(name), on_card).cuda()
    return caller(
        name, lambda inputs: [y.cpu() for y in call(model, {k: x.cuda() for k, x in inputs.items()})]
    )


def on_proxy(name: str, proxy: Any) -> Step:
    return caller(name, functools.partial(call, proxy))


def repeat(step: Step, seconds: float) -> list[float]:
    """The time of each step, after twenty that are not counted."""
    for _ in range(20):
        step()
    times, now = [], time.perf_counter()
    end = now + seconds
    while now < end:
        step()
        times.append(time.perf_counter() - now)
        now += times[-1]
    return times


def latency(step: Step, seconds: float = 0.4) -> dict[str, float]:
    times = sorted(repeat(step, seconds))
    return {"microseconds": times[len(times) // 2] * 1e6, "p99": times[len(times) * 99 // 100] * 1e6}


def step_of(order: tuple[str, Any]) -> Step:
    name, proxy = order
    if name == "context":
        torch.ones(1, 8, device="cuda").tanh() @ torch.ones(8, 8, device="cuda")
        return functools.partial(time.sleep, 0.1)
    if name == "cartpole":
        return build(name).step_of(proxy)
    return on_own_copy(name) if proxy is None else on_proxy(name, proxy)


def copies(crowd: Crowd, name: str, setup: str) -> None:
    crowd.start((name, None))
    tell(name, setup, rate=crowd.steady_rate(*BRIEFLY))
    crowd.stop()


def graph(name: str) -> None:
    """The encoder's batch has sentences of the mean length."""
    host = {key: x.pin_memory() for key, x in request(name, 32, 72).items()}
    inputs, model = {key: x.cuda() for key, x in host.items()}, copy.deepcopy(build(name)).cuda()
    for _ in range(3):
        call(model, inputs)
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        outputs = call(model, inputs)

    def step() -> object:
        for key, x in inputs.items():
            x.copy_(host[key], non_blocking=True)
        captured.replay()
        return [y.cpu() for y in outputs]

    tell(name, "graph", rate=32 / statistics.mean(repeat(step, 1)))


def counters(name: str) -> list[float]:
    """The time, the model's calls and batches, and the executor's CPU time."""
    status = json.loads(
        subprocess.check_output([f"{os.environ['GPUSLICE_DIR']}/gpuslice", "status", "--json"])
    )
    (model,) = [each for each in status["engine"]["models"] if each["name"] == name]
    (pid,) = [each["pid"] for each in status["processes"] if "gpuslice._executor" in each["command"]]
    ticks = sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]))
    return [time.monotonic(), model["requests"], model["batches"], ticks / os.sysconf("SC_CLK_TCK")]


def profile(name: str) -> dict[str, float]:
    before = counters(name)
    time.sleep(0.5)
    seconds, calls, batches, busy = (now - was for now, was in zip(counters(name), before))
    return {
        "calls_a_batch": calls / batches,
        "batch": seconds / batches * 1e6,
        "executor_cores": busy / seconds,
    }


@functools.cache
def share(name: str) -> tuple[Any, float]:
    """The proxy, and how long it took to get."""
    began = time.monotonic()
    import gpuslice

    return gpuslice.share(build(name), name=name), time.monotonic() - began


def shared(crowd: Crowd, name: str, setup: str) -> None:
    proxy, sharing = share(name)
    began = time.monotonic() - sharing
    crowd.start((name, proxy))
    rate = crowd.steady_rate(*(BRIEFLY if name == "policy" else PATIENTLY))
    figures = profile(name)
    tell(name, setup, rate=rate, sharing=sharing, seconds=crowd.reached(0.9 * rate) - began, **figures)
    if (name, setup) != ("resnet", "shared"):
        crowd.stop()
    else:
        fast = on_proxy("policy", share("policy")[0])
        tell("policy", "beside", **latency(fast, 1.5))
        crowd.stop()
        own = latency(fast)["p99"]
        tell("policy", "apart", p99=own + figures["batch"], own=own)
    if setup == "shared":
        tell(name, "alone", **latency(on_proxy(name, proxy)))
    if (name, setup) == ("policy", "shared"):
        before = counters(name)
        time.sleep(1)
        seconds, *_, busy = (now - was for now, was in zip(counters(name), before))
        tell(name, "idle", executor_cores=busy / seconds)


def round_trips(setup: str) -> None:
    import gpuslice

    x = torch.ones(1, 256)
    tell("module", setup, **latency(functools.partial(gpuslice.share(torch.nn.ReLU().eval()), x)))
    tell("function", setup, **latency(functools.partial(gpuslice.share(lambda x: x), x.numpy())))


def run(steps: list[list[str]]) -> None:
    """One crowd serves all of them, since forty contexts take long to make."""
    is_alone = all(setup in ("graph", "eager") for _, setup in steps)
    crowd: Any = None if is_alone else Crowd(step_of)
    first, setup = steps[0]
    if setup in ("copies", "mps"):
        crowd.start(("context", None))
        crowd.await_all()
        crowd.stop()
    tell("", "built")
    if setup in ("shared", "other") and first not in ("trips", "cartpole"):
        share(first)
    tell("", "loaded")
    for name, setup in steps:
        if name == "cartpole":
            build(name).train(crowd, setup)
        elif name == "trips":
            round_trips(setup)
        elif setup in ("shared", "other"):
            shared(crowd, name, setup)
        elif setup == "graph":
            graph(name)
        elif setup == "eager":
            tell(name, setup, **latency(on_own_copy(name)))
        else:
            copies(crowd, name, setup)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    chosen = [step.split(":") for step in sys.argv[1:]]
    for model, _ in chosen:
        build(model)
    run(chosen)
