"""Runs each MODEL:SETUP, from host memory to host memory. This process never touches the card.

Each figure is a line of JSON, after which the memory is held until a line comes back.
"""

import itertools
import json
import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import time

import torch

WORKERS = int(os.environ.get("WORKERS", 40))
SECONDS = 4
# The engine first records the model's calls, and captures a graph for each size of batch and length of row.
ENGINE_WARM_UP = {"resnet": 8, "encoder": 14, "policy": 3}
fork = multiprocessing.get_context("fork")
# A child's standard input is replaced, and it too waits for lines.
ANSWERS = os.dup(0)


def build(name):
    if name == "resnet":
        import torchvision

        return torchvision.models.resnet50().eval()
    if name == "encoder":
        from transformers import BertConfig, BertModel

        return BertModel(BertConfig()).eval()
    layers = [torch.nn.Linear(64, 256), torch.nn.Tanh(), torch.nn.Linear(256, 256), torch.nn.Tanh()]
    return torch.nn.Sequential(*layers, torch.nn.Linear(256, 8)).eval()


def request(name, rows=1, length=None):
    if name == "encoder":
        shape = rows, length or random.randint(16, 128)
        return {
            "input_ids": torch.randint(1, 30_000, shape),
            "attention_mask": torch.ones(shape, dtype=torch.long),
        }
    return {"": torch.randn(rows, 3, 224, 224) if name == "resnet" else torch.randn(rows, 64)}


def requests(name):
    return itertools.cycle([request(name) for _ in range(200 if name == "encoder" else 4)])


def call(model, inputs):
    """Returns a list of tensors."""
    return [model(inputs[""])] if "" in inputs else list(model(**inputs).values())


def on_own_copy(model):
    model.cuda()
    return lambda inputs: [y.cpu() for y in call(model, {key: x.cuda() for key, x in inputs.items()})]


def tell(name, setup, **figures):
    print(json.dumps([name, setup, figures]), flush=True)
    os.read(ANSWERS, 1)


def repeat(serve, stream, seconds):
    """The time of each call."""
    times, now = [], time.perf_counter()
    end = now + seconds
    while now < end:
        serve(next(stream))
        times.append(time.perf_counter() - now)
        now += times[-1]
    return times


def latency(name, setup, serve, stream):
    repeat(serve, stream, 1.5)
    tell(name, setup, microseconds=statistics.median(repeat(serve, stream, 1)) * 1e6)


def throughput(name, setup, make_server):
    gate, rates = fork.Barrier(WORKERS + 1), fork.SimpleQueue()

    def work(seed):
        random.seed(seed)
        torch.manual_seed(seed)
        serve, stream = make_server(), requests(name)
        serve(next(stream))
        gate.wait(120)
        repeat(serve, stream, ENGINE_WARM_UP[name] if setup == "shared" else 0.5)
        times = repeat(serve, stream, SECONDS)
        # The others keep their full load until they have finished too.
        repeat(serve, stream, 0.2)
        rates.put(len(times) / sum(times))
        gate.wait(60)

    workers = [fork.Process(target=work, args=(seed,), daemon=True) for seed in range(WORKERS)]
    for worker in workers:
        worker.start()
    gate.wait(120)
    tell(name, setup, rate=sum(rates.get() for _ in workers))
    gate.wait(60)
    for worker in workers:
        worker.join()


def graph(name, model):
    """The encoder's batch has sentences of the mean length."""
    host = {key: x.pin_memory() for key, x in request(name, 32, 72).items()}
    inputs, model = {key: x.cuda() for key, x in host.items()}, model.cuda()
    for _ in range(3):
        call(model, inputs)
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        outputs = call(model, inputs)

    def serve(_):
        for key, x in inputs.items():
            x.copy_(host[key], non_blocking=True)
        captured.replay()
        return [y.cpu() for y in outputs]

    repeat(serve, itertools.count(), 0.5)
    tell(name, "graph", rate=32 / statistics.mean(repeat(serve, itertools.count(), 2)))


def in_a_child(function):
    child = fork.Process(target=function)
    child.start()
    child.join()
    assert child.exitcode == 0


def shared(name, model):
    import gpuslice

    proxy = gpuslice.share(model)
    throughput(name, "shared", lambda: lambda inputs: call(proxy, inputs))
    subprocess.run([f"{os.environ['GPUSLICE_DIR']}/gpuslice", "status"], stdout=sys.stderr, check=True)
    latency(name, "alone", lambda inputs: call(proxy, inputs), requests(name))


def nothing(kind):
    import gpuslice

    x = torch.ones(1, 256)
    proxy = gpuslice.share(torch.nn.Identity().eval() if kind == "tensor" else lambda x: x)
    latency("nothing", kind, proxy, itertools.repeat(x if kind == "tensor" else x.numpy()))


def run(name, setup, model):
    if setup == "shared":
        shared(name, model)
    elif setup == "graph":
        in_a_child(lambda: graph(name, model))
    elif setup == "eager":
        in_a_child(lambda: latency(name, setup, on_own_copy(model), requests(name)))
    else:
        throughput(name, setup, lambda: on_own_copy(model))


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    for name, steps in itertools.groupby((step.split(":") for step in sys.argv[1:]), lambda step: step[0]):
        model = None if name == "nothing" else build(name)
        for _, setup in steps:
            nothing(setup) if model is None else run(name, setup, model)
