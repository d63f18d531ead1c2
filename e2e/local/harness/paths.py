"""Where the product and the test equipment are."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
GPUSLICE = ROOT / "dist/bin/gpuslice"
SHIM = ROOT / "dist/lib/libgpuslice.so"
CLIENT = ROOT / "dist/python"
DRIVER = ROOT / "dist/simulator"
SIMULATE = ROOT / "e2e/simulate"
STANDIN = ROOT / "e2e/demo/standin"
PROGRAMS = ROOT / "e2e/local/programs"
FUNCTIONS = ROOT / "sidecar/shim/functions.txt"
