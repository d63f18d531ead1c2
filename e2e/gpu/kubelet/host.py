"""What the machine lends the pod: its driver, and its Python with PyTorch."""

from __future__ import annotations

import json
import os
import shutil
import stat
import sys
from dataclasses import dataclass, field
from pathlib import Path

from kit.paths import DRIVER, STANDIN
from steps import run, say

SYSTEM_LIBRARIES = Path("/usr/lib/x86_64-linux-gnu")
STATE = "GPU_SIMULATOR_STATE"
_PROFILERS_NODE = "nvidia-uvm-tools"
# Uses the card once, and prints where Python and its libraries came from.
_PROBE = """
import ctypes, json, sys, torch
ctypes.CDLL("libnvidia-ml.so.1")
torch.empty(1, dtype=torch.uint8, device="cuda")
mapped = {line.split()[-1] for line in open("/proc/self/maps") if ".so" in line}
print(json.dumps({"path": [entry for entry in sys.path if entry], "libraries": sorted(mapped)}))
"""


@dataclass
class Host:
    driver: Path
    devices: Path
    python_path: list[Path]
    # The folders of every library that PyTorch loaded, but for the driver's.
    libraries: list[Path]
    variables: dict[str, str] = field(default_factory=dict)

    @classmethod
    def real(cls, variables: dict[str, str] | None = None) -> Host:
        found = json.loads(run(sys.executable, "-B", "-c", _PROBE, seconds=120, variables=variables))
        libraries = [
            Path(name) for name in found["libraries"] if name.startswith("/") and "ld.so." not in name
        ]
        driver = next(library.parent for library in libraries if library.name.startswith("libnvidia-ml.so"))
        folders = sorted({library.parent for library in libraries} - {driver})
        path = [Path(entry) for entry in found["path"] if os.path.isdir(entry)]
        return cls(driver, Path("/dev"), path, folders)

    @classmethod
    def simulated(cls, folder: Path) -> Host:
        """The stand-ins for the driver and for PyTorch, to try the check where there is no card."""
        driver, devices, others = (folder / name for name in ("driver", "dev", "torch"))
        for place, names in [(driver, ["libcuda.so.1", "libnvidia-ml.so.1"]), (others, ["libc10_cuda.so"])]:
            place.mkdir(parents=True)
            for name in names:
                shutil.copy(DRIVER / name, place)
        devices.mkdir()
        for name in ("nvidiactl", "nvidia-uvm", "nvidia0"):
            os.mknod(devices / name, stat.S_IFCHR | 0o666, os.stat("/dev/null").st_rdev)
        os.environ[STATE] = str(folder / "simulator.state")
        run(DRIVER / "simctl", "create", os.environ[STATE])
        stand_ins = {"LD_LIBRARY_PATH": f"{driver}:{others}", "PYTHONPATH": str(STANDIN)}
        host = cls.real(dict(os.environ) | stand_ins)
        host.devices, host.variables = devices, {STATE: os.environ[STATE]}
        return host

    def complete_devices(self, folder: Path) -> None:
        """A sandbox may lack the node that only profilers open. Then the pod gets /dev/null in its place."""
        if (self.devices / _PROFILERS_NODE).exists():
            return
        say(f"{self.devices} has no {_PROFILERS_NODE}, so /dev/null stands in")
        folder.mkdir()
        for device in self.devices.glob("nvidia*"):
            (folder / device.name).symlink_to(device)
        (folder / _PROFILERS_NODE).symlink_to("/dev/null")
        self.devices = folder

    def used_mib(self) -> int:
        """What the driver says that processes hold, asked without gpuslice."""
        if STATE in self.variables:
            return int(json.loads(run(DRIVER / "simctl", "status"))["cards"][0]["used"]) >> 20
        return sum(
            map(int, run("nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits").split())
        )

    def folders(self) -> list[Path]:
        """What a container must mount to run this Python. Not all of /usr, where the plugin mounts too."""
        needed = {Path(sys.executable).resolve(), SYSTEM_LIBRARIES, *self.python_path, *self.libraries}
        needed |= {Path(prefix) for prefix in (sys.prefix, sys.base_prefix) if not prefix.startswith("/usr")}
        return sorted(path for path in needed if not needed.intersection(path.parents))
