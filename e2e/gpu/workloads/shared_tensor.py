"""Sends a CUDA tensor to a spawned process, which changes it in place and keeps it open."""

from multiprocessing.connection import Connection

import torch
import torch.multiprocessing
from talk import conclude, digest

CELLS = 1 << 25


def triple(parent: Connection) -> None:
    shared = parent.recv()
    shared.mul_(3)
    torch.cuda.synchronize()
    parent.send("changed")
    parent.recv()


def main() -> None:
    context = torch.multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=triple, args=(theirs,))
    child.start()
    theirs.close()
    shared = torch.arange(CELLS, device="cuda")
    ours.send(shared)
    ours.recv()
    assert int(shared[-1]) == 3 * (CELLS - 1)
    conclude(digest=digest(shared[::1024].cpu().numpy()))
    ours.send("done")
    child.join()
    assert child.exitcode == 0


if __name__ == "__main__":
    main()
