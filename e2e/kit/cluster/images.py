"""Builds images, and loads them into the test cluster's nodes.

`python -m kit.cluster.images` loads the bases of bases.py, and this checkout's image under the chart's name.
"""

from __future__ import annotations

import re
import tempfile
from pathlib import Path

from ..commands import output
from ..paths import ROOT, TOOLS
from ..waiting import wait_until
from .machines import Node

STATIC = "localhost/busybox:e2e"
GLIBC = "localhost/glibc:e2e"
PYTHON = "localhost/python:e2e"
_BASES = TOOLS / "images"


def export(name: str, context: Path, dockerfile: str, folder: Path, *options: str) -> Path:
    """Builds an image from a Dockerfile's text, and leaves its archive in `folder`."""
    archive = _archive(folder, name)
    _buildah("build", "--pull-never", "--file=-", f"--tag={name}", *options, context, stdin=dockerfile)
    _buildah("push", name, f"docker-archive:{archive}:{name}")
    return archive


def load_build(tag: str, checkout: Path) -> None:
    """Builds `gpuslice:TAG` from the Dockerfile and dist/ in `checkout`, and loads it."""
    dockerfile = (checkout / "Dockerfile").read_text()
    _buildah("pull", f"docker-archive:{_archive(_BASES, GLIBC)}")
    with tempfile.TemporaryDirectory(dir="/run") as folder:
        name = f"docker.io/library/gpuslice:{tag}"
        _load(export(name, checkout, dockerfile, Path(folder), f"--build-arg=BASE={GLIBC}"))


def main() -> None:
    for node in Node.all():
        wait_until(lambda node=node: node.ctr("version"), f"the container runtime of {node.name}")  # type: ignore[misc]
    for archive in _BASES.glob("*.tar"):
        _load(archive)
    chart = (ROOT / "charts/gpuslice/Chart.yaml").read_text()
    (version,) = re.findall(r"^appVersion: (\S+)", chart, re.MULTILINE)
    load_build(version, ROOT)


def _archive(folder: Path, name: str) -> Path:
    return folder / (re.sub(r"\W", "-", name) + ".tar")


def _load(archive: Path) -> None:
    for node in Node.all():
        node.ctr("images", "import", archive)


def _buildah(*arguments: str | Path, stdin: str = "") -> None:
    # Left to itself, buildah makes a folder in the machine's /etc.
    settings = Path("/run/buildah.conf")
    settings.write_text('[network]\nnetwork_config_dir = "/run/buildah-networks"\n')
    output("env", f"CONTAINERS_CONF={settings}", "buildah", "--storage-driver=vfs", *arguments, stdin=stdin)


if __name__ == "__main__":
    main()
