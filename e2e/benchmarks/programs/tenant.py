"""A process of the compute benchmark: `tenant.py trainer` or `tenant.py service`."""

from __future__ import annotations

import random
import sys
import threading
import time
from typing import Callable

import torch
from decoder import decoder_of
from talk import Reply, serve
from torch import nn

# Requests a second, at random moments.
RATE = 50

Step = Callable[[], object]


def replay_of(step: Step) -> Step:
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def trainer() -> None:
    """Six transformer layers, with a wait for the card after each step."""
    layer = nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True)
    model = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False).bfloat16()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    batch = torch.randn(32, 512, 1024, dtype=torch.bfloat16)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).float().square().mean().backward()
        optimizer.step()

    forms: list[Step] = [step]
    ends: list[float] = []
    running = threading.Event()
    threads: list[threading.Thread] = []

    def loop(form: Step) -> None:
        while running.is_set():
            form()
            torch.cuda.synchronize()
            ends.append(time.monotonic())

    def capture() -> None:
        forms.append(replay_of(step))

    def start(form: int) -> None:
        ends[:] = [time.monotonic()]
        running.set()
        threads.append(threading.Thread(target=loop, args=(forms[form],)))
        threads[-1].start()

    def stop() -> Reply:
        running.clear()
        threads.pop().join()
        return {"ends": ends}

    step()
    torch.cuda.synchronize()
    torch.set_default_device(None)
    serve(capture, start, stop)


def service() -> None:
    """ResNet-50 at batch 1, and a decoder of 1.3 billion parameters. Each is eager, and a graph."""
    import torchvision

    torch.set_grad_enabled(False)
    classifier, image, scores = (
        torchvision.models.resnet50().eval(),
        torch.randn(1, 3, 224, 224),
        torch.zeros(1, 1000),
    )
    decoder = decoder_of(layers=24, width=2048, heads=16, inner=8192, context=256, words=32000).bfloat16()
    token = torch.zeros(1, dtype=torch.int64)
    torch.set_default_device(None)
    steps: list[Step] = [
        lambda: scores.copy_(classifier(image)),
        lambda: token.copy_(decoder(token).argmax(dim=1)),
    ]
    forms = [[step, replay_of(step)] for step in steps]

    def measure(model: int, form: int, millis: int) -> Reply:
        """The classifier's requests come by a fixed schedule. The decoder's tokens follow each other."""
        arrivals, times = random.Random(1), []
        due = began = time.monotonic()
        while time.monotonic() < began + millis / 1000:
            if model == 0:
                due += arrivals.expovariate(RATE)
                time.sleep(max(0, due - time.monotonic()))
            start = time.monotonic()
            forms[model][form]()
            (scores, token)[model].cpu()
            times.append(time.monotonic() - start)
        return {"times": times, "span": [began, time.monotonic()]}

    for model in range(2):
        measure(model, 0, 100)
    serve(measure)


torch.manual_seed(0)
torch.set_default_device("cuda")
{"trainer": trainer, "service": service}[sys.argv[1]]()
