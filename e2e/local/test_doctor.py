"""`gpuslice doctor` tries each step on the card, and says what does not work."""

from harness.sizes import CONTEXT, MIB, STACKS
from harness.waiting import wait_for


def examine(place):
    """The report, and its lines that are not `ok`."""
    done = place.gpuslice("doctor")
    assert done.returncode == 0, done
    return done.stdout, [line for line in done.stdout.splitlines() if not line.startswith("ok")]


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
    _, (warning,) = examine(run)
    assert "the sidecar is down" in warning


def test_with_no_driver_it_fails_and_says_what_still_works(driverless):
    done = driverless.gpuslice("doctor")
    assert done.returncode == 1
    assert "--cards 0" in done.stdout and "driver" in done.stdout
