"""`gpuslice run` is like `env`: the command cannot tell that anything came before it."""

import os
import pty
import select
import signal
import sys

import pytest
from kit.run import UNDER_BUDGET
from kit.waiting import PATIENCE


def test_the_command_keeps_the_pid(machine):
    child = machine.start(*UNDER_BUDGET, "sh", "-c", "echo $$")
    assert child.line() == str(child.pid)


def test_the_streams_are_the_commands_alone_and_reach_their_end(machine):
    child = machine.start(*UNDER_BUDGET, "sh", "-c", "cat; echo complaint >&2")
    child.send("input")
    done = child.finish()
    assert (done.returncode, done.stdout, done.stderr) == (0, "input\n", "complaint\n")


def test_arguments_pass_unchanged(machine):
    words = ["--memory", "", "two words", "--", "-h"]
    assert machine.output(*UNDER_BUDGET, "printf", "%s\\n", *words).splitlines() == words


def test_the_command_keeps_its_terminal(machine):
    leader, follower = pty.openpty()
    with open(leader), open(follower):
        name = os.ttyname(follower)
        assert machine.output("sh", "-c", 'exec "$@" <"$0"', name, *UNDER_BUDGET, "tty") == f"{name}\n"


@pytest.mark.parametrize("status", [0, 1, 42])
def test_the_commands_exit_status_is_the_runs(machine, status):
    assert machine.execute(*UNDER_BUDGET, "sh", "-c", f"exit {status}").returncode == status


def test_a_command_that_cannot_be_executed_gives_126(machine, tmp_path):
    (tmp_path / "data").touch()
    done = machine.execute(*UNDER_BUDGET, tmp_path / "data")
    assert done.returncode == 126 and "data" in done.stderr


def test_a_command_that_is_not_found_gives_127(machine):
    done = machine.execute(*UNDER_BUDGET, "no-such-command")
    assert done.returncode == 127 and "no-such-command" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE, signal.SIGKILL])
def test_a_signal_ends_the_command_as_it_would_alone(machine, number):
    child = machine.start(*UNDER_BUDGET, "cat")
    child.ask()
    child.process.send_signal(number)
    assert child.wait() == -number


@pytest.mark.parametrize("name", ["SIGHUP", "SIGINT", "SIGPIPE", "SIGCHLD"])
def test_a_signal_that_was_ignored_or_blocked_stays_so(machine, build, name):
    def prepare():
        signal.signal(getattr(signal, name), signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

    observer = build("observer")
    alone = machine.output("env", observer, preexec_fn=prepare)
    assert machine.output(*UNDER_BUDGET, observer, preexec_fn=prepare) == alone


def test_the_command_has_no_child_that_it_did_not_start(machine):
    done = machine.execute(*UNDER_BUDGET, sys.executable, "-c", "import os; os.waitpid(-1, os.WNOHANG)")
    assert "ChildProcessError" in done.stderr


def test_the_command_gets_no_descriptor_that_it_was_not_given(machine):
    listing = ("ls", "/proc/self/fd")
    assert machine.output(*UNDER_BUDGET, *listing) == machine.output(*listing)


def test_a_pipe_that_the_command_closes_reaches_its_end_while_the_run_goes_on(machine):
    heard, told = os.pipe()
    script = f"echo word >&{told}; exec {told}>&- >&-; read line"
    child = machine.start(*UNDER_BUDGET, "bash", "-c", script, pass_fds=[told])
    os.close(told)
    with open(heard, "rb", buffering=0) as pipe:
        for stream, expected in ((pipe, b"word\n"), (pipe, b""), (child.process.stdout, b"")):
            assert select.select([stream], [], [], PATIENCE)[0]
            assert stream.read(100) == expected
    assert child.process.poll() is None
