"""Every route to the driver leads through the budget, and finds what it would have found without gpuslice."""

import os
import re

import pytest
from kit.compiler import SHARED
from kit.filling import assert_held_to_the_budget
from kit.run import UNDER_BUDGET
from kit.sizes import BUDGET, CONTEXT, GIB
from kit.worker import OUT, OUT_OF_MEMORY

LOCAL = os.RTLD_NOW | os.RTLD_LOCAL
DLSYM = ["handle", "default", "next"]
PROC_ADDRESS = ["v1", "v2", "nested"]


def fill(machine, *command, **env):
    done = machine.execute(*UNDER_BUDGET, *command, env=env)
    assert_held_to_the_budget(machine, done)
    return done.stdout


@pytest.mark.parametrize("binding", ["-Wl,-z,lazy", "-Wl,-z,now", "-no-pie"])
def test_a_linked_program_is_held(machine, build, binding):
    fill(machine, build("linked", "-lcuda", binding))


@pytest.mark.parametrize("flags", [LOCAL, os.RTLD_LAZY | os.RTLD_GLOBAL], ids=["local", "global"])
def test_a_linked_library_that_is_opened_later_is_held(machine, build, flags):
    fill(machine, build("load"), build("linked", *SHARED, "-lcuda"), flags, "fill_card")


@pytest.mark.parametrize("route", DLSYM + PROC_ADDRESS)
def test_a_program_that_looks_functions_up_is_held(machine, build, route):
    fill(machine, build("lookup"), ROUTE=route)


@pytest.mark.parametrize("route", DLSYM)
def test_a_local_library_that_looks_functions_up_is_held(machine, build, route):
    fill(machine, build("load"), build("lookup", *SHARED, "-lcuda"), LOCAL, "fill_card", ROUTE=route)


@pytest.mark.parametrize("flags", ["0", "1", "2"], ids=["default", "legacy", "per-thread"])
@pytest.mark.parametrize("route", PROC_ADDRESS)
def test_a_function_asked_for_with_any_stream_flag_is_held(machine, build, route, flags):
    fill(machine, build("lookup"), ROUTE=route, FLAGS=flags)


@pytest.mark.parametrize("source", [("linked", "-lcuda"), ("lookup",)], ids=lambda source: source[0])
@pytest.mark.parametrize("when", ["dlopen", "start"])
def test_a_librarys_constructor_that_uses_cuda_is_held_and_does_not_deadlock(machine, build, source, when):
    library = build(*source, *SHARED, "-DIN_CONSTRUCTOR")
    if when == "dlopen":
        fill(machine, build("load"), library, LOCAL, ROUTE="v2")
    else:
        fill(machine, build("load", str(library)), library, LOCAL, ROUTE="v2")


def assert_every_call_was_traced(output):
    blocks, traced = map(int, re.search(r"(\d+) blocks.*traced (\d+)", output, re.S).groups())
    assert traced == blocks + 1


@pytest.mark.parametrize("order", ["{tracer}:{shim}", "{shim}:{tracer}"])
def test_a_preloaded_tracer_sees_every_call_and_the_program_is_held(run, build, order):
    preload = order.format(tracer=build("tracer", *SHARED), shim=run.environment["LD_PRELOAD"])
    done = run.execute(build("linked", "-lcuda"), env={"LD_PRELOAD": preload})
    assert_held_to_the_budget(run.machine, done)
    assert_every_call_was_traced(done.stdout)


def test_a_tracer_that_was_preloaded_before_the_run_is_kept(machine, build):
    tracer = str(build("tracer", *SHARED))
    assert_every_call_was_traced(fill(machine, build("linked", "-lcuda"), LD_PRELOAD=tracer))


def test_a_linked_tracer_sees_every_call_and_the_program_is_held(machine, build):
    assert_every_call_was_traced(fill(machine, build("linked", str(build("tracer", *SHARED)), "-lcuda")))


@pytest.mark.parametrize("with_driver", [False, True], ids=["driver not loaded", "driver loaded"])
def test_lookups_find_what_they_find_without_the_shim(run, build, with_driver):
    first, second = (
        build("named", *SHARED, f"-DNUMBER={number}", name=f"lib{number}.so") for number in (1, 2)
    )
    program = build("finder", str(first), str(second), *(["-lcuda"] if with_driver else []))
    alone = run.machine.output(program, first, second)
    assert ("default cuInit: found" in alone) == with_driver
    assert run.output(program, first, second) == alone


def test_the_version_asked_for_chooses_the_function_as_it_does_without_the_shim(run):
    def answers(place):
        worker = place.worker()
        # The third form takes the device as its fifth argument, and the fourth as its fourth.
        questions = [
            f"look_up('cuCtxCreate', {version})((c_uint64 * 1)(), None, None, {fourth}, {fifth})"
            for version in (3020, 11040, 12050)
            for fourth, fifth in ((0, 9), (9, 0))
        ] + [
            f"call({function!r}, {name!r}, [0], {version}, {flags}, None)"
            for function in ("cuGetProcAddress", "cuGetProcAddress_v2")
            for name, version, flags in [
                ("cuMemAllocAsync", 11000, 0),
                ("cuMemAlloc_v2", 12000, 0),
                ("cuNothing", 12000, 0),
                ("cuMemAlloc", 50000, 0),
                ("cuMemAlloc", 12000, 7),
            ]
        ]
        return [worker.do(question) for question in questions]

    assert answers(run.machine.run(memory=8 * GIB)) == answers(run.machine)


def test_the_32_bit_form_of_a_query_writes_only_32_bits(run):
    worker, untouched = run.worker(), 0xABCD << 32
    (word,) = worker.cuDeviceTotalMem([untouched], 0)
    assert word == untouched | worker.cuDeviceTotalMem_v2(OUT, 0)


FUTURE = {"dlsym": "library('libcuda.so.1')['{}']", "cuGetProcAddress": "look_up('{}', 13000)"}
by_either_route = pytest.mark.parametrize("find", FUTURE.values(), ids=FUTURE)


@by_either_route
def test_a_function_newer_than_the_table_gets_all_its_arguments_and_wakes_the_process(run, find):
    worker = run.worker()
    worker.do(f"echo, out = {find.format('cuEchoFuture')}, (ctypes.c_double * 11)()")
    for first in (-5, 2**40):
        run.park(worker)
        assert (
            worker.do(f"echo(out, *map(ctypes.c_int64, range({first}, {first + 10})), ctypes.c_float(0.5))")
            == 0
        )
        assert worker.do("list(out)") == [*range(first, first + 10), 0.5]
    assert worker.errors == ""


@pytest.mark.parametrize(
    "allocate",
    [f"{find.format('cuMemAllocFuture')}(out, size)" for find in FUTURE.values()]
    + ["look_up('cuMemAlloc', 99000)(None, size, out)"],
    ids=[*FUTURE, "newer version"],
)
def test_a_newer_function_that_allocates_works_is_reported_once_and_is_charged(fenced, allocate):
    worker = fenced.worker()
    worker.do(f"out, size = (c_uint64 * 1)(), c_uint64({GIB // 2})")
    assert [worker.do(allocate) for _ in range(2)] == [0, 0]
    assert fenced.await_exact() == CONTEXT + GIB
    (line,) = worker.errors.splitlines()
    assert "cuMemAlloc" in line and "could allocate" in line
    assert "could allocate" in fenced.status_text()
    assert worker.code("cuMemAlloc_v2", OUT, BUDGET - GIB) == OUT_OF_MEMORY
    worker.free(worker.do("out[0]"))
    assert fenced.await_exact() == CONTEXT + GIB // 2
