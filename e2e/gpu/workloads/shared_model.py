"""Sends one CUDA model to each of a dozen spawned workers, which keep it and use it in turn."""

from multiprocessing.connection import Connection

import torch
import torch.multiprocessing
from talk import conclude

WORKERS = 12
ROUNDS = 2


def answer(model: torch.nn.Module, number: int) -> list[float]:
    with torch.no_grad():
        return list(model(torch.full((1, 2048), number / 7, device="cuda"))[0, :8].tolist())


def work(parent: Connection) -> None:
    model = parent.recv()
    for number in iter(parent.recv, None):
        parent.send(answer(model, number))


def main() -> None:
    context = torch.multiprocessing.get_context("spawn")
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(8))).cuda()
    pipes, workers = [], []
    for _ in range(WORKERS):
        ours, theirs = context.Pipe()
        workers.append(context.Process(target=work, args=(theirs,)))
        workers[-1].start()
        theirs.close()
        pipes.append(ours)
    right = 0
    for turn in range(ROUNDS):
        # The workers must see a change that is made while they are parked.
        with torch.no_grad():
            model[-1].bias.add_(1)
        expected = [answer(model, number) for number in range(WORKERS)]
        for number, pipe in enumerate(pipes):
            if turn == 0:
                pipe.send(model)
            pipe.send(number)
            right += pipe.recv() == expected[number]
    for pipe, worker in zip(pipes, workers):
        pipe.send(None)
        worker.join()
    conclude(right=right, of=WORKERS * ROUNDS, exits=[worker.exitcode for worker in workers])


if __name__ == "__main__":
    main()
