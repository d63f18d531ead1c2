"""A program behaves the same with and without the shim."""

import pytest
from kit import proc
from kit.sizes import CONTEXT, GIB, MIB
from kit.takers import FOUR_FLOATS, ON_CARD
from kit.worker import OUT


@pytest.mark.parametrize("arguments", [[], ["cuda"]], ids=["no CUDA", "CUDA"])
def test_errno_dlerror_umask_signals_and_descriptors_are_unchanged_and_nothing_is_printed(
    run, build, arguments
):
    alone, under = (place.execute(build("observer"), *arguments) for place in (run.machine, run))
    assert (under.returncode, under.stdout, under.stderr) == (0, alone.stdout, "")


def test_a_program_that_never_uses_cuda_gets_no_thread_no_driver_and_no_seat(run):
    worker = run.python()
    maps = worker.do("open('/proc/self/maps').read()")
    assert "libgpuslice" in maps
    assert not any(name in maps for name in ("libcuda", "libnvidia", str(run.folder)))
    assert (proc.threads(worker.pid), run.entry(worker)) == ([worker.pid], None)


def test_the_shims_threads_take_none_of_the_programs_signals(run):
    worker = run.worker()
    run.reclaim("caches")
    worker.do("import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])")
    worker.process.terminate()
    assert worker.do("[*signal.sigpending()]") == worker.do("[signal.SIGTERM]")


def test_the_shim_creates_no_context_for_a_program_that_has_none(run):
    worker = run.python()
    worker.cuInit(0)
    worker.cuDeviceTotalMem_v2(OUT, 0)
    worker.nvml_memory()
    assert worker.code("cuMemGetInfo_v2", OUT, OUT) != 0 and worker.code("cuMemAlloc_v2", OUT, MIB) != 0
    run.reclaim()
    assert (worker.cuCtxGetCurrent(OUT), run.machine.peak()) == (0, 0)


def test_memory_that_needs_no_context_is_had_and_charged_without_one(run):
    worker = run.python()
    worker.cuInit(0)
    worker.cuMemCreate(OUT, GIB, ON_CARD, 0)
    assert run.await_exact() == GIB


def test_reclaim_leaves_the_threads_context_and_its_stack_limit_as_they_were(run):
    worker = run.worker()
    worker.cuCtxSetLimit(0, 2048)
    context = worker.cuCtxGetCurrent(OUT)
    for depth in ("shrink", "park"):
        run.reclaim(depth)
        assert run.machine.used() < CONTEXT
        assert (worker.cuCtxGetLimit(OUT, 0), worker.cuCtxGetCurrent(OUT)) == (2048, context)


MISTAKES = [
    ("cuInit", 1),
    ("cuDevicePrimaryCtxRetain", OUT, 9),
    ("cuDevicePrimaryCtxRetain", OUT, 2**32 - 1),
    ("cuDevicePrimaryCtxRetain", 0, 0),
    ("cuDevicePrimaryCtxRelease_v2", 9),
    ("cuCtxCreate_v2", OUT, 0, 9),
    ("cuCtxDestroy_v2", 0),
    ("cuCtxSetLimit", 0, 2**40),
    ("cuCtxSetLimit", 99, 0),
    ("cuDeviceTotalMem_v2", OUT, 9),
    ("cuDeviceTotalMem_v2", 0, 0),
    ("cuMemGetInfo_v2", 0, 0),
    ("cuMemAlloc_v2", OUT, 0),
    ("cuMemAlloc_v2", 0, MIB),
    ("cuMemAllocManaged", OUT, MIB, 99),
    ("cuMemAllocPitch_v2", OUT, OUT, 100, 100, 3),
    ("cuMemAllocAsync", OUT, 0, 0),
    ("cuMemAllocAsync", OUT, MIB, 0x1234),
    ("cuMemAllocFromPoolAsync", OUT, MIB, 0x1234, 0),
    ("cuMemFree_v2", 0),
    ("cuMemFree_v2", 0x1234),
    ("cuMemFreeAsync", 0x1234, 0),
    ("cuMemCreate", OUT, 1000, ON_CARD, 0),
    ("cuMemCreate", OUT, 2 * MIB, 0, 0),
    ("cuMemCreate", OUT, 2 * MIB, [1, 1 | 9 << 32, 0, 0], 0),
    ("cuMemRelease", 0x1234),
    ("cuMemUnmap", 0x200000, 2 * MIB),
    ("cuMemPoolDestroy", 0x1234),
    ("cuArrayCreate_v2", OUT, [0, 0, 0]),
    ("cuArray3DCreate_v2", OUT, 0),
    ("cuArrayDestroy", 0x1234),
    ("cuGraphLaunch", 0x1234, 0),
    ("cuIpcCloseMemHandle", 0x1234),
    ("cuStreamEndCapture", 0, OUT),
    ("nvmlInit_v2",),
    ("nvmlDeviceGetMemoryInfo", 0, [0, 0, 0]),
    ("nvmlDeviceGetHandleByIndex_v2", 9, OUT),
]


# These are mistakes only in coming before `cuInit`, or before a context.
TOO_EARLY = [
    ("cuDeviceTotalMem_v2", OUT, 0),
    ("cuMemGetInfo_v2", OUT, OUT),
    ("cuMemAlloc_v2", OUT, MIB),
    ("cuMemAlloc_v2", OUT, 4 * GIB),
    ("cuMemAllocManaged", OUT, MIB, 1),
    ("cuMemAllocPitch_v2", OUT, OUT, 100, 100, 4),
    ("cuMemAllocAsync", OUT, MIB, 0),
    ("cuMemCreate", OUT, 2 * MIB, ON_CARD, 0),
    ("cuMemPoolCreate", OUT, ON_CARD),
    ("cuArrayCreate_v2", OUT, [16, 16, FOUR_FLOATS]),
    ("cuCtxSetLimit", 0, 2048),
    ("cuModuleLoadData", OUT, "no globals"),
    ("cuStreamCreate", OUT, 1),
    ("nvmlDeviceGetHandleByIndex_v2", 0, OUT),
    ("cuDevicePrimaryCtxRetain", OUT, 0),
]


def codes(worker, calls):
    return {str(call): worker.code(*call) for call in calls} | {"printed": worker.errors}


def test_a_mistaken_call_gets_the_drivers_own_code(run):
    under, alone = run.worker(), run.machine.worker()
    assert codes(under, MISTAKES) == codes(alone, MISTAKES)
    assert run.charged() == CONTEXT


@pytest.mark.parametrize("start", [[], [("cuInit", 0)]], ids=["before cuInit", "before a context"])
def test_a_call_that_comes_too_early_gets_the_drivers_own_code(run, start):
    assert codes(run.python(), start + TOO_EARLY) == codes(run.machine.python(), start + TOO_EARLY)


def test_no_capability_of_the_card_is_hidden(run):
    def attributes(place):
        return place.worker().do("[call('cuDeviceGetAttribute', None, number, 0) for number in range(160)]")

    assert attributes(run) == attributes(run.machine)


def test_a_launch_gets_the_arguments_that_travel_on_the_stack(run):
    worker = run.worker()
    out, shape = worker.allocate(MIB), [2, 3, 4, 5, 6, 7, 8]
    function = worker.cuModuleGetFunction(OUT, worker.cuModuleLoadData(OUT, "no globals"), "sim_shape")
    worker.do(f"argument = c_uint64({out})")
    worker.cuLaunchKernel(function, *shape, 0, [worker.do("ctypes.addressof(argument)")], 0)
    assert [worker.read(out + 4 * at) for at in range(7)] == shape


def test_measuring_and_reclaiming_do_not_spoil_an_open_capture(run):
    worker = run.worker()
    worker.do(f"import torch; torch.empty({100 * MIB})")
    worker.cuMemAllocAsync(OUT, MIB, 0)
    address, stream = worker.keep(MIB, 1), worker.cuStreamCreate(OUT, 1)
    worker.cuStreamBeginCapture_v2(stream, 0)
    worker.cuMemsetD32Async(address, 7, 1, stream)
    worker.free_and_total()
    run.await_idle(worker, 0.3)
    run.reclaim()
    graph = worker.cuStreamEndCapture(stream, OUT)
    worker.cuGraphLaunch(worker.cuGraphInstantiateWithFlags(OUT, graph, 0), stream)
    assert worker.read(address) == 7
