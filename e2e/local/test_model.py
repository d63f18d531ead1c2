"""Seeded orders of allocations, frees, kills, stops, changes of limit and reclaims, in a real run.

The model is each process's blocks and the limit. MODEL_SEEDS asks for more orders.
"""

import os
import random

import pytest
from kit.sizes import CONTEXT, GIB, MIB, SWAP_STREAMS
from kit.waiting import wait_until
from kit.worker import OUT, OUT_OF_MEMORY, DriverError, OutOfMemory

NVML_OUT_OF_MEMORY = 20
LIMITS = [2 * GIB, 3 * GIB, 4 * GIB]
SEEDS = range(int(os.environ.get("MODEL_SEEDS", "4")))


class Model:
    def __init__(self, machine, seed, swap):
        self.machine, self.random = machine, random.Random(seed)
        self.limit = max(LIMITS)
        self.run = machine.run(memory=self.limit, max_wait="500ms", step_timeout="200ms", swap=swap)
        self.streams = SWAP_STREAMS if swap == "true" else 0
        self.blocks, self.stopped, self.served = {}, set(), 0

    def running(self):
        return [worker for worker in self.blocks if worker not in self.stopped]

    def together(self, calls):
        """Makes calls in several processes at once. Each must be answered."""
        for worker, call in calls.items():
            worker.begin_call(*call)
        answers = {}
        for worker in calls:
            try:
                answers[worker] = worker.end_call()
            except OutOfMemory:
                continue
        return answers

    def some(self):
        return [worker for worker in self.running() if self.random.random() < 0.6]

    def start(self):
        if len(self.blocks) < 4:
            worker = self.run.python()
            try:
                worker.use(0)
                worker.nvml_memory()  # From now on this does not wake it.
                self.blocks[worker] = {}
            except DriverError as error:
                assert error.code in (OUT_OF_MEMORY, NVML_OUT_OF_MEMORY)
                worker.kill()

    def allocate(self):
        sizes = {worker: self.random.choice([64, 512, 1024, 1536]) * MIB for worker in self.some()}
        given = self.together({worker: ("cuMemAlloc_v2", OUT, size) for worker, size in sizes.items()})
        for worker, address in given.items():
            self.blocks[worker][address] = sizes[worker]
        self.served += len(given)
        assert not given or self.machine.used() <= self.limit

    def work(self):
        parked = [worker for worker in self.some() if self.machine.held_by(worker) == 0]
        woken = self.together(dict.fromkeys(parked, ("cuCtxSynchronize",)))
        assert not woken or self.machine.used() <= self.limit

    def free(self):
        chosen = {worker: next(iter(self.blocks[worker])) for worker in self.some() if self.blocks[worker]}
        for worker in self.together(
            {worker: ("cuMemFree_v2", address) for worker, address in chosen.items()}
        ):
            del self.blocks[worker][chosen[worker]]

    def kill(self):
        for worker in self.random.sample(list(self.blocks), min(1, len(self.blocks))):
            worker.kill()
            del self.blocks[worker]
            self.stopped.discard(worker)

    def stop(self):
        for worker in self.some()[:1]:
            worker.stop()
            self.stopped.add(worker)

    def resume(self):
        while self.stopped:
            self.stopped.pop().resume()

    def change_limit(self):
        self.resume()
        self.limit = self.random.choice(LIMITS)
        self.run.set_budget(self.limit)
        # A query has a process look at its grant now, and not within its agent's next round.
        for worker in self.running():
            assert worker.nvml_memory()["total"] == self.limit

    def reclaim(self):
        self.run.reclaim(self.random.choice(["caches", "shrink", "park"]))

    def is_exact(self):
        """Each process has all of its memory, here or away, and is charged for what the card holds of it."""
        charged = {entry["pid"]: entry["cards"][0] for entry in self.run.status()["processes"]}
        held = self.machine.held()
        return all(
            charged[worker.pid]["total"] == held.get(worker.pid, 0)
            and charged[worker.pid]["total"] + charged[worker.pid]["away"] - sum(blocks.values())
            in range(CONTEXT, CONTEXT + self.streams + 1)
            for worker, blocks in self.blocks.items()
            if worker not in self.stopped
        )


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("swap", ["false", "true"])
def test_no_order_of_events_passes_the_limit_loses_a_charge_or_leaves_a_waiter_unanswered(
    machine, seed, swap
):
    model = Model(machine, seed, swap)
    weights = {"start": 4, "allocate": 6, "work": 2, "free": 3, "change_limit": 2, "reclaim": 2, "resume": 2}
    weights |= {"kill": 1, "stop": 1}
    for step in [
        "start",
        "start",
        "allocate",
        *model.random.choices(list(weights), list(weights.values()), k=40),
    ]:
        print(step)
        getattr(model, step)()
        wait_until(
            model.is_exact, lambda: f"the ledger, the card and the model to agree: {model.run.status()}"
        )
    model.resume()
    model.run.await_exact()
    assert model.served > 0 and machine.peak() <= max(LIMITS)
