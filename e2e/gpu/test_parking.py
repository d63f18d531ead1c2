"""Parked processes hold nothing and wake intact, so more of them fit than the budget could hold."""

import statistics

import pytest
from kit.sizes import GIB, MIB, mib
from kit.watch import MODULE_OVERSHOOT, Peak, describe_counters, verdict
from kit.workload import START_PATIENCE

MAX_WAIT = 2
# PyTorch asks again after a refusal, and each of its calls may wait for the deadline.
LATEST_REFUSAL = 2 * MAX_WAIT + 2


def park(run, process):
    run.park(process)
    assert sum(card["total"] for card in run.entry(process)["cards"]) == 0


def spread(seconds):
    return f"{statistics.median(seconds):.3f} s ({min(seconds):.3f} to {max(seconds):.3f})"


@pytest.mark.timed
def test_a_parked_process_holds_nothing_and_wakes_with_its_data(machine, figure):
    with machine.baseline() as plain, machine.run(memory=4 * GIB) as run:
        equal, process = plain.workload("notebook"), run.workload("notebook")
        # With its context, each comes to about 1 GiB.
        equal.ready().ask("hold", 400 * MIB)
        checksum = process.ready().ask("hold", 400 * MIB)["sum"]
        figure(
            f"holds {mib(run.held()[process.pid])}; its equal without gpuslice {mib(plain.held()[equal.pid])}"
        )
        ours, drivers = [], []
        for _ in range(5):
            equal.ask("driver_checkpoint")
            drivers.append(equal.ask("driver_restore")["seconds"])
            park(run, process)
            ours.append(process.ask("synchronize")["seconds"])
            assert run.held()[process.pid] >= 400 * MIB, "the timed call was the one that woke it"
            assert process.ask("checksum")["sum"] == checksum
        ratio = statistics.median(ours) / statistics.median(drivers)
        figure(f"0 MiB while parked; wakes in {spread(ours)}; the driver's own restore {spread(drivers)}")
        figure(f"{ratio:.2f} x, target 1.15: {verdict(ratio, 1.15)}")
        park(run, process)
        process.quit()


@pytest.mark.parks
@pytest.mark.timeout(180)
def test_eight_notebooks_of_2_gib_take_turns_under_6_gib(machine, figure):
    budget = 6 * GIB
    with machine.run(memory=budget, swap="false") as run:
        notebooks = [run.workload("notebook") for _ in range(8)]
        with Peak(run) as peak:
            checksums = [notebook.ready().ask("hold", 2 * GIB)["sum"] for notebook in notebooks]
            answers = [notebook.ask("checksum") for notebook in notebooks]
        counters = run.counters()
        figure(
            f"NVML peak {mib(peak.size)}; a turn takes {spread([answer['seconds'] for answer in answers])}"
        )
        figure(describe_counters(counters))
        assert None not in checksums
        assert [answer["sum"] for answer in answers] == checksums
        assert counters["reclaims"]["park"]["count"] >= 6
        assert peak.size <= budget + MODULE_OVERSHOOT


def test_two_busy_notebooks_that_cannot_both_grow_are_refused_by_the_deadline(machine, figure):
    with machine.run(memory=6 * GIB, max_wait=f"{MAX_WAIT}s") as run:
        notebooks = [run.workload("notebook") for _ in range(2)]
        checksums = [notebook.ready().ask("hold", 2 * GIB)["sum"] for notebook in notebooks]
        for notebook in notebooks:
            notebook.ask("keep_busy")
        for notebook in notebooks:
            notebook.send("allocate", 2 * GIB)
        answers = [notebook.expect("allocate", LATEST_REFUSAL) for notebook in notebooks]
        figure(f"answered after {spread([answer['seconds'] for answer in answers])}; --max-wait {MAX_WAIT}s")
        assert [answer["granted"] for answer in answers] == [False, False]
        assert [notebook.ask("checksum")["sum"] for notebook in notebooks] == checksums


def test_a_wake_beside_a_busy_notebook_is_refused_and_succeeds_once_there_is_room(machine, figure):
    with machine.run(memory=2560 * MIB, max_wait=f"{MAX_WAIT}s") as run:
        sleeper, busy = run.workload("notebook"), run.workload("notebook")
        checksum = sleeper.ready().ask("hold", GIB)["sum"]
        park(run, sleeper)
        busy.ready().ask("hold", GIB)
        busy.ask("keep_busy")
        answer = sleeper.ask("checksum")
        figure(f"answered after {answer['seconds']:.1f} s; --max-wait {MAX_WAIT}s")
        assert answer["sum"] is None, "there was no room, so the call gets out-of-memory"
        busy.quit()
        assert sleeper.ask("checksum")["sum"] == checksum


@pytest.mark.parks
@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_two_notebooks_with_another_allocator_take_turns_and_exit_while_parked(machine, allocator, figure):
    with machine.run(memory=4 * GIB, swap="false") as run:
        notebooks = [run.workload("notebook", PYTORCH_CUDA_ALLOC_CONF=allocator) for _ in range(2)]
        for notebook in notebooks:
            notebook.ready().ask("hold", MIB)
        checksums = [notebook.ask("hold", 2 * GIB)["sum"] for notebook in notebooks]
        assert None not in checksums
        assert [notebook.ask("checksum")["sum"] for notebook in notebooks] == checksums
        counters = run.counters()
        figure(describe_counters(counters))
        assert counters["wakes"] >= 2 and counters["refusals"] == 0
        for notebook in notebooks:
            notebook.quit()


@pytest.mark.parks
def test_a_parked_process_wakes_with_the_sidecar_down(machine, figure):
    with machine.run(memory=4 * GIB) as run:
        process = run.workload("notebook")
        checksum = process.ready().ask("hold", 400 * MIB)["sum"]
        park(run, process)
        with run.sidecar_stopped():
            answer = process.ask("checksum")
        figure(f"answered after {answer['seconds']:.1f} s")
        assert (answer["sum"], process.errors) == (checksum, "")


def test_a_process_that_has_started_nccl_is_not_parked(machine):
    with machine.run(memory=4 * GIB) as run:
        process = run.workload("one_rank")
        process.expect("result", START_PATIENCE)
        run.reclaim()
        (entry,) = run.status()["processes"]
        assert "nccl-or-rdma" in entry["cannot_park"] and entry["state"] != "parked"
        process.quit()
