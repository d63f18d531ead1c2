"""Parking and waking on a driver that fails, is old, or has shut down."""

import subprocess

import pytest
from kit.commands import OWN_MOUNTS
from kit.sizes import CONTEXT, GIB, STACKS
from kit.waiting import wait_for

OUT_OF_MEMORY, DEINITIALIZED, ILLEGAL_STATE, UNKNOWN = 2, 4, 401, 999
SHRUNK = CONTEXT - STACKS + GIB

# ROOT FILE COMMAND...: runs the command in a new root, which has FILE and no other sign of a container.
NEW_ROOT = """
root=$1 file=$2; shift 2
mount -t tmpfs none "$root"
for folder in /*/; do
    mkdir "$root$folder"
    [ "$folder" = /run/ ] || mount --rbind "$folder" "$root$folder"
done
mkdir -p "$(dirname "$root$file")"
touch "$root$file"
exec unshare --root="$root" "$@"
"""


@pytest.fixture
def run(parking):
    return parking


@pytest.mark.parametrize("state", ["RUNNING", "LOCKED", "UNTOLD"])
def test_a_process_that_a_failed_checkpoint_left_on_the_card_goes_on_working(run, faulty, state):
    worker = faulty(checkpoint=UNKNOWN, leaves=state)
    address = worker.keep(GIB, 7)
    run.reclaim()
    assert run.entry(worker)["cannot_park"] == ["checkpoint-failed"]
    assert run.await_exact() == SHRUNK
    assert (worker.read(address), worker.errors) == (7, "")


def test_a_process_that_a_failed_checkpoint_took_off_the_card_is_parked_and_wakes(run, faulty):
    worker = faulty(checkpoint=UNKNOWN, leaves="CHECKPOINTED")
    address = worker.keep(GIB, 7)
    run.park(worker)
    assert run.charged() == 0
    assert (worker.read(address), worker.errors) == (7, "")
    assert run.await_exact() == CONTEXT + GIB


@pytest.mark.parametrize("code", [UNKNOWN, OUT_OF_MEMORY])
def test_a_process_that_a_failed_checkpoint_broke_is_told_so_and_stays_charged(run, faulty, code):
    worker = faulty(checkpoint=code, leaves="FAILED")
    worker.allocate(GIB)
    run.reclaim()
    # The driver itself would never answer.
    assert worker.code("cuCtxSynchronize") == ILLEGAL_STATE
    (line,) = worker.errors.splitlines()
    assert f"(CUDA error {code}), which can no longer use its card" in line
    assert run.entry(worker)["cannot_park"] == ["checkpoint-failed"]
    assert run.await_exact() == SHRUNK
    assert worker.finish().returncode == 0
    wait_for(run.charged, 0)


@pytest.fixture
def among(tmp_path):
    """Gives a command that starts a process in a new root with this file."""
    if subprocess.run([*OWN_MOUNTS, "true"], check=False).returncode:
        pytest.skip("this machine allows no user namespaces")
    return lambda file: (*OWN_MOUNTS, "sh", "-ec", NEW_ROOT, "sh", tmp_path, file)


@pytest.mark.parametrize(
    "sign", ["/run/gpuslice/file", "/.dockerenv", "/run/.containerenv", "/run/secrets/kubernetes.io/file"]
)
def test_in_a_container_a_driver_before_580_only_shrinks(run, faulty, among, sign):
    worker = faulty(branch=575, under=among(sign))
    address = worker.keep(GIB, 7)
    run.reclaim()
    assert run.machine.held_by(worker) == SHRUNK
    assert run.entry(worker)["cannot_park"] == ["no-checkpoint-api"]
    assert "580 in a container" in run.status_text()
    assert worker.read(address) == 7


@pytest.mark.parametrize(("branch", "file"), [(580, "/.dockerenv"), (570, "/no-container")])
def test_driver_580_parks_in_a_container_and_570_outside_one(run, faulty, among, branch, file):
    worker = faulty(branch=branch, under=among(file))
    address = worker.keep(GIB, 7)
    run.park(worker)
    assert worker.read(address) == 7


@pytest.mark.parametrize(("code", "complaints"), [(DEINITIALIZED, 0), (UNKNOWN, 1)])
def test_a_failed_wake_at_exit_is_reported_unless_the_driver_has_shut_down(run, faulty, code, complaints):
    worker = faulty(restore=code)
    # A framework's destructors call the driver like this, as a pool's worker exits.
    assert (
        worker.do("library(None)['__cxa_atexit'](library('libcuda.so.1').cuCtxSynchronize, None, None)") == 0
    )
    run.park(worker)
    done = worker.finish()
    assert done.returncode == 0
    assert ["could not bring this process back" in line for line in done.stderr.splitlines()] == [
        True
    ] * complaints
