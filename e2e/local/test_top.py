"""`gpuslice top` in a real terminal."""

import os
import re
import signal
import sys

import pytest
from kit import proc
from kit.hoarding import hoarder
from kit.sizes import BUDGET, CONTEXT, GIB, MIB, STACKS
from kit.terminal import Terminal
from kit.waiting import eventually, wait_for, wait_until
from kit.worker import OUT, OutOfMemory


def watching(run, command="gpuslice top", **size):
    """A terminal outside the run, as a user's second one is."""
    terminal = Terminal(run.machine, env={"GPUSLICE_DIR": str(run.folder)}, **size)
    terminal.enter(f'before=$(stty -g); {command}; echo "status $?"')
    terminal.await_text("STATE")
    return terminal


def tops(host):
    return [pid for pid in host.processes() if proc.arguments(pid)[1:] == ["top"]]


def assert_given_back(terminal, status):
    terminal.await_match(f"status {status}$")
    assert (terminal.ask("alternate_on"), terminal.ask("cursor_flag")) == ("0", "1")
    terminal.enter('[ "$before" = "$(stty -g)" ]; echo "changed $?"')
    assert terminal.await_match(r"^changed (\d)")[1] == "0"


def test_each_cards_bar_is_in_proportion_to_what_the_card_counts(simulate):
    machine = simulate(cards="16Gi,16Gi")
    run = machine.run(cards=2)
    terminal = watching(run)
    terminal.await_text("no process has started CUDA yet")
    run.worker(device=1).allocate(GIB)
    used = machine.used(1)
    bar = terminal.await_match(rf"^card 1 (\S+) {used // MIB} MiB of 2048 MiB, peak")[1]
    cell = BUDGET / len(bar)
    assert re.fullmatch("▓+█+░+", bar)
    assert bar.count("▓") * cell == pytest.approx(CONTEXT, abs=cell)
    assert bar.count("░") * cell == pytest.approx(BUDGET - used, abs=cell)
    terminal.await_match(rf"^card 0 ░{{{len(bar)}}} +0 MiB of 2048 MiB")


def test_it_says_why_each_process_is_in_its_state_and_lists_what_was_taken(machine):
    run = machine.run(memory=3 * GIB)
    sleeper, pinned = run.worker(), run.worker()
    pinned.cuMemAllocManaged(OUT, 2 * MIB, 1)
    terminal = watching(run)
    terminal.await_match(rf"{sleeper.pid} +idle .* will park if room is needed +python")
    run.park(sleeper)
    terminal.await_match(rf"{sleeper.pid} +parked .* 0 MiB +{CONTEXT // MIB} MiB is in host memory")
    terminal.await_match(rf"{pinned.pid} +shrunk .* cannot park: managed-memory")
    terminal.await_text(f"pid {pinned.pid} cannot be parked: it has managed memory")
    terminal.await_match(rf"ago +park +freed {(CONTEXT - STACKS) // MIB} MiB \(pid {sleeper.pid}\)")
    sleeper.allocate(MIB)
    terminal.await_match(rf"ago +wake +1 in \d+ ms \(pid {sleeper.pid}\)")


def test_it_lists_an_out_of_memory_that_was_avoided_and_one_that_was_not(run):
    hoarder(run, 900 * MIB)
    worker, terminal = run.worker(), watching(run)
    worker.allocate(900 * MIB)
    terminal.await_match(r"ago +caches +freed 900 MiB")
    terminal.await_match(r"ago +wait +out-of-memory avoided: 1 in")
    with pytest.raises(OutOfMemory):
        worker.allocate(2 * BUDGET)
    terminal.await_match(r"ago +refused +out-of-memory suffered: 1")
    terminal.await_text("out-of-memory avoided 1, suffered 1   taken back 900 MiB")
    terminal.resize(40, 30)
    terminal.await_match(r"caches +freed 900 MiB$")


CALLER = """
import gpuslice, numpy
model = gpuslice.model("doubler")
while True:
    model(numpy.ones((1, 4)))
"""


def test_it_shows_the_engines_models_and_how_fast_they_answer(machine, tmp_path):
    (tmp_path / "made.py").write_text("def doubler():\n    return lambda rows: rows * 2\n")
    run = machine.run(model="doubler=made:doubler", env={"PYTHONPATH": str(tmp_path)})
    terminal = watching(run)
    terminal.await_match(r"^unloaded .* doubler$")
    caller = run.start(sys.executable, "-c", CALLER)
    terminal.await_match(r"^ready +cpu .* [1-9]\d* +1\.0 +doubler$")
    caller.kill()

    def shows_every_request():
        requests = terminal.await_match(r"^ready .* (\d+) +0 +doubler$")[1]
        engine = run.status().get("engine")
        assert engine and int(requests) == engine["models"][0]["requests"]

    eventually(shows_every_request)


def test_it_warns_of_a_sidecar_that_is_down(run):
    terminal = watching(run)
    run.take_sidecar_down()
    terminal.await_match("^the sidecar is down")


def test_a_narrow_terminal_loses_columns_and_no_digit_and_a_tiny_one_does_no_harm(run):
    worker = run.worker()
    terminal = watching(run, width=140)
    for width, height, row in [
        (140, 30, rf"{worker.pid} +idle +\d+s +518 MiB +518 MiB +0 MiB +\d+ MiB +will park"),
        (80, 24, rf"{worker.pid} +idle +518 MiB +will park if room is needed +python"),
        (40, 12, rf"{worker.pid} +idle +518 MiB +python"),
        (20, 4, r"^card 0 ▓+░+  26%\nSTATE +ON CARDS\nidle +518 MiB$"),
        (10, 3, "^▓+░+  26%\nSTATE\nidle$"),
        (1, 1, r"\A\n\Z"),
        (80, 24, "q quits"),
    ]:
        terminal.resize(width, height)
        terminal.await_match(row)


def test_processes_that_do_not_fit_can_be_scrolled_to(machine):
    run = machine.run(memory=8 * GIB)
    workers = [run.worker() for _ in range(7)]
    for rank, worker in enumerate(workers):
        worker.allocate((7 - rank) * 2 * MIB)
    terminal = watching(run, height=10)
    for keys, first in [((), 0), (("Down",), 1), (("End", "Down"), 2), (("k",), 1), (("PPage",), 0)]:
        if keys:
            terminal.press(*keys)
        terminal.await_match(rf"^{first + 1} to {first + 5} of 7.*\n\n.*PID.*\n +{workers[first].pid} ")


@pytest.mark.parametrize("key", ["q", "Escape", "C-c"])
def test_a_key_ends_it_and_the_terminal_is_as_it_was(run, key):
    terminal = watching(run)
    assert (terminal.ask("alternate_on"), terminal.ask("cursor_flag")) == ("1", "0")
    terminal.press(key)
    assert_given_back(terminal, 0)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
def test_a_signal_ends_it_and_the_terminal_is_as_it_was(host, run, number):
    # bash would mend the settings itself after a death by signal, so another shell stands between.
    terminal = watching(run, "sh -c 'gpuslice top; exit $?'")
    os.kill(*tops(host), number)
    assert_given_back(terminal, 128 + number)


def test_it_gives_the_terminal_back_while_it_is_suspended(run):
    terminal = watching(run)
    terminal.press("C-z")
    assert_given_back(terminal, 128 + signal.SIGTSTP)
    terminal.enter('fg; echo "status $?"')
    terminal.await_text("q quits")
    terminal.press("q")
    assert_given_back(terminal, 0)


def test_it_ends_with_the_run(machine, host):
    run = machine.run()
    terminal = watching(run)
    (command,) = (
        pid for pid in proc.having("GPUSLICE_DIR", str(run.folder)) if proc.arguments(pid) == ["cat"]
    )
    os.kill(command, signal.SIGKILL)
    terminal.await_text("the run has ended")
    assert_given_back(terminal, 0)


def test_it_ends_when_its_terminal_goes_even_with_no_signal(host, run):
    terminal = watching(run, "setsid --wait gpuslice top")
    wait_until(lambda: tops(host), "top")
    terminal.tmux("kill-session")
    wait_for(lambda: tops(host), [])


def test_no_color_leaves_the_shades(run):
    run.worker()
    for command, coloured in [("gpuslice top", True), ("NO_COLOR=1 gpuslice top", False)]:
        terminal = watching(run, command)
        terminal.await_match("▓+░+")
        assert ("\x1b[38;5;" in terminal.tmux("capture-pane", "-p", "-e")) == coloured


def test_with_no_terminal_it_prints_the_status_once_and_says_why(run):
    def printed():
        done = run.gpuslice("top")
        assert done.returncode == 0 and "kubectl exec -it" in done.stderr, done
        return done.stdout

    # Either may catch the sidecar off the CPU, and say that it is down.
    wait_until(lambda: printed() == run.status_text(), lambda: f"status's text, and not\n{printed()}")


def test_with_no_grant_it_says_so_and_leaves_the_terminal_alone(host, tmp_path):
    terminal = Terminal(host, env={"GPUSLICE_DIR": str(tmp_path)})
    terminal.enter('before=$(stty -g); gpuslice top; echo "status $?"')
    terminal.await_text("gpuslice: cannot open")
    assert_given_back(terminal, 1)
