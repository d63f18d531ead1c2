"""Compiles C and CUDA programs, each once for all the processes that ask."""

from __future__ import annotations

import fcntl
import hashlib
import shutil
from pathlib import Path

from .commands import output
from .paths import CUDA_PROGRAMS, DRIVER, PROGRAMS, ROOT

SHARED = ("-shared", "-fPIC")
# Keeps a library in the NEEDED list, in the order given, whether or not a symbol of its is used.
_KEEP_ALL = "-Wl,--no-as-needed"
_BUILT = ROOT / "target/e2e-programs"


def compiled(compiler: str, source: Path, *options: object, name: str | None = None) -> Path:
    """The result is kept for as long as the options, the source and the headers beside it stay the same."""
    if shutil.which(compiler) is None:
        raise FileNotFoundError(f"{compiler} is missing: it is needed to compile {source.name}")
    key = hashlib.sha256(repr([compiler, *map(str, options), name]).encode())
    for path in [source, *sorted(source.parent.glob("*.h"))]:
        key.update(path.read_bytes())
    folder = _BUILT / f"{source.stem}-{key.hexdigest()[:12]}"
    program, draft = folder / (name or source.stem), folder / ".draft"
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / ".lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not program.exists():
            output(compiler, source, "-o", draft, *map(str, options))
            draft.rename(program)
    return program


def build(source: str, *options: object, name: str | None = None) -> Path:
    """e2e/local/programs/SOURCE.c. With `-lcuda` it links to the simulator's driver."""
    strict = ["-D_GNU_SOURCE", "-O1", "-Wall", "-Werror"]
    linking = [f"-L{DRIVER}", f"-Wl,-rpath-link,{DRIVER}", _KEEP_ALL]
    libraries = [] if "-static" in options else ["-ldl", "-lpthread"]
    return compiled("cc", PROGRAMS / f"{source}.c", *strict, *linking, *options, *libraries, name=name)


def cuda_program(source: str, *options: object) -> Path:
    """e2e/gpu/programs/SOURCE.cu, for this machine's card."""
    return compiled("nvcc", CUDA_PROGRAMS / f"{source}.cu", "-O2", "-arch=native", *options)
