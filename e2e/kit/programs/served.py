"""Models for the engine that need only numpy. Each function here returns one."""

import itertools
import os
import time
from pathlib import Path

import numpy as np


class Scale:
    def __init__(self):
        self.factor = 2

    def __call__(self, x):
        return x * self.factor

    def load_state_dict(self, weights):
        self.factor = weights["factor"]


def scale():
    return Scale()


def gated():
    """Makes the file `entered`, and answers once there is a file `open`."""

    def call(x):
        Path("entered").touch()
        while not os.path.exists("open"):
            time.sleep(0.01)
        return x

    return call


def stalled():
    gated()(None)


def chatty():
    def call(x):
        for line in itertools.count():
            print("." * 1000)
            if line == 1000:
                Path("entered").touch()
            time.sleep(0.001 * (line > 1000))

    return call


calls = 0


def counting():
    def call():
        global calls
        calls += 1
        return calls

    return call


def fussy():
    def call(x):
        if (x < 0).any():
            raise ValueError("no negatives, please")
        return np.sqrt(x)

    return call


def sum_and_difference():
    return lambda a, b: (a + b, a - b)


def shout():
    return lambda words: np.array([word.upper() for word in words.flat], object).reshape(words.shape)


def from_file():
    factor = int(Path("factor").read_text())
    return lambda x: x * factor
