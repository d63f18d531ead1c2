"""`gpuslice doctor` tries each step on the card, and says what does not work."""

import os
import shutil
import sys

import pytest
from kit.compiler import SHARED
from kit.packages import require
from kit.paths import GPUSLICE, PROGRAMS
from kit.sizes import BUDGET, CONTEXT, GIB, MIB, STACKS
from kit.waiting import wait_for, wait_until
from kit.worker import OutOfMemory

# What it rightly says of a sidecar that is off the CPU for a second.
STALLS = ("the sidecar is down", "the engine does not answer (Resource temporarily unavailable")


def examine(place, *programs, status=0, env=None, program=GPUSLICE, stalls=STALLS):
    """The report, and its lines that are not `ok`. Its Python is that of the tests, which has numpy."""
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    reports = []

    def saw_no_stall():
        reports.append(place.execute(program, "doctor", *programs, env={"PATH": path, **(env or {})}))
        assert reports[-1].returncode == status, reports[-1]
        return not any(stall in reports[-1].stdout for stall in stalls)

    wait_until(saw_no_stall, lambda: f"the sidecar to answer: {reports[-1]}")
    done = reports[-1]
    return done.stdout, [line for line in done.stdout.splitlines() if not line.startswith("ok")]


def failure(place, *programs, **options):
    """The one line that is not `ok`, which must be a failure."""
    _, (line,) = examine(place, *programs, status=1, **options)
    assert line.startswith("FAIL ")
    return line


def test_on_a_sound_machine_all_is_ok_and_the_card_is_left_empty(machine):
    report, warnings = examine(machine)
    assert warnings == []
    for fact in (
        machine.card()["uuid"],
        f"{CONTEXT // MIB} MiB",
        f"{STACKS // MIB} MiB",
        "parking and waking",
    ):
        assert fact in report
    assert (machine.used(), machine.peak()) == (0, CONTEXT)


def test_without_checkpoints_it_warns_that_the_ladder_ends_at_shrinking(simulate):
    _, (warning,) = examine(simulate(checkpoint="off"))
    assert "no parking" in warning and "ends at shrinking" in warning


def test_with_host_pids_it_warns_that_charges_are_estimates(simulate):
    _, (warning,) = examine(simulate(nvml_pids="host"))
    assert "conservative estimate" in warning


def test_inside_a_run_it_reclaims_only_its_own_trial_process(run):
    worker = run.worker()
    assert examine(run)[1] == []
    assert run.machine.held_by(worker) == CONTEXT
    wait_for(run.charged, CONTEXT)


def test_inside_a_run_it_warns_of_a_sidecar_that_is_down(run):
    run.take_sidecar_down()
    _, (warning,) = examine(run, stalls=())
    assert "the sidecar is down" in warning


def test_with_no_driver_it_fails_and_says_what_still_works(driverless):
    done = driverless.gpuslice("doctor")
    assert done.returncode == 1
    assert "--cards 0" in done.stdout and "driver" in done.stdout


@pytest.mark.parametrize("code, mend", [(4, "/dev/nvidiactl"), (9, "modprobe nvidia"), (18, "reboot")])
def test_each_reason_that_nvml_does_not_start_has_its_own_mend(host, build, code, mend):
    library = build("failing_nvml", *SHARED, f"-DCODE={code}", name="libnvidia-ml.so.1")
    assert mend in failure(host, env={"LD_LIBRARY_PATH": str(library.parent)})


def test_with_nvml_and_no_cuda_it_names_the_capability(machine, driverless):
    (machine.driver / "libcuda.so.1").unlink()
    assert "NVIDIA_DRIVER_CAPABILITIES" in failure(machine)


def test_on_a_full_card_it_says_that_the_card_is_full(simulate):
    machine = simulate(cards="2Gi")
    machine.worker().allocate(1200 * MIB)
    assert "the card is full" in failure(machine)


@pytest.mark.parametrize("shim, cause", [(None, "is missing"), (b"damaged", "does not load")])
def test_without_a_shim_that_loads_it_fails(machine, tmp_path, shim, cause):
    if shim:
        (tmp_path / "libgpuslice.so").write_bytes(shim)
    assert cause in failure(machine, program=shutil.copy(GPUSLICE, tmp_path))


def test_inside_a_run_it_fails_if_new_processes_would_miss_the_shim(run):
    assert "LD_PRELOAD" in failure(run.machine, env={"GPUSLICE_DIR": str(run.folder)})


@pytest.mark.parametrize("name", ["grant", "ledger"])
def test_a_damaged_file_is_named(run, tmp_path, name):
    copy = shutil.copytree(
        run.folder, tmp_path / "run", symlinks=True, ignore=shutil.ignore_patterns("*.sock")
    )
    damaged = copy / getattr(run, name).relative_to(run.folder)
    damaged.write_text("damaged")
    line = failure(run, env={"GPUSLICE_DIR": str(copy)})
    assert str(damaged) in line and "start the run again" in line


def test_a_run_that_has_ended_is_told_from_a_damaged_one(machine, tmp_path):
    assert "unset GPUSLICE_DIR" in failure(machine, env={"GPUSLICE_DIR": str(tmp_path / "gone")})


def test_a_granted_card_that_is_not_there_is_named(run, simulate):
    other = {"GPU_SIMULATOR_STATE": str(simulate().state)}
    assert f"{run.machine.card()['uuid']} is not here" in failure(run, env=other)


def test_in_a_full_run_it_pushes_nobody_out_and_tells_of_refusals(run):
    worker = run.worker()
    worker.allocate(GIB)
    with pytest.raises(OutOfMemory):
        worker.allocate(BUDGET)
    _, (refusals, untried) = examine(run)
    assert "ran out of memory: 1" in refusals and "not tried" in untried
    assert run.machine.peak() == run.machine.held_by(worker) == CONTEXT + GIB


def test_it_warns_of_a_card_that_is_over_its_budget(fenced):
    fenced.worker().allocate(GIB)
    fenced.set_budget(GIB)
    _, (over, off, _) = examine(fenced)
    assert over.startswith(f"warn card 0 is {CONTEXT // MIB} MiB over its budget")
    assert "reclaim is off" in off


def test_in_a_pod_that_is_not_annotated_it_names_the_annotation(machine):
    _, (note,) = examine(machine, env={"KUBERNETES_SERVICE_HOST": "unused"})
    assert "gpuslice.io/memory" in note


def test_a_dynamic_program_and_a_script_for_one_pass_and_are_not_run(machine, build, tmp_path):
    script = tmp_path / "train"
    script.write_text(f"#!{sys.executable}\nopen('{tmp_path}/ran', 'w')\n")
    report, warnings = examine(machine, build("hello"), script, "sh")
    assert warnings == [] and report.count("will load the shim") == 3
    assert "hello\n" not in report and not (tmp_path / "ran").exists()


def test_a_static_program_fails_also_behind_a_script_and_is_a_warning_as_python(machine, build, tmp_path):
    static = shutil.copy(build("hello", "-static"), tmp_path / "python3")
    (tmp_path / "train").write_text("#!/usr/bin/env python3\n")
    path = {"PATH": str(tmp_path)}
    assert "linked statically" in failure(machine, static)
    assert "linked statically" in examine(machine, tmp_path / "train", status=1, env=path)[0]
    assert any(line.startswith("warn") and "statically" in line for line in examine(machine, env=path)[1])


def test_a_musl_program_fails(machine, tmp_path):
    compiler = require(shutil.which("musl-gcc"), "musl-tools")
    machine.output(compiler, PROGRAMS / "hello.c", "-o", tmp_path / "hello")
    assert "linked to musl" in failure(machine, tmp_path / "hello")


def test_a_program_that_changes_group_fails_under_run(machine, build, tmp_path):
    groups = {os.getgid() + 1} if os.getuid() == 0 else set(os.getgroups()) - {os.getgid()}
    if not groups:
        pytest.skip("this user has only one group")
    program = shutil.copy(build("hello"), tmp_path)
    os.chown(program, -1, groups.pop())
    os.chmod(program, 0o2750)
    assert "ignores LD_PRELOAD" in failure(machine, program)


def test_what_is_not_a_program_is_refused_with_the_cause(machine, build, tmp_path):
    (tmp_path / "text").write_text("print(1)\n")
    (tmp_path / "half").write_bytes(build("hello").read_bytes()[:100])
    (tmp_path / "loop").write_text(f"#!{tmp_path}/loop\n")
    os.mkfifo(tmp_path / "pipe")
    causes = {
        "no\nsuch": "not on the PATH",
        tmp_path / "pipe": "there is no file",
        tmp_path / "text": "not a program",
        tmp_path / "half": "not a program",
        tmp_path / "loop": "are all scripts",
    }
    _, lines = examine(machine, *causes, status=1)
    assert [cause in line for cause, line in zip(causes.values(), lines)] == [True] * len(causes)


def test_a_card_in_mig_mode_is_named_and_the_trial_takes_the_next(simulate):
    machine = simulate(cards="16Gi,16Gi")
    machine.output("simctl", "set", 0, "mig")
    _, (warning,) = examine(machine)
    assert f"nvidia-smi -i {machine.card(0)['uuid']} -mig 0" in warning
    assert (machine.peak(0), machine.peak(1)) == (0, CONTEXT)
    machine.output("simctl", "set", 1, "mig")
    assert "FAIL no card can be used" in examine(machine, status=1)[1]


@pytest.mark.parametrize("mode, status", [("exclusive", 0), ("prohibited", 1)])
def test_a_compute_mode_that_forbids_sharing_is_named(simulate, mode, status):
    assert "-c DEFAULT" in examine(simulate(compute_mode=mode), status=status)[1][0]


def test_a_lost_card_is_named(simulate):
    machine = simulate(cards="16Gi,16Gi")
    machine.output("simctl", "set", 1, "lost")
    assert "warn card 1 cannot be read" in machine.gpuslice("doctor").stdout


def test_a_python_that_is_missing_or_has_no_numpy_is_only_noted(machine, tmp_path):
    _, (note,) = examine(machine, env={"PATH": str(tmp_path)})
    assert note.startswith("note") and "install Python" in note
    machine.output(sys.executable, "-m", "venv", "--without-pip", tmp_path)
    _, (note,) = examine(machine, env={"PATH": str(tmp_path / "bin")})
    assert note.startswith("note") and "pip install numpy" in note


def test_it_says_whether_the_engine_is_on_and_warns_if_it_does_not_answer(machine, run):
    assert "the engine is off" in examine(machine.run(engine="false"))[0]
    assert "the engine answers" in examine(run)[0]
    (run.folder / "shared/engine.sock").unlink()
    _, (warning,) = examine(run)
    assert "the engine does not answer" in warning


def test_a_model_that_did_not_load_is_named_with_the_cause(machine):
    run = machine.run(model="broken=absent_module:build")
    assert run.execute(sys.executable, "-c", "import gpuslice; gpuslice.model('broken')(1)").returncode == 1
    _, (warning,) = examine(run)
    assert "model broken" in warning and "absent_module" in warning
