"""Copies an installed pure-Python package, with its licence, into a folder: bundle.py PACKAGE FOLDER."""

import sys
from importlib import metadata
from pathlib import Path

package, folder = sys.argv[1], Path(sys.argv[2], sys.argv[1])
folder.mkdir(parents=True)
for file in metadata.files(package) or ():
    if file.suffix == ".py" or file.name.startswith("LICENSE"):
        (folder / file.name).write_bytes(file.read_binary())
        (folder / file.name).chmod(0o644)
