"""Builds the program and the shim for the wheel, by the same make target as every other package."""

from __future__ import annotations

import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# The glibc is the Makefile's, and the files use nothing of Python's.
TAG = "py3-none-manylinux_2_17_x86_64.manylinux2014_x86_64"
NEEDED = ("cargo-zigbuild==", "ziglang==", "cloudpickle==")


class NativeParts(BuildHookInterface):  # type: ignore[type-arg]
    def dependencies(self) -> list[str]:
        pins = Path(self.root, "requirements-dev.txt").read_text().splitlines()
        return [pin for pin in pins if pin.startswith(NEEDED)]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
            raise SystemExit(
                f"gpuslice runs on Linux x86_64, and this is {platform.system()} {platform.machine()}; "
                "the client alone is in sidecar/python"
            )
        # The installer has put the linker on the PATH, so make needs no tools of its own.
        make = ["make", "dist-pod", "TOOLS=", f"BUNDLER={sys.executable}"]
        if subprocess.run(make, cwd=self.root).returncode != 0:
            raise SystemExit("gpuslice's program or shim did not build; the cause is above")
        # A run offers this package to other Pythons too, which do not have its dependencies.
        build_data["force_include"]["dist/python/gpuslice/_bundled"] = "gpuslice/_bundled"
        build_data.update(tag=TAG, pure_python=False)
