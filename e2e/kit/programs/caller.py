"""Runs each line of input as Python, and answers with a line of JSON: its value, or what it raised."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import gpuslice
import numpy as np

names = {"gpuslice": gpuslice, "np": np, "x": np.ones((1, 2)), "threads": ThreadPoolExecutor(16)}
for line in sys.stdin:
    try:
        answer = {"value": eval(line, names)}
    except Exception as error:
        answer = {"raised": f"{type(error).__name__}: {error}"}
    print(
        json.dumps(answer, default=lambda v: v.tolist() if isinstance(v, np.ndarray) else repr(v)), flush=True
    )
