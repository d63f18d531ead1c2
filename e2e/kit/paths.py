"""Where the product and the test equipment are."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
GPUSLICE = ROOT / "dist/bin/gpuslice"
PLUGIN = ROOT / "dist/bin/gpuslice-plugin"
SHIM = ROOT / "dist/lib/libgpuslice.so"
CLIENT = ROOT / "dist/python"
FUNCTIONS = ROOT / "sidecar/shim/functions.txt"

# The simulator's libraries and `simctl`.
DRIVER = ROOT / "dist/simulator"
SIMULATE = ROOT / "e2e/simulate"
# The stand-in for PyTorch.
STANDIN = ROOT / "e2e/demo/standin"
# e2e/cluster/tools.sh fills it.
TOOLS = (ROOT / ".tools").resolve()

# The far ends of the kit's own conversations.
KIT_PROGRAMS = ROOT / "e2e/kit/programs"
# C programs, for any driver.
PROGRAMS = ROOT / "e2e/local/programs"
# CUDA and Python programs, for a real card.
CUDA_PROGRAMS = ROOT / "e2e/gpu/programs"
WORKLOADS = ROOT / "e2e/gpu/workloads"
