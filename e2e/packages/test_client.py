"""`gpuslice-client`, the Python package alone. It needs numpy and cloudpickle, and no compiler."""

import json
import shutil
import sys
import zipfile

from kit.paths import GPUSLICE, SHIM
from kit.run import UNDER_BUDGET

CALLER = """
import gpuslice, numpy
print(gpuslice.__file__, gpuslice.share(numpy.negative)(numpy.arange(3)).tolist())
"""

MISTAKE = """\
import gpuslice
model: gpuslice.Model = gpuslice.model("resnet")
gpuslice.model(7)
"""


def assert_it_calls_a_model(machine, pip):
    # Away from dist/python, the program has no copy of the package to offer.
    gpuslice, _ = (shutil.copy(file, pip.prefix.parent) for file in (GPUSLICE, SHIM))
    run = (gpuslice, *UNDER_BUDGET[1:])
    said = machine.output(*run, pip.prefix / "bin/python", "-c", CALLER, cwd="/")
    assert said.startswith(f"{pip.prefix}/") and said.endswith(" [0, -1, -2]\n")


def test_its_wheel_is_pure_whole_and_typed_and_brings_only_numpy_and_cloudpickle(
    repository, pip, tool, machine, tmp_path, version, assert_whole_client
):
    pip("wheel", "--no-deps", "--wheel-dir", tmp_path, repository / "sidecar/python")
    wheel = tmp_path / f"gpuslice_client-{version}-py3-none-any.whl"
    with zipfile.ZipFile(wheel) as zipped:
        assert_whole_client(zipped.namelist())
    pip("install", "--no-compile", wheel)
    assert {entry["name"] for entry in json.loads(pip("list", "--format=json"))} == {
        "cloudpickle",
        "gpuslice-client",
        "numpy",
    }
    assert_it_calls_a_model(machine, pip)

    (tmp_path / "program.py").write_text(MISTAKE)
    mypy = (sys.executable, "-m", "mypy", "--strict", "--cache-dir=/dev/null", "--no-error-summary")
    said = tool(*mypy, "--python-executable", pip.prefix / "bin/python", tmp_path / "program.py", status=1)
    (error,) = said.splitlines()
    assert "program.py:3: " in error and "[arg-type]" in error


def test_from_a_git_url_it_works(repository, pip, machine):
    pip("install", "--no-compile", f"git+{repository.as_uri()}#subdirectory=sidecar/python")
    assert_it_calls_a_model(machine, pip)
