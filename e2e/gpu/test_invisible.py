"""Programs compute the same bits under gpuslice as without it, and it prints nothing."""

import os
import re
import shutil

import pytest
from kit.compiler import cuda_program
from kit.sizes import GIB, MIB, mib
from kit.watch import LEDGER_TOLERANCE, at_rest
from kit.workload import START_PATIENCE

BUDGET = 6 * GIB

WORKLOADS = {
    "compile-triton": "compiled",
    "transformers": "generate",
    "resnet": "steps_training",
    "dataloader": "forked_loader",
    "ipc": "shared_tensor",
    "nccl": "one_rank",
    "jax": "steps_jax",
    "cupy": "steps_cupy",
    "numba": "numba_kernel",
}


def start(run, workload, caches):
    # Compiler caches of its own, so that each side does the compiling.
    caches.mkdir()
    environment = {
        name: str(caches / name) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUPY_CACHE_DIR")
    }
    if run.budget is None:
        # JAX would take three quarters of the real card, away from the checks running beside this one.
        environment["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.05"
    process = run.workload(workload, TORCHINDUCTOR_COMPILE_THREADS="1", HF_HUB_OFFLINE="1", **environment)
    if workload.startswith("steps_"):
        process.send("steps", 5)
    return process


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_result_is_the_same_as_without_gpuslice(machine, name, figure, tmp_path):
    with machine.baseline() as plain, machine.run(memory=BUDGET) as run:
        baseline = start(plain, WORKLOADS[name], tmp_path / "plain")
        process = start(run, WORKLOADS[name], tmp_path / "run")
        expected = baseline.expect("result", START_PATIENCE)["digest"]
        actual = process.expect("result", START_PATIENCE)["digest"]
        held, error = at_rest(run)
        figure(f"digest {actual}, without {expected}; NVML {mib(held)}, ledger off by {mib(error)}")
        baseline.quit()
        process.quit()

        assert actual == expected
        assert held > 100 * MIB and error <= LEDGER_TOLERANCE, "the shim was charging for the workload"
        if name == "jax":
            assert 0.6 * BUDGET <= held <= BUDGET, "JAX preallocated its share of the slice"
        assert run.errors == ""
        assert process.printed == baseline.printed
        assert not re.search(r"gpuslice(?![\w/])", process.errors)
        assert baseline.errors or not process.errors


def output_of(run, *command):
    done = run.execute(*command)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def test_nvidia_smi_shows_the_same_card_with_the_slices_memory(machine, figure):
    def query(fields):
        return [
            shutil.which("nvidia-smi"),
            "--id=0",
            f"--query-gpu={fields}",
            "--format=csv,noheader,nounits",
        ]

    program = cuda_program("fill_driver", "-lcuda")
    cleared = ["env", "-i", f"LD_LIBRARY_PATH={os.environ.get('LD_LIBRARY_PATH', '')}"]
    with machine.baseline() as plain, machine.run(memory=BUDGET) as run:
        run.workload(program, "plain").ready().ask("fill", GIB)
        held, _ = at_rest(run)
        total, used = (
            int(size) * MIB for size in output_of(run, *query("memory.total,memory.used")).split(",")
        )
        figure(f"nvidia-smi shows {mib(used)} of {mib(total)}; NVML outside counts {mib(held)}")
        assert total == BUDGET
        assert abs(used - held) <= LEDGER_TOLERANCE
        assert f"{BUDGET // MIB}MiB" in output_of(run, "nvidia-smi")
        assert output_of(run, *cleared, *query("memory.total")) == str(BUDGET // MIB)
        identity = query("name,uuid,driver_version")
        assert output_of(run, *identity) == output_of(plain, *identity)
