"""The library and the binary fit old and bare images."""

import re
import shutil

import pytest
from kit.packages import require
from kit.paths import FUNCTIONS, GPUSLICE, PROGRAMS, SHIM
from kit.run import UNDER_BUDGET
from kit.sizes import MIB

GLIBC = {"libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1", "ld-linux-x86-64.so.2"}
INTERPOSED = {
    "dlsym",
    *("unshare", "setns"),
    "__asan_default_options",
    *("execl", "execle", "execlp", "execv", "execve", "execvp", "execvpe", "fexecve"),
    *("posix_spawn", "posix_spawnp", "execveat", "system", "popen"),
    *("malloc", "calloc", "aligned_alloc", "posix_memalign"),
}

both = pytest.mark.parametrize("path", [SHIM, GPUSLICE], ids=lambda path: path.name)


@both
def test_it_needs_no_glibc_after_2_17_and_no_private_symbol(host, path):
    versions = re.findall(r"Name: (\S+)\s+Flags", host.output("readelf", "--version-info", path))
    assert versions and all(re.fullmatch(r"GLIBC_[\d.]+", version) for version in versions)
    assert max(tuple(map(int, version[6:].split("."))) for version in versions) <= (2, 17)


@both
def test_it_links_to_nothing_but_glibc(host, path):
    needed = set(re.findall(r"\(NEEDED\).*\[(.*)\]", host.output("readelf", "--dynamic", path)))
    assert "libc.so.6" in needed and needed <= GLIBC


def test_the_library_is_under_1_mib():
    assert SHIM.stat().st_size < MIB


def test_the_library_exports_only_what_it_interposes(host):
    table = {line.split()[0] for line in FUNCTIONS.read_text().splitlines() if line and line[0] != "#"}
    exported = {line.split()[-1] for line in host.output("nm", "-D", "--defined-only", SHIM).splitlines()}
    assert exported == table | INTERPOSED


@pytest.mark.parametrize("call", ["hooked", "gated"])
def test_the_programs_unwinder_passes_through_the_library(machine, build, call):
    stack = machine.output(*UNDER_BUDGET, build("unwinder", "-lcuda", "-rdynamic"), call)
    assert re.search(r"libcuda.*libgpuslice.*\(main\+", stack, re.DOTALL), stack


@pytest.mark.parametrize("option", ["-static", "-fsanitize=address"])
def test_a_static_or_sanitized_program_still_runs(machine, build, option):
    done = machine.execute(*UNDER_BUDGET, build("hello", option))
    assert (done.returncode, done.stdout, done.stderr) == (0, "hello\n", "")


def test_a_musl_program_still_runs(machine, tmp_path):
    machine.output(
        require(shutil.which("musl-gcc"), "musl-tools"), PROGRAMS / "hello.c", "-o", tmp_path / "hello"
    )
    done = machine.execute(*UNDER_BUDGET, tmp_path / "hello")
    assert (done.returncode, done.stdout) == (0, "hello\n"), done.stderr


def test_with_no_driver_a_shell_runs_and_finds_no_cuda(driverless):
    preload = {"LD_PRELOAD": str(SHIM)}
    done = driverless.execute("bash", "-c", "ls -d / | cat", env=preload)
    assert (done.returncode, done.stdout, done.stderr) == (0, "/\n", "")
    worker = driverless.python(env=preload)
    assert worker.do("[hasattr(library(None), name) for name in ('cuInit', 'nvmlInit_v2')]") == [False, False]
