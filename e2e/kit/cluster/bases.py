"""Makes base images from this machine's files, as the test cluster reaches no registry.

`python -m kit.cluster.bases FOLDER` leaves their archives there.
"""

from __future__ import annotations

import re
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Iterable
from pathlib import Path

from ..commands import output
from .images import GLIBC, PYTHON, STATIC, export

# Nothing below links to these, but our binaries and Python wheels may.
_EXTRA_LIBRARIES = ["libdl.so.2", "libpthread.so.0", "librt.so.1", "libutil.so.1", "libstdc++.so.6"]


def main(archives: Path) -> None:
    archives.mkdir()
    with tempfile.TemporaryDirectory(dir="/run") as folder:
        static, glibc, python, scheduler = (Path(folder, str(number)) for number in range(4))
        _add_busybox(static)
        _add_glibc(glibc)
        _add_python(python)
        _copy(_program("kube-scheduler"), scheduler / "usr/local/bin/kube-scheduler")
        (version,) = re.findall(r"v\d+\.\d+\.\d+", output("kube-scheduler", "--version"))
        pause = 'ENTRYPOINT ["sh", "-c", "trap exit TERM; sleep inf & wait"]'
        for name, context, dockerfile in [
            (STATIC, static, "FROM scratch\nCOPY . /"),
            ("localhost/pause:e2e", static, f"FROM {STATIC}\n{pause}"),
            (GLIBC, glibc, f"FROM {STATIC}\nCOPY . /"),
            # The variable is as in NVIDIA's CUDA images.
            (PYTHON, python, f"FROM {GLIBC}\nCOPY . /\nENV NVIDIA_VISIBLE_DEVICES=all"),
            (f"registry.k8s.io/kube-scheduler:{version}", scheduler, f"FROM {GLIBC}\nCOPY . /"),
        ]:
            export(name, context, dockerfile, archives)


def _add_busybox(root: Path) -> None:
    busybox = _program("busybox")
    _copy(busybox, root / "bin/busybox")
    for applet in set(output(busybox, "--list").split()) - {"busybox"}:
        (root / "bin" / applet).symlink_to("busybox")


def _add_glibc(root: Path) -> None:
    known = dict(re.findall(r"(\S+) \(libc6,x86-64.*=> (\S+)", output("ldconfig", "--print-cache")))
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
    for name, path in set(re.findall(r"(\S+) => (/\S+)", output("ldd", *files))):
        _copy(Path(path), root / "usr/lib" / name)


def _program(name: str) -> Path:
    path = shutil.which(name)
    if path is None:
        raise FileNotFoundError(f"{name} is missing; e2e/cluster/run installs it")
    return Path(path)


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
