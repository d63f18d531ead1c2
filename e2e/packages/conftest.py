"""Fixtures. Every package is built by its make target, and installed outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest
from kit.compiler import build
from kit.filling import assert_held_to_the_budget
from kit.paths import ROOT
from kit.run import UNDER_BUDGET


@pytest.fixture(scope="session")
def tool():
    """Runs a build tool or an installer with the user's own settings. Returns what it printed."""

    def run(*command, env=None, status=0):
        variables = {**os.environ, **(env or {})}
        done = subprocess.run([*map(str, command)], env=variables, capture_output=True, text=True, cwd="/")
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout if status == 0 else done.stdout + done.stderr

    return run


@pytest.fixture(scope="session")
def make(tool, tmp_path_factory):
    """Returns the one file that a target writes."""

    def made(target, *settings, env=None):
        folder = tmp_path_factory.mktemp(f"made {target}")
        tool("make", "-C", ROOT, target, f"PACKAGES={folder}", *settings, env=env)
        (package,) = folder.iterdir()
        return package

    return made


@pytest.fixture(scope="session")
def version(tool):
    return tool("make", "--silent", "-C", ROOT, "version").strip()


@pytest.fixture
def pip(tool, tmp_path):
    """The pip of a new environment, which is `pip.prefix`."""

    def run(*arguments, **options):
        return tool(sys.executable, "-m", "pip", "--python", run.prefix / "bin/python", *arguments, **options)

    run.prefix = tmp_path / "my env"
    tool(sys.executable, "-m", "venv", "--without-pip", run.prefix)
    return run


@pytest.fixture(scope="session")
def repository(tool, tmp_path_factory):
    """A repository of the files here that git does not ignore."""
    repository = tmp_path_factory.mktemp("repository")
    for name in tool("git", "-C", ROOT, "ls-files", "-z", "-co", "--exclude-standard").split("\0"):
        if (ROOT / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name)
    git = ("git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@localhost")
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=All"]):
        tool(*git, *step)
    return repository


@pytest.fixture(scope="session")
def assert_whole_client():
    """The names in an archive include every file of the Python package, and nothing compiled."""

    def sources(names):
        own = [name for name in names if name.endswith((".py", "py.typed")) and "/_bundled/" not in name]
        return {name.rpartition("gpuslice/")[2] for name in own}

    def check(names):
        assert sources(names) == sources(map(str, (ROOT / "sidecar/python/gpuslice").rglob("*")))
        assert not any("__pycache__" in name for name in names)

    return check


@pytest.fixture
def assert_it_works(machine, version):
    """What was installed under a prefix holds a program to its budget, with no file of the checkout."""

    def check(prefix, python):
        gpuslice = prefix / "bin/gpuslice"
        assert ROOT not in gpuslice.resolve().parents
        assert machine.output(gpuslice, "--version") == f"gpuslice {version}\n"
        run = (gpuslice, *UNDER_BUDGET[1:])
        filler = build("linked", "-lcuda")
        assert_held_to_the_budget(machine, machine.execute(*run, filler, cwd="/"))
        assert f"{prefix}/lib/libgpuslice.so" in machine.output(*run, "cat", "/proc/self/maps")
        where = "import gpuslice, os; print(os.path.realpath(gpuslice.__file__))"
        assert machine.output(*run, python, "-B", "-c", where, cwd="/").startswith(f"{prefix}/")
        # Without this library the engine would still answer, only more slowly.
        machine.output(*run, python, "-B", "-c", "import gpuslice._native as n; assert n.library()", cwd="/")

    return check
