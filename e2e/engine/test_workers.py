"""One model, from every kind of worker."""

import json
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gpuslice
import numpy as np
import pytest
import torch
from kit.manual import examples
from nets import Apply, mlp
from tools import assert_close, entry

PROGRAMS = Path(__file__).with_name("programs")


def stamp_and_check(model, worker, calls=150):
    """Each row carries its worker, call and place, and comes back doubled."""
    for call in range(calls):
        rows = 1 + (worker + call) % 3
        x = np.empty((rows, 12_000), np.float32)
        x[:] = (worker * 10_000 + call * 10 + np.arange(rows))[:, None]
        assert np.array_equal(model(x), x * 2), (worker, call)
    return calls


def test_under_load_no_worker_ever_gets_anothers_rows():
    shared = gpuslice.share(Apply(lambda self, x: x * 2), name="load")
    shared(np.ones((1, 1)))
    with multiprocessing.get_context("fork").Pool(16) as pool, ThreadPoolExecutor(8) as threads:
        forked = pool.starmap_async(stamp_and_check, [(shared, worker) for worker in range(16)], 1)
        threaded = threads.map(stamp_and_check, [shared] * 8, range(16, 24))
        assert sum(forked.get()) + sum(threaded) == 24 * 150
    assert entry("load")["batches"] < entry("load")["requests"] * 0.75


def test_a_data_loaders_workers_can_call_it():
    local, data = mlp(), torch.randn(16, 8)
    shared = gpuslice.share(local)
    loader = torch.utils.data.DataLoader(
        data,
        4,
        num_workers=2,
        collate_fn=lambda rows: shared(torch.stack(rows)),
        multiprocessing_context="fork",
    )
    assert_close(torch.cat(list(loader)), local(data))


def test_dask_workers_can_call_it():
    distributed = pytest.importorskip("distributed")
    shared = gpuslice.share(lambda x: (x + 1, os.getpid()))
    with distributed.Client(
        n_workers=2, threads_per_worker=2, host="127.0.0.1", dashboard_address=None
    ) as client:
        results = client.gather(client.map(shared, [np.full(2, number) for number in range(20)]))
    assert [int(array[0]) for array, _ in results] == list(range(1, 21))
    assert {pid for _, pid in results} == {shared(np.zeros(1))[1]}


def test_classes_of_main_work_from_spawned_workers():
    done = subprocess.run([sys.executable, PROGRAMS / "spawning.py"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "the same answers\n"), done.stderr


def test_the_manuals_example_runs(tmp_path):
    (tmp_path / "program.py").write_text(examples("engine.md", "python")[0])
    actions = json.loads(subprocess.check_output([sys.executable, "program.py"], cwd=tmp_path))
    assert len(actions) == 100 and set(actions) <= set(range(8))


def test_a_module_that_has_changed_on_disk_is_not_taken_for_the_old_one(tmp_path):
    script = "import gpuslice, mine, numpy; print(gpuslice.share(mine.Net())(numpy.ones(1))[0])"
    for factor in (2, 30):
        (tmp_path / "mine.py").write_text(
            f"class Net:\n    def __call__(self, x):\n        return x * {factor}\n"
        )
        assert float(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)) == factor
