"""Builds images into the test cluster. It reaches no registry, so the bases come from this machine's files.

`python -m harness.images` builds the standard ones. A test can add a layer to one with `build`.
"""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[3]
STATIC = "localhost/busybox:e2e"
PYTHON = "localhost/python:e2e"
_GLIBC = "localhost/glibc:e2e"
_PAUSE = "localhost/pause:e2e"
# Nothing below links to these, but our binaries and Python wheels may.
_EXTRA_LIBRARIES = ["libdl.so.2", "libpthread.so.0", "librt.so.1", "libutil.so.1", "libstdc++.so.6"]


def build(name: str, context: Path, dockerfile: str, *options: str) -> str:
    """Builds an image from a Dockerfile's text, loads it into the node and returns its name."""
    with tempfile.TemporaryDirectory(dir="/run") as folder:
        recipe, settings, archive = (Path(folder, file) for file in ("Dockerfile", "settings", "image.tar"))
        recipe.write_text(dockerfile)
        # Left to itself, buildah makes a folder in the machine's /etc.
        settings.write_text(f'[network]\nnetwork_config_dir = "{folder}/networks"\n')
        buildah = ["env", f"CONTAINERS_CONF={settings}", "buildah", "--storage-driver=vfs"]
        _run(*buildah, "build", "--pull-never", f"--file={recipe}", f"--tag={name}", *options, context)
        _run(*buildah, "push", name, f"docker-archive:{archive}:{name}")
        _run("ctr", "--namespace=k8s.io", "images", "import", archive)
    return name


def main() -> None:
    with tempfile.TemporaryDirectory(dir="/run") as folder:
        static, glibc, python = (Path(folder, name) for name in ("static", "glibc", "python"))
        _add_busybox(static)
        _add_glibc(glibc)
        _add_python(python)
        build(STATIC, static, "FROM scratch\nCOPY . /")
        build(_PAUSE, static, f'FROM {STATIC}\nENTRYPOINT ["sh", "-c", "trap exit TERM; sleep inf & wait"]')
        build(_GLIBC, glibc, f"FROM {STATIC}\nCOPY . /")
        # The variable is as in NVIDIA's CUDA images.
        build(PYTHON, python, f"FROM {_GLIBC}\nCOPY . /\nENV NVIDIA_VISIBLE_DEVICES=all")
    chart = (REPOSITORY / "charts/gpuslice/Chart.yaml").read_text()
    (version,) = re.findall(r"^appVersion: (\S+)", chart, re.MULTILINE)
    dockerfile = (REPOSITORY / "Dockerfile").read_text()
    build(f"docker.io/library/gpuslice:{version}", REPOSITORY, dockerfile, f"--build-arg=BASE={_GLIBC}")


def _add_busybox(root: Path) -> None:
    busybox = _program("busybox")
    _copy(busybox, root / "bin/busybox")
    for applet in set(_run(busybox, "--list").split()) - {"busybox"}:
        (root / "bin" / applet).symlink_to("busybox")


def _add_glibc(root: Path) -> None:
    known = dict(re.findall(r"(\S+) \(libc6,x86-64.*=> (\S+)", _run("ldconfig", "--print-cache")))
    extras = [Path(known[name]) for name in _EXTRA_LIBRARIES]
    for library in extras:
        _copy(library, root / "usr/lib" / library.name)
    _add_libraries_of(extras, root)
    _copy(Path(known["ld-linux-x86-64.so.2"]), root / "lib64/ld-linux-x86-64.so.2")


def _add_python(root: Path) -> None:
    """Adds the interpreter that runs the tests, so that wheels installed for it work in a pod too."""
    interpreter, library = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    unused = [
        "site-packages",
        "test",
        "tests",
        "config-*",
        "idlelib",
        "*tkinter*",
        "ensurepip",
        "*.opt-?.pyc",
    ]
    _copy(interpreter, root / "usr/local/bin/python3")
    copy = root / "usr/local/lib" / library.name
    shutil.copytree(library, copy, ignore=shutil.ignore_patterns(*unused), ignore_dangling_symlinks=True)
    _add_libraries_of([interpreter, *copy.glob("lib-dynload/*.so")], root)


def _add_libraries_of(files: Iterable[Path], root: Path) -> None:
    for name, path in set(re.findall(r"(\S+) => (/\S+)", _run("ldd", *files))):
        _copy(Path(path), root / "usr/lib" / name)


def _program(name: str) -> Path:
    path = shutil.which(name)
    if path is None:
        raise FileNotFoundError(f"{name} is missing; e2e/cluster/run installs it")
    return Path(path)


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def _run(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(f"{' '.join(map(str, command))} failed: {result.stderr}")
    return result.stdout


if __name__ == "__main__":
    main()
