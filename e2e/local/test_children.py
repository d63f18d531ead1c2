"""The limit is never silently absent, whatever environment a parent gives its children."""

import os
import signal

import pytest
from kit.compiler import SHARED
from kit.filling import assert_held_to_the_budget
from kit.run import UNDER_BUDGET, servants
from kit.sizes import BUDGET
from kit.waiting import wait_until
from kit.worker import OutOfMemory

FORMS = [
    *("execl", "execle", "execlp", "execv", "execve", "execveat", "execvp", "execvpe", "fexecve"),
    *("posix_spawn", "posix_spawnp", "vfork", "system", "popen"),
]


@pytest.fixture
def start_filler(machine, build):
    """Starts a program that fills the card, with only these variables and the driver's path."""

    def start(form, *variables):
        command = (build("starter"), form, build("linked", "-lcuda"), f"LD_LIBRARY_PATH={machine.driver}")
        return machine.execute(*UNDER_BUDGET, *command, *variables)

    return start


@pytest.mark.parametrize("form", FORMS)
def test_a_child_with_a_cleared_environment_is_held(machine, start_filler, form):
    assert_held_to_the_budget(machine, start_filler(form))


@pytest.mark.parametrize("form", FORMS)
def test_a_child_with_its_own_preload_keeps_that_and_is_held(machine, build, start_filler, form):
    done = start_filler(form, f"LD_PRELOAD={build('tracer', *SHARED)}")
    assert_held_to_the_budget(machine, done)
    assert "traced" in done.stdout


@pytest.mark.parametrize(
    "variables",
    [["LD_PRELOAD=", "GPUSLICE_DIR="], [f"NAME_{number}=value" for number in range(3000)]],
    ids=["emptied", "huge"],
)
def test_a_child_with_an_odd_environment_is_held(machine, start_filler, variables):
    assert_held_to_the_budget(machine, start_filler("vfork", *variables))


@pytest.mark.parametrize(
    "script", ['env -i LD_LIBRARY_PATH="$LD_LIBRARY_PATH" "$0"', 'unset LD_PRELOAD GPUSLICE_DIR; "$0"; true']
)
def test_an_entrypoint_script_that_drops_the_variables_is_held(machine, build, script):
    done = machine.execute(*UNDER_BUDGET, "bash", "-c", script, build("linked", "-lcuda"))
    assert_held_to_the_budget(machine, done)


def test_a_child_gets_nothing_but_the_runs_two_variables_added(run):
    seen = dict(line.split("=", 1) for line in run.output("env", "-i", "OWN=1", "env", "env").splitlines())
    assert seen == {"OWN": "1", **{name: run.environment[name] for name in ("LD_PRELOAD", "GPUSLICE_DIR")}}


def test_a_process_that_clears_its_own_environment_before_it_uses_cuda_is_held(run):
    worker = run.python()
    worker.do("os.environ.clear()")
    worker.use(0)
    with pytest.raises(OutOfMemory):
        worker.allocate(BUDGET)


def test_a_library_that_binds_past_the_shim_is_ended_when_it_passes_the_budget(machine, build):
    library, flags = build("linked", *SHARED, "-lcuda"), os.RTLD_NOW | os.RTLD_DEEPBIND
    script = 'echo "$GPUSLICE_DIR"; read line; exec "$@"'
    child = machine.start(*UNDER_BUDGET, "sh", "-c", script, "sh", build("load"), library, flags, "fill_card")
    (sidecar,) = servants(child.line(), "sidecar")
    # Or it could be ended before it has said anything.
    os.kill(sidecar, signal.SIGSTOP)
    assert "refused" in child.ask()
    os.kill(sidecar, signal.SIGCONT)
    wait_until(lambda: machine.used() <= BUDGET, "the card to be within the budget")
    assert machine.peak() <= BUDGET or "NOT held to the budget" in child.errors
