"""The fixtures of every suite. Each test has simulated cards of its own, and leaves no process behind."""

import ctypes.util
import functools

import pytest

pytest.register_assert_rewrite("kit")

from kit import compiler  # noqa: E402
from kit.engine import EngineRun  # noqa: E402
from kit.machine import Host  # noqa: E402
from kit.paths import DRIVER  # noqa: E402

# How many of a failed test's processes are shown, counted from the last to start.
SHOWN = 20


def pytest_configure(config):
    config.addinivalue_line("markers", "alone: would starve its neighbours, so the suites run it by itself")


@pytest.fixture(scope="session")
def hosts():
    """Each test's host. Detached processes end while later tests run, and all must have by the last."""
    hosts = []
    yield hosts
    for host in hosts:
        host.await_the_end()


@pytest.fixture
def host_environment():
    """A suite overrides this to give its processes more than PATH."""
    return None


@pytest.fixture
def host(hosts, host_environment):
    hosts.append(Host(host_environment))
    yield hosts[-1]
    hosts[-1].close()


@pytest.fixture
def simulate(host):
    """Makes a machine from the simulator's settings."""
    if not DRIVER.exists():
        pytest.exit(f"{DRIVER} is missing: run `make dist simulator`", returncode=1)
    return host.simulate


@pytest.fixture
def machine(simulate):
    return simulate()


@pytest.fixture
def run(machine):
    return machine.run()


@pytest.fixture
def parking(machine):
    """A run with swap off, in which data leaves the card only by a park."""
    return machine.run(swap="false")


@pytest.fixture
def fenced(machine):
    """A run that reclaims nothing, so that what does not fit is refused at once."""
    return machine.run(reclaim="off")


@pytest.fixture
def serve(machine, tmp_path, monkeypatch):
    """Makes a run with declared models, in a folder of its own."""
    monkeypatch.chdir(tmp_path)
    return functools.partial(EngineRun, machine)


@pytest.fixture(scope="session")
def build():
    return compiler.build


@pytest.fixture
def faulty(run, build):
    """Makes a worker whose driver has these faults. local/programs/faulty_driver.c lists them."""

    def make(under=(), **faults):
        options = [f"-D{name.upper()}={value}" for name, value in faults.items()]
        library = build("faulty_driver", *compiler.SHARED, *options)
        return run.worker(env={"LD_AUDIT": str(library)}, under=under)

    return make


@pytest.fixture
def driverless(host):
    if ctypes.util.find_library("cuda"):
        pytest.skip("this machine has a real driver, which cannot be hidden")
    return host


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Shows what a failed test's processes printed."""
    try:
        return (yield)
    except BaseException:
        if host := getattr(item, "funcargs", {}).get("host"):
            notable = [child for child in host.children if child.errors or child.process.poll() != 0]
            for child in notable[-SHOWN:]:
                print(f"--- {child}".rstrip())
        raise
