"""The engine's life and its faults, with models that need only numpy. `e2e/engine` has PyTorch's."""

import os
import signal
import sys
from pathlib import Path

import pytest
from kit import proc
from kit.compiler import SHARED
from kit.engine import Raised, start_caller
from kit.paths import CLIENT, GPUSLICE
from kit.ports import free_port, scrape
from kit.run import UNDER_BUDGET
from kit.sizes import CONTEXT, GIB, PAGE
from kit.stalls import Gate
from kit.waiting import wait_for, wait_until

SCALED = "gpuslice.model('scale')(x)"


def segments(pid):
    """How many pieces of the engine's shared memory a process has open."""
    files = Path(f"/proc/{pid}/fd").iterdir()
    return sum("memfd:gpuslice" in os.path.realpath(file) for file in files)


def test_declared_models_share_one_executor_that_starts_at_first_use(serve):
    run = serve({"scale": {}, "fussy": {}})
    assert run.engine()["executor"] == "stopped"
    assert run.caller()(SCALED) == [[2, 2]]
    executor = run.executor()
    assert run.caller()("gpuslice.model('fussy')(x * 9)") == [[3, 3]]
    assert run.executor() == executor
    assert [(model["state"], model["device"]) for model in run.engine()["models"]] == [("ready", "cpu")] * 2
    assert "scale" in run.status_text()


def test_an_unknown_name_is_answered_with_the_known_ones(serve):
    with pytest.raises(Raised, match='UnknownModel: there is no model named "scal"; the engine has scale'):
        serve({"scale": {}}).caller()("gpuslice.model('scal')")


def test_outside_gpuslice_it_says_how_to_start(host):
    with pytest.raises(Raised, match=r"(?s)Unavailable: .*gpuslice run --memory.*gpuslice.io/engine"):
        start_caller(host, env={"PYTHONPATH": str(CLIENT)})("gpuslice.share(abs)")


def test_with_the_engine_off_it_says_how_to_turn_it_on(serve):
    with pytest.raises(Raised, match="the engine is off here.*--engine true"):
        serve({}, engine="false").caller()("gpuslice.share(abs)")


def test_a_model_that_cannot_load_says_why_and_loads_once_it_can(serve):
    run = serve({"from_file": {}, "scale": {}})
    caller = run.caller()
    with pytest.raises(Raised, match=r"(?s)FileNotFoundError.*loading from_file.*served\.py"):
        caller("gpuslice.model('from_file')(x)")
    assert caller(SCALED) == [[2, 2]]
    Path("factor").write_text("7")
    wait_for(lambda: run.model("from_file")["state"], "ready")
    assert caller("gpuslice.model('from_file')(x)") == [[7, 7]]


def test_a_killed_executor_fails_its_call_and_returns_with_every_model_and_its_latest_weights(serve):
    run = serve({"scale": {}, "gated": {}})
    caller, blocked = run.caller(), run.caller()
    caller("(shared := gpuslice.share(__import__('served').scale()))")
    for factor in (3, 4):
        caller(f"gpuslice.model('scale').load_state_dict({{'factor': {factor}}})")
        caller(f"shared.load_state_dict({{'factor': {10 * factor}}})")
    run.block(blocked)
    caller.send(f"[gpuslice.model('gated')(x), {SCALED}, shared(x)]")
    wait_for(lambda: run.model("gated")["queued"], 1)
    os.kill(run.executor(), signal.SIGKILL)
    with pytest.raises(Raised, match="Unavailable: the engine's executor ended during this request.*SIGKILL"):
        blocked.result()
    Path("open").touch()
    assert caller.result() == [[[1, 1]], [[4, 4]], [[40, 40]]]
    assert run.engine()["restarts"] == 1


def test_a_killed_worker_leaves_no_model_call_or_memory_behind(serve):
    run = serve({"scale": {}, "gated": {}})
    survivor, blocked, queued = run.caller(), run.caller(), run.caller()
    survivor(SCALED)

    def held():
        engine = run.engine()
        models = [(model["name"], model["queued"]) for model in engine["models"]]
        return engine["callers"], models, segments(run.sidecar()), segments(run.executor())

    # The sidecar may still have the file open in which it has just answered `status`.
    before = min(held() for _ in range(3))
    queued("(shared := gpuslice.share(np.negative, name='mine'))(x)")
    run.block(blocked)
    queued.send("gpuslice.model('gated')(x)")
    wait_for(lambda: run.model("gated")["queued"], 1)
    assert held() != before
    blocked.kill()
    queued.kill()
    Path("open").touch()
    wait_for(held, before)
    assert (survivor(SCALED), run.engine()["restarts"]) == ([[2, 2]], 0)


def test_a_call_that_hangs_holds_up_no_other_model(serve):
    run = serve({"scale": {}, "gated": {}})
    run.block(run.caller())
    assert run.caller()(SCALED) == [[2, 2]]


def test_a_load_that_hangs_holds_up_no_other_model(serve):
    run = serve({"scale": {}, "stalled": {}})
    run.caller().send("gpuslice.model('stalled')(x)")
    wait_until(Path("entered").exists, "the load to begin")
    assert run.caller()(SCALED) == [[2, 2]]
    assert run.model("stalled")["state"] == "loading"


def test_a_model_that_prints_without_end_holds_up_no_other(serve):
    run = serve({"scale": {}, "chatty": {}})
    run.caller().send("gpuslice.model('chatty')(x)")
    wait_until(Path("entered").exists, "a megabyte of output")
    assert run.caller()(SCALED) == [[2, 2]]


@pytest.mark.parametrize("is_ending", [False, True], ids=["serving", "told to end"])
def test_the_ladder_goes_on_while_the_engine_is_stalled(serve, is_ending):
    run = serve({"scale": {}})
    sidecar, caller, idle = run.sidecar(), run.caller(), run.worker()
    idle.allocate(GIB)
    caller(SCALED)
    # The engine's thread writes this file when weights change, and a pipe with no reader holds it there.
    (socket,) = (path for path in run.folder.rglob("*") if path.is_socket())
    mark = socket.with_name("scale.has-new-weights")
    os.mkfifo(mark)
    try:
        caller.send("gpuslice.model('scale').load_state_dict({'factor': 3})")
        # Status does not ask the engine of a sidecar that is silent as a whole.
        wait_for(lambda: [*map(run.status().get, ("sidecar", "engine"))], ["running", None])
        if is_ending:
            os.kill(sidecar, signal.SIGTERM)
        run.worker().allocate(GIB)
        assert run.machine.held_by(idle) < GIB
        assert (run.sidecar(), run.status().get("engine")) == (sidecar, None)
    finally:
        reader = os.open(mark, os.O_RDONLY | os.O_NONBLOCK)
        mark.unlink()
        os.close(reader)
    caller.result()


def test_a_restarted_sidecar_reclaims_though_its_engine_is_stalled_in_starting(run, build):
    idle, arguments = run.worker(), proc.arguments(run.sidecar())[1:]
    idle.allocate(GIB)
    run.take_sidecar_down()
    stalling = {"GPUSLICE_DIR": str(run.folder), "LD_PRELOAD": str(build("stalled_rename", *SHARED))}
    sidecar = run.machine.start(GPUSLICE, *arguments, env=stalling)
    # The engine's last step is to give its socket the name that callers know.
    assert Path(sidecar.line()).is_socket()
    wait_for(lambda: run.status()["sidecar"], "running")
    run.worker().allocate(GIB)
    assert run.machine.held_by(idle) < GIB


def test_what_calls_change_in_a_declared_model_survives_its_executor(serve):
    run = serve({"counting": {}})
    caller = run.caller()
    assert caller("[gpuslice.model('counting')() for _ in range(3)]") == [1, 2, 3]
    # This waits for the changes to be saved.
    caller("gpuslice.model('counting').eval()")
    os.kill(run.executor(), signal.SIGKILL)
    wait_for(lambda: run.engine()["restarts"], 1)
    assert caller("gpuslice.model('counting')()") == 4


def test_a_model_may_be_declared_in_the_module_that_looks_it_up(serve):
    run = serve({"own": {"function": "looking_up:build"}})
    assert run.caller()("__import__('looking_up').model(x)") == [[-1, -1]]


def test_a_full_queue_refuses_at_once_and_loses_none_of_its_calls(serve):
    run = serve({"gated": {"max-queue": 3}})
    blocked, caller = run.caller(), run.caller()
    run.block(blocked)
    caller("(calls := [threads.submit(gpuslice.model('gated'), x * n) for n in range(3)])")
    wait_for(lambda: run.model("gated")["queued"], 3)
    with pytest.raises(Raised, match="Overloaded: the queue of gated is full, with 3 calls"):
        caller("gpuslice.model('gated')(x)")
    Path("open").touch()
    assert caller("[call.result() for call in calls]") == [[[n, n]] for n in range(3)]


def test_an_oversized_tensor_is_refused_with_the_limit(serve):
    with pytest.raises(Raised, match="InvalidCall: .* 2048 MiB, and the limit is 1024 MiB"):
        serve({"scale": {}}).caller()("gpuslice.model('scale')(np.broadcast_to(1.0, (1, 1 << 28)))")


def test_a_shutdown_answers_the_calls_that_it_had_admitted_and_refuses_new_ones(serve):
    run = serve({"gated": {}})
    blocked, queued, late = run.caller(), run.caller(), run.caller()
    run.block(blocked)
    queued.send("gpuslice.model('gated')(x * 5)")
    wait_for(lambda: run.model("gated")["queued"], 1)
    os.kill(run.sidecar(), signal.SIGTERM)

    def is_refused():
        try:
            late("gpuslice.model('gated')")
        except Raised as raised:
            return "the engine is shutting down" in str(raised)

    wait_until(is_refused, "a refusal")
    Path("open").touch()
    assert (blocked.result(), queued.result()) == ([[1, 1]], [[5, 5]])


def test_a_new_sidecar_never_answers_with_stale_weights(serve):
    run = serve({"scale": {}, "fussy": {}})
    caller = run.caller()
    caller("(scale := gpuslice.model('scale'), fussy := gpuslice.model('fussy'), own := gpuslice.share(abs))")
    caller("scale.load_state_dict({'factor': 3})")
    sidecar, executor = run.sidecar(), run.executor()
    os.kill(sidecar, signal.SIGKILL)
    wait_until(lambda: run.sidecar() != sidecar and not proc.arguments(executor), "a new sidecar")
    assert caller("fussy(x * 4)") == [[2, 2]]
    with pytest.raises(Raised, match="UnknownModel: .*share it again"):
        caller("own(x)")
    with pytest.raises(Raised, match="were lost when the sidecar restarted; call load_state_dict again"):
        caller("scale(x)")
    caller("scale.load_state_dict({'factor': 5})")
    assert caller("scale(x)") == [[5, 5]]


def test_the_executor_ends_with_the_run(machine):
    program = "import gpuslice, os; print(gpuslice.share(os.getpid)())"
    executor = int(machine.output(*UNDER_BUDGET, sys.executable, "-c", program))
    wait_for(lambda: proc.arguments(executor), [])


def test_the_metrics_count_calls_and_go_with_their_model(serve):
    port = free_port()
    run = serve({"fussy": {}}, metrics_addr=f"127.0.0.1:{port}")
    caller = run.caller()
    caller("[gpuslice.model('fussy')(x) for _ in range(3)]")
    with pytest.raises(Raised, match=r"(?s)ModelError: ValueError: no negatives.*served\.py"):
        caller("gpuslice.model('fussy')(-x)")
    metrics = scrape(port)
    counts = [metrics[f'engine_requests_total{{model="fussy",outcome="{kind}"}}'] for kind in ("ok", "error")]
    assert counts == [3, 1]
    names = ["queue_seconds_count", "compute_seconds_count", "batch_size_sum"]
    assert [metrics[f'engine_{name}{{model="fussy"}}'] for name in names] == [4, 3, 3]

    caller("(brief := gpuslice.share(abs, name='brief'))")
    assert 'engine_queued{model="brief"}' in scrape(port)
    caller("(brief := None)")
    wait_for(lambda: [name for name in scrape(port) if "brief" in name], [])


def test_a_busy_executors_models_get_longer_than_a_step_to_move(machine, tmp_path):
    run, gate = machine.run(step_timeout="2s"), Gate("cuMemsetD32_v2", tmp_path)
    executor = run.worker(env={"GPUSLICE_EXECUTOR": "1", **gate.env})
    weights = executor.allocate(GIB)
    executor.allocate(4)
    gate.keep_busy(executor)
    executor.do(
        f"""
def move_idle_to_host():
    time.sleep(3)
    call("cuMemFree_v2", {weights})

sys.modules["gpuslice._executor.models"] = sys.modules["__main__"]
"""
    )
    run.worker()
    assert machine.held_by(executor) == CONTEXT + PAGE
    wait_for(lambda: run.counters()["reclaims"]["models"]["bytes"], GIB)
