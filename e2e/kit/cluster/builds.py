"""Other builds of gpuslice, to upgrade from."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ..paths import ROOT
from . import images
from .install import TEST_VALUES, Install

SHIM = "lib/libgpuslice.so"
# A built checkout of an earlier release.
OLD_BUILD = os.environ.get("GPUSLICE_TEST_OLD_BUILD")


def altered_copy(folder: Path) -> Path:
    """This build with a byte after the end of each program, which makes it another that runs the same."""
    shutil.copytree(ROOT / "dist", folder / "dist", ignore=shutil.ignore_patterns("simulator", "packages"))
    shutil.copytree(ROOT / "charts", folder / "charts")
    shutil.copy(ROOT / "Dockerfile", folder)
    (folder / "e2e/cluster").mkdir(parents=True)
    shutil.copy(TEST_VALUES, folder / "e2e/cluster")
    for name in (SHIM, "bin/gpuslice", "bin/gpuslice-plugin"):
        with (folder / "dist" / name).open("ab") as program:
            program.write(b"\0")
    return folder


@contextmanager
def installed(install: Install, checkout: Path) -> Iterator[None]:
    """Meanwhile, that checkout's build and chart are installed. Then they are upgraded to this one's."""
    images.load_build("old", checkout)
    try:
        # An older chart refuses the values that it does not know.
        old = replace(install, values_file=str(checkout / "e2e/cluster/values.yaml"))
        old.apply("image.tag=old", chart=str(checkout / "charts/gpuslice"))
        yield
    finally:
        install.apply()
