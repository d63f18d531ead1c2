"""The same pool as a Dask LocalCluster on loopback, whose workers poll NVML. Usage: WORKERS ROUNDS"""

import itertools
import sys
import time
from multiprocessing.reduction import ForkingPickler
from typing import Any

from distributed import Client, LocalCluster
from pool_task import build_model, numbers_of_round, summarize, task_from_handles
from talk import conclude, report


def nvml_polls(dask_worker: Any) -> int:
    return len(dask_worker.monitor.quantities.get("gpu_memory_used", ()))


def main() -> None:
    workers, rounds = map(int, sys.argv[1:3])
    started = time.perf_counter()
    model = build_model()
    outcomes, round_ends = [], []
    cluster = LocalCluster(
        n_workers=workers, threads_per_worker=1, memory_limit=0, host="127.0.0.1", dashboard_address=None
    )
    with cluster, Client(cluster) as client:
        client.wait_for_workers(workers)
        # Left to itself, the scheduler would keep choosing the same two.
        turns = itertools.cycle(sorted(client.nthreads()))
        for index in range(rounds):
            futures = [
                client.submit(
                    task_from_handles, bytes(ForkingPickler.dumps(model)), number, workers=next(turns)
                )
                for number in numbers_of_round(index)
            ]
            outcomes += client.gather(futures)
            round_ends.append(time.perf_counter() - started)
            report("round", seconds=round(round_ends[-1], 1))
        conclude(
            seconds=round_ends[-1],
            first_round=round_ends[0],
            fewest_polls=min(client.run(nvml_polls).values()),
            **summarize(model, outcomes),
        )


if __name__ == "__main__":
    main()
