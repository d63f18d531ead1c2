"""Compiles the C and CUDA programs, once for all the processes that ask."""

from __future__ import annotations

import fcntl
import hashlib
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from harness.run import ROOT

BUILT = ROOT / "target/e2e-programs"


def build(compiler: str, source: Path, flags: Sequence[str] = (), libraries: Sequence[Path] = ()) -> Path:
    """Libraries are found by name when the program runs, so their paths do not make it a different build."""
    if shutil.which(compiler) is None:
        raise RuntimeError(f"{compiler} is missing: it is needed to compile {source.name}")
    key = hashlib.sha256(" ".join([compiler, *flags]).encode())
    for path in [source, *sorted(source.parent.glob("*.h"))]:
        key.update(path.read_bytes())
    program = BUILT / f"{source.stem}-{key.hexdigest()[:8]}"
    BUILT.mkdir(parents=True, exist_ok=True)
    with open(program.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not program.exists():
            partial = program.with_suffix(".partial")
            command = [compiler, "-O2", str(source), "-o", str(partial), *flags, *map(str, libraries)]
            subprocess.run(command, check=True, timeout=60)
            partial.rename(program)
    return program


def cuda_program(name: str, *flags: str) -> Path:
    return build("nvcc", ROOT / f"e2e/gpu/programs/{name}.cu", ["-arch=native", *flags])
