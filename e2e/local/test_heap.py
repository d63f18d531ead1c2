"""Host memory: an idle heap goes back to the kernel, and a program's own allocator keeps working."""

import ctypes.util
import sys
from functools import partial

import pytest
from kit import proc
from kit.filling import assert_held_to_the_budget
from kit.packages import require
from kit.run import UNDER_BUDGET
from kit.sizes import MIB
from kit.waiting import wait_until

# What programs/heap.c fills.
HEAP = 300 * MIB


def with_a_freed_heap(place, program, owner="glibc", launcher=(), **options):
    child = place.start(*launcher, program, **options)
    assert child.line() == owner
    assert proc.resident(child.pid) > HEAP
    assert child.ask() == "freed"
    return child


def assert_ends_well(child):
    done = child.finish()
    assert (done.returncode, done.stderr) == (0, "")


def test_an_idle_heap_is_trimmed_with_no_card_and_no_driver_unless_reclaim_is_off(host, build):
    runs = [
        host.run(memory=None, cards=0, idle_after="200ms", reclaim=depth) for depth in ("off", "processes")
    ]
    untouched, trimmed = (with_a_freed_heap(run, build("heap")) for run in runs)
    wait_until(lambda: proc.resident(trimmed.pid) < HEAP // 10, "the trim")
    assert proc.resident(untouched.pid) > HEAP
    assert "no cards" in runs[1].status_text()
    assert_ends_well(trimmed)


# The kernel's figure for a process's peak outlasts an exec.
LARGER_LAUNCHER = [
    sys.executable,
    "-c",
    f"import os, sys; b'x' * {2 * HEAP}; os.execv(sys.argv[1], ['heap'])",
]


@pytest.mark.parametrize("launcher", [[], LARGER_LAUNCHER], ids=["directly", "by a larger program"])
def test_gpuslice_reclaim_trims_a_heap_and_counts_it(host, build, launcher):
    run = host.run(memory=None, cards=0, step_timeout="10s")
    child = with_a_freed_heap(run, build("heap"), launcher=launcher)
    before = proc.resident(child.pid)
    run.reclaim("caches")
    freed = before - proc.resident(child.pid)
    assert freed > 0.9 * HEAP
    assert run.counters()["reclaims"]["trim"]["bytes"] == pytest.approx(freed, rel=0.05)
    assert_ends_well(child)


ALLOCATORS = {
    "jemalloc": ("jemalloc", "libjemalloc2"),
    "tcmalloc": ("tcmalloc_minimal", "libtcmalloc-minimal4"),
}


@pytest.fixture(params=ALLOCATORS)
def allocator(request):
    """An allocator's name, and its library's."""
    name, package = ALLOCATORS[request.param]
    return request.param, require(ctypes.util.find_library(name), package)


@pytest.mark.parametrize("how", ["linked", "{allocator}:{shim}", "{shim}:{allocator}"])
def test_a_programs_own_allocator_serves_it_and_survives_a_trim(run, build, allocator, how):
    name, library = allocator
    # Starting CUDA gives it an agent even where the shim sees none of its allocations.
    heap = partial(build, "heap", "-DSTART_CUDA", "-lcuda")
    if how == "linked":
        child = with_a_freed_heap(run, heap(f"-l:{library}"), name)
    else:
        preload = how.format(allocator=library, shim=run.environment["LD_PRELOAD"])
        child = with_a_freed_heap(run, heap(), name, env={"LD_PRELOAD": preload})
    assert run.entry(child) and "did not answer" not in run.reclaim("caches")
    assert_ends_well(child)


@pytest.mark.parametrize("how", ["linked", "preloaded"])
def test_a_cuda_program_with_its_own_allocator_is_held_to_the_budget(machine, build, allocator, how):
    _, library = allocator
    options, env = ([f"-l:{library}"], {}) if how == "linked" else ([], {"LD_PRELOAD": library})
    done = machine.execute(*UNDER_BUDGET, build("linked", "-lcuda", *options), env=env)
    assert_held_to_the_budget(machine, done)


def test_the_agent_does_not_keep_a_process_whose_own_threads_have_ended(run, build):
    done = run.execute(build("orphan"))
    assert (done.returncode, done.stdout.split()) == (0, ["Threads:", "2"])


def test_once_cuda_starts_new_goes_straight_to_the_programs_allocator(run, build):
    cxx = require(ctypes.util.find_library("stdc++"), "libstdc++6")
    if "NOW" in run.output("sh", "-c", 'readelf -d "$(cc -print-file-name="$0")"', cxx):
        pytest.skip("this C++ library is bound read-only, which the shim leaves alone")
    assert run.output(build("newer", "-lcuda", f"-l:{cxx}")).split() == ["shim", "libc.so.6"]
