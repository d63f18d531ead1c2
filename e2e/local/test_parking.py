"""Steps 2 and 4 of the ladder: shrinking, parking, and the wake at the next call."""

import pytest
from kit.sizes import BUDGET, CONTEXT, GIB, MIB, STACKS
from kit.stalls import Gate
from kit.takers import TAKERS
from kit.waiting import FOREVER, wait_for, wait_until
from kit.worker import OUT, OutOfMemory

# The twentieth Fibonacci number, which `sim_recurse` needs a stack for.
FIBONACCI = 20, 6765


def assert_recursion_works(worker, address):
    worker.launch("sim_recurse", address, FIBONACCI[0])
    assert worker.read(address) == FIBONACCI[1]


def test_a_small_shortage_only_shrinks_and_the_next_launch_has_its_stack_back(run):
    idle, worker = run.worker(), run.worker()
    address = idle.allocate(2 * MIB)
    block = worker.allocate(BUDGET - 2 * CONTEXT + 100 * MIB)
    assert run.machine.held_by(idle) == CONTEXT - STACKS + 2 * MIB
    run.await_state(idle, "shrunk")
    worker.free(block)
    assert_recursion_works(idle, address)
    assert run.machine.held_by(idle) == CONTEXT + 2 * MIB
    assert run.machine.peak() <= BUDGET


def test_a_large_shortage_shrinks_and_then_parks_and_the_data_comes_back(parking):
    idle = parking.worker()
    address = idle.keep(GIB, 7)
    parking.worker().allocate(1500 * MIB)
    assert parking.machine.held_by(idle) == 0
    parking.await_state(idle, "parked")
    assert parking.entry(idle)["cards"][0]["away"] == CONTEXT + GIB
    wait_for(lambda: parking.counters()["reclaims"]["park"], {"count": 1, "bytes": CONTEXT + GIB - STACKS})
    assert idle.read(address) == 7
    assert_recursion_works(idle, address)
    assert parking.await_exact() == CONTEXT + GIB
    assert parking.machine.peak() <= BUDGET


def test_the_longest_idle_is_parked_and_nobody_else(machine):
    run = machine.run(memory=4 * GIB, swap="false")
    recent, oldest = run.worker(), run.worker()
    # Only a park is left to them, since one that is slow at a cheaper step is passed over. Their agents have
    # also noticed all their calls once they have answered.
    run.reclaim("shrink")
    worker, shrunk = run.worker(), CONTEXT - STACKS
    run.await_idle(oldest, 0.5)
    recent.cuCtxSynchronize()

    def is_noticed():
        idle = {entry["pid"]: entry["idle_seconds"] for entry in run.status()["processes"]}
        return idle[recent.pid] < idle[oldest.pid] - 0.25

    wait_until(is_noticed, "the call to be noticed")
    # Now either could be parked.
    run.await_idle(recent, 0.3)
    worker.allocate(4 * GIB - CONTEXT - shrunk - 100 * MIB)
    # One shortage is not sustained pressure, so nobody is parked ahead of demand afterwards.
    run.await_idle(worker, 0.3)
    assert (machine.held_by(oldest), machine.held_by(recent)) == (0, shrunk)


@pytest.mark.parametrize("kind", ["plain", "array", "mapped", "stream_ordered", "graph_node", "stack"])
def test_memory_of_each_kind_leaves_the_card_and_returns_with_its_charge(parking, kind):
    worker = parking.worker()
    give_back = TAKERS[kind](worker, 256 * MIB)
    before = parking.await_exact()
    parking.park(worker)
    assert parking.charged() == 0
    worker.launch("sim_nop")
    assert parking.await_exact() == before
    give_back()
    assert parking.await_exact() <= before - 250 * MIB


def test_a_request_that_no_eviction_could_satisfy_is_refused_at_once_and_evicts_nobody(machine):
    run = machine.run(max_wait=FOREVER)
    idle = run.worker()
    run.await_idle(idle, 0.3)
    with pytest.raises(OutOfMemory):
        run.worker().allocate(BUDGET - CONTEXT + MIB)
    assert machine.held_by(idle) == CONTEXT


def test_threads_that_call_a_parked_process_together_wake_it_once(simulate):
    run = simulate(restore_ms=200).run()
    worker = run.worker()
    address = worker.keep(GIB, 7)
    worker.do("from concurrent.futures import ThreadPoolExecutor; context = call('cuCtxGetCurrent', None)[1]")
    worker.do(
        f"def read(_): call('cuCtxSetCurrent', context); return call('cuMemcpyDtoH_v2', None, {address}, 4)"
    )
    run.park(worker)
    assert worker.do("list(ThreadPoolExecutor(8).map(read, range(8)))") == [[0, 7]] * 8
    assert run.counters()["wakes"] == 1


def test_a_call_that_comes_during_a_park_waits_for_it_and_succeeds(simulate, tmp_path):
    run, gate = simulate(checkpoint_ms=500).run(), Gate("cuCheckpointProcessCheckpoint", tmp_path)
    worker = run.worker(env=gate.env)
    address = worker.keep(GIB, 7)
    run.begin_reclaim()
    run.await_state(worker, "parking")
    worker.begin_call("cuMemcpyDtoH_v2", OUT, address, 4)
    gate.open()
    assert worker.end_call() == 7


def test_a_parked_process_exits_cleanly_though_there_is_no_room_to_wake(run):
    parked = run.worker()
    parked.allocate(GIB)
    run.park(parked)
    run.busy_worker(1400 * MIB)
    done = parked.finish()
    assert (done.returncode, done.stderr) == (0, "")
    assert run.machine.peak() <= BUDGET


def test_a_wake_with_no_room_in_the_budget_is_out_of_memory_and_works_later(machine):
    run = machine.run(max_wait="500ms")
    parked = run.worker()
    address = parked.keep(GIB, 7)
    run.park(parked)
    busy = run.busy_worker(GIB)
    with pytest.raises(OutOfMemory):
        parked.read(address)
    assert (run.state(parked), run.await_exact()) == ("parked", CONTEXT + GIB)
    busy.kill()
    assert parked.read(address) == 7
    assert machine.peak() <= BUDGET


@pytest.mark.parametrize("sidecar", ["up", "down"])
def test_a_wake_on_a_card_that_a_stranger_filled_is_out_of_memory_and_works_later(machine, sidecar):
    run = machine.run(max_wait="500ms")
    parked = run.worker()
    address = parked.keep(GIB, 7)
    run.park(parked)
    if sidecar == "down":
        run.take_sidecar_down()
    stranger = machine.worker()
    stranger.allocate(15 * GIB)
    with pytest.raises(OutOfMemory):
        parked.read(address)
    assert (run.state(parked), run.charged()) == ("parked", 0)
    stranger.kill()
    assert parked.read(address) == 7


def test_a_shrunk_process_on_a_card_that_a_stranger_filled_is_refused_a_launch_and_works_later(run):
    worker = run.worker()
    address = worker.allocate(MIB)
    run.reclaim("shrink")
    stranger = run.machine.worker()
    stranger.allocate(stranger.free_and_total()[0])
    with pytest.raises(OutOfMemory):
        assert_recursion_works(worker, address)
    stranger.kill()
    assert_recursion_works(worker, address)


def test_nvml_polling_neither_keeps_a_process_awake_nor_wakes_it_nor_blocks(run):
    monitored = run.worker()
    monitored.allocate(GIB)
    monitored.poll_nvml()
    run.worker().allocate(1400 * MIB)
    polls = monitored.do("len(repeated)")
    wait_until(lambda: monitored.do("len(repeated)") > polls + 60, "more polls")
    assert monitored.do("[*{code for code, _ in repeated}]") == [0]
    assert monitored.nvml_memory()["used"] == run.machine.used() == CONTEXT + 1400 * MIB
    assert (run.state(monitored), run.counters()["wakes"]) == ("parked", 0)


def test_an_nvml_query_that_is_new_to_a_parked_process_is_answered(run):
    worker = run.worker()
    run.park(worker)
    worker.nvmlInit_v2()
    card = worker.nvmlDeviceGetHandleByIndex_v2(0, OUT)
    assert worker.nvmlDeviceGetMinorNumber(card, OUT) == 0


@pytest.mark.parametrize("depth", ["shrink", "park"])
def test_a_process_that_the_driver_took_past_the_budget_still_wakes(run, depth):
    worker = run.worker()
    address = worker.keep(BUDGET - CONTEXT, 7)
    worker.cuModuleLoadData(OUT, f".global .b8 table[{300 * MIB}];")
    run.reclaim(depth)
    assert run.machine.held_by(worker) <= BUDGET + 300 * MIB - STACKS
    assert worker.read(address) == 7
    assert_recursion_works(worker, address)


def test_two_that_take_turns_quickly_are_served_however_often_they_were_parked(machine):
    run = machine.run(max_wait="3s", swap="false")
    workers = [run.worker(), run.worker()]
    addresses = [worker.keep(GIB, word) for word, worker in enumerate(workers)]
    for turn in range(10):
        assert workers[turn % 2].read(addresses[turn % 2]) == turn % 2
    assert run.counters()["wakes"] == 10


def test_under_sustained_pressure_an_idle_process_is_parked_with_nobody_waiting(parking):
    workers = [parking.worker() for _ in range(2)]
    addresses = [worker.keep(GIB, 7) for worker in workers]
    for turn in range(3):
        workers[turn % 2].read(addresses[turn % 2])
    wait_until(lambda: parking.machine.used() == 0, "the last one to be parked too")


def test_a_child_of_a_parked_process_gets_known_answers_and_errors_but_never_blocks(run):
    worker = run.worker()
    worker.nvmlInit_v2()
    assert worker.nvmlDeviceGetCount_v2(OUT) == 1
    run.park(worker)
    asked_before, new = "call('nvmlDeviceGetCount_v2', None)", "call('nvmlSystemGetCudaDriverVersion', None)"
    calls = f"[{asked_before}, {new}, call('cuInit', 0)]"
    assert worker.do(f"fork({calls!r})")[1] == [[0, 1], [1, 0], [3, None]]
