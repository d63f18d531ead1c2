"""Compiles C and CUDA programs, each once for all the processes that ask."""

from __future__ import annotations

import fcntl
import hashlib
import shutil
from pathlib import Path

from .commands import output
from .paths import CUDA_PROGRAMS, DRIVER, PROGRAMS, ROOT
from .waiting import wait_until
from .worker import Worker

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


def slowed(function: str, ms: int, *options: str) -> dict[str, str]:
    """The variables under which a function of the driver is that much slower."""
    return {"LD_AUDIT": str(build("delayed", *SHARED, f'-DNAME="{function}"', f"-DMS={ms}", *options))}


class Gate:
    """In a process with the variables `env`, a function of the driver begins only after `open`."""

    def __init__(self, function: str, folder: Path) -> None:
        self._function, self._folder = function, folder
        library = build("delayed", *SHARED, f'-DNAME="{function}"')
        self.env = {"LD_AUDIT": str(library), "E2E_GATE": str(folder)}

    def keep_busy(self, worker: Worker) -> None:
        """Leaves a thread of the worker in a call, so that it never looks idle. The gate must stay closed."""
        # `dlsym` would give the gate's own address, and that call would go past the shim.
        linked = build("one_call", *SHARED, f"-DCALL={self._function}", "-lcuda")
        worker.do(f"threading.Thread(target=library('{linked}').call, daemon=True).start()")
        self.await_entry()

    def await_entry(self) -> None:
        wait_until((self._folder / "entered").exists, "a call to reach the gate")

    def open(self) -> None:
        (self._folder / "open").touch()
