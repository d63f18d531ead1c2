"""`gpuslice status` and the metrics say what the card says."""

import socket

import pytest
from kit.ports import free_port, scrape
from kit.run import run_command
from kit.sizes import BUDGET, CONTEXT, GIB, MIB
from kit.waiting import wait_until
from kit.worker import OUT_OF_MEMORY, OutOfMemory


def test_the_json_gives_each_process_what_the_card_gives_it(run):
    workers = {run.worker(): 100 * MIB, run.worker(): 300 * MIB}
    for worker, size in workers.items():
        worker.allocate(size)
    run.await_exact()
    report = wait_until(lambda: (read := run.status())["sidecar"] == "running" and read, "a running sidecar")
    card = run.machine.card()
    assert (report["reclaim"], len(report["processes"])) == ("processes", 2)
    of_the_card = {name: card[name] for name in ("uuid", "used", "peak")}
    no_loans = {"limit": BUDGET, "allowance": BUDGET, "lent": 0, "borrowed": 0, "standing": "served"}
    assert report["cards"] == [
        {**of_the_card, **no_loans, "budget": BUDGET, "context": 2 * CONTEXT, "away": 0, "swapped": 0}
    ]
    for worker, size in workers.items():
        entry = run.entry(worker)
        (holding,) = entry["cards"]
        assert entry["measured"] and entry["command"].startswith("python")
        assert (holding["context"], holding["allocated"]) == (CONTEXT, size)
        assert holding["total"] == run.machine.held_by(worker)


def test_the_text_names_the_card_and_each_holder(run):
    worker = run.worker()
    worker.allocate(100 * MIB)
    held = f"{run.await_exact() // MIB} MiB"
    lines = run.status_text().splitlines()
    assert f"{held} of 2048 MiB" in lines[0] and run.machine.card()["uuid"] in lines[0]
    (row,) = (line for line in lines if line.split()[0] == str(worker.pid))
    assert held in row and "python" in row


def test_status_takes_no_seat_and_no_memory(run):
    assert run.status()["processes"] == []
    assert run.machine.peak() == 0


def test_a_refusal_prints_one_line_that_says_who_holds_what(fenced):
    holder, asker = fenced.worker(), fenced.worker()
    holder.allocate(800 * MIB)
    # In one go, since the line is repeated after five seconds.
    assert asker.do(f"[call('cuMemAlloc_v2', None, {GIB})[0] for _ in range(20)]") == [OUT_OF_MEMORY] * 20
    (line,) = asker.errors.splitlines()
    assert f"(pid {holder.pid}) holds {fenced.machine.held_by(holder) // MIB} MiB" in line
    assert "1024 MiB" in line and "2048 MiB" in line
    assert fenced.counters()["refusals"] == 20


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


def test_the_metrics_follow_the_card_through_a_refusal_a_park_and_a_wake(machine):
    port = free_port()
    run = machine.run(metrics_addr=f"127.0.0.1:{port}", swap="false")
    worker, card = run.worker(), f'{{card="{machine.card()["uuid"]}"}}'
    address = worker.allocate(GIB)
    with pytest.raises(OutOfMemory):
        worker.allocate(GIB)
    held, metrics = run.await_exact(), scrape(port)
    names = ("budget", "used", "context")
    assert [metrics[f"{name}_bytes{card}"] for name in names] == [BUDGET, held, CONTEXT]
    assert metrics["refusals_total"] == 1

    run.park(worker)
    metrics = scrape(port)
    assert (metrics[f"used_bytes{card}"], metrics[f"away_bytes{card}"]) == (0, held)
    assert metrics['processes{state="parked"}'] == 1
    assert sum(metrics[f'reclaimed_bytes_total{{step="{step}"}}'] for step in ("shrink", "park")) == held

    worker.write(address, 1)
    assert scrape(port)["wakes_total"] == 1


def test_a_metrics_port_that_is_taken_is_refused_before_the_command_runs(machine, listener):
    address = f"127.0.0.1:{listener.getsockname()[1]}"
    done = machine.execute(*run_command(metrics_addr=address), "echo", "ran")
    assert (done.returncode, done.stdout) == (125, "")
    assert address in done.stderr
