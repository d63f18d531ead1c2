"""cloudpickle. The package that a pod or a run is given brings a copy, as nothing is installed there."""

from __future__ import annotations

import importlib
from typing import Any

_BUNDLED = "gpuslice._bundled.cloudpickle.cloudpickle"
NAMES = (_BUNDLED, "cloudpickle.cloudpickle")

try:
    library: Any = importlib.import_module(_BUNDLED)
except ModuleNotFoundError:
    library = importlib.import_module(NAMES[1])
