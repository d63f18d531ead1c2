"""Whole workloads that fit a small budget only through the ladder."""

import random
from functools import partial

import pytest
from kit.hoarding import torch_worker
from kit.paths import GPUSLICE
from kit.sizes import BUDGET, CONTEXT, GIB, MIB
from kit.waiting import FOREVER, wait_until
from kit.worker import OUT, OUT_OF_MEMORY

TASK = """
def task(handle, amount):
    torch.cuda.set_device(0)
    code, model = open_ipc(handle)
    scratch = torch.empty(200 << 20)
    codes = [code, call("cuMemcpyDtoD_v2", scratch.data_ptr(), model, 4)[0]]
    module = call("cuModuleLoadData", None, "no globals")[1]
    add = call("cuModuleGetFunction", None, module, "sim_add")[1]
    codes.append(launch(add, 0, [scratch.data_ptr(), 1, amount])[0])
    code, result = call("cuMemcpyDtoH_v2", None, scratch.data_ptr(), 4)
    codes += [code, call("cuIpcCloseMemHandle", model)[0]]
    assert not any(codes), codes
    return result
"""


@pytest.mark.parametrize("habit", ["none", "empty_cache", "polls NVML"])
def test_a_pool_whose_contexts_alone_pass_the_budget_finishes_with_right_results(machine, habit):
    run = machine.run(memory=4 * GIB)
    parent = run.worker()
    handle = parent.cuIpcGetMemHandle([0] * 8, parent.keep(400 * MIB, 1000))
    pool = [run.python() for _ in range(16)]
    for worker in pool:
        worker.do(f"import torch{TASK}")
        if habit == "polls NVML":
            worker.poll_nvml()
    for number in range(0, 3 * len(pool), 2):
        pair = {amount: pool[amount % len(pool)] for amount in (number, number + 1)}
        for amount, worker in pair.items():
            worker.begin(f"task({handle}, {amount})")
        for amount, worker in pair.items():
            assert worker.result() == 1000 + amount
            if habit == "empty_cache":
                worker.do("torch.cuda.empty_cache()")
    assert machine.peak() <= 4 * GIB < len(pool) * CONTEXT
    assert run.counters()["refusals"] == 0


def test_notebooks_that_are_active_in_turn_all_work_under_one_budget(machine):
    run = machine.run(memory=3 * GIB)
    notebooks = []
    for number in range(8):
        worker = torch_worker(run)
        worker.do(f"tensor = torch.empty({700 * MIB})")
        notebooks.append((worker, worker.do("tensor.data_ptr()")))
        worker.write(notebooks[-1][1], number)
    for number, (worker, address) in enumerate(notebooks):
        worker.launch("sim_add", address, 1, 100)
        assert worker.read(address) == 100 + number
    assert machine.peak() <= 3 * GIB


def test_one_that_does_not_fit_beside_a_busy_process_is_refused_by_the_deadline(machine):
    run = machine.run(max_wait="1s")
    busy = run.busy_worker(900 * MIB)
    assert run.worker().code("cuMemAlloc_v2", OUT, 900 * MIB) == OUT_OF_MEMORY
    assert machine.held_by(busy) == CONTEXT + 900 * MIB


def test_two_that_wait_for_each_other_both_get_an_answer_before_the_deadline(machine):
    run = machine.run(max_wait=FOREVER)
    workers = [run.worker(), run.worker()]
    for worker in workers:
        worker.allocate(400 * MIB)
        worker.launch("sim_spin", 600_000)
    for worker in workers:
        worker.begin_allocating(800 * MIB)
    loser = wait_until(lambda: next(filter(lambda worker: worker.has_spoken(), workers), None), "an answer")
    assert loser.result()[0] == OUT_OF_MEMORY
    loser.finish()
    workers.remove(loser)
    workers[0].end_call()
    assert machine.peak() <= BUDGET


def test_waiters_are_served_in_the_order_in_which_they_came(machine):
    run = machine.run(memory=2800 * MIB, max_wait=FOREVER)
    holder, second, first = run.busy_worker(GIB), run.busy_worker(MIB), run.busy_worker(MIB)
    for waiter in (first, second):
        waiter.begin_allocating(GIB)
        run.await_state(waiter, "waiting")
    holder.kill()
    first.end_call()
    assert machine.held_by(second) < GIB
    first.kill()
    second.end_call()


def test_a_waiter_is_not_starved_by_a_process_that_takes_room_as_soon_as_it_is_free(run):
    idle, waiter, greedy = run.worker(), run.python(), run.worker()
    idle.allocate(800 * MIB)
    greedy.begin("while True: call('cuMemFree_v2', call('cuMemAlloc_v2', None, 200 << 20)[1])")
    waiter.use(0)
    waiter.allocate(900 * MIB)
    assert run.machine.peak() <= BUDGET


@pytest.mark.parametrize(("has_graph", "last"), [(False, "park"), (True, "park"), (True, "swap")])
def test_200_forced_reclaims_at_random_moments_change_no_result(machine, has_graph, last):
    run = machine.run(swap=last == "swap")
    worker = torch_worker(run)
    address, stream = worker.keep(MIB, 0), worker.cuStreamCreate(OUT, 1)
    add_one = partial(worker.launch, "sim_add", address, 1, 1, stream=stream)
    if has_graph:
        worker.cuStreamBeginCapture_v2(stream, 0)
        add_one()
        graph = worker.cuGraphInstantiateWithFlags(OUT, worker.cuStreamEndCapture(stream, OUT), 0)
        add_one = partial(worker.cuGraphLaunch, graph, stream)
    reclaimer = run.start(
        "sh", "-ec", 'for _ in $(seq 200); do "$0" reclaim --force >/dev/null; done', GPUSLICE
    )
    chance, steps = random.Random(1), 0
    while reclaimer.process.poll() is None:
        worker.do(f"scratch = torch.empty({chance.randrange(1, 8) * 10 * MIB})")
        scratch = worker.do("scratch.data_ptr()")
        worker.launch("sim_recurse", scratch, 10)
        worker.launch("sim_spin", chance.randrange(2))
        add_one()
        steps += 1
        assert (worker.read(scratch), worker.read(address)) == (55, steps)
        # The program's own pause between steps.
        worker.do(f"time.sleep({chance.random() / 200})")
    assert reclaimer.wait() == 0
    taken = [run.counters()["reclaims"][step]["count"] > 0 for step in ("caches", "shrink", last)]
    assert taken == [not has_graph, True, True]
    assert worker.errors == ""
    run.await_exact()
