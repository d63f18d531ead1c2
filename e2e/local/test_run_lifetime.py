"""How a run starts, what keeps it going, and what it leaves behind."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from kit import proc
from kit.filling import assert_held_to_the_budget
from kit.paths import GPUSLICE, SHIM
from kit.run import UNDER_BUDGET, servants
from kit.sizes import BUDGET, GIB
from kit.waiting import wait_for, wait_until


def await_removal(folder):
    wait_until(lambda: not folder.exists(), "the folder to go")
    wait_for(lambda: proc.having("GPUSLICE_DIR", str(folder)), [])


def install(folder):
    """A copy of the product. Returns `gpuslice run` from it, and its shim."""
    for part, source in (("bin", GPUSLICE), ("lib", SHIM)):
        (folder / part).mkdir(parents=True)
        shutil.copy(source, folder / part)
    return (folder / "bin/gpuslice", *UNDER_BUDGET[1:]), folder / "lib" / SHIM.name


@pytest.mark.parametrize("end", ["finish", "kill"])
def test_the_folder_and_the_sidecar_go_when_the_command_ends(machine, end):
    child = machine.start(*UNDER_BUDGET, "sh", "-c", 'echo "$GPUSLICE_DIR"; read line')
    folder = Path(child.line())
    assert folder.is_dir() and servants(folder, "sidecar")
    getattr(child, end)()
    await_removal(folder)


def test_a_child_that_outlives_the_command_keeps_its_limit(machine, build):
    script = 'exec 3<&0; (read line <&3; "$0") & echo "$GPUSLICE_DIR"'
    child = machine.start(*UNDER_BUDGET, "sh", "-c", script, build("linked", "-lcuda"))
    folder = Path(child.line())
    assert child.wait() == 0
    # Later runs are cleaned up meanwhile, so this one's sidecar has had the time to do the same.
    for _ in range(2):
        await_removal(Path(machine.output(*UNDER_BUDGET, "printenv", "GPUSLICE_DIR").strip()))
    assert servants(folder, "sidecar")
    assert_held_to_the_budget(machine, child.finish())
    await_removal(folder)


def test_an_interrupt_for_the_commands_group_spares_the_sidecar(machine):
    child = machine.start(*UNDER_BUDGET, "sh", "-c", 'trap "" INT; echo "$GPUSLICE_DIR"; exec cat')
    folder = child.line()
    ours = servants(folder, "sidecar") + servants(folder, "keep")
    assert len(ours) == 2 and child.pid not in map(os.getpgid, ours)


def test_a_killed_sidecar_is_started_again_and_reclaims(run):
    idle, first = run.worker(), run.sidecar()
    idle.allocate(GIB)
    os.kill(first, signal.SIGKILL)
    wait_until(lambda: run.sidecar() != first and run.status()["sidecar"] == "running", "another sidecar")
    run.worker().allocate(GIB)
    assert run.machine.held_by(idle) < GIB and run.machine.peak() <= BUDGET


def test_no_sidecar_is_started_again_for_a_folder_that_holds_only_another_runs_pipe(run):
    sidecar, folder = run.sidecar(), Path(run.folder)
    os.kill(sidecar, signal.SIGSTOP)
    shutil.rmtree(folder)
    folder.mkdir()
    os.mkfifo(folder / "pipe")
    os.kill(sidecar, signal.SIGKILL)
    wait_for(lambda: servants(run.folder, "keep") + servants(run.folder, "sidecar"), [])
    shutil.rmtree(folder)


def test_a_sidecar_can_print_far_more_than_a_pipe_holds(run):
    sidecar = run.sidecar()
    run.machine.output("dd", "if=/dev/zero", f"of=/proc/{sidecar}/fd/2", "bs=1M", "count=4")
    wait_for(lambda: (run.sidecar(), run.status()["sidecar"]), (sidecar, "running"))


def test_with_the_sidecar_down_the_budget_holds_and_status_says_so(run, build):
    run.take_sidecar_down()
    assert_held_to_the_budget(run.machine, run.execute(build("linked", "-lcuda")))
    assert "the sidecar is down" in run.status_text()


def test_a_run_inside_a_run_is_refused(run):
    done = run.gpuslice("run", "--memory", "8Gi", "--", "echo", "ran")
    assert (done.returncode, done.stdout) == (125, "")
    assert "already under the budget" in done.stderr


@pytest.mark.parametrize(
    "damage",
    [Path.unlink, lambda shim: shim.write_text("text"), lambda shim: os.truncate(shim, 8192)],
    ids=["missing", "not a library", "truncated"],
)
def test_a_shim_that_cannot_load_is_refused_and_the_command_never_runs(machine, tmp_path, damage):
    command, shim = install(tmp_path)
    damage(shim)
    done = machine.execute(*command, "echo", "ran")
    assert (done.returncode, done.stdout) == (125, "")
    (line,) = done.stderr.splitlines()
    assert SHIM.name in line


@pytest.mark.parametrize("name", ["my tools", "a:b", "$LIB"])
def test_an_install_path_that_the_loader_would_split_still_gives_the_limit(machine, build, tmp_path, name):
    command, _ = install(tmp_path / name)
    program = shutil.copy(build("linked", "-lcuda"), tmp_path / name / "my program")
    assert_held_to_the_budget(machine, machine.execute(*command, program, cwd=tmp_path / name))
