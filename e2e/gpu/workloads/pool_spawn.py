"""A spawn pool that is sent the model by CUDA IPC with every task. Usage: WORKERS ROUNDS [empty-cache]"""

import sys
import time

import torch.multiprocessing
from pool_task import build_model, numbers_of_round, summarize, task
from talk import conclude, report


def main() -> None:
    workers, rounds = map(int, sys.argv[1:3])
    empty_cache = sys.argv[3:] == ["empty-cache"]
    started = time.perf_counter()
    model = build_model()
    outcomes, round_ends = [], []
    context = torch.multiprocessing.get_context("spawn")
    # Without the barrier, the first few workers to start could finish every round by themselves.
    all_started = context.Barrier(workers)
    with context.Pool(workers, initializer=all_started.wait) as pool:
        for index in range(rounds):
            outcomes += pool.starmap(
                task, [(model, number, empty_cache) for number in numbers_of_round(index)]
            )
            round_ends.append(time.perf_counter() - started)
            report("round", seconds=round(round_ends[-1], 1))
        conclude(seconds=round_ends[-1], first_round=round_ends[0], **summarize(model, outcomes))


if __name__ == "__main__":
    main()
