"""An application in one file, which both builds its model and looks it up."""

import gpuslice

model = gpuslice.model("own")


def build():
    return lambda x: -x
