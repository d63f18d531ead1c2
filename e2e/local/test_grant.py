"""The grant and the ledger as files: a new grant changes the limit, and a bad file never lifts it."""

import json
import os
import random
import struct

import pytest
from kit.sizes import BUDGET, CONTEXT, GIB
from kit.waiting import wait_for
from kit.worker import OUT, OutOfMemory

# The ledger's header is frozen: eight bytes of magic, then the version.
VERSION_AT = 8
HEADER = 64


def test_a_larger_grant_lets_a_running_process_take_more(fenced):
    worker = fenced.worker()
    with pytest.raises(OutOfMemory):
        worker.allocate(3 * GIB)
    fenced.set_budget(4 * GIB)
    worker.allocate(3 * GIB)
    assert fenced.machine.used() == CONTEXT + 3 * GIB
    assert worker.nvml_memory()["total"] == fenced.status()["cards"][0]["budget"] == 4 * GIB


def test_a_smaller_grant_refuses_what_fitted_before(fenced):
    worker = fenced.worker()
    worker.free(worker.allocate(GIB))
    fenced.set_budget(GIB)
    wait_for(lambda: worker.nvml_memory()["total"], GIB)
    with pytest.raises(OutOfMemory):
        worker.allocate(GIB)
    assert fenced.machine.used() == CONTEXT


def test_a_grant_below_what_is_held_starts_the_ladder(run):
    run.worker().allocate(GIB)
    run.set_budget(GIB)
    wait_for(lambda: run.machine.used() <= GIB, True)


@pytest.mark.parametrize("flags", ["--cards=2 --memory=2Gi", "--cards=0"])
def test_a_sidecar_that_was_promised_another_number_of_cards_exits_and_says_so(run, flags):
    done = run.gpuslice("sidecar", *flags.split())
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and f"--cards is {flags[8]}, " in line and f"{run.grant} is 1;" in line


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def replace_with(make):
    """Permissions do not stop root, so a file is made unreadable by putting something else in its place."""

    def damage(path):
        path.unlink()
        make(path)

    return damage


def raise_the_version(grant):
    grant.write_text(json.dumps({**json.loads(grant.read_text()), "version": 2}))


def noise(length):
    return random.Random(0).randbytes(length)


ANY_FILE = {
    "missing": (os.unlink, "No such file"),
    "a folder": (replace_with(os.mkdir), "directory"),
    "a pipe": (replace_with(os.mkfifo), ""),
    "empty": (lambda path: os.truncate(path, 0), "corrupt"),
    "truncated": (lambda path: os.truncate(path, path.stat().st_size // 2), "corrupt"),
    "noise": (lambda path: overwrite(path, 0, noise(path.stat().st_size)), "corrupt"),
}
DAMAGE = {
    "grant": {**ANY_FILE, "newer": (raise_the_version, "version 2")},
    "ledger": {
        **ANY_FILE,
        "newer": (lambda path: overwrite(path, VERSION_AT, struct.pack("<I", 2)), "version 2"),
        "noise after the header": (lambda path: overwrite(path, HEADER, noise(1 << 16)), "corrupt"),
    },
}


@pytest.mark.parametrize(("file", "how"), [(file, how) for file in DAMAGE for how in DAMAGE[file]])
def test_a_bad_file_gives_a_cuda_error_and_one_line_and_no_memory(run, tmp_path, file, how):
    # A copy is damaged, so that the run's own sidecar can still clean up.
    copies = {name: tmp_path / getattr(run, name).relative_to(run.folder) for name in DAMAGE}
    for name, copy in copies.items():
        copy.parent.mkdir()
        copy.write_bytes(getattr(run, name).read_bytes())
    damage, cause = DAMAGE[file][how]
    damage(copies[file])

    worker = run.python(env={"GPUSLICE_DIR": str(tmp_path)})
    code = worker.code("cuInit", 0)
    assert code != 0 and worker.code("cuGetErrorName", code, OUT) == 0
    assert worker.code("cuDevicePrimaryCtxRetain", OUT, 0) != 0
    assert worker.code("cuMemAlloc_v2", OUT, GIB) != 0
    done = worker.finish()
    (line,) = done.stderr.splitlines()
    assert str(copies[file]) in line and cause in line
    assert (done.returncode, run.machine.peak()) == (0, 0)


def test_the_shim_with_no_folder_gives_a_cuda_error_and_says_how_to_start(run):
    worker = run.python(env={"GPUSLICE_DIR": ""})
    assert worker.code("cuInit", 0) != 0
    (line,) = worker.errors.splitlines()
    assert "gpuslice run" in line


@pytest.mark.parametrize("how", ["missing", "noise"])
def test_a_grant_that_goes_bad_later_leaves_the_last_limit_in_force(fenced, how):
    worker = fenced.worker()
    ANY_FILE[how][0](fenced.grant)
    with pytest.raises(OutOfMemory):
        worker.allocate(BUDGET)
    worker.allocate(GIB)
    assert fenced.machine.peak() == CONTEXT + GIB
